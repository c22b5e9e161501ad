"""A user's reward functions, as far as their text tells, and a run's copies of them."""

import ast
from contextlib import suppress
from pathlib import Path

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.config.tasks import is_custom_metric, reward_name
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.paths import shown_path
from trainwright.backend.scoring.user_code import UserCode
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder

KEY = "grpo.rewards"
GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
"""What TRL passes beside the rows' fields."""


class RewardFunction(UserCode):
    role, parameters = "reward", "completions, **kwargs"

    def __init__(self, name: str) -> None:
        super().__init__(name, KEY)
        if self.definition and self.definition.args.posonlyargs:
            place = f"{shown_path(self.file)} line {self.definition.lineno}"
            raise refusal(KEY, f"{place} must take its arguments by name, as {self.form} does.")

    @property
    def needed_fields(self) -> list[str]:
        """Its parameters without a default that only the rows can fill. A decorator may fill any."""
        if not self.definition or self.definition.decorator_list:
            return []
        given = self.definition.args
        needed = given.args[: len(given.args) - len(given.defaults)]
        needed += [each for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not default]
        return [each.arg for each in needed if each.arg not in GIVEN]

    @property
    def named_fields(self) -> set[str]:
        """All that it might read: the parameters and the whole strings of its files."""
        nodes = [node for file in self.files().values() for node in ast.walk(self.parsed(file))]
        strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        return strings | {node.arg for node in nodes if isinstance(node, ast.arg)}


def reward_functions(config: RunConfig) -> dict[str, RewardFunction]:
    """By name. One whose file has no such function is refused."""
    found = {reward_name(each): RewardFunction(each) for each in config.grpo.rewards if is_custom_metric(each)}
    modules: dict[Path, Path] = {}
    for function in found.values():
        for name, file in function.files().items():
            if file != function.file and modules.setdefault(name, file).read_bytes() != file.read_bytes():
                raise refusal(KEY, f"two rewards import different modules called {name}, in one process. Rename one.")
    return found


def kept_rewards(run: RunFolder, config: RunConfig) -> list[str]:
    """`grpo.rewards`, with each function in the run's own copy of its file."""
    return [
        str(run.reward_code(number) / Path(each).name) if is_custom_metric(each) else each
        for number, each in enumerate(config.grpo.rewards)
    ]


def changed_reward(run: RunFolder, spec: RunSpec) -> str | None:
    """A sentence, if a copy is not as it was made."""
    kept = {reward_name(each): each for each in kept_rewards(run, spec.config)}
    for name, sha256 in spec.recipe.reward_sha256.items():
        with suppress(InputError, OSError):
            if RewardFunction(kept[name]).sha256 == sha256:
                continue
        return f"The run's copy of the reward {name}, {kept[name]}, is no longer the code that it began with."
    return None


def keep_rewards(run: RunFolder, config: RunConfig) -> dict[str, str]:
    """Returns the hash of each copy, by the reward's name."""
    hashes = {}
    for number, (given, kept) in enumerate(zip(config.grpo.rewards, kept_rewards(run, config), strict=True)):
        if is_custom_metric(given):
            RewardFunction(given).copy_to(run.reward_code(number))
            hashes[reward_name(given)] = RewardFunction(kept).sha256
    return hashes
