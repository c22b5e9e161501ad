"""Starting, following and steering sweeps."""

import builtins
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainwright.backend.config.documents import flattened
from trainwright.backend.config.keys import SECRET_KEYS
from trainwright.backend.config.loading import ConfigSource, load_config
from trainwright.backend.data.holds import Hold
from trainwright.backend.data.tokenize.ingestion import OnProgress
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.manager.actions.jobs import JobActions
from trainwright.backend.manager.actions.tidying import TidyingActions
from trainwright.backend.manager.actions.training import TrainingActions
from trainwright.backend.manager.comparison import shown_setting
from trainwright.backend.manager.jobs import control
from trainwright.backend.manager.jobs.folder import JobInfo, JobSpec, job_folder, job_folders
from trainwright.backend.manager.locks import queue_lock
from trainwright.backend.manager.scheduling.arrivals import are_arriving
from trainwright.backend.manager.scheduling.launcher import training_environment
from trainwright.backend.manager.scheduling.queue import dispatch, halt
from trainwright.backend.manager.scheduling.submission import new_run, requeue, respecified
from trainwright.backend.manager.sweeps.grid import Vary, read_axes
from trainwright.backend.manager.sweeps.planning import Asked, Examiner, Outline, likely_auto_rate, outline
from trainwright.backend.manager.sweeps.previewing import SweepPreview, previewed
from trainwright.backend.manager.sweeps.pruning import BY_HAND, mark_early_end
from trainwright.backend.manager.sweeps.ranking import info_of, present, report_of
from trainwright.backend.manager.sweeps.starting import start, widened
from trainwright.backend.manager.sweeps.summaries import SweepCheck, SweepInfo, SweepReport, SweepRequest
from trainwright.backend.manager.tidying.removal import Removals
from trainwright.backend.paths import shown_path
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder.membership import Member, members_by_sweep, membership_of
from trainwright.backend.store.summaries import RunInfo

_POLL_SECONDS = 0.5
_AROUND_AUTO = (1 / 3, 1, 3)

Say = Callable[[str], None]


class SweepActions(TrainingActions, JobActions, TidyingActions):
    """A `sweep` argument is a sweep's id, a unique start or end of it, or its name."""

    def sweep(
        self,
        config: ConfigSource,
        vary: Vary,
        overrides: Sequence[str] = (),
        *,
        random: int | None = None,
        random_seed: int | None = None,
        prune: bool = False,
        say: Say | None = None,
        on_progress: OnProgress | None = None,
    ) -> SweepReport:
        """Check every combination, queue a run for each, and return at once, with the check's warnings.

        `random` draws that many combinations instead. With `prune`, poor runs are ended early.
        """
        self._require_writable()
        found = outline(Asked(config, vary, overrides, random, random_seed, prune), new_run(self.runs_dir).id)
        return self._start(found, say, on_progress)

    def _start(self, found: Outline, say: Say | None, on_progress: OnProgress | None) -> SweepReport:
        report = self.show_sweep(start(Examiner(self.runs_dir, self._cache, say, on_progress), found))
        if report.id != found.sweep.id:
            report.warnings.append(Problem(report.id, "is the same sweep, and under way, so no other was queued."))
        report.warnings += found.checked().warnings
        return report

    def sweep_later(
        self,
        config: ConfigSource,
        vary: Vary,
        overrides: Sequence[str] = (),
        *,
        random: int | None = None,
        random_seed: int | None = None,
        prune: bool = False,
        share: bool = True,
    ) -> JobInfo:
        """As `sweep`, but the check and the tokenizing are a job, whose result has the `sweep_id`."""
        self._require_writable()
        vary = {axis.key: axis.plain for axis in read_axes(vary)}
        found = outline(Asked(config, vary, overrides, random, random_seed, prune), "")
        options = {"random": random, "random_seed": random_seed, "prune": prune}
        asked = {"config": config, "vary": vary, "overrides": overrides, **options}
        return self._start_later(found, f"Start a sweep of {found.sweep.name}", asked, share)

    def _start_later(self, found: Outline, title: str, asked: Mapping[str, Any], share: bool) -> JobInfo:
        spec = JobSpec(kind="sweep", title=title, created_at=time.time(), work="the start")
        configs = [load_config(each.config, each.overrides).config for each in found.candidates]
        data = [item.path for each in configs for split in each.data.by_split.values() for item in split]
        models = [name for each in configs for name in (each.model.name, each.model.base) if name]
        spec.uses = [*dict.fromkeys([*models, *data])]
        return self._describe(control.submit(self.runs_dir, spec, asked, share))

    def check_sweep(
        self,
        config: ConfigSource,
        vary: Vary,
        overrides: Sequence[str] = (),
        *,
        random: int | None = None,
        random_seed: int | None = None,
        prune: bool = False,
        quick: bool = False,
        say: Say | None = None,
        on_progress: OnProgress | None = None,
    ) -> SweepCheck:
        """The runs that `sweep` would queue, and every problem. A `quick` check reads neither model nor data."""
        try:
            found = outline(Asked(config, vary, overrides, random, random_seed, prune), "")
        except InputError as error:
            return SweepCheck(errors=error.problems)
        if not quick:
            with Hold.on_inputs(self.runs_dir, self._cache):
                Examiner(self.runs_dir, self._cache, say, on_progress).examine(found)
        return found.checked()

    def preview_sweep(
        self,
        config: ConfigSource,
        vary: Vary,
        *,
        random: int | None = None,
        random_seed: int | None = None,
        prune: bool = False,
    ) -> SweepPreview:
        """As `preview` is to `check`: it tries a few combinations on the start of the data."""
        try:
            found = outline(Asked(config, vary, (), random, random_seed, prune), "")
        except InputError as error:
            return SweepPreview(SweepCheck(errors=error.problems))
        return previewed(found, self.runs_dir, self._cache)

    def rates_around_auto(self, config: ConfigSource, overrides: Sequence[str] = ()) -> builtins.list[str]:
        """A third of the config's `auto` learning rate, that rate, and three times it, as values to vary."""
        rate = likely_auto_rate(load_config(config, overrides).config)
        return [shown_setting(float(f"{rate * factor:.2g}")) for factor in _AROUND_AUTO]

    def sweeps(self) -> builtins.list[SweepInfo]:
        """All sweeps, newest first."""
        found = [info_of(members, present(members)) for members in self._all_members().values()]
        return sorted(found, key=lambda info: -info.created_at)

    def show_sweep(self, sweep: str) -> SweepReport:
        """Its runs ranked by their best checkpoints, the winner, and the score against each key."""
        return report_of(self._members(sweep))

    def sweep_progress(self, sweep: str) -> SweepInfo:
        """Far cheaper than `show_sweep`, for whoever waits for it to end. One that can never start is refused."""
        members = self._members(sweep)
        if (info := info_of(members, present(members))).status == "queued" and info.current:
            self.progress(info.current)
        return info

    def wait_sweep(self, sweep: str, timeout: float | None = None) -> SweepReport:
        """Return when all of its runs have ended. Raises TimeoutError after `timeout` seconds, and they continue."""
        began = time.monotonic()
        while (info := self.sweep_progress(sweep)).status in ACTIVE:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"Sweep {info.id} is still {info.status} after {timeout:g} s.")
            sweep = info.id
            time.sleep(_POLL_SECONDS)
        return self.show_sweep(info.id)

    def stop_sweep(self, sweep: str, *, force: bool = False, wait: bool = True) -> SweepReport:
        """Cancel its queued runs, and have the running ones save and stop; with `force`, kill those at once."""
        members = self._members(sweep)
        self._require_writable()
        found = present(members)
        with queue_lock(self.runs_dir):  # So that none starts in the place of one that has stopped.
            for (run, _), _state in found:
                if run.path.exists():
                    halt(run, force)
        dispatch(self.runs_dir)
        return (self.wait_sweep if wait else self.show_sweep)(members[0][1].sweep.id)

    def resume_sweep(self, sweep: str, overrides: Sequence[str] = ()) -> SweepReport:
        """Queue all that is left to train, or if one run is refused, none. Only `compute` keys may change.

        Runs that were ended early or have diverged stay as they are.
        """
        report = self.show_sweep(sweep)
        self._require_writable()
        left = {
            entry.run.id
            for entry in report.ranking
            if entry.run.status not in (*ACTIVE, "finished", "damaged") and not (entry.diverged or entry.ended_early)
        }
        if not left:
            raise refusal(report.id, "has no run left to resume. One that was ended early can be resumed by itself.")
        specs = {run: respecified(run, overrides) for run in self._folders([id for id in report.runs if id in left])}
        with queue_lock(self.runs_dir):
            for run, spec in specs.items():
                if (state := run.state()).status not in (*ACTIVE, "finished"):
                    anew = {"queued_at": time.time(), "restarts_forgiven": state.restarts}
                    requeue(run, spec, **anew, environment=training_environment())
        dispatch(self.runs_dir)
        return self.show_sweep(report.id)

    def end_early(self, run: str, *, wait: bool = True) -> RunInfo:
        """Stop one run of a sweep as a poor one. Resuming the sweep leaves it out, and resuming it brings it back."""
        folder = self._folder(self.show(run).id)
        self._require_writable()
        if not membership_of(folder):
            raise refusal(folder.id, "is not part of a sweep. Stop it instead.")
        with queue_lock(self.runs_dir):
            if (state := folder.state()).status in ("finished", "failed"):
                raise refusal(folder.id, f"has {state.status} already.")
            mark_early_end(folder, state, BY_HAND)
            halt(folder, force=False)
            if state.status != "running":
                folder.note("ended", max(folder.checkpoint_steps(), default=0), BY_HAND, diagnosis=BY_HAND)
        dispatch(self.runs_dir)
        return self.wait(folder.id) if wait else self.show(folder.id)

    def widen_sweep(
        self,
        sweep: str,
        key: str,
        values: Sequence[Any] | str | None = None,
        *,
        say: Say | None = None,
        on_progress: OnProgress | None = None,
    ) -> SweepReport:
        """Add runs such as the winner, with each of its seeds, for more values of one key: by default, its edge's."""
        self._require_writable()
        return self._start(widened(self._members(sweep), key, values), say, on_progress)

    def widen_sweep_later(self, sweep: str, key: str, values: Sequence[Any] | str | None = None) -> JobInfo:
        """As `widen_sweep`, but the check is a job."""
        self._require_writable()
        found = widened(self._members(sweep), key, values)
        texts = [*dict.fromkeys(each.values[key].text for each in found.candidates)]
        asked = {"widen": found.sweep.id, "key": key, "values": texts}
        return self._start_later(found, f"Widen the sweep of {found.sweep.name}", asked, share=True)

    def sweep_jobs(self, sweep: str) -> builtins.list[JobInfo]:
        """Those that are widening the sweep of this whole id, or have failed to. Newest first."""
        found = []
        for job in job_folders(self.runs_dir):
            with contextlib.suppress(InputError, OSError):  # It is being deleted.
                if job.spec().kind == "sweep" and job.arguments().get("widen") == sweep:
                    found.append(self._describe(job))
        left = (job for job in found if job.status not in ("done", "cancelled"))
        return sorted(left, key=lambda job: -job.created_at)

    def remove_sweep(self, sweep: str, *, yes: bool = True, force: bool = False) -> Removals:
        """Delete each of its runs that nothing stands in the way of. Without `yes`, only show what that would do."""
        runs = [run.id for run, _ in self._members(sweep)]
        return (self.remove_runs if yes else self.removals)(runs, force=force)

    def sweep_request(self, sweep: str) -> SweepRequest:
        """What it was asked, also while its job checks it, or after that has failed."""
        asked = job.arguments() if (job := job_folder(self.runs_dir, sweep)) else {}
        if "vary" in asked and sweep not in self._all_members():
            options = {name: asked[name] for name in ("random", "random_seed", "prune")}
            vary = {axis.key: axis.asked for axis in read_axes(asked["vary"])}
            return SweepRequest(config=self.job_config(sweep), vary=vary, **options)
        run, own = self._members(asked.get("widen", sweep))[-1]
        config = run.spec().config
        values = flattened(config.model_dump(mode="json", exclude_defaults=True)) | {"name": own.sweep.config_name}
        values |= {"lora.rank": config.lora.rank} if config.lora else {}
        varied = [f"{key}." for key in [*own.sweep.vary, *SECRET_KEYS]]
        kept = {
            key: value for key, value in values.items() if not f"{key}.".startswith((*varied,)) and value is not None
        }
        return SweepRequest(config=kept, **own.sweep.model_dump(include={"vary", "random", "random_seed", "prune"}))

    def _all_members(self) -> dict[str, builtins.list[Member]]:
        if are_arriving(self.runs_dir):  # This waits for the last of them.
            dispatch(self.runs_dir)
        return members_by_sweep(self.runs_dir)

    def _members(self, sweep: str) -> builtins.list[Member]:
        every = self._all_members()
        if sweep in every:
            return every[sweep]
        named = [each for each, members in every.items() if members[0][1].sweep.name == sweep]
        matches = named or [each for each in every if sweep and (each.startswith(sweep) or each.endswith(sweep))]
        if len(matches) > 1:
            raise refusal(sweep, f"matches {len(matches)} sweeps. Give a full id, such as {max(matches)}.")
        if not matches:
            message = f"no such sweep in {self.runs_dir}. See `trainwright sweeps`."
            raise RunNotFoundError(Problem(shown_path(sweep), message))
        return every[matches[0]]
