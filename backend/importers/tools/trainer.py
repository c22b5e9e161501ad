"""What all three training tools share: the arguments of transformers' Trainer, and the choice of an objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainwright.backend.config.tasks import TEXT_METRICS
from trainwright.backend.importers.draft import Draft, Entry
from trainwright.backend.importers.leftovers import note_changes
from trainwright.backend.importers.settings.batch import ACCUMULATION, PER_DEVICE
from trainwright.backend.importers.settings.fsdp import carry_trainer_fsdp
from trainwright.backend.importers.tools import deepspeed

_METRICS = {
    **{name: name for name in ("loss", "reward", "exact_match", "chrf")},
    **dict.fromkeys(("rougel", "rouge-l"), "rouge_l"),
}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_ADAMW = ("adamw", "adamw_hf", "adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit")
_OUR_WARMUP_SHARE = 0.03
_USUAL_BETA = 0.1


@dataclass(frozen=True)
class Dialect:
    """A tool's names and defaults, where they may differ from the Trainer's."""

    per_device_key: str = "per_device_train_batch_size"
    epochs_key: str = "num_train_epochs"
    schedule_key: str = "lr_scheduler_type"
    optimizer_key: str = "optim"
    per_device: int = 8
    epochs: int = 3
    learning_rate: float | None = 5e-5
    schedule: str = "linear"
    warms_up_unasked: bool = False
    round_warmup: Callable[[float], int] = math.ceil


def lose_method(entry: Entry, draft: Draft) -> None:
    """A method that we lack leaves `task` unset, so that nothing else trains in its place."""
    draft.lose(entry, f"{entry.shown} belongs to a method that Trainwright lacks, so task is left for you to choose.")


def carry_beta(entry: Entry, draft: Draft) -> None:
    if draft.get("task") in ("dpo", "orpo", "kto"):
        draft.set("preference.beta", entry.number(), entry, default=_USUAL_BETA)
    else:
        entry.drop("applies only to dpo, orpo, kto and grpo.")


def carry_trainer(root: Entry, draft: Draft, dialect: Dialect) -> None:
    draft.set("name", root["run_name"].text(), root["run_name"])
    seed = root["seed"].whole()
    draft.set("seed", 42 if seed is None else seed, root["seed"])
    _length(root, draft, dialect)
    _optimizer(root, draft, dialect)
    _schedule(root, draft, dialect)
    _intervals(root, draft)
    _compute(root, draft)
    note_changes(root, draft)


def _length(root: Entry, draft: Draft, dialect: Dialect) -> None:
    steps, epochs, per_device = root["max_steps"], root[dialect.epochs_key], root[dialect.per_device_key]
    if (steps.whole(-1) or 0) > 0:
        draft.set("train.steps", steps.whole(), steps)
        epochs.drop("is overruled by max_steps.")
    else:
        steps.use()
        draft.set("train.epochs", epochs.number(), epochs, default=dialect.epochs)
    draft.set(PER_DEVICE, per_device.whole(1), per_device, default=dialect.per_device)
    draft.set(ACCUMULATION, root["gradient_accumulation_steps"].whole(1), root["gradient_accumulation_steps"])


def _optimizer(root: Entry, draft: Draft, dialect: Dialect) -> None:
    for name in ("learning_rate", "weight_decay", "max_grad_norm"):
        draft.set(f"train.{name}", root[name].number(), root[name])
    draft.default("train.learning_rate", dialect.learning_rate)
    first, second = root["adam_beta1"], root["adam_beta2"]
    if first.given or second.given:
        betas = [usual if beta.number() is None else beta.number() for beta, usual in ((first, 0.9), (second, 0.999))]
        draft.set("train.betas", betas, first, second)
    optimizer = root[dialect.optimizer_key]
    word = optimizer.word()
    if word in _ADAMW or word == "sgd":
        draft.set("train.optimizer", "sgd" if word == "sgd" else "adamw", optimizer)
    elif "adamw" in word and word.endswith("8bit") and not word.startswith("galore"):
        draft.set("train.optimizer", "adamw_8bit", optimizer)
    else:
        draft.lose(optimizer, f"{optimizer.shown} has no counterpart, so AdamW is used. Check train.learning_rate.")


def _schedule(root: Entry, draft: Draft, dialect: Dialect) -> None:
    schedule, steps, ratio = root[dialect.schedule_key], root["warmup_steps"], root["warmup_ratio"]
    word = schedule.word() if schedule.given else dialect.schedule
    if word in _SCHEDULES:
        draft.set("train.schedule", _SCHEDULES[word], schedule)
    else:
        draft.lose(schedule, f"{schedule.shown} has no counterpart, so cosine is used. Choose train.schedule.")
    total = draft.get("train.steps")
    if word == "constant":
        draft.default("train.warmup_steps", 0, schedule)
        for entry in (steps, ratio):
            entry.drop("had no effect: the Trainer's constant schedule never warms up.")
    elif (steps.number() or 0) >= 1:
        draft.set("train.warmup_steps", steps.whole(), steps)
        ratio.drop("is overruled by warmup_steps.")
    elif share := steps.number() or ratio.number():
        # Since transformers 5, a warmup_steps below 1 is a ratio.
        source = steps if steps.number() else ratio
        draft.set("train.warmup_steps", dialect.round_warmup(share * total) if total else share, source)
    elif dialect.warms_up_unasked:
        draft.default("train.warmup_steps", min(int(_OUR_WARMUP_SHARE * total), 100) if total else "auto")
        for entry in (steps, ratio):
            entry.drop("had no effect: Axolotl reads 0 as unset, and warms up over 3% of the run.")
    else:
        draft.set("train.warmup_steps", 0, steps, ratio)


def _intervals(root: Entry, draft: Draft) -> None:
    _interval("eval.every_steps", root.first("eval_strategy", "evaluation_strategy"), root["eval_steps"], draft)
    _interval("checkpoint.every_steps", root["save_strategy"], root["save_steps"], draft)
    if root["save_strategy"].word() == "epoch":
        draft.set("checkpoint.every_epochs", 1, root["save_strategy"])
    draft.set("checkpoint.keep", root["save_total_limit"].whole(-1) or None, root["save_total_limit"])
    root["do_eval"].drop("is not needed: a run is evaluated whenever it has validation rows.")
    metric = _METRICS.get(root["metric_for_best_model"].word().removeprefix("eval_"))
    task = draft.task_spec
    if metric in task.score_names or (metric in TEXT_METRICS and task.takes_text_metrics):
        draft.set("eval.metric", metric, root["metric_for_best_model"])
    patience = root.first("early_stopping_patience", "early_stopping_steps")
    draft.set("eval.patience", patience.whole() or None, patience)


def _interval(key: str, strategy: Entry, steps: Entry, draft: Draft) -> None:
    count, total = steps.number() or 0, draft.get("train.steps")
    if strategy.given and strategy.word() != "steps":
        steps.drop(f"is unused unless {strategy.name} is steps.")
    elif count >= 1:
        draft.set(key, steps.whole(), steps, strategy)
    elif count > 0 and total:
        draft.set(key, math.ceil(count * total), steps, strategy)
    else:
        steps.drop(f"gives no number of steps. Set {key}.")
    if not strategy.used and (key, strategy.word()) != ("checkpoint.every_steps", "epoch"):
        strategy.drop(f"gives no number of steps, so our default interval applies. Set {key} for another.")


def _compute(root: Entry, draft: Draft) -> None:
    bf16, fp16 = root.first("bf16", "bfloat16"), root.first("fp16", "float16")
    if bf16.word() == "full" or bf16.switch():
        draft.set("compute.precision", "bf16", bf16, *([] if fp16.switch() else [fp16]))
    elif fp16.switch():
        draft.set("compute.precision", "fp16", fp16, bf16)
    elif "auto" in (bf16.word(), fp16.word()):
        draft.default("compute.precision", "auto", bf16, fp16)
    elif bf16.given:
        draft.set("compute.precision", "fp32", bf16, fp16)
    _activations(root, draft)
    draft.set("compute.compile", root["torch_compile"].switch(), root["torch_compile"])
    carry_trainer_fsdp(root, draft)
    deepspeed.follow(root["deepspeed"], draft)


def _activations(root: Entry, draft: Draft) -> None:
    checkpointing = root.first("gradient_checkpointing", "use_gradient_checkpointing")
    # Axolotl and Unsloth also take names of ways to offload what is kept, all of which checkpoint.
    is_named = checkpointing.word().startswith(("offload", "unsloth"))
    if is_named or checkpointing.switch():
        draft.set("compute.activation_checkpointing", True, checkpointing)
    elif checkpointing.switch() is False:
        draft.default("compute.activation_checkpointing", False, checkpointing)
    for entry in (*[checkpointing] * is_named, root["activation_offloading"], root["use_unsloth_gc"]):
        if entry is checkpointing or entry.word() in ("legacy", "disk", "hidden_states") or entry.switch():
            draft.set("compute.activation_offloading", True, entry)
            draft.set("compute.activation_checkpointing", True, entry)
            if "disk" in entry.word():
                draft.note(entry.name, "offloading goes to main memory here, never to disk. Check that the run fits.")
            elif not (is_named or checkpointing.switch()):
                draft.note(entry.name, "only the inputs of checkpointed blocks are offloaded here, so that is on too.")
        elif entry.switch() is False:
            draft.default("compute.activation_offloading", False, entry)
    if (tiled := root["tiled_mlp"]).switch():
        draft.set("compute.tiled_mlp", True, tiled)
    elif tiled.switch() is False:
        draft.default("compute.tiled_mlp", False, tiled)
