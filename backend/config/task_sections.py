"""Conflicts among the `grpo` and `distill` keys, and between them and the rest of a config."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from trainwright.backend.config.schema import DistillConfig, GrpoConfig, RunConfig
from trainwright.backend.config.tasks import BUILT_IN_REWARDS, CUSTOM_METRIC, reward_name
from trainwright.backend.errors import Problem
from trainwright.backend.units import counted, listed

REWARD_KEYS = {"pattern": "pattern", "length": "target_length", "reward_model": "reward_model"}
"""The key of `grpo` that each of these rewards needs."""


def section_conflicts(config: RunConfig, refused: Collection[str]) -> Iterator[Problem]:
    """A key that is `refused` has lost its value, so nothing is concluded from its absence."""
    own = config.task_spec.section
    for name, given in (("grpo", config.grpo), ("distill", config.distill)):
        if name != own and "task" not in refused and (changed := given.model_dump(exclude_defaults=True)):
            yield Problem(f"{name}.{next(iter(changed))}", f"would be ignored by {config.task}. Remove it.")
    found = _of_grpo(config) if own == "grpo" else _of_distill(config.distill) if own else ()
    if "grpo.rewards" not in refused:
        yield from (problem for problem in found if problem.key not in refused)
    if config.sampling and config.lora and config.lora.dropout:
        message = "would be ignored: a model that learns from its own samples trains without dropout. Set it to 0."
        yield Problem("lora.dropout", message, ("lora.dropout=0",))


def _of_grpo(config: RunConfig) -> Iterator[Problem]:
    grpo = config.grpo
    if not grpo.rewards:
        choices = listed([*BUILT_IN_REWARDS, CUSTOM_METRIC], "or")
        yield Problem("grpo.rewards", f"is missing. Name one or more of {choices}.")
        return
    for name, count in Counter(map(reward_name, grpo.rewards)).items():
        if count > 1:
            yield Problem("grpo.rewards", f"has {name} twice. Keep one, and give it a weight in grpo.reward_weights.")
    if grpo.reward_weights is not None and len(grpo.reward_weights) != len(grpo.rewards):
        counts = f"{counted(len(grpo.reward_weights), 'weight')} for {counted(len(grpo.rewards), 'reward')}"
        yield Problem("grpo.reward_weights", f"has {counts}. Give one for each.", ("grpo.reward_weights=null",))
    elif not any(grpo.weights):
        yield Problem("grpo.reward_weights", "are all 0, so nothing would be learned.", ("grpo.reward_weights=null",))
    yield from _of_reward_settings(grpo)
    if grpo.top_k == 1:
        message = "of 1 makes all samples of a group the same, so nothing would be learned. Raise or remove it."
        yield Problem("grpo.top_k", message, ("grpo.top_k=null",))
    if grpo.beta and config.model.from_scratch:
        yield Problem("grpo.beta", "would hold the model near its random weights. Set it to 0.", ("grpo.beta=0",))


def _of_reward_settings(grpo: GrpoConfig) -> Iterator[Problem]:
    for reward, name in REWARD_KEYS.items():
        is_set = getattr(grpo, name) is not None
        if reward in grpo.rewards and not is_set:
            yield Problem(f"grpo.{name}", f"is missing, and the {reward} reward needs it. Set it.")
        elif is_set and reward not in grpo.rewards:
            message = f"would be ignored. Add {reward} to grpo.rewards, or remove it."
            yield Problem(f"grpo.{name}", message, (f"grpo.{name}=null",))
    try:
        re.compile(grpo.pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        yield Problem("grpo.pattern", f"is not a regular expression ({error}). Mend it.")
    if grpo.target_length and grpo.target_length >= grpo.max_new_tokens:
        message = f"would give every answer the same reward. Set it below grpo.max_new_tokens, {grpo.max_new_tokens:,}."
        yield Problem("grpo.target_length", message)


def _of_distill(distill: DistillConfig) -> Iterator[Problem]:
    if not distill.teacher:
        yield Problem("distill.teacher", "is missing. Give a hub id, a model folder, or a run or checkpoint.")
    if not distill.on_policy and distill.max_new_tokens != (usual := DistillConfig().max_new_tokens):
        message = "would be ignored, since nothing is sampled. Set distill.on_policy, or remove it."
        yield Problem("distill.max_new_tokens", message, (f"distill.max_new_tokens={usual}",))
