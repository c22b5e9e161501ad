import json
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationMixin

from support import machines
from support.commands import until
from support.side_processes import side_processes
from support.stock import by_its_card
from trainwright.backend import InputError
from trainwright.backend.core.workers.playground import Answerer
from trainwright.backend.manager.jobs import playground
from trainwright.backend.manager.jobs.playground import Playground
from trainwright.backend.manager.results import Turn
from trainwright.backend.manager.scheduling import leases
from trainwright.backend.store.claims import CPU, turn_file
from trainwright.backend.store.files import is_held

PROMPT = "the red bird"


def answered(run, prompt=PROMPT, temperature=0.0, max_tokens=6, **conversation):
    """By the core's own code, in this process."""
    updates = []
    question = playground._question(run.model_dir.parent, prompt, max_tokens, temperature, **conversation)
    Answerer(updates.append).answer(question, threading.Event())
    return updates[-1]


def greedy(model, tokenizer, chat=True, earlier=()):
    turn = [{"role": role, "content": content} for role, content in (*earlier, ("user", PROMPT))]
    ids = (tokenizer.apply_chat_template(turn, add_generation_prompt=True) if chat else tokenizer(PROMPT))["input_ids"]
    written = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0]
    return tokenizer.decode(written if model.config.is_encoder_decoder else written[len(ids) :], True)


@pytest.mark.parametrize("kind", ["whole", "lora", "embeddings"])
def test_both_answers_are_those_of_stock_generation(kinds, model, kind):
    trained, tokenizer = by_its_card(kinds[kind].model_dir)
    last = answered(kinds[kind])
    assert last.answer == greedy(trained, tokenizer) != last.base_answer
    assert last.base_answer == greedy(AutoModelForCausalLM.from_pretrained(model()), tokenizer)


@pytest.mark.parametrize("kind", ["whole", "lora"])
def test_each_model_continues_its_own_side_of_a_conversation(kinds, model, kind, monkeypatch):
    trained, tokenizer = by_its_card(kinds[kind].model_dir)
    history = [
        {"prompt": "a lamp", "answer": "sings", "base_answer": " falls\n"},
        {"prompt": "a stone", "answer": "waits", "base_answer": None},
        {"prompt": "a river", "answer": ""},
    ]
    start, end = [("system", "quietly"), ("user", "a lamp")], [("user", "a river"), ("assistant", "")]
    own = [*start, ("assistant", "sings"), ("user", "a stone"), ("assistant", "waits"), *end]
    base = [*start, ("assistant", " falls\n"), *end]
    given, generate = [], GenerationMixin.generate

    def watched(self, **inputs):
        given.append(inputs["input_ids"].tolist())
        return generate(self, **inputs)

    monkeypatch.setattr(GenerationMixin, "generate", watched)
    last = answered(kinds[kind], system="quietly", history=history)
    assert last.answer == greedy(trained, tokenizer, earlier=own)
    assert last.base_answer == greedy(AutoModelForCausalLM.from_pretrained(model()), tokenizer, earlier=base)
    assert given[:2] == given[2:]
    assert last.as_turn(PROMPT) == Turn(prompt=PROMPT, answer=last.answer, base_answer=last.base_answer)


def test_nothing_is_cut_or_dropped_without_a_word(kinds, run_of):
    long = answered(kinds["lora"], history=[{"prompt": "a", "answer": "b", "base_answer": "bird " * 300}])
    assert (long.failed, long.has_answer, long.has_base_answer) == (True, True, False)
    assert long.status.startswith("The base model's side of the conversation has")
    assert "The base model's answer was cut short at 6 new tokens." in answered(kinds["lora"]).notes
    full = answered(kinds["lora"], " bird" * 235, max_tokens=100)
    assert "The base model's answer was cut short at the model's limit of 256 tokens in all." in full.notes

    run = run_of("lora")
    for on_system, words in (("", "has no effect"), ("{{ raise_exception('no') }}", "refuses a system prompt")):
        turn = f"{{% if m.role == 'system' %}}{on_system}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        (run.model_dir / "chat_template.jinja").write_text(f"{{% for m in messages %}}{turn}{{% endfor %}}")
        last = answered(run, system="quietly")
        assert words in " ".join([last.status, *last.notes])


@pytest.mark.parametrize(
    ("kind", "asked", "words"),
    [
        ("classify", {"system": "a"}, "system: is only for a chat model, and classify makes none"),
        ("pretrain", {"history": [{"prompt": "a", "answer": "b"}]}, "history: is only for a chat model"),
        ("lora", {"history": [{"role": "user", "content": "a"}]}, "history: turn 1 cannot be read"),
        ("lora", {"history": "a"}, "history: must be a list of turns"),
    ],
)
def test_a_conversation_that_cannot_be_held_is_refused(kinds, kind, asked, words):
    with pytest.raises(InputError, match=words):
        answered(kinds[kind], **asked)


def test_the_command_keeps_a_conversation_in_a_file(workspace, run_of, cli, tmp_path, monkeypatch):
    def here(_self, checkpoint, prompt, *, cpu, **options):
        updates = []
        Answerer(updates.append).answer(playground._question(checkpoint, prompt, **options), threading.Event())
        return updates

    monkeypatch.setattr(Playground, "ask", here)
    run, file = run_of("lora"), tmp_path / "chat.json"
    for prompt in ("a lamp", PROMPT):
        cli("ask", run.folder.id, prompt, "--system", "quietly", "--history", file, "--max-tokens", "6")
    first, second = json.loads(file.read_text())
    earlier = [("system", "quietly"), ("user", "a lamp"), ("assistant", first["answer"])]
    assert second["answer"] == greedy(*by_its_card(run.model_dir), earlier=earlier)


@pytest.mark.parametrize("kind", ["pretrain", "seq2seq"])
def test_plain_text_is_continued_or_translated(kinds, kind):
    last = answered(kinds[kind])
    assert (last.failed, last.answer) == (False, greedy(*by_its_card(kinds[kind].model_dir), chat=False))
    assert ("from scratch" in last.base_answer) == (kind == "pretrain")


@torch.no_grad()
def test_labels_fill_ins_and_scores(kinds):
    model, tokenizer = by_its_card(kinds["classify"].model_dir)
    chances = model(torch.tensor([tokenizer.encode(PROMPT)])).logits[0].softmax(0)
    last = answered(kinds["classify"])
    assert last.answer.startswith(f"{model.config.id2label[int(chances.argmax())]}: {chances.max():.1%}")
    assert "no head" in last.base_answer

    model, tokenizer = by_its_card(kinds["mlm"].model_dir)
    ids = tokenizer.encode(f"the {tokenizer.mask_token} bird")
    best = model(torch.tensor([ids])).logits[0, ids.index(tokenizer.mask_token_id)].argmax()
    assert answered(kinds["mlm"], "the [MASK] bird").answer.startswith(f"{tokenizer.decode(best).strip()} (")
    assert "Put [MASK]" in answered(kinds["mlm"]).status

    model, tokenizer = by_its_card(kinds["reward"].model_dir)
    chat = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": "sings"}]
    reward = float(model(torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])).logits)
    assert float(answered(kinds["reward"], f"{PROMPT}\n\nsings").answer.split()[-1]) == pytest.approx(reward, rel=1e-3)


def test_bad_questions_are_refused_in_words(kinds, tmp_path):
    checkpoint, place = kinds["lora"].model_dir.parent, Playground(tmp_path)
    for folder, prompt, options in ((checkpoint, " ", {}), (checkpoint, "a", {"max_tokens": 0}), (tmp_path, "a", {})):
        with pytest.raises(InputError):
            place.ask(folder, prompt, **options)
    assert "Shorten it" in answered(kinds["lora"], "bird " * 300).status
    assert not answered(kinds["4bit"], temperature=0.7).failed


def workers():
    return side_processes("playground")


def test_a_real_process_waits_streams_stays_and_leaves(workspace, run_of, monkeypatch):
    run, claimed = run_of("lora"), {CPU: "run 7"}
    monkeypatch.setattr(leases, "devices_claimed", lambda _: claimed)
    monkeypatch.setattr(leases, "this_machine", lambda: machines.CPU)
    place, checkpoint = Playground(workspace.runs_dir), run.model_dir.parent

    def has_left():
        return not workers() and not is_held(turn_file(workspace.runs_dir, CPU))

    try:
        updates = place.ask(checkpoint, PROMPT, max_tokens=6)
        until(lambda: next(updates).status == "Waiting for run 7, on the CPU.")
        assert not workers()
        claimed.clear()
        until(workers)
        claimed[CPU] = "run 7"
        assert "A run needed the device" in list(updates)[-1].status
        until(has_left, 10)

        claimed.clear()
        long = place.ask(checkpoint, PROMPT, max_tokens=200)
        assert not until(lambda: (update := next(long)).answer and update).done
        long.close()
        (worker,) = workers()
        *_, last = place.ask(checkpoint, PROMPT, max_tokens=6)
        assert last == answered(run)
        assert workers() == [worker]
        place._idle_seconds = 0.2
        list(place.ask(checkpoint, PROMPT, max_tokens=1))
        until(has_left, 10)
    finally:
        place.close()
    assert list(place.ask(checkpoint, PROMPT))[-1].failed


def test_its_process_dies_with_a_killed_parent(kinds, tmp_path):
    script = (
        "import sys, pathlib; from trainwright.backend.manager.jobs.playground import Playground; "
        "list(Playground(pathlib.Path(sys.argv[1])).ask(pathlib.Path(sys.argv[2]), 'a')); input()"
    )
    command = [sys.executable, "-c", script, tmp_path, kinds["lora"].model_dir.parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as parent:
        (worker,) = until(lambda: side_processes("playground", parent.pid))
        until(lambda: worker.cpu_times().user > 0.3)  # Past its first lines, where it would notice by itself.
        worker.suspend()  # Nor may it notice that its input has ended.
        parent.kill()

    def is_dead():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(is_dead, 10)
