"""Getting a model out of a checkpoint: as an export, or as the start of a new run."""

import builtins
import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from trainwright.backend.checkpoints.archive import Archive, archive_of
from trainwright.backend.checkpoints.base.location import require_base
from trainwright.backend.checkpoints.exporters import DEFAULT_FORMAT, Asked, exporter_for
from trainwright.backend.checkpoints.gguf.report import quantizations
from trainwright.backend.checkpoints.outputs import read_recorded
from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.checkpoints.side_files import identity_of
from trainwright.backend.config.schema import Precision
from trainwright.backend.data.holds import STARTING_POINTS
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.actions.jobs import JobActions, base_given
from trainwright.backend.manager.actions.lookup import Place, Step, absolute
from trainwright.backend.manager.evaluation.kept import reports_of_export
from trainwright.backend.manager.jobs.control import follow, submit
from trainwright.backend.manager.jobs.folder import JobInfo, JobKind, JobSpec
from trainwright.backend.manager.jobs.kinds.export import ExportReport, require_target
from trainwright.backend.manager.jobs.kinds.hub_push import require_pushable
from trainwright.backend.manager.jobs.kinds.starting_point import StartingPoint, make_starting_point
from trainwright.backend.manager.kept_exports import (
    KeptExport,
    export_file,
    export_folder,
    export_name,
    kept_exports,
    whole_export,
)
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.needs import need_to_convert
from trainwright.backend.preflight.hardware.machine import cache_of
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.summaries import CheckpointInfo


class ExportActions(JobActions):
    def export(
        self,
        run: str,
        to: Place | None = None,
        *,
        step: Step = None,
        format: str = DEFAULT_FORMAT,
        merge: bool = False,
        dtype: Precision | None = None,
        quantize: str | Sequence[str] = (),
        push: str | None = None,
        public: bool = False,
        cpu: bool = False,
        base: Place | None = None,
        say: Say = silent,
    ) -> ExportReport:
        """Write a checkpoint's model, or its adapter merged into the base, to the new or empty folder `to`.

        Without `to`, it is kept in the workspace under the report's `name`. It waits for its turn on a device. An
        export that fails verification is not kept, and its report is not `ok`. `base` is the folder of an adapter's
        base model, if that has moved. `quantize` names the files of the `gguf` format, such as "q4_k_m,q8_0".
        """
        job = self.export_later(
            run,
            to,
            step=step,
            format=format,
            merge=merge,
            dtype=dtype,
            quantize=quantize,
            push=push,
            public=public,
            cpu=cpu,
            base=base,
            share=False,
        )
        return ExportReport.model_validate(follow(self._job(job.id), say))

    def export_later(
        self,
        run: str,
        to: Place | None = None,
        *,
        step: Step = None,
        format: str = DEFAULT_FORMAT,
        merge: bool = False,
        dtype: Precision | None = None,
        quantize: str | Sequence[str] = (),
        push: str | None = None,
        public: bool = False,
        cpu: bool = False,
        base: Place | None = None,
        share: bool = True,
    ) -> JobInfo:
        """As `export`, but it returns a job at once."""
        exporter, kinds = exporter_for(format), quantizations(quantize)  # Before their names become part of a path.
        if dtype not in (None, *get_args(Precision)):
            raise refusal("dtype", f"must be one of {', '.join(get_args(Precision))}.")
        if public and not push:
            raise refusal("public", "affects only a push. Name a repository to push to, or leave it out.")
        folder, base_path = self._folder(run), base_given(base)
        info, trained = self._choose(folder, step), spec_or_stand_in(folder)
        is_adapter = trained.recipe.adapter is not None
        if base_path and not is_adapter:
            raise refusal("base", "is needed only for an adapter, and this run trained the whole model. Leave it out.")
        base_folder = require_base(trained.model, folder.path, base_path) if is_adapter else None
        cache = cache_of(self.runs_dir)
        settled = Asked(trained, Path(info.model_dir), base_folder, cache, merge and is_adapter, dtype, kinds)
        exporter.settle(settled)
        # A GGUF export is always merged, so its name does not say so.
        merged = "merged" * (settled.merge and not settled.quantize)
        traits = [merged, dtype, None if format == DEFAULT_FORMAT else format, *settled.quantize]
        name = export_name(info, *traits) if to is None else None
        if push:
            require_pushable(push, public)
        if to is None:
            self._require_writable()
            if any(each.name == name and each.ok for each in self.exports(info, wait=False)):
                raise refusal(str(name), "has been exported already. Download it, or delete it to export it again.")
            target = self.runs_dir / "exports" / export_name(info, *traits)
        else:
            require_target(target := absolute(to), folder)
        title = ", ".join(filter(None, [f"Export step {info.step:,}", *traits, push and f"and push it to {push}"]))
        spec = _job_on(info, "export", title, cpu)
        spec.target, spec.uses = str(target), [str(each) for each in (target, base_path) if each]
        options = {"merge": settled.merge, "dtype": dtype, "cpu": cpu, "base": base_path, "format": format}
        asked: dict[str, object] = {"target": target, "name": name, "push": push, "public": public, **options}
        asked |= {"quantize": settled.quantize} if settled.quantize else {}
        return self._describe(submit(self.runs_dir, spec, asked, share))

    def exports(self, of: CheckpointInfo | None = None, *, wait: bool = True) -> builtins.list[KeptExport]:
        """The exports kept in the workspace, newest first; or only those `of` one checkpoint.

        One whose files were touched is hashed again; without `wait`, in the background.
        """
        return kept_exports(self.runs_dir, of, wait)

    def delete_export(self, name: str) -> None:
        """Delete an export that is kept in the workspace."""
        self._require_writable()
        remove_folder(export_folder(self.runs_dir, name))

    def export_archive(self, name: str) -> Archive:
        folder = whole_export(self.runs_dir, name)
        return archive_of(folder, name, reports_of_export(self.runs_dir, folder))

    def export_file(self, name: str, file: str) -> Archive:
        return export_file(self.runs_dir, name, file)

    def starting_point(self, run: str, step: Step = None, *, cpu: bool = False, say: Say = silent) -> str:
        """A model folder for a new run's `model.name`, which outlives the checkpoint. An adapter is merged first."""
        info, target, is_adapter = self._starting_point(run, step)
        if is_adapter:
            job = self.starting_point_later(run, info.step, cpu=cpu, share=False)
            made = StartingPoint.model_validate(follow(self._job(job.id), say))
        else:
            made = make_starting_point(Path(info.dir), Path(info.dir), target)
        for warning in made.warnings:
            say(warning)
        return made.model

    def starting_point_later(self, run: str, step: Step = None, *, cpu: bool = False, share: bool = True) -> JobInfo:
        """As `starting_point`, but it returns a job at once, whose result has the folder as `model`."""
        info, target, is_adapter = self._starting_point(run, step)
        merges = is_adapter and not target.exists()  # As things are now. The job looks again.
        title = f"{'Merge' if merges else 'Prepare'} step {info.step:,} for a new run"
        spec = _job_on(info, "starting_point", title, cpu)
        spec.uses, spec.device = [str(target)], spec.device if merges else None
        asked = {"target": target, "merge": is_adapter, "cpu": cpu, "for_form": share}
        return self._describe(submit(self.runs_dir, spec, asked, share))

    def _starting_point(self, run: str, step: Step) -> tuple[CheckpointInfo, Path, bool]:
        """The checkpoint, the folder, and whether the model is an adapter."""
        info = self._choose(folder := self._folder(run), step)
        target = self.runs_dir / STARTING_POINTS / f"{identity_of(Path(info.dir))!s:.12}" / export_name(info)
        self._require_writable()
        return info, target, spec_or_stand_in(folder).recipe.adapter is not None


def _job_on(info: CheckpointInfo, kind: JobKind, title: str, cpu: bool) -> JobSpec:
    spec = JobSpec(kind=kind, title=title, created_at=time.time(), run_id=info.run_id, step=info.step)
    spec.model_dir, spec.holds_checkpoint, spec.work = info.model_dir, True, "the export"
    with contextlib.suppress(InputError):  # The job's verification names the damage, and needs no device.
        spec.device = need_to_convert(spec.work, Path(info.model_dir), read_recorded(Path(info.model_dir)), cpu).device
    return spec
