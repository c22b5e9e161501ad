"""Checking a config and its data before there is a run."""

import builtins
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainwright.backend.config.loading import ConfigSource
from trainwright.backend.data.holds import Hold, mark_for_form
from trainwright.backend.data.tokenize.ingestion import OnProgress
from trainwright.backend.errors import InputError, Problem
from trainwright.backend.importers import Imported, import_config
from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.diagnostics import dry_run
from trainwright.backend.manager.scheduling.standby import start_standby
from trainwright.backend.paths import user_path
from trainwright.backend.preflight.check import CheckReport, Plan, preflight
from trainwright.backend.preflight.survey import DataReport, examine_data, field_names, survey


@dataclass
class ConfigPreview:
    """A quick check, which reads only the start of large files. Its plan is to be shown, never submitted."""

    report: CheckReport
    plan: Plan | None
    data: DataReport | None = None
    data_fault: str | None = None
    """Why the row cannot be shown."""


class CheckingActions(RunLookup):
    def check(
        self,
        config: ConfigSource,
        overrides: Sequence[str] = (),
        *,
        rehearse: bool = False,
        on_progress: OnProgress | None = None,
    ) -> CheckReport:
        """Every problem at once. No run is created, and no weights are loaded unless `rehearse` asks for a dry run.

        A dry run trains three real steps, one on the longest rows, then saves and verifies.
        """
        report, plan = self.plan(config, overrides, on_progress=on_progress)
        if plan and rehearse:
            try:
                report.rehearsal = dry_run.rehearse(self.runs_dir, plan)
                report.errors += [Problem("rehearsal", cause) for cause in [report.rehearsal.diagnosis] if cause]
            except InputError as error:
                report.errors += error.problems
            report.ok = not report.errors
        return report

    def data(
        self,
        data: str | os.PathLike[str] | Sequence[Any],
        overrides: Sequence[str] = (),
        *,
        row: int | None = None,
        whole: bool = False,
        on_progress: OnProgress | None = None,
    ) -> DataReport:
        """How data, or a list of sources, would be read. `overrides` may set `task`, `model.name` and any `data` key.

        Unless `whole`, only as much of a large file is examined as a moment allows.
        """
        sources = os.fspath(data) if isinstance(data, os.PathLike) else data
        with Hold.on_inputs(self.runs_dir, self._cache):
            return examine_data(sources, overrides, self._cache, row, whole, on_progress, self.runs_dir)

    def columns(self, data: str, encoding: str | None = None) -> builtins.list[str]:
        """The column names of the first rows; none if the data cannot be read."""
        with Hold.on_inputs(self.runs_dir, self._cache):
            return field_names(data, encoding, self._cache, self.runs_dir)

    def preview(self, config: ConfigSource, row: int, overrides: Sequence[str] = ()) -> ConfigPreview:
        """A check that is quick enough to follow each edit of a form, with one row as the model will see it."""
        mark_for_form(self.runs_dir, config)
        report, plan = preflight(config, overrides, self.runs_dir, self._cache, glance=True)
        try:
            data = survey(plan.config, plan.files, plan.encoder, plan.data, row) if plan else None
        except InputError as error:
            return ConfigPreview(report, plan, data_fault=error.problems[0].message)
        return ConfigPreview(report, plan, data)

    def import_config(self, *files: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Imported:
        """Convert another tool's config, and list every key that was not carried over. `overrides` choose rewards."""
        return import_config([user_path(file) for file in files], overrides)

    def plan(
        self, config: ConfigSource, overrides: Sequence[str] = (), *, on_progress: OnProgress | None = None
    ) -> tuple[CheckReport, Plan | None]:
        """The first half of `train`: the check and, unless that found an error, the plan to `submit`."""
        return preflight(config, overrides, self.runs_dir, self._cache, progress=on_progress, on_placed=start_standby)
