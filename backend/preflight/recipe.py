"""Resolving each `auto` that decides what is learned."""

import math
from fractions import Fraction

from trainwright.backend.config.loading import auto_rate
from trainwright.backend.config.schema import Auto, RunConfig
from trainwright.backend.config.tasks import is_custom_metric
from trainwright.backend.data.tokenize.encoding import Encoder
from trainwright.backend.errors import Problem, refusal
from trainwright.backend.preflight.lora.targets import adapter_size
from trainwright.backend.preflight.published import published_base
from trainwright.backend.scoring.custom import CustomFunction
from trainwright.backend.store.model_description import ModelDescription
from trainwright.backend.store.records import Adapter, DataSummary, Recipe
from trainwright.backend.units import number

EVALUATIONS = 5
_FAR_ABOVE_AUTO = 10
"""As a factor. The usual rates of LoRA and of full fine-tuning are this far apart."""
_FAR_BELOW_AUTO = 25
"""Other trainers' own recipes for LoRA go down to a twentieth."""


def resolve_max_length(config: RunConfig, model: ModelDescription) -> int:
    """For a task that samples, that of a prompt, which must leave room for the longest sample."""
    asked, limit = config.data.max_length, model.max_positions or math.inf
    if sampling := config.sampling:
        key, new = f"{config.task_spec.section}.max_new_tokens", sampling.max_new_tokens
        if new + (2 if asked == "auto" else asked) > limit:
            prompt = "a prompt" if asked == "auto" else f"a prompt of data.max_length, {asked:,} tokens,"
            raise refusal(key, f"{new:,} leaves no room for {prompt} in the model's {limit:,} positions. Lower it.")
        limit -= new
    if asked == "auto":
        return int(min(2048 if config.task_spec.uses_chat_template else 1024, limit))
    if asked > limit:
        raise refusal("data.max_length", f"{asked:,} is past the model's {limit:,} positions. Use {limit} or less.")
    return asked


def held_out_count(config: RunConfig, rows: int) -> int:
    share = config.data.eval_fraction
    if share == "auto":
        return min(500, rows // 20)
    return max(1, round(rows * share)) if share else 0


def warmup_steps(asked: Auto | float, steps: int) -> int:
    if asked == "auto":
        return steps * 3 // 100
    return int(asked) if asked >= 1 else math.ceil(Fraction(str(asked)) * steps)


def rate_warnings(config: RunConfig) -> list[Problem]:
    """`auto` is a rate for AdamW, and says nothing of what suits SGD."""
    rate, (auto, method) = config.train.learning_rate, auto_rate(config)
    if rate == "auto" or (rate and config.train.optimizer == "sgd"):
        return []
    usual = f"auto, which is {number(auto)} for {method} on this task"
    if not rate:
        message = "0 will learn nothing. Try auto."
    elif round(rate / auto, 6) >= _FAR_ABOVE_AUTO:
        outcome = "will most likely diverge" if rate > 0.05 else "may diverge, or undo what the model knows"
        message = f"{number(rate)} is {rate / auto:,.0f} times {usual}. The run {outcome}. Try auto."
    elif round(auto / rate, 6) >= _FAR_BELOW_AUTO:
        message = f"{number(rate)} is 1/{auto / rate:,.0f} of {usual}. The run may learn very little. Try auto."
    else:
        return []
    return [Problem("train.learning_rate", message, ("train.learning_rate=auto",))]


def peak_rate(config: RunConfig) -> float:
    return auto_rate(config)[0] if config.train.learning_rate == "auto" else config.train.learning_rate


def total_steps(config: RunConfig, per_epoch: int) -> int:
    return config.train.steps or math.ceil(Fraction(str(config.train.epochs or 1)) * per_epoch)


def asked_saves(config: RunConfig, per_epoch: int) -> list[int]:
    saving = config.checkpoint
    return [every for every in (saving.every_steps, (saving.every_epochs or 0) * per_epoch) if every]


def intervals(config: RunConfig, steps: int, per_epoch: int) -> tuple[int, list[int]]:
    """In steps: that of the evaluations, and those of the checkpoints, before `pacing` thins any."""
    asked, eval_every = asked_saves(config, per_epoch), config.eval.every_steps
    if eval_every == "auto":
        eval_every = min(asked, default=math.ceil(steps / EVALUATIONS))
    return eval_every, asked or [eval_every]


def metric_function(config: RunConfig) -> CustomFunction | None:
    """The user's own, if `eval.metric` names one. It is refused if its file has no such function."""
    return CustomFunction(config.eval.metric, "eval.metric") if is_custom_metric(config.eval.metric) else None


def best_by(config: RunConfig, data: DataSummary) -> str:
    if function := metric_function(config):
        return function.spec.name
    asked = config.eval.metric
    return config.task_spec.given(data.multi_label).best_by.name if asked == "auto" else asked


def resolve_recipe(
    config: RunConfig, model: ModelDescription, adapter: Adapter | None, encoder: Encoder, data: DataSummary
) -> Recipe:
    train = config.train
    per_epoch = math.ceil((data.packs or data.train_rows) / train.batch_size)
    steps = total_steps(config, per_epoch)
    eval_every, save_every = intervals(config, steps, per_epoch)
    for_labels = (len(data.labels) or 1) * model.parameters_per_label
    frozen = [name for name in model.towers if not (config.model.train_vision and name in model.vision_towers)]
    trainable = model.parameters + for_labels - sum(model.towers[name] for name in frozen)
    if adapter:
        trainable = adapter_size(adapter, model) + adapter.saved_parameters
        trainable += model.head_parameters + for_labels if adapter.new_modules else 0
        trainable += model.embedding_parameters if adapter.embeddings else 0
    function = metric_function(config)
    return Recipe(
        steps=steps,
        steps_per_epoch=per_epoch,
        learning_rate=peak_rate(config),
        warmup_steps=warmup_steps(train.warmup_steps, steps),
        max_length=encoder.limit(data.most_image_tokens),
        eval_every_steps=eval_every,
        metric=best_by(config, data),
        metric_sha256=function.sha256 if function else None,
        save_every_steps=save_every,
        adapter=adapter,
        trainable_parameters=trainable,
        chat_template=encoder.chat.template if encoder.chat else None,
        stop_token_id=encoder.stop_token_id,
        auto_class=model.auto_class,
        frozen=frozen,
        stock_dropout=False,
        published=published_base(config, model),
    )
