"""All that an evaluation settles before it waits for a device, so that a refusal comes at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.config.tasks import TASKS
from trainwright.backend.errors import refusal
from trainwright.backend.manager.evaluation.arguments import Arguments
from trainwright.backend.manager.evaluation.judging import Choice, try_custom_metrics
from trainwright.backend.manager.evaluation.pairing import Paired, pair, require_metrics
from trainwright.backend.manager.evaluation.reading import Reader
from trainwright.backend.manager.evaluation.subjects import Subject, head_in, labels_of
from trainwright.backend.scoring.custom import kept_metric
from trainwright.backend.scoring.messages import Part, Request, Side
from trainwright.backend.store.model_description import read_description
from trainwright.backend.telemetry.host import spare_memory_bytes

_FP32_BYTES_FOR_A_PARAMETER = 6
"""With room for the activations and the cache."""


@dataclass(frozen=True)
class Plan:
    other: Subject | None
    """The model beside the evaluated one."""
    files: list[Paired]
    choice: Choice
    request: Request
    results: list[list[Path]]
    """For each file, the evaluated model's and then the other's."""
    warnings: list[str]


def plan_evaluation(
    asked: Arguments, model: Subject, against: Subject | None, root: Path, cache: Path, scratch: Path
) -> Plan:
    reader = Reader(model, asked, root, cache)
    base, no_base = _base(model, reader)
    other, other_reader = against or base, Reader(against, asked, root, cache, reader) if against else None
    read = reader.read_all()
    files = [pair(each, other_reader, base is not None, asked.max_rows) for each in read]
    require_metrics(asked.metrics, files)
    default = kept_metric(model.run, model.run.spec()) if model.run else files[0].own.task.best_by.name
    choice, reference = Choice(asked.metrics, default), base or against
    for file in files:
        try_custom_metrics(file, choice)
    if reference is None and any(each.own.task.has_reference for each in files):
        message = f"{reader.task} is scored against the model that training began from, but {no_base}."
        raise refusal("against", f"{message} Name that model, or set task to sft.")

    settings = asked.settings
    # The reference model goes first, since the others need its log-probabilities.
    subjects = [*([base] if base and against else []), *filter(None, [other]), model]
    sides = [Side(name=each.candidate.name, weights=each.weights, parts=[]) for each in subjects]
    results = []
    for at, file in enumerate(files):
        own = file.own.lay_out(scratch / f"rows-{at}")
        theirs = file.other.lay_out(scratch / f"other-rows-{at}") if against and file.other else own
        for number, (subject, side) in enumerate(zip(subjects, sides, strict=True)):
            if (is_compared := subject is model or subject is other) or file.own.task.has_reference:
                part = Part(folder=theirs if subject is against else own, results=scratch / f"results-{at}-{number}")
                part.generates, part.max_new_tokens = is_compared and choice.generates(file), asked.max_new_tokens
                part.reference = scratch / f"reference-{at}.npy"
                side.parts.append(part)
        results.append([side.parts[-1].results for side in reversed(sides[-2 if other else -1 :])])
    for side in sides if asked.overridden("model.quantize") else ():
        side.weights.quantize = settings.model.quantize

    readers = filter(None, (reader, other_reader))
    needed = _FP32_BYTES_FOR_A_PARAMETER * max(read_description(each.description).parameters for each in readers)
    asked_precision = None if settings.compute.precision == "auto" else settings.compute.precision
    trained_in = model.recorded.precision if model.recorded else "bf16"
    is_quantized = any(side.weights.quantize != "none" for side in sides)
    on_cpu = trained_in if is_quantized else "fp32" if needed < spare_memory_bytes() else "bf16"
    request = Request(
        sides=sides,
        cpu_precision=asked_precision or on_cpu,
        gpu_precision=asked_precision or trained_in,
        is_precision_asked=asked_precision is not None,
    )
    return Plan(other, files, choice, request, results, _warnings(model, other, no_base, files))


def _base(model: Subject, reader: Reader) -> tuple[Subject | None, str]:
    """Or why there is none. A head that is new would only give random answers."""
    headless = None, "its base has no head for this task and these labels"
    if model.base and model.run and (outputs := model.run.spec().data.outputs) and not outputs.kept:
        return headless
    if model.base and not model.base.weights.base and TASKS[reader.task].has_new_head:
        folder = model.base.whole
        if head_in(folder) != TASKS[reader.task].head or (reader.labels and reader.labels != labels_of(folder)):
            return headless
    return model.base, model.no_base


def _warnings(model: Subject, other: Subject | None, no_base: str, files: Sequence[Paired]) -> list[str]:
    if other is None:
        return [f"It was scored alone, since {no_base}. For a verdict, compare it with another checkpoint or model."]
    maker = model.run or next(reversed(model.makers), None)
    if (
        other is model.base
        and not other.weights.base
        and maker
        and maker.spec().config.model.chat_template
        and files[0].own.encoder.chat
    ):
        return [
            "The run replaced the base's chat template, and the base was prompted with the run's. To see it with its "
            "own, name it as the model to compare with."
        ]
    return []
