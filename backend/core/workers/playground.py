"""The playground's process: what a checkpoint and its base model make of a prompt or a conversation, for each task."""

import gc
import inspect
import io
import os
import queue
import re
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from trainwright.backend.checkpoints.outputs import read_recorded
from trainwright.backend.checkpoints.playground_messages import Question, Update
from trainwright.backend.checkpoints.tensors import stored_tensors
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.core.device import DTYPES, is_out_of_memory
from trainwright.backend.core.modeling.processor import first_line, load_processor, process
from trainwright.backend.core.modeling.stock import add_adapter, as_trained, best_device, load_base, load_whole
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.image_slots import IMAGE
from trainwright.backend.data.schemas.messages import Message
from trainwright.backend.data.tokenize.dialect import Dialect
from trainwright.backend.data.tokenize.vocabulary import first_tokens
from trainwright.backend.errors import TrainwrightError, in_brief
from trainwright.backend.units import counted, number, percent
from trainwright.backend.workers import send

_LIKELIEST = 5

_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|\w+(?:[-.'\u2019]\w+)*|\S")

Show = Callable[[str], None]
Inputs = dict[str, Tensor]

_SIDES = {"answer": "checkpoint", "base_answer": "base model"}
"""By the field that holds its words, in an update and in a turn."""


@dataclass(frozen=True)
class _Speaker:
    network: Any
    tokenizer: Any
    switch: Callable[[], AbstractContextManager[Any]] = nullcontext


class _Pair:
    """A checkpoint and its base model. They share their weights wherever turning an adapter off gives the base."""

    def __init__(self, question: Question) -> None:
        self.key = question.model, question.identity
        self.recorded = recorded = read_recorded(question.model)
        self.device, trust = best_device(), question.trust_code
        self.dtype = DTYPES[recorded.precision]
        self._settings = recorded, self.device, self.dtype, trust
        tokenizer = AutoTokenizer.from_pretrained(question.model, trust_remote_code=trust)
        self._base: _Speaker | str | None = None
        if question.base and (adapter := question.model / ADAPTER_FILE).exists():
            network = load_base(question.base, *self._settings)
            model = add_adapter(network, question.model)
            if all(".lora_" in name for name in stored_tensors(adapter)):
                self._base = _Speaker(network, tokenizer, model.disable_adapter)
        else:
            network = load_whole(question.model, *self._settings)
        self.trained = _Speaker(network, tokenizer)
        self._processor: Any = None

    def with_images(self, question: Question, text: str, files: list[bytes], is_framed: bool) -> Inputs:
        """By the checkpoint's processor, so that its base model sees the same."""
        config = self.trained.network.config
        self._processor = self._processor or load_processor(question.model, question.trust_code, config=config)
        images = [Image.open(io.BytesIO(each)) for each in files]
        try:
            return process(self._processor, [text], [images], add_special_tokens=is_framed)
        except ValueError as error:
            raise TrainwrightError(f"The model's processor refused ({first_line(error)}). Try another image.") from None

    def base(self, question: Question) -> _Speaker | str:
        """Or the reason why it cannot answer."""
        if self._base is None:
            self._base = self._load_base(question)
        return self._base

    def _load_base(self, question: Question) -> _Speaker | str:
        if question.base is None:
            return question.no_base
        config = AutoConfig.from_pretrained(question.base, trust_remote_code=question.trust_code)
        kind = self.recorded.loading.auto_class.removeprefix("AutoModel")
        if TASKS[self.recorded.task].has_new_head and kind not in str(config.architectures):
            return "The base model has no head for this task, so it has no answer."
        try:
            network = load_base(question.base, *self._settings, adapted=False)
        except Exception as error:  # The checkpoint's answer stands by itself.
            return f"The base model could not be loaded beside the checkpoint ({in_brief(error)})."
        if network.config.is_encoder_decoder:  # Or it would not know which language to write.
            for setting in ("decoder_start_token_id", "forced_bos_token_id"):
                setattr(network.generation_config, setting, getattr(self.trained.network.generation_config, setting))
        return _Speaker(network, AutoTokenizer.from_pretrained(question.base, trust_remote_code=question.trust_code))


class Answerer:
    def __init__(self, send: Callable[[Update], None]) -> None:
        self._send = send
        self._pair: _Pair | None = None
        self._update = Update(status="")

    def answer(self, question: Question, halted: threading.Event) -> None:
        """Its last update is always `done`."""
        self._update = Update(status="Loading the model.")
        try:
            if self._pair is None or self._pair.key != (question.model, question.identity):
                self._pair = None
                gc.collect()
                self._pair = _Pair(question)
            self._compare(self._pair, question, halted)
        except Exception as error:  # A model can fail in any way, and the next question may still be answered.
            asked = "conversation" if question.history else "prompt"
            cause = f"There was not enough memory. Shorten the {asked}." if is_out_of_memory(error) else None
            cause = str(error) if isinstance(error, TrainwrightError) else cause
            self._tell(status=cause or f"The model failed ({in_brief(error)}). Verify it.", done=True, failed=True)
        else:
            self._tell(status="Done.", done=True)

    def _tell(self, **changes: object) -> None:
        self._update = self._update.model_copy(update=changes)
        self._send(self._update)

    def _note(self, words: str) -> None:
        if words not in self._update.notes:
            self._tell(notes=[*self._update.notes, words])

    def _compare(self, pair: _Pair, question: Question, halted: threading.Event) -> None:
        self._tell(status="The checkpoint is answering.")
        self._speak(pair, pair.trained, "answer", question, halted)
        if not halted.is_set():
            self._tell(status="The base model is answering.")
            if isinstance(base := pair.base(question), str):
                self._tell(base_answer=base)
            else:
                self._speak(pair, base, "base_answer", question, halted)

    def _speak(self, pair: _Pair, speaker: _Speaker, side: str, question: Question, halted: threading.Event) -> None:
        """Both models get the checkpoint's chat template, so that only their weights and their own answers differ."""
        task, tokenizer = TASKS[pair.recorded.task], pair.trained.tokenizer
        text, files, is_framed = question.prompt, question.images, True
        if task.uses_chat_template and tokenizer.chat_template is not None:
            messages, files = (_rated_chat(text), []) if task.has_new_head else _conversation(question, side)
            text = _rendered(tokenizer, question, messages)
            is_framed = _processor_frames(question, text, tokenizer.bos_token)
            if question.system and text == _rendered(tokenizer, question, messages[1:]):
                self._note("The system prompt has no effect on what the chat template writes.")
        elif question.system or question.history:
            raise TrainwrightError("This checkpoint has no chat template, so it takes one prompt at a time.")
        if files:
            encoded = pair.with_images(question, text, files, is_framed)
        else:
            texts = _as_pair(text) if pair.recorded.loading.takes_pairs else [text]
            encoded = _encoded(speaker, texts, is_framed, replaces_masks=task.head != "tagger")
        _require_room(speaker, encoded["input_ids"].shape[1], _SIDES[side] if question.history else None)

        def cut_short(why: str) -> None:
            self._note(f"The {_SIDES[side]}'s answer was cut short {why}.")

        responders: dict[str, Callable[[_Speaker, Inputs, Show], None]] = {
            "classifier": _labels,
            "scorer": partial(_labels, score="Reward" if task.uses_chat_template else "Score"),
            "tagger": partial(_tags, text=text),
            "masked_lm": _fill_ins,
        }
        write = partial(_write, question=question, halted=halted, has_images=bool(files), cut_short=cut_short)
        inputs = {name: each.to(pair.device) if isinstance(each, Tensor) else each for name, each in encoded.items()}
        with torch.no_grad(), speaker.switch(), as_trained(pair.recorded, pair.device, pair.dtype):
            respond = responders.get(task.head, write)
            respond(speaker, inputs, lambda written: self._tell(**{side: written, f"has_{side}": True}))


def _conversation(question: Question, side: str) -> tuple[list[Message], list[bytes]]:
    """One model's side of it, with the images in their order."""

    def asking(prompt: str, images: list[bytes]) -> Message:
        return {"role": "user", "content": IMAGE * len(images) + prompt.replace(IMAGE, "")}

    messages: list[Message] = [{"role": "system", "content": question.system}] if question.system else []
    files = []
    for turn in question.history:
        if (answer := getattr(turn, side)) is not None:
            messages += [asking(turn.prompt, turn.images), {"role": "assistant", "content": answer}]
            files += turn.images
    return [*messages, asking(question.prompt, question.images)], files + question.images


def _rated_chat(prompt: str) -> list[Message]:
    request, _, reply = prompt.strip().partition("\n\n")
    if not reply:
        raise TrainwrightError("A reward model scores a reply. Write the request, a blank line, and the reply.")
    return [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]


def _rendered(tokenizer: Any, question: Question, messages: list[Message]) -> str:
    """As training writes a chat."""
    is_open = messages[-1]["role"] == "user"
    if not isinstance(template := tokenizer.chat_template, str):
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_open))
    dialect = Dialect(template, tokenizer.special_tokens_map, question.image_input)
    adapted = [*map(dialect.adapted, messages)]
    try:
        return dialect.render(adapted, prompt=is_open)
    except DataError as error:
        if question.system and dialect.tried(adapted[1:], prompt=is_open):
            raise TrainwrightError("This model's chat template refuses a system prompt. Leave it empty.") from None
        raise TrainwrightError(f"The conversation could not be written: {error}") from None


def _processor_frames(question: Question, chat: str, bos: str | None) -> bool:
    """A template writes its own special tokens, but a processor adds the tokenizer's to a chat that has no BOS."""
    return bool(question.image_input and any(question.image_input.frame)) and not (bos and chat.startswith(bos))


def _as_pair(prompt: str) -> list[str]:
    first, _, second = prompt.strip().partition("\n\n")
    if not second:
        raise TrainwrightError("This model takes a pair of texts. Write the first, a blank line, and the second.")
    return [first, second]


def _positions(speaker: _Speaker) -> int | None:
    return getattr(speaker.network.config.get_text_config(), "max_position_embeddings", None)


def _require_room(speaker: _Speaker, count: int, side: str | None) -> None:
    """`side` names the model, if there are earlier turns."""
    if (most := _positions(speaker)) and count >= most - 1:
        lengths = f"has {count:,} tokens, but the model takes under {most - 1:,}"
        if side:
            advice = "Nothing was cut: take back its last turns, or begin a new one."
            raise TrainwrightError(f"The {side}'s side of the conversation {lengths}. {advice}")
        raise TrainwrightError(f"The prompt {lengths}. Shorten it.")


def _encoded(speaker: _Speaker, texts: list[str], is_framed: bool, replaces_masks: bool) -> Inputs:
    tokenizer = speaker.tokenizer
    if tokenizer.mask_token and replaces_masks:
        texts = [text.replace("[MASK]", tokenizer.mask_token) for text in texts]
    encoded = tokenizer(*texts, add_special_tokens=is_framed, return_tensors="pt")
    taken = inspect.signature(speaker.network.forward).parameters
    return {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded and name in taken}


def _labels(speaker: _Speaker, inputs: Inputs, show: Show, score: str = "Score") -> None:
    """By the model's own head, since a base model's may be of another kind than the checkpoint's."""
    config, logits = speaker.network.config, speaker.network(**inputs).logits[0].float()
    is_multi_label = config.problem_type == "multi_label_classification"
    if len(logits) == 1 and not is_multi_label:
        show(f"{score}: {number(float(logits))}")
        return
    chances = logits.sigmoid() if is_multi_label else logits.softmax(0)
    best = chances.topk(min(max(_LIKELIEST, int((chances > 0.5).sum())), len(chances))).indices.tolist()
    show("\n".join(f"{config.id2label[at]}: {percent(float(chances[at]))}" for at in best))


def _tags(speaker: _Speaker, inputs: Inputs, show: Show, text: str) -> None:
    encoded, words = speaker.tokenizer(text, return_offsets_mapping=True), list(_WORD.finditer(text))
    content = np.flatnonzero([side is not None for side in encoded.sequence_ids()])
    starts = np.array([start for start, _ in encoded.offset_mapping])[content]
    found, firsts = first_tokens([word.end() for word in words], starts)
    chances, tags = speaker.network(**inputs).logits[0].float().softmax(1).cpu()[content[firsts].tolist()].max(1)
    names = speaker.network.config.id2label
    rows = zip(found, tags.tolist(), chances.tolist(), strict=True)
    show("\n".join(f"{words[word][0]}: {names[tag]} ({percent(chance)})" for word, tag, chance in rows))


def _fill_ins(speaker: _Speaker, inputs: Inputs, show: Show) -> None:
    ids = inputs["input_ids"]
    masked = ids[0] == speaker.tokenizer.mask_token_id
    if not masked.any():
        raise TrainwrightError("There is nothing to fill in. Put [MASK] in place of a word.")
    lines = []
    for chances in speaker.network(input_ids=ids).logits[0, masked].float().softmax(1):
        best = chances.topk(_LIKELIEST).indices.tolist()
        lines.append(
            ", ".join(f"{speaker.tokenizer.decode(at).strip()} ({percent(float(chances[at]))})" for at in best)
        )
    show("\n".join(lines))


def _write(
    speaker: _Speaker,
    inputs: Inputs,
    show: Show,
    question: Question,
    halted: threading.Event,
    has_images: bool,
    cut_short: Show,
) -> None:
    network, ids = speaker.network, inputs["input_ids"]
    start = 0 if network.config.is_encoder_decoder else ids.shape[1]

    def after_each_token(sequences: Tensor, *_scores: Any, **_others: Any) -> Tensor:
        # All of it anew, since a token may hold only part of a character.
        show(speaker.tokenizer.decode(sequences[0, start:], skip_special_tokens=True))
        return torch.full((1,), halted.is_set(), device=sequences.device)

    sampling = {"do_sample": True, "temperature": max(question.temperature, 0.01)} if question.temperature else {}
    room = (_positions(speaker) or 1 << 30) - start - 1
    written = network.generate(
        **inputs if has_images else {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
        **{"do_sample": False} | sampling,
        num_beams=1,
        max_length=None,
        max_new_tokens=min(question.max_tokens, room),
        use_cache=True,
        stopping_criteria=[after_each_token],
        return_dict_in_generate=False,
    )
    stops = network.generation_config.eos_token_id
    if not halted.is_set() and int(written[0, -1]) not in (stops if isinstance(stops, list) else [stops]):
        is_full = room < question.max_tokens
        cut_short(
            f"at the model's limit of {_positions(speaker):,} tokens in all"
            if is_full
            else f"at {counted(question.max_tokens, 'new token')}"
        )


def main() -> None:
    """Questions arrive as lines of JSON, and an empty line ends the answer in progress."""
    waiting: queue.SimpleQueue[tuple[Question, threading.Event]] = queue.SimpleQueue()

    def listen() -> None:
        halted = threading.Event()
        for line in sys.stdin.buffer:
            if line.strip():
                waiting.put((Question.model_validate_json(line), halted := threading.Event()))
            else:
                halted.set()
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    answerer = Answerer(send)
    while True:
        answerer.answer(*waiting.get())
