"""What a run's checkpoints tell of it when its `run.json` is lost: enough to hand them out, but not to train."""

import contextlib
import json
import os

from trainwright.backend.checkpoints.manifest import MODEL_FOLDER, read_manifest
from trainwright.backend.checkpoints.outputs import Recorded, read_recorded
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.errors import InputError
from trainwright.backend.store.files import DamagedRecordError
from trainwright.backend.store.model_description import ModelSource, read_description
from trainwright.backend.store.records import Adapter, Compute, DataSummary, Estimate, Recipe, RunSpec
from trainwright.backend.store.run_folder import RunFolder

_UNKNOWN = "unknown"


class StandInSpec(RunSpec):
    """Only its model, task, labels, precision and adapter are the run's. Never show, store or train on the rest."""

    cause: str
    """What is wrong with `run.json`."""


def spec_or_stand_in(run: RunFolder) -> RunSpec:
    try:
        return run.spec()
    except DamagedRecordError as error:
        if not run.path.is_dir():  # It has just been removed.
            raise
        return _stand_in(run, error.cause)


def _stand_in(run: RunFolder, cause: str) -> StandInSpec:
    steps, began, parameters = run.checkpoint_steps(), run.path.stat().st_mtime, 0
    recorded: Recorded | None = None
    base = adapter = None
    for checkpoint in map(run.checkpoint, steps):
        with contextlib.suppress(InputError):
            live = read_manifest(checkpoint).live
            began, base = min(began, live.began_at), live.base
        with contextlib.suppress(InputError):
            recorded = read_recorded(checkpoint / MODEL_FOLDER)
        if os.path.isfile(file := checkpoint / MODEL_FOLDER / ADAPTER_FILE):
            adapter = adapter or _adapter(0, 0)
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                settings = json.loads(file.read_bytes())
                adapter = _adapter(settings["r"], settings["lora_alpha"])
    with contextlib.suppress(InputError):
        parameters = read_description(run.base_model).parameters
    base = base or ModelSource(name=_UNKNOWN, revision=None)
    model = {"name": base.name, "quantize": recorded.quantize if recorded else "none"}
    task = recorded.task if recorded else "sft"
    config = RunConfig.model_validate({"task": task, "model": model, "data": {"train": [_UNKNOWN]}})
    counts = ("rows_read", "rows_skipped", "rows_cut", "rows_dropped", "train_rows", "eval_rows", "train_tokens")
    data = dict.fromkeys((*counts, "target_tokens", "longest_row"), 0) | {"shape": _UNKNOWN, "columns": {}}
    files: dict[str, object] = {"train_files": [], "eval_files": [], "skipped": []}
    is_multi_label = recorded is not None and recorded.loading.problem_type == "multi_label_classification"
    last = max(steps, default=1)
    return StandInSpec(
        cause=cause,
        name=run.new_name() or run.id,
        created_at=began,
        config=config,
        model=base,
        data=DataSummary.model_validate(data | files | {"labels": recorded.loading.labels if recorded else []}),
        recipe=Recipe(
            steps=last,
            steps_per_epoch=last,
            learning_rate=0,
            warmup_steps=0,
            max_length=0,
            eval_every_steps=last,
            metric=config.task_spec.given(is_multi_label).best_by.name,
            save_every_steps=[],
            adapter=adapter,
            trainable_parameters=0,
            chat_template=None,
            stop_token_id=None,
        ),
        compute=Compute(
            device="cpu",
            gpus=[],
            nodes=1,
            processes=1,
            threads=1,
            strategy="ddp",
            precision=recorded.precision if recorded else "fp32",
            activation_checkpointing=False,
            compile=False,
            micro_batch_tokens=0,
            reasons={},
        ),
        estimate=Estimate(
            peak_bytes=0, available_bytes=None, parts={}, checkpoint_bytes=0, disk_bytes=0, parameters=parameters
        ),
    )


def _adapter(rank: int, alpha: float) -> Adapter:
    return Adapter(
        rank=rank, alpha=alpha, dropout=0, targets=[], new_modules=[], embeddings=False, dora=False, rslora=False
    )
