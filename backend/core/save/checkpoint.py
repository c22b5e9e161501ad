"""Writing a checkpoint's files under a hidden name, and counting their values. Every rank writes its share."""

import contextlib
import copy
import json
import math
import shutil
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from pydantic import ConfigDict
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from trainwright.backend.checkpoints.base.adapter import LABELS_FILE
from trainwright.backend.checkpoints.base.agreement import TEMPLATE_FILE, agree_on_template, agree_with_tokenizer
from trainwright.backend.checkpoints.card import write_card
from trainwright.backend.checkpoints.manifest import (
    MANIFEST_FILE,
    MODEL_FOLDER,
    STATE_FOLDER,
    FileEntry,
    LiveModel,
    Manifest,
    TrainerState,
    file_entry,
)
from trainwright.backend.checkpoints.outputs import Loading, write_recorded
from trainwright.backend.checkpoints.tensors import stored_tensors
from trainwright.backend.checkpoints.verify.model_files import INDEX_FILE
from trainwright.backend.checkpoints.verify.stopping import stop_config_on, stop_tokenizer_on
from trainwright.backend.core.save.files import WrittenFiles, write_safetensors
from trainwright.backend.core.save.inheritance import Inheritance
from trainwright.backend.core.save.reference_outputs import read_tokenizer, record_outputs
from trainwright.backend.core.save.staging import obstacle_to_staging
from trainwright.backend.core.save.weights import Contents, weights_of
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks import task_class
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.events import StepMetrics
from trainwright.backend.store.files import Versioned, sync, write_record
from trainwright.backend.store.model_description import TOKENIZER_FOLDER
from trainwright.backend.store.run_folder import RunFolder


class Share(Versioned):
    """What one rank has written."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    files: dict[str, FileEntry] = {}
    """By path inside the checkpoint."""
    shapes: dict[str, dict[str, list[int]]] = {}
    """Of the tensors in each file of weights, as read back from it."""
    values: int = 0
    """How many of the model's own those files hold."""
    state_receipt: bytes = b""


class PendingCheckpoint:
    """Every rank must make one together. From then on it needs nothing of the live model, the device or the group.

    If it is staged, it holds a copy of this rank's tensors. If not, they are written, as far as the kernel's cache.
    """

    def __init__(
        self,
        run: RunFolder,
        strategy: Strategy,
        network: PreTrainedModel,
        progress: TrainerState,
        scores: dict[str, float | None],
    ) -> None:
        group, tokenizer = strategy.group, run.base_model / TOKENIZER_FOLDER
        self.run, self.rank, self.ranks, self._spec = run, group.rank, group.size, strategy.spec
        self._progress, self._scores = progress.model_copy(), scores
        # A name that is never used again, since another node's view of a shared disk can lag.
        self.folder = run.drafts / f"{run.state().attempt}-{progress.step}"
        self._model = self.folder / MODEL_FOLDER

        weights = weights_of(run, strategy, network)
        self._values, self._inheritance = weights.values, weights.inheritance
        loading = _loading(run, strategy, network, self._inheritance)
        self._recorded = record_outputs(strategy, network, tokenizer, loading)
        if group.rank == 0:
            self._model.mkdir(parents=True, exist_ok=True)
            _write_configs(self._model, strategy, network)
            self._live = _live_model(run, strategy, network, progress.step, self._inheritance)

        self._state = strategy.plan_state(self.folder / STATE_FOLDER)
        self.obstacle = obstacle_to_staging(self._spec, group, weights.staged_bytes() + self._state.nbytes)
        self.is_staged = self.obstacle is None
        # While training waits, hashing would only keep it waiting longer.
        self._files, self._share = WrittenFiles(hashed_as_written=self.is_staged), Share()
        self._unwritten: deque[Callable[[], None]] = deque()
        write = self._unwritten.append if self.is_staged else lambda work: work()
        weights.gather(self.is_staged, lambda name, contents: write(partial(self._write_weights, name, contents)))
        if self.is_staged:
            self._state.stage()
        write(self._write_state)
        group.wait_for_all()

    def write_share(self) -> Share:
        """Whatever this rank has left to write. Its files are then on the disk."""
        while self._unwritten:
            self._unwritten.popleft()()  # Which frees that part of the copy.
        self._share.files = {self._inside(path): entry for path, entry in self._files.synced().items()}
        return self._share

    def assemble(self, shares: list[Share]) -> None:
        """For rank 0, with every rank's share. The folder then lacks only its name."""
        by_file = {name: shapes for share in shares for name, shapes in share.shapes.items()}
        _require_every_value(sum(share.values for share in shares), self._values, by_file)
        files = {name: entry for share in shares for name, entry in share.files.items()}
        if len(by_file) > 1:
            total = sum(files[f"{MODEL_FOLDER}/{name}"].size for name in by_file)
            homes = {tensor: name for name in sorted(by_file) for tensor in by_file[name]}
            index = {"metadata": {"total_size": total}, "weight_map": homes}
            (self._model / INDEX_FILE).write_text(json.dumps(index, indent=2))
        self._write_side_files()
        self._state.finish([share.state_receipt for share in shares])
        for path in filter(Path.is_file, self.folder.rglob("*")):
            if self._inside(path) not in files:
                sync(path)
                files[self._inside(path)] = file_entry(path)

        tensors = {tensor: shape for name in sorted(by_file) for tensor, shape in by_file[name].items()}
        self._live.renamed = [] if self._spec.recipe.adapter else sorted(self._inheritance.places.keys() - tensors)
        manifest = Manifest(
            created_at=time.time(),
            progress=self._progress,
            scores=self._scores,
            files=files,
            tensors=tensors,
            live=self._live,
        )
        write_record(self.folder / MANIFEST_FILE, manifest)
        for folder in (*filter(Path.is_dir, self.folder.rglob("*")), self.folder):
            sync(folder)

    def _inside(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _write_weights(self, name: str, complete: Callable[[], Contents]) -> None:
        contents = complete()
        with self._files.create(self._model / name) as file:
            write_safetensors(file, dict(sorted((contents.own | contents.added).items())))
        shapes = {key: tensor.shape for key, tensor in stored_tensors(self._model / name).items()}
        self._share.shapes[name] = shapes
        self._share.values += sum(math.prod(shape) for key, shape in shapes.items() if key not in contents.added)

    def _write_state(self) -> None:
        self._share.state_receipt = self._state.write(self._files.create)

    def _write_side_files(self) -> None:
        def copy_unless_written(source: str, target: str) -> None:
            if not Path(target).exists():
                shutil.copyfile(source, target)

        model, source = self._model, self.run.base_model / TOKENIZER_FOLDER
        shutil.copytree(source, model, copy_function=copy_unless_written, dirs_exist_ok=True)
        if (stop := self._live.stop_token_id) is not None:
            stop_tokenizer_on(model, read_tokenizer(source).id_to_token(stop))
            stop_config_on(model, stop)
        agree_with_tokenizer(model)
        if self._spec.recipe.chat_template:
            agree_on_template(model)
        write_recorded(model, self._recorded)
        write_card(model, self.run, self._spec, self._progress, self._scores)


def _write_configs(folder: Path, strategy: Strategy, network: PreTrainedModel) -> None:
    recipe = strategy.spec.recipe
    if recipe.chat_template:
        (folder / TEMPLATE_FILE).write_text(recipe.chat_template, encoding="utf-8")
    if network.can_generate():
        network.generation_config.save_pretrained(folder)
    if recipe.adapter:
        adapter: Any = copy.deepcopy(strategy.model.active_peft_config)
        adapter.inference_mode = True
        adapter.target_modules = recipe.adapter.targets  # peft shortens a long list, and may then read more into it.
        adapter.save_pretrained(folder)
        if strategy.spec.data.labels:  # An adapter's folder cannot have a config.json, where they would otherwise be.
            (folder / LABELS_FILE).write_text(json.dumps(strategy.spec.data.labels, indent=2))
        return
    config: Any = copy.deepcopy(network.config)
    config.architectures, config.dtype = [type(network).__name__], "float32"
    if (tied := _is_tied(network)) is not None:
        config.tie_word_embeddings = tied  # Or loading would overwrite one with the other, or make up a head.
    config.save_pretrained(folder)
    if network.is_remote_code():
        custom_object_save(network, folder, config=config)


def _stop_token(strategy: Strategy, network: PreTrainedModel) -> int | None:
    return strategy.spec.recipe.stop_token_id if network.can_generate() else None


def _is_tied(network: Any) -> bool | None:
    head = network.get_output_embeddings()
    return None if head is None else head.weight is network.get_input_embeddings().weight


def _embedding_rows(network: Any) -> int:
    weight = network.get_input_embeddings().weight
    return int(getattr(weight, "ds_shape", weight.shape)[0])


def _loading(run: RunFolder, strategy: Strategy, network: PreTrainedModel, inheritance: Inheritance) -> Loading:
    adapter, config = strategy.spec.recipe.adapter, cast(Any, network.config)
    return Loading(
        auto_class=task_class(strategy.spec.config.task_spec).auto_class_in(strategy.spec).__name__,
        generates=network.can_generate(),
        grown_rows=_embedding_rows(network) if hasattr(network, "embeddings_were_added") else None,
        labels=list(config.id2label.values()) if adapter and adapter.new_modules else [],
        new_modules=adapter.new_modules if adapter else [],
        unquantized=adapter.unquantized if adapter else [],
        pad_token_id=getattr(config.get_text_config(), "pad_token_id", None),
        problem_type=getattr(config, "problem_type", None) if strategy.spec.config.task_spec.has_new_head else None,
        published=strategy.spec.recipe.published,
        takes_pairs="text_pair" in strategy.spec.data.columns,
        base_class=inheritance.base_class,
        unused=inheritance.unused,
        trained_on_images=bool(strategy.spec.data.rows_with_images),
        has_processor=bool(inheritance.base_class)
        and any((run.base_model / TOKENIZER_FOLDER).glob("*processor_config.json")),
    )


def _live_model(
    run: RunFolder, strategy: Strategy, network: PreTrainedModel, step: int, inheritance: Inheritance
) -> LiveModel:
    spec = strategy.spec
    return LiveModel(
        embedding_rows=_embedding_rows(network),
        tied=_is_tied(network),
        stop_token_id=_stop_token(strategy, network),
        updated=_was_updated(run, step),
        base=None if spec.config.model.from_scratch else spec.model,
        began_at=spec.created_at,
        keeps_base=inheritance.is_whole,
        may_be_infinite=inheritance.may_be_infinite,
    )


def _was_updated(run: RunFolder, step: int) -> bool:
    """The answer nearly always lies in the first few events, so the rest are not read."""
    with run.events_file.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # Another kind of event, or half a line.
                event = StepMetrics.model_validate_json(line)
                if event.step <= step and event.updated and event.learning_rate and event.grad_norm:
                    return True
    return False


def _require_every_value(found: int, expected: int, by_file: dict[str, dict[str, list[int]]]) -> None:
    homes = Counter(name for shapes in by_file.values() for name in shapes)
    if twice := [name for name, count in homes.items() if count > 1]:
        fault = f"{twice[0]} in more than one file"
    elif found != expected:
        fault = f"{found:,} values where the model has {expected:,}"
    else:
        return
    raise TrainwrightError(
        f"The save held {fault}, so it was not published. Earlier checkpoints are whole. Please report this, with the "
        "model's name."
    )
