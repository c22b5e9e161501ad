"""Getting a model out of a checkpoint: as an export, or as the start of a new run."""

import builtins
from contextlib import nullcontext
from pathlib import Path
from typing import get_args

from filelock import FileLock

from trainwright.backend.checkpoints.archive import Archive, archive_of, travelling
from trainwright.backend.checkpoints.exporters import DEFAULT_FORMAT, exporter_for
from trainwright.backend.checkpoints.manifest import DOWNLOAD_MANIFEST, MODEL_FOLDER, read_manifest
from trainwright.backend.checkpoints.side_files import (
    identity_of,
    verify_and_record,
)
from trainwright.backend.checkpoints.verify.verification import verify_folder
from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.manager.actions.lookup import Place, RunLookup, Step, absolute
from trainwright.backend.manager.jobs.export import ExportReport, export
from trainwright.backend.manager.jobs.hub_push import push_folder, require_pushable
from trainwright.backend.manager.kept_exports import KeptExport, export_folder, export_name, keeping, kept_exports
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.preflight.models import STARTING_POINTS
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.files import building, link_tree, write_record
from trainwright.backend.store.summaries import CheckpointInfo


class ExportActions(RunLookup):
    def export(
        self,
        run: str,
        to: Place | None = None,
        *,
        step: Step = None,
        format: str = DEFAULT_FORMAT,
        merge: bool = False,
        dtype: Precision | None = None,
        push: str | None = None,
        public: bool = False,
        cpu: bool = False,
        say: Say = silent,
    ) -> ExportReport:
        """Write a checkpoint's model, or its adapter merged into the base, to the new or empty folder `to`.

        Without `to`, it is kept in the workspace under the report's `name`. It waits for its turn on a device. An
        export that fails verification is not kept, and its report is not `ok`.
        """
        exporter_for(format)  # Before the format's name becomes part of a path.
        if dtype not in (None, *get_args(Precision)):
            raise refusal("dtype", f"must be one of {', '.join(get_args(Precision))}.")
        if public and not push:
            raise refusal("public", "affects only a push. Name a repository to push to, or leave it out.")
        folder = self._folder(run)
        info, merge = self._choose(folder, step), merge and folder.spec().recipe.adapter is not None
        name = export_name(info, "merged" * merge, dtype, None if format == DEFAULT_FORMAT else format)
        if push:
            require_pushable(push, public)
        with keeping(self.runs_dir, name) if to is None else nullcontext(absolute(to)) as target:
            report = export(self.runs_dir, folder, info.step, target, merge, dtype, say, cpu, format)
        report.name = name if report.ok and to is None else None
        if push and report.ok:
            say(f"Pushing to {push}.")
            report.pushed_to = push_folder(target, push, public, f"Add step {info.step} of run {folder.id}")
        return report

    def exports(self, of: CheckpointInfo | None = None) -> builtins.list[KeptExport]:
        """The exports kept in the workspace, newest first; or only those `of` one checkpoint."""
        return kept_exports(self.runs_dir, of)

    def delete_export(self, name: str) -> None:
        """Delete an export that is kept in the workspace."""
        remove_folder(export_folder(self.runs_dir, name))

    def export_archive(self, name: str) -> Archive:
        return archive_of(export_folder(self.runs_dir, name), name)

    def starting_point(self, run: str, step: Step = None, *, cpu: bool = False, say: Say = silent) -> str:
        """A model folder for a new run's `model.name`, which outlives the checkpoint. An adapter is merged first."""
        folder = self._folder(run)
        info = self._choose(folder, step)
        checkpoint = Path(info.dir)
        target = self.runs_dir / STARTING_POINTS / f"{identity_of(checkpoint)!s:.12}" / export_name(info)
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / ".lock"):
            if target.exists():
                problems = verify_folder(target).problems
            elif folder.spec().recipe.adapter:
                problems = export(self.runs_dir, folder, info.step, target, True, None, say, cpu).problems
            elif not (problems := verify_and_record(checkpoint).problems):
                with building(target) as draft:
                    draft.rmdir()
                    link_tree(checkpoint / MODEL_FOLDER, draft)
                    write_record(draft / DOWNLOAD_MANIFEST, travelling(read_manifest(checkpoint)))
        if problems:
            where = str(target) if target.exists() else folder.id
            raise InputError(
                *(Problem(where, f"cannot start a run from step {info.step}. {each}") for each in problems)
            )
        return str(target)
