"""The models of an evaluation: where their weights are, how they read rows, and what they were trained on."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainwright.backend.checkpoints.base.download import download_weights
from trainwright.backend.checkpoints.base.lineage import LINEAGE_FILE, Lineage, in_words, lineage_at, lineage_before
from trainwright.backend.checkpoints.base.location import NoBaseError, find_base
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, Recorded, read_recorded
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE, CONFIG_FILE
from trainwright.backend.checkpoints.verify.verification import locate
from trainwright.backend.config.schema import ModelConfig
from trainwright.backend.config.tasks import TASKS, Head
from trainwright.backend.errors import InputError, in_brief, refusal
from trainwright.backend.manager.evaluation.arguments import Target
from trainwright.backend.paths import is_plain_name
from trainwright.backend.preflight.models import locate_model
from trainwright.backend.scoring.messages import Weights
from trainwright.backend.store.evaluations import Candidate
from trainwright.backend.store.files import read_record
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.run_folder import RunFolder, is_run

_ADAPTER_CONFIG = "adapter_config.json"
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
        head = head_in(self.whole) or (
            "seq2seq_lm" if settings_in(self.whole).get("is_encoder_decoder") else "causal_lm"
        )
        return next(task.name for task in TASKS.values() if task.head == head)


def settings_in(folder: Path, name: str = CONFIG_FILE) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / name).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise refusal(str(folder / name), f"cannot be read ({in_brief(error)}). Verify the model.") from None


def labels_of(folder: Path) -> list[str]:
    """transformers leaves the names out of a config while they are its default ones."""
    named = settings_in(folder).get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    return [str(name) for _, name in sorted(named.items(), key=lambda item: int(item[0]))]


def head_in(folder: Path) -> Head | None:
    classes = settings_in(folder).get("architectures") or ()
    head = next((head for ending, head in _HEADS.items() if any(str(each).endswith(ending) for each in classes)), None)
    return "scorer" if head == "classifier" and len(labels_of(folder)) == 1 else head


def subject_of(root: Path, target: Target, key: str, held: Path | None = None) -> Subject:
    """`key` is named in a refusal. `held` stands in for a checkpoint, which its run may prune."""
    if target.step is not None:
        return _of_checkpoint(root, RunFolder(Path(target.name)), target.step, held)
    folder = locate(Path(target.name)).model if Path(target.name).is_absolute() else _from_hub(target.name, None, key)
    name = target.name if not Path(target.name).is_absolute() else _short_name(folder)
    subject = Subject(Candidate(name=name, folder=str(folder)), Weights(folder=folder))
    if (folder / OUTPUTS_FILE).exists():
        with contextlib.suppress(InputError):
            subject.makers = _makers(root, read_record(folder / LINEAGE_FILE, Lineage))
        _take_record(subject, folder, None)
    elif (folder / ADAPTER_FILE).exists():
        _take_adapter(subject, key)
    return subject


def _of_checkpoint(root: Path, run: RunFolder, step: int, held: Path | None) -> Subject:
    spec, model = run.spec(), run.checkpoint(step) / MODEL_FOLDER
    candidate = Candidate(name=f"{spec.name}, step {step:,}", folder=str(model), run_id=run.id, step=step)
    weights = Weights(folder=held / MODEL_FOLDER if held else model)
    subject = Subject(candidate, weights, run, [*dict.fromkeys([*_makers(root, lineage_at(run, spec, step)), run])])
    parent = lineage_before(run, spec).parent
    _take_record(subject, run.path, in_words(parent) if parent and not spec.model.revision else None)
    return subject


def _take_record(subject: Subject, place: Path, base_name: str | None) -> None:
    weights = subject.weights
    recorded = subject.recorded = read_recorded(weights.folder)
    is_adapter, weights.recorded_in = (weights.folder / ADAPTER_FILE).exists(), weights.folder
    try:
        base = _base_of(recorded.base, place)
    except NoBaseError as error:
        if is_adapter:
            raise refusal(subject.candidate.name, f"is an adapter, and cannot be used, since {error}.") from None
        subject.no_base = str(error)
        return
    if is_adapter:
        weights.base, weights.quantize = base, recorded.quantize
    assert recorded.base
    name = base_name or (recorded.base.name if recorded.base.revision else _short_name(Path(recorded.base.name)))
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


def _take_adapter(subject: Subject, key: str) -> None:
    settings = settings_in(subject.weights.folder, _ADAPTER_CONFIG)
    name = str(settings.get("base_model_name_or_path") or "")
    if settings.get("peft_type") != "LORA":
        raise refusal(key, f"{subject.candidate.name} is an adapter, but not LoRA. Merge it into its base first.")
    if name and (Path(name) / CONFIG_FILE).is_file():
        base, name = Path(name).absolute(), _short_name(Path(name))
    elif not name or Path(name).is_absolute():
        message = f"its base model, {name or 'which it does not name'}, is not on this machine."
        raise refusal(key, f"{message} Correct base_model_name_or_path in its {_ADAPTER_CONFIG}.")
    else:
        base = _from_hub(name, settings.get("revision"), key)
    subject.weights.base = base
    subject.base = Subject(Candidate(name=name, folder=str(base), is_base=True), Weights(folder=base))


def _from_hub(name: str, revision: str | None, key: str) -> Path:
    try:
        return download_weights(name, locate_model(ModelConfig(name=name, revision=revision)).revision)
    except InputError as error:
        raise refusal(key, error.problems[0].message) from None


def _short_name(folder: Path) -> str:
    """Reports get published, so a path gives only its last part."""
    return folder.parent.name if folder.name == MODEL_FOLDER else folder.name


def _makers(root: Path, lineage: Lineage) -> list[RunFolder]:
    named = (stage.run_id for stage in lineage.stages if stage.run_id and is_plain_name(stage.run_id))
    return [RunFolder(root / name) for name in named if is_run(root / name)]
