"""Asking the rewards' process, with a time limit, and finding the row at which a reward fails."""

import json
import select
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import psutil

from trainwright.backend.config.tasks import is_custom_metric, reward_name
from trainwright.backend.errors import FixableError, TrainwrightError
from trainwright.backend.scoring.rewards.built_in import BUILT_IN
from trainwright.backend.scoring.rewards.functions import changed_reward, kept_rewards
from trainwright.backend.scoring.rewards.messages import Fault, Question, SampleGroup, Scores, TrainerState
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import first_listed
from trainwright.backend.workers import Worker, encoded, outside_the_group, worker

_POLL_SECONDS = 0.5
_LOADING_FACTOR, _LEAST_LOADING_SECONDS = 5, 30
"""A file may import large libraries, or load a model."""


class RewardError(FixableError):
    """A reward gave no score."""


class RewardProcess(ExitStack):
    def __init__(self, run: RunFolder, spec: RunSpec, beat: Callable[[], None]) -> None:
        super().__init__()
        self._spec, self._beat = spec, beat
        self._rewards = {
            reward_name(each): each
            for each in kept_rewards(run, spec.config)
            if each in BUILT_IN or is_custom_metric(each)
        }
        self._worker: Worker | None = None
        self._loaded: set[str] = set()
        if changed := changed_reward(run, spec):
            raise TrainwrightError(f"{changed} Restore it, or start a new run.")

    def score(self, groups: Sequence[SampleGroup], state: TrainerState) -> dict[str, Scores]:
        """By each reward's name."""
        found = {}
        for name in self._rewards:
            found[name] = self._ask(name, groups, state)
            if fault := found[name].fault:
                raise self._blamed(name, fault, groups, state)
        return found

    def _blamed(self, name: str, fault: Fault, groups: Sequence[SampleGroup], state: TrainerState) -> RewardError:
        """A function is given all rows at once, so one that fails without saying where is given them one at a time."""
        where = ""
        if fault.sample is not None:
            group, sample = [(group, each) for group in groups for each in group.completions][fault.sample]
            where = f" for {group.place}, to the answer {sample.text!r:.80}"
        elif groups:
            where = f" for the rows {first_listed([group.place for group in groups], 4)} together, but for none alone"
            deadline = time.monotonic() + 2 * self._spec.config.grpo.reward_seconds
            for group in groups:
                if alone := fault if len(groups) == 1 else self._ask(name, [group], state).fault:
                    fault, where = alone, f" for {group.place}"
                    break
                if time.monotonic() > deadline:
                    where = f" for the rows {first_listed([group.place for group in groups], 4)}"
                    break
        message, fix = f"The reward {name} {fault.cause}{where}. {fault.advice}", fault.fix
        if name in self._spec.recipe.reward_sha256:
            message += " A resume uses the run's own copy of the file, so mended code needs a new run"
            message += ", which can start from this one's last checkpoint." if state.global_step else "."
            fix = [*fix, f"grpo.rewards={json.dumps(self._spec.config.grpo.rewards, ensure_ascii=False)}"]
        return RewardError(message, *fix)

    def _ask(self, name: str, groups: Sequence[SampleGroup], state: TrainerState) -> Scores:
        config, recipe = self._spec.config, self._spec.recipe
        question = Question(
            reward=self._rewards[name],
            code=recipe.reward_sha256.get(name, ""),
            settings=config.grpo,
            fields=recipe.reward_fields,
            groups=[],
            state=state,
            seed=config.seed,
        )
        seconds = config.grpo.reward_seconds
        if name not in self._loaded:
            if fault := self._exchange(question, max(_LEAST_LOADING_SECONDS, _LOADING_FACTOR * seconds)).fault:
                raise self._blamed(name, fault, [], state)
            self._loaded.add(name)
        return self._exchange(question.model_copy(update={"groups": list(groups)}), seconds)

    def _exchange(self, question: Question, seconds: float) -> Scores:
        if self._worker is None:
            self._worker = self.enter_context(worker("rewards", env=outside_the_group(), quiet=False))
            self.callback(self._end_children, self._worker.process.pid)
        process, deadline = self._worker.process, time.monotonic() + seconds
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(encoded(question))
        while time.monotonic() < deadline:
            self._beat()
            if select.select([process.stdout], [], [], min(seconds, _POLL_SECONDS))[0] and (
                line := process.stdout.readline()
            ):
                return Scores.model_validate_json(line)
            if (status := process.poll()) is not None:
                self.close()
                return Scores(fault=Fault(cause=f"ended its process with status {status}", advice="Mend it."))
        self.close()
        advice = "Mend it, or raise grpo.reward_seconds if it is only slow."
        doing = "answered" if question.groups else "been imported"
        fix = [f"grpo.reward_seconds={10 * question.settings.reward_seconds:g}"]
        return Scores(fault=Fault(cause=f"had not {doing} after {seconds:g} s", advice=advice, fix=fix))

    def _end_children(self, pid: int) -> None:
        """A reward that runs the model's code most often hangs in a program that it started."""
        self._worker, self._loaded = None, set()
        with suppress(psutil.Error):
            for child in psutil.Process(pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
