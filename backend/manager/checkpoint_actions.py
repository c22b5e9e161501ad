"""What a `Workspace` does with checkpoints."""

import builtins
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from filelock import FileLock

from trainwright.backend.checkpoints.archive import Archive, archive_of, travelling
from trainwright.backend.checkpoints.catalogue import discard, list_checkpoints
from trainwright.backend.checkpoints.exporters import DEFAULT_FORMAT, exporter_for
from trainwright.backend.checkpoints.leftovers import sweep_run
from trainwright.backend.checkpoints.manifest import DOWNLOAD_MANIFEST, MODEL_FOLDER, STATE_FOLDER, read_manifest
from trainwright.backend.checkpoints.playground_messages import Update
from trainwright.backend.checkpoints.repair import repair
from trainwright.backend.checkpoints.side_files import (
    identity_of,
    kept_verdict,
    pin_file,
    verify_and_record,
    was_touched,
)
from trainwright.backend.checkpoints.verify.caveats import with_caveats
from trainwright.backend.checkpoints.verify.reloading import joined
from trainwright.backend.checkpoints.verify.verdict import Verdict, combined
from trainwright.backend.checkpoints.verify.verification import folder_caveats, locate, verify_folder
from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.manager.jobs.export import ExportReport, export
from trainwright.backend.manager.jobs.hub_push import push_folder, require_pushable
from trainwright.backend.manager.jobs.playground import ImageFile, Playground, image_input_of
from trainwright.backend.manager.jobs.reload_check import check_folder, check_later, check_when_free
from trainwright.backend.manager.kept_exports import KeptExport, export_folder, export_name, keeping, kept_exports
from trainwright.backend.manager.locks import queue_lock
from trainwright.backend.manager.lookup import RunLookup
from trainwright.backend.manager.run_info import open_index
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.waiting import send_to_cpu, waiting_work
from trainwright.backend.preflight.models import STARTING_POINTS
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.files import building, link_tree, write_record
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.store.summaries import CheckpointInfo, WaitingWork

Step = int | Literal["best"] | None
"""None is the newest checkpoint that is not damaged."""
Place = str | os.PathLike[str]

_NONE_SAVED = "has saved no checkpoint, or has none left."
_SEE_LIST = "See `trainwright checkpoints`."
_rechecking = threading.Lock()


class CheckpointActions(RunLookup):
    def checkpoints(self, run: str | None = None) -> builtins.list[CheckpointInfo]:
        """Those of one run, oldest first; or those of all runs, newest first.

        One whose files were touched since its verdict is hashed again. The list of all runs spares one that looks
        merely copied, or its first use after copying a workspace would read every byte.
        """
        if run is not None:
            folder = self._folder(run)
            sweep_run(folder)
            return list_checkpoints(folder, folder.spec(), settle=True)
        index = open_index(self.runs_dir)
        found = index.checkpoints()
        touched = [Path(info.dir) for info in found if was_touched(Path(info.dir), copies_count=False)]
        for checkpoint in touched:
            verify_and_record(checkpoint)
        return index.checkpoints() if touched else found

    def checkpoint(self, run: str, step: Step = None) -> CheckpointInfo:
        """With the verdict on record. Unlike `checkpoints`, it never waits for files to be hashed."""
        return self._choose(self._folder(run), step)

    def recheck_touched(self, checkpoints: Iterable[CheckpointInfo]) -> set[str]:
        """The folders of those whose files changed after their verdict, which no longer holds.

        They are verified again in the background: hashing takes minutes for a large model, and a page cannot wait.
        """
        touched = [info.dir for info in checkpoints if was_touched(Path(info.dir))]

        # Where the verdict cannot be kept, each poll would only hash them once more.
        writable = [Path(each) for each in touched if os.access(Path(each).parent, os.W_OK)]

        def recheck() -> None:
            try:
                for checkpoint in filter(was_touched, writable):
                    verify_and_record(checkpoint)
            finally:
                _rechecking.release()

        if writable and _rechecking.acquire(blocking=False):
            threading.Thread(target=recheck, daemon=True).start()
        return set(touched)

    def verify(
        self,
        target: Place,
        step: Step = None,
        *,
        behaviour: bool = False,
        base: Place | None = None,
        cpu: bool = False,
        say: Say = silent,
    ) -> Verdict:
        """Check a model folder from any tool; or each checkpoint of a run, or that of one `step`.

        With `behaviour` it also waits for a device, and reloads the model in a fresh process. `base` is the folder of
        the model that it was trained from, where that is unknown or has moved. With `cpu` it waits for no GPU.
        """
        path, base_path = _absolute(target), None if base is None else _absolute(base)
        if cpu and not behaviour:
            raise refusal("cpu", "affects only the reload check. Add behaviour, or leave it out.")
        if base_path and not (base_path / "config.json").is_file():
            raise refusal(str(base_path), "has no config.json. Give the base model's folder.")
        if RunFolder(path).spec_file.exists():
            folder = RunFolder(path)
        elif os.fspath(target) and path.is_dir():
            if step is not None:
                raise refusal("step", f"chooses among a run's checkpoints, but {path} is one model. Leave it out.")
            if os.sep not in (name := os.fspath(target)) and run_folders(self.runs_dir):
                with suppress(InputError):
                    say(f"Verifying the folder {path}. For the run of that name, give {self._folder(name).id}.")
            files = verify_folder(path, self._cache, base_path)
            reloads = behaviour and files.ok
            third = check_folder(self.runs_dir, locate(path).model, base_path, say, cpu=cpu) if reloads else None
            return with_caveats(joined(files, third), folder_caveats(path, self._cache, base_path))
        else:
            folder = self._folder(os.fspath(target), "no such folder, and no such run")
        sweep_run(folder)
        verdicts = {}
        for each in folder.checkpoint_steps() if step is None else [self._choose(folder, step).step]:
            checkpoint = folder.checkpoint(each)
            verdict = verify_and_record(checkpoint)
            if behaviour:
                check_when_free(self.runs_dir, checkpoint, base_path, say, cpu)
                verdict = kept_verdict(checkpoint) or verdict
            if checkpoint.exists():  # A running run may have pruned it while it was being read.
                verdicts[each] = verdict
        if not verdicts:
            raise RunNotFoundError(
                Problem(folder.id, f"{_NONE_SAVED if step is None else 'has no such checkpoint.'} {_SEE_LIST}")
            )
        return combined(verdicts)

    def verify_later(self, run: str, step: Step, *, cpu: bool = False) -> None:
        """All three levels, in a detached process. The verdict shows in `checkpoints`."""
        check_later(self.runs_dir, Path(self.checkpoint(run, step).dir), cpu)

    def waiting(self) -> builtins.list[WaitingWork]:
        """The reload checks, exports and playground questions that wait for a device, the longest waiting first."""
        return waiting_work(self.runs_dir)

    def use_cpu(self, work: str) -> None:
        """Run the work with this id in `waiting` on the CPU instead of a GPU."""
        send_to_cpu(self.runs_dir, work)

    def repair(self, folder: Place, to: Place) -> Verdict:
        """Write a repaired copy of a model folder, if no data was lost, and return the verdict on the copy."""
        if not _absolute(folder).is_dir():
            raise refusal(os.fspath(folder), "is not a folder. Give a model folder or a checkpoint folder.")
        return joined(repair(_absolute(folder), Path(to).expanduser(), self._cache), None)

    def pin(self, run: str, step: Step, pinned: bool = True) -> CheckpointInfo:
        """A pinned checkpoint is neither pruned nor deleted, and does not count against `checkpoint.keep`."""
        folder = self._folder(run)
        info = self._choose(folder, step)
        if pinned:
            pin_file(Path(info.dir)).touch()
        else:
            pin_file(Path(info.dir)).unlink(missing_ok=True)
        return self._choose(folder, info.step)

    def delete_checkpoint(self, run: str, step: int) -> None:
        """Refused if it is pinned, or if an active run would resume from it."""
        folder = self._folder(run)
        sweep_run(folder)
        with queue_lock(self.runs_dir):
            info = self._choose(folder, step)
            if info.pinned:
                command = f"trainwright pin {folder.id} {step} --undo"
                raise refusal(folder.id, f"has step {step} pinned. Unpin it first: `{command}`.")
            if step in _needed_steps(folder):
                raise refusal(
                    folder.id, f"is active, and would resume from step {step}. Stop it, or let it save again."
                )
        discard(Path(info.dir))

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
        with keeping(self.runs_dir, name) if to is None else nullcontext(_absolute(to)) as target:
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

    def checkpoint_archive(self, run: str, step: Step) -> Archive:
        info = self._undamaged(run, step)
        return archive_of(Path(info.dir), export_name(info))

    def ask(
        self,
        run: str,
        step: Step,
        prompt: str,
        max_tokens: int = 128,
        temperature: float = 0,
        cpu: bool = False,
        *,
        images: ImageFile | Sequence[ImageFile] = (),
    ) -> Iterator[Update]:
        """The checkpoint's answer beside its base model's, as it is written. Closing the iterator ends it."""
        checkpoint = Path(self._undamaged(run, step).dir)
        given = [images] if isinstance(images, bytes | str | os.PathLike) else images
        return self._playground.ask(
            checkpoint, prompt, max_tokens=max_tokens, temperature=temperature, cpu=cpu, images=given
        )

    def takes_images(self, run: str) -> bool:
        """Whether `ask` may be given images for the run's checkpoints."""
        return not isinstance(image_input_of(self._folder(run)), str)

    @cached_property
    def _playground(self) -> Playground:
        return Playground(self.runs_dir)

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

    def _undamaged(self, run: str, step: Step) -> CheckpointInfo:
        folder = self._folder(run)
        info = self._choose(folder, self._choose(folder, step).step, settle=True)
        if info.ok is False:
            raise refusal(f"step {info.step}", f"is damaged, and cannot be used. {info.problems[0]}")
        return info

    def _choose(self, folder: RunFolder, step: Step, settle: bool = False) -> CheckpointInfo:
        found = list_checkpoints(folder, folder.spec(), settle)
        if step is None and not found:
            lack = _NONE_SAVED
        elif step is None:
            found, lack = [info for info in found if info.ok is not False], "has no undamaged checkpoint."
        elif step == "best":
            found, lack = [info for info in found if info.best], "has no best checkpoint, since none has a score."
        else:
            found = [info for info in found if info.step == step]
            lack = f"has no checkpoint of step {step}. It may have been pruned."
        if not found:
            raise RunNotFoundError(Problem(folder.id, f"{lack} {_SEE_LIST}"))
        return found[-1]


def _absolute(place: Place) -> Path:
    return Path(place).expanduser().resolve()


def _needed_steps(run: RunFolder) -> set[int]:
    """Those that an active run would go on from, or may still be reading."""
    state = run.state()
    if state.status not in ACTIVE:
        return set()
    found = list_checkpoints(run, run.spec())
    usable = [info for info in found if info.ok is not False and (Path(info.dir) / STATE_FOLDER).exists()]
    # The newest may not have its verdict yet, and may fail it.
    needed = {info.step for info in usable[-1:] + [info for info in usable if info.ok][-1:]}
    has_saved = any(info.created_at > (state.started_at or 0) for info in found)
    return needed | ({state.resume_step} if state.status == "running" and not has_saved else set())
