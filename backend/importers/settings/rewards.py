"""GRPO's rewards. A function of the user's is code, so it is only ever named in a note: never carried, never imported.

The rewards are the objective, so `grpo.rewards` is set either whole or not at all.
"""

import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from trainwright.backend.config.schema import GrpoConfig
from trainwright.backend.importers.draft import Draft, Entry
from trainwright.backend.importers.settings import model

OVERRIDABLE = (
    *("grpo.rewards", "grpo.reward_weights", "grpo.allow_none", "grpo.pattern", "grpo.target_length"),
    *("grpo.reward_model", "data.columns.completion"),
)
"""The keys with which a user answers the note on `grpo.rewards`."""

_IDENTIFIER = r"[^\W\d]\w*"
_MODEL = re.compile(r"[^:]*/[^:]*")
_THINKS_FIRST = r"(?s)\A<think>(?!.*<think>).*</think>"
# TRL's command line builds get_soft_overlong_punishment with these.
_UNPUNISHED, _WHOLLY_PUNISHED = 1024, 1280


@dataclass(frozen=True)
class _Reward:
    ours: str
    doubt: str | None = None
    """Why the user must choose it."""
    needs: tuple[str, ...] = ()
    """The overrides that go with it."""


def carry_rewards(section: Entry, draft: Draft, lists_models: bool = False) -> None:
    """`lists_models` is whether the tool takes a reward model among the functions."""
    scorer, functions, weights = (
        section[name] for name in ("reward_model_name_or_path", "reward_funcs", "reward_weights")
    )
    # TRL puts the model first, which is the order of the weights.
    found: list[_Reward | None] = [_reward_model(scorer, name, draft)] if (name := scorer.text()) else []
    for name in functions.names():
        is_model = lists_models and _MODEL.fullmatch(name)
        found.append(_reward_model(functions, name, draft) if is_model else _function(functions, name, draft))
    numbers = _weights(weights, len(found))
    rewards = [reward for reward in found if reward]
    numbers = [number for index, number in enumerate(numbers) if not found or found[index]]
    doubts = dict.fromkeys(reward.doubt for reward in rewards if reward.doubt)
    if "grpo.rewards" in draft.overrides:
        functions.drop("is replaced by your grpo.rewards.")
        if "grpo.reward_weights" in draft.overrides:
            weights.drop("is replaced by your grpo.reward_weights.")
        else:
            draft.lose(weights, f"is left out, since you chose the rewards. Give grpo.reward_weights={_list(numbers)}.")
    elif not doubts:
        draft.set("grpo.rewards", [reward.ours for reward in rewards] or None, scorer, functions)
        if rewards:
            draft.set("grpo.reward_weights", numbers or None, weights)
        else:
            weights.drop("has no rewards to weigh. Give them in grpo.rewards, and these in grpo.reward_weights.")
    else:
        overrides = [f"grpo.rewards={_list(reward.ours for reward in rewards)}"]
        overrides += [f"grpo.reward_weights={_list(numbers)}"] * bool(numbers)
        overrides += dict.fromkeys(need for reward in rewards for need in reward.needs)
        draft.lose(
            functions, f"is left for you to decide. {' '.join(doubts)} If you agree, add: {shlex.join(overrides)}"
        )
        weights.drop(f"goes with the rewards. The note on {functions.name} has the override.")


def _weights(entry: Entry, count: int) -> list[float]:
    items = (Entry(entry.file, name, entry.path) for name in entry.names())
    numbers = [number for item in items if (number := item.number()) is not None]
    if entry.given and count and len(numbers) != count:
        raise entry.wrong(f"one number for each reward, of which there are {count}")
    return numbers


def _list(items: Iterable[str | float]) -> str:
    texts = (str(item) if re.fullmatch(r"[\w./:+-]+", str(item)) else json.dumps(item) for item in items)
    return f"[{','.join(texts)}]"


def _reward_model(source: Entry, written: str, draft: Draft) -> _Reward:
    if draft.get("grpo.reward_model"):
        doubt = f"{written:.200} is a second reward model, and a run has one. Call it from a function of yours."
        return _Reward("FILE.py:FUNCTION", doubt)
    model.carry_model_name("grpo.reward_model", source, written, draft)
    return _Reward("reward_model")


def _function(source: Entry, written: str, draft: Draft) -> _Reward | None:
    """None for one that scores every sample the same."""
    name = written.removeprefix("trl.rewards.")
    if name == "think_format_reward":
        draft.set("grpo.pattern", _THINKS_FIRST, source)
        return _Reward("pattern")
    if written == "get_soft_overlong_punishment":
        return _overlong(source, draft)
    if name in ("accuracy_reward", "reasoning_accuracy_reward"):
        doubt = (
            f"{name} compares mathematical expressions. final_number is the nearest, but compares only the last "
            "number of each text, so it suits only answers that are plain numbers."
        )
        if name.startswith("reasoning"):
            doubt += " Nor does it require that the reasoning has ended."
        return _Reward("final_number", doubt, ("data.columns.completion=solution",))
    if not re.fullmatch(rf"{_IDENTIFIER}(\.{_IDENTIFIER})+", written) or name != written:
        doubt = f"{written:.200} has no counterpart. Put the file and name of a function like it in its place."
        return _Reward(f"FILE.py:{name if re.fullmatch(_IDENTIFIER, name) else 'FUNCTION'}", doubt)
    *modules, function = written.split(".")
    file = "/".join(modules) + ".py"
    doubt = (
        "A reward function is code that runs with your permissions, so it is never imported: read it first. If it can "
        "return None, also set grpo.allow_none."
    )
    return _Reward(f"{source.locate_file(file) or file}:{function}", doubt)


def _overlong(source: Entry, draft: Draft) -> _Reward | None:
    longest = draft.get("grpo.max_new_tokens") or GrpoConfig().max_new_tokens
    start = f"get_soft_overlong_punishment falls from 0 at {_UNPUNISHED:,} tokens to -1 at {_WHOLLY_PUNISHED:,}"
    if longest <= _UNPUNISHED:
        source.use()
        draft.note(source.name, f"{start}. No sample is longer than {longest:,}, so it was left out.")
        return None
    draft.set("grpo.target_length", _UNPUNISHED, source)
    effect = "The advantages are the same" if longest == _WHOLLY_PUNISHED else "So long samples are ranked differently"
    draft.note(source.name, f"{start}. It became length, which falls from 1 there to 0 at {longest:,}. {effect}.")
    return _Reward("length")
