"""An evaluation's process: it scores each model on each file, with one model in memory at a time."""

import gc
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from transformers import AutoTokenizer

from trainwright.backend.config.schema import Precision
from trainwright.backend.core.device import is_out_of_memory
from trainwright.backend.core.evaluate.loading import load_network
from trainwright.backend.core.evaluate.rows import against_reference, score_rows
from trainwright.backend.core.modeling.stock import UnfitError, best_device
from trainwright.backend.core.modeling.transformers_internals import attention_of
from trainwright.backend.core.strategies.inference import Alone, Inference
from trainwright.backend.core.tasks import task_class
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.generation.answers import auto_new_tokens, prompt_and_reference_text, write_answers
from trainwright.backend.core.tasks.generation.on_policy import OnPolicy
from trainwright.backend.core.tasks.replies import Referenced
from trainwright.backend.errors import TrainwrightError, in_brief
from trainwright.backend.scoring.messages import Measured, Part, Progress, Request, RowResult, Side
from trainwright.backend.store.files import write_record
from trainwright.backend.store.model_description import TOKENIZER_FOLDER, read_description
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.workers import receive, send

_GENERATION_SHARE = 0.9
"""Of a part's time, for the progress bar."""
_JUDGED_ROWS = 128

Advance = Callable[[str, float], None]
"""Is told what is being done, and how much more of the part is done."""


class Evaluator:
    def __init__(self, request: Request) -> None:
        self._device = best_device()
        self._precision = _precision(request, self._device)
        parts = [part for side in request.sides for part in side.parts]
        self._drop_unlike(parts)
        self._parts, self._done = len(parts), float(sum(part.results.exists() for part in parts))

    def _drop_unlike(self, parts: list[Part]) -> None:
        """An earlier turn may have had another kind of device, whose rounding would pass for a difference."""
        kept = (Measured.model_validate_json(part.results.read_bytes()) for part in parts if part.results.exists())
        if {(each.device, each.precision) for each in kept} != {(self._device.type, self._precision)}:
            for file in filter(None, (file for part in parts for file in (part.results, part.reference))):
                file.unlink(missing_ok=True)

    def score(self, side: Side) -> None:
        network = None
        for part in (each for each in side.parts if not each.results.exists()):
            run = RunFolder(part.folder)
            spec = self._placed(run.spec())
            trust = spec.config.model.trust_remote_code
            tokenizer = AutoTokenizer.from_pretrained(run.base_model / TOKENIZER_FOLDER, trust_remote_code=trust)
            if network is None:
                self._advance(side, "Loading {}.", 0)
                network = load_network(side.weights, spec, read_description(run.base_model), tokenizer, self._device)
            attention = attention_of(network)
            strategy = Inference(spec, Alone(self._device, 0, 1), network)
            task = task_class(spec.config.task_spec)(spec, network, strategy, tokenizer)
            with task.resources:
                task.open(run, lambda: None)
                write_record(part.results, _measure(task, part, partial(self._advance, side)), durable=False)
            if attention_of(network) != attention:  # The next task proves its fast paths against the model's own.
                network.set_attn_implementation(attention)

    def _advance(self, side: Side, doing: str, share: float) -> None:
        self._done += share
        send(Progress(status=doing.format(side.name), share=min(1, self._done / self._parts)))

    def _placed(self, spec: RunSpec) -> RunSpec:
        if self._precision is None:
            raise TrainwrightError("this GPU has no bf16, which came with Ampere. Set compute.precision to fp16")
        compute = spec.compute.model_copy(update={"device": self._device.type, "precision": self._precision})
        return spec.model_copy(update={"compute": compute})


def _precision(request: Request, device: torch.device) -> Precision | None:
    """None if the device lacks the one that was asked for."""
    if device.type != "cuda":
        return request.cpu_precision
    if request.gpu_precision == "bf16" and torch.cuda.get_device_capability(device)[0] < 8:
        return None if request.is_precision_asked else "fp16"
    return request.gpu_precision


def _measure(task: Task, part: Part, advance: Advance) -> Measured:
    rows, generation_share = list(range(len(task.data))), _GENERATION_SHARE * part.generates
    of_rows = _judged if isinstance(task, OnPolicy) else _row_results
    results = of_rows(task, lambda done: advance("Scoring {}.", (1 - generation_share) * done / len(rows)))
    if isinstance(task, Referenced):
        results = _against_reference(task, results, cast(Path, part.reference))
    measured = Measured(rows=results, device=task.spec.compute.device, precision=task.spec.compute.precision)
    measured.max_new_tokens = task.sampling.max_new_tokens if isinstance(task, OnPolicy) else None
    for row, result in enumerate(results):
        result.prompt, result.reference = _texts(task, row, result)
    if part.generates:
        doing, began = "Generating the answers of {}.", time.monotonic()
        advance(doing, 0)
        measured.max_new_tokens = limit = part.max_new_tokens or auto_new_tokens(task, task.data, rows)
        answers = write_answers(
            task, task.data, rows, limit, lambda n: advance(doing, generation_share * n / len(rows))
        )
        for result, written in zip(results, answers, strict=True):
            result.answer, result.cut_off = written.answer, written.cut_off
        measured.generated_tokens = sum(each.new_tokens for each in answers)
        measured.generation_seconds = time.monotonic() - began
    return measured


def _judged(task: Any, on_batch: Callable[[int], None]) -> list[RowResult]:
    rows, results = list(range(len(task.data))), []
    for start in range(0, len(rows), _JUDGED_ROWS):
        results += task.judge(task.data, some := rows[start : start + _JUDGED_ROWS])
        on_batch(len(some))
    return results


def _row_results(task: Task, on_batch: Callable[[int], None]) -> list[RowResult]:
    rows, found = list(range(len(task.data))), dict[int, RowResult]()
    if not isinstance(task, Referenced):  # Its reference is given, and is applied afterwards.
        task.prepare(task.data, rows)
    waiting = task.my_share(task.data, rows)[::-1]
    with task.strategy.evaluating():
        while waiting:
            share = waiting.pop()
            try:
                results: Any = task.strategy.forward(cast(Any, partial(score_rows, task, share)))
            except Exception as error:
                if len(share) == 1 or not is_out_of_memory(error):
                    raise
                waiting += [share[: len(share) // 2], share[len(share) // 2 :]]
            else:
                found |= zip(share, results, strict=True)
                on_batch(len(share))
    return [found[row] for row in rows]


def _against_reference(task: Referenced, results: list[RowResult], file: Path) -> list[RowResult]:
    own = np.array([result.values for result in results])
    if not file.exists():
        with (draft := file.with_suffix(".draft")).open("wb") as content:
            np.save(content, own)
        draft.rename(file)
    return against_reference(task, torch.from_numpy(own), torch.from_numpy(np.load(file)))


def _texts(task: Task, row: int, result: RowResult) -> tuple[str, str]:
    spec = task.spec.config.task_spec
    if spec.uses_chat_template or spec.rows == "source and target":
        return prompt_and_reference_text(task, task.data, row)
    is_pair = "text_pair" in task.spec.data.columns  # Only its special tokens show where the first text ends.
    return task.tokenizer.decode(task.data[row].ids.tolist(), skip_special_tokens=not is_pair).strip(), result.reference


def _cause(error: Exception) -> str:
    if is_out_of_memory(error):
        return (
            "it ran out of memory (OOM). Lower data.max_length, set model.quantize to 4bit, or use the CPU if that has "
            "more"
        )
    if isinstance(error, UnfitError):
        return f"{error}. Check the task, or verify the model"
    return str(error).rstrip(".") if isinstance(error, TrainwrightError) else f"{in_brief(error)}. Verify the model"


def main() -> None:
    evaluator = Evaluator(request := receive(Request))
    for side in request.sides:
        try:
            evaluator.score(side)
        except Exception as error:  # A model's own code can fail in any way.
            send(Progress(status=f"{side.name} could not be scored: {_cause(error)}.", share=1, failed=True))
            raise
        gc.collect()
        torch.cuda.empty_cache()
    send(Progress(status="", share=1, done=True))
