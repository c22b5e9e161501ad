"""What an evaluation is asked to do, and the checks of that which take no time."""

from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.config.loading import load_config
from trainwright.backend.config.schema import GrpoConfig, RunConfig
from trainwright.backend.config.task_sections import section_conflicts
from trainwright.backend.config.tasks import CUSTOM_METRIC, METRICS, PERPLEXITY, is_custom_metric, is_reward_score
from trainwright.backend.errors import InputError, Problem
from trainwright.backend.scoring.text import text_metric
from trainwright.backend.store.evaluations import Options
from trainwright.backend.units import listed

ONLY_FOR_TRAINING = {"generations", "temperature", "top_p", "top_k", "beta", "mask_truncated", "scale_rewards"}
"""Of `grpo`, since an evaluation scores greedy answers."""
_KEYS = (
    "task",
    "data.columns",
    "data.encoding",
    "data.max_length",
    "data.max_image_pixels",
    "data.skip_bad_rows",
    "model.base",
    "model.chat_template",
    "model.chat_template_kwargs",
    "model.quantize",
    "model.trust_remote_code",
    "preference.beta",
    *(f"grpo.{name}" for name in GrpoConfig.model_fields if name not in ONLY_FOR_TRAINING),
    "distill",
    "compute.precision",
)
_STAND_IN = {"task": "dpo", "model.name": "?", "data.train": "?", "lora": {}}
"""A config that every one of those keys suits."""


class Target(BaseModel):
    """A checkpoint of one of the workspace's runs, or any other model."""

    name: str
    """The folder of the run or the model, or a hub id."""
    step: int | None = None
    """Set for a run."""


class Arguments(Options):
    target: Target
    against: Target | None
    cpu: bool

    def overridden(self, key: str) -> list[str]:
        """The overrides of this key, or of those below it."""
        return [each for each in self.overrides if _lies_under(each, key)]

    @property
    def settings(self) -> RunConfig:
        """The overrides' values."""
        return load_config(_STAND_IN, self.overrides).config

    def require_sound(self) -> None:
        if problems := [*self._key_problems(), *self._metric_problems(), *self._data_problems()]:
            raise InputError(*problems)

    def _key_problems(self) -> Iterator[Problem]:
        known = [each for each in self.overrides if any(_lies_under(each, key) for key in _KEYS)]
        for each in self.overrides:
            if each not in known:
                yield Problem(
                    each.partition("=")[0][:200], f"has no effect on an evaluation. It takes {listed(_KEYS)}."
                )
        # The values alone. Whether they suit the task is known once the model is.
        for each in known:
            loaded = load_config(_STAND_IN, [each])
            conflicts = list(section_conflicts(loaded.config, ()))
            yield from (problem for problem in loaded.problems if problem not in conflicts)

    def _metric_problems(self) -> Iterator[Problem]:
        for name in self.metrics:
            if is_reward_score(name):  # Whether it is one of the run's is known once the model is.
                continue
            if is_custom_metric(name):
                try:
                    text_metric(name)
                except InputError as error:
                    yield from error.problems
            elif name not in (*METRICS, PERPLEXITY.name):
                near = get_close_matches(name[:80].lower(), names := [*METRICS, PERPLEXITY.name], 1)
                advice = f"Did you mean {near[0]}?" if near else f"Use {listed([*names, CUSTOM_METRIC], 'or')}."
                yield Problem("metric", f"{name!r:.80} is no metric. {advice}")

    def _data_problems(self) -> Iterator[Problem]:
        if not self.data and self.target.step is None:
            yield Problem("data", "is missing. Give the file of rows to score the model on.")
        reading = [each for each in self.overrides if each.startswith(("task", "data.", "model.chat", "distill.on"))]
        if reading and not self.data and self.target.step is not None:
            message = "cannot change the run's validation rows, which are tokens already. Give their file as data."
            yield Problem(reading[0].partition("=")[0], message)
        for name in self.data:
            # A glob, a path into an archive and a data set on the hub are looked for by the job.
            if Path(name).is_absolute() and not _may_exist(Path(name)):
                yield Problem("data", f"{name:.500} does not exist. Check the path.")


def _lies_under(override: str, key: str) -> bool:
    return f"{override.partition('=')[0]}.".startswith(f"{key}.")


def _may_exist(path: Path) -> bool:
    try:
        return path.exists() or any(sign in str(path) for sign in "*?[") or any(map(Path.is_file, path.parents))
    except (OSError, ValueError):
        return False
