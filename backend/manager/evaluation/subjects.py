"""The models of an evaluation: where their weights are, how they read rows, and what they were trained on."""

import contextlib
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

from trainwright.backend.checkpoints.base.adapter import ADAPTER_FOLDER
from trainwright.backend.checkpoints.base.download import download_weights
from trainwright.backend.checkpoints.base.lineage import LINEAGE_FILE, Lineage, in_words, lineage_at, lineage_before
from trainwright.backend.checkpoints.base.location import NoBaseError, find_base
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, Recorded, read_recorded
from trainwright.backend.checkpoints.verify.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    CONFIG_FILE,
    Settings,
    read_settings,
    settings_fault,
)
from trainwright.backend.config.schema import ModelConfig
from trainwright.backend.config.tasks import TASKS, Head
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.evaluation.arguments import Target
from trainwright.backend.paths import is_plain_name
from trainwright.backend.preflight.lora.locating import locate
from trainwright.backend.scoring.messages import Weights
from trainwright.backend.store.evaluations import Candidate
from trainwright.backend.store.files import read_record
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.run_folder import RunFolder, is_run
from trainwright.backend.store.summaries import Stage

_ADAPTERS_HEADS: dict[object, Head] = {"SEQ_CLS": "classifier", "TOKEN_CLS": "tagger"}
_HEADS: dict[str, Head] = {
    "ForSequenceClassification": "classifier",
    "ForTokenClassification": "tagger",
    "ForMaskedLM": "masked_lm",
}


@dataclass
class Subject:
    candidate: Candidate
    weights: Weights
    run: RunFolder | None = None
    """That whose checkpoint it is. It reads rows as the run did."""
    makers: list[RunFolder] = field(default_factory=list)
    """The workspace's runs that trained it, oldest first."""
    has_lost_makers: bool = False
    """Whether others trained it too, whose rows are not in the workspace."""
    source: ModelSource | None = None
    """The whole model, or an adapter's base, unless a run has its description."""
    recorded: Recorded | None = None
    base: "Subject | None" = None
    no_base: str = "it does not say what it was trained from"
    """Why there is none, as the end of a sentence."""

    @property
    def whole(self) -> Path:
        """The folder that has its architecture."""
        return self.weights.base or self.weights.folder

    @property
    def task(self) -> str:
        """For a model from elsewhere, the first that has its head."""
        if self.recorded:
            return self.recorded.task
        peft = settings_in(self.weights.folder, ADAPTER_CONFIG_FILE) if self.weights.base else {}
        generator = "seq2seq_lm" if settings_in(self.whole).get("is_encoder_decoder") else "causal_lm"
        head = _ADAPTERS_HEADS.get(peft.get("task_type")) or head_in(self.whole) or generator
        return next(task.name for task in TASKS.values() if task.head == head)


def settings_in(folder: Path, name: str = CONFIG_FILE) -> Settings:
    if (settings := read_settings(folder / name)) is None:
        raise refusal(str(folder / name), f"cannot be read ({settings_fault(folder / name)}). Verify the model.")
    return settings


def labels_of(folder: Path) -> list[str]:
    """transformers leaves the names out of a config while they are its default ones."""
    named = settings_in(folder).get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    return [str(name) for _, name in sorted(named.items(), key=lambda item: int(item[0]))]


def head_in(folder: Path) -> Head | None:
    classes = settings_in(folder).get("architectures") or ()
    head = next((head for ending, head in _HEADS.items() if any(str(each).endswith(ending) for each in classes)), None)
    return "scorer" if head == "classifier" and len(labels_of(folder)) == 1 else head


def subject_of(root: Path, target: Target, key: str, held: Path | None = None, base: str | None = None) -> Subject:
    """`key` is named in a refusal. `held` stands in for a checkpoint, which its run may prune.

    `base` is that of an adapter which names none, or one that has moved.
    """
    if target.step is not None:
        return _of_checkpoint(root, RunFolder(Path(target.name)), target.step, held, base)
    try:
        source, adapter = locate(ModelConfig(name=target.name, base=base), to_train=False)
    except InputError as error:
        raise InputError(
            *(replace(each, key=key) if each.key == "model.name" else each for each in error.problems)
        ) from None
    whole = download_weights(source.name, source.revision) if source.revision else Path(source.name)
    folder = adapter.folder if adapter else whole
    subject = Subject(
        Candidate(name=_short_name(target.name), folder=str(folder)), Weights(folder=folder), source=source
    )
    if (folder / OUTPUTS_FILE).exists():
        with contextlib.suppress(InputError):
            lineage = read_record(folder / LINEAGE_FILE, Lineage)
            subject.makers, subject.has_lost_makers = _makers(root, lineage), _has_lost_makers(root, lineage)
        _take_record(subject, folder, whole if adapter else None)
    elif adapter:
        subject.weights.base = whole
        subject.base = Subject(
            Candidate(name=_short_name(source.name), folder=str(whole), is_base=True), Weights(folder=whole)
        )
    return subject


def _of_checkpoint(root: Path, run: RunFolder, step: int, held: Path | None, base: str | None) -> Subject:
    spec, model = run.spec(), run.checkpoint(step) / MODEL_FOLDER
    candidate = Candidate(name=f"{spec.name}, step {step:,}", folder=str(model), run_id=run.id, step=step)
    weights = Weights(folder=held / MODEL_FOLDER if held else model)
    subject = Subject(candidate, weights, run, [*dict.fromkeys([*_makers(root, lineage_at(run, spec, step)), run])])
    subject.has_lost_makers = _has_lost_makers(root, lineage_at(run, spec, spec.recipe.steps))
    _take_record(subject, run.path, find_base(spec.model, run.path, Path(base)) if base else None)
    if subject.base and spec.recipe.adapter and (start := spec.recipe.adapter.start):
        began = subject.base.weights
        began.base, began.folder = began.folder, run.base_model / ADAPTER_FOLDER
        subject.base.candidate = Candidate(name=_short_name(start.name), folder=str(began.folder), is_base=True)
    elif subject.base and not spec.model.revision and (parent := lineage_before(run, spec).of_base.parent):
        subject.base.candidate.name = in_words(parent)
    return subject


def _take_record(subject: Subject, place: Path, base: Path | None) -> None:
    weights = subject.weights
    recorded = subject.recorded = read_recorded(weights.folder)
    is_adapter, weights.recorded_in = (weights.folder / ADAPTER_FILE).exists(), weights.folder
    try:
        base = base or _base_of(recorded.base, place)
    except NoBaseError as error:
        if is_adapter:
            message = f"{subject.candidate.name} is an adapter, and cannot be used, since {error}"
            raise refusal("model.base", f"{message}, or give its folder here.") from None
        subject.no_base = str(error)
        return
    if is_adapter:
        weights.base, weights.quantize = base, recorded.quantize
    name = _short_name(recorded.base.name if recorded.base else str(base))
    # Quantized as under the adapter, so that the difference is the training's alone.
    own = Weights(folder=base, recorded_in=weights.folder, quantize=weights.quantize)
    subject.base = Subject(Candidate(name=name, folder=str(base), is_base=True), own)


def _base_of(source: ModelSource | None, place: Path) -> Path:
    """The hub's cache may hold a model's config without its weights."""
    if source and source.revision:
        with contextlib.suppress(NoBaseError):
            if any((found := find_base(source, place)).glob("*.safetensors")):
                return found
        with contextlib.suppress(Exception):  # Whatever kept it away, the next call says how to get it.
            return download_weights(source.name, source.revision)
    return find_base(source, place)


def _short_name(model: str) -> str:
    """Reports get published, so a path gives only its last part."""
    if not (folder := Path(model)).is_absolute():
        return model
    return folder.parent.name if folder.name == MODEL_FOLDER else folder.name


def _makers(root: Path, lineage: Lineage) -> list[RunFolder]:
    return [run for stage in lineage.stages if (run := _run_of(root, stage))]


def _has_lost_makers(root: Path, lineage: Lineage) -> bool:
    """An extension has the rows of the run that it extends."""
    stages = zip_longest(lineage.stages, lineage.stages[1:])
    return any(not (_run_of(root, stage) or (later and later.inherited_steps)) for stage, later in stages)


def _run_of(root: Path, stage: Stage) -> RunFolder | None:
    name = stage.run_id
    return RunFolder(root / name) if name and is_plain_name(name) and is_run(root / name) else None
