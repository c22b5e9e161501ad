"""What it takes to train a run again, or to carry it on elsewhere."""

import os

from trainwright.backend.checkpoints.base.location import NoBaseError
from trainwright.backend.checkpoints.serving.entries import Serving
from trainwright.backend.errors import refusal
from trainwright.backend.manager import serving
from trainwright.backend.manager.actions.lookup import Place, RunLookup, Step, absolute
from trainwright.backend.manager.kept_exports import export_named, kept_export, kept_exports
from trainwright.backend.manager.run_config import RepeatConfig, base_now, own_upload, repeat_config
from trainwright.backend.store.run_folder import RunFolder, is_run


class HandoverActions(RunLookup):
    def config(self, run: str) -> RepeatConfig:
        """A config that trains the run again, from any folder. It reads the data, to tell whether that has changed."""
        return repeat_config(self._folder(run), self._cache)

    def serving(self, target: Place, step: Step = None) -> Serving:
        """The lines that put a run's checkpoint, a kept export or an exported folder behind an OpenAI-compatible API.

        It starts nothing. For an engine that cannot serve those files, the entry says why, and which export it needs.
        """
        name = os.fspath(target)
        is_kept = export_named(self.runs_dir, name) is not None
        path = absolute(name) if os.sep in name or os.path.lexists(name) else None
        if path and is_run(path):
            folder = RunFolder(path)
        elif is_kept or (path and path.is_dir()):
            if step is not None:
                raise refusal("step", f"chooses among a run's checkpoints, but {name} is one model. Leave it out.")
            return serving.of_given_folder(path) if path and not is_kept else self.serving_export(name)
        elif path and os.sep in name and path.is_file():
            raise refusal(name, "is a file. Give the folder of the export that holds it.")
        else:
            folder = self._folder(name, "no such folder, export or run")
        info = self._choose(folder, step)
        return serving.of_checkpoint(info, kept_exports(self.runs_dir, info, wait=False))

    def serving_export(self, name: str) -> Serving:
        """As `serving`, but the name can only be that of a kept export."""
        return serving.of_export(kept_export(self.runs_dir, name))

    def base_folder(self, run: str) -> str | None:
        """Where the run's base model is now, if on this machine. Unlike `config`, it is quick at any size."""
        folder = self._folder(run)
        try:
            return str(base_now(folder, folder.spec()))
        except NoBaseError:
            return None

    def own_upload(self, path: str) -> str:
        """Where an upload that a run names is in this workspace, which may have moved. Other paths stay as they are."""
        return own_upload(self.runs_dir, path)
