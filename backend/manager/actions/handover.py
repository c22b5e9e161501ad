"""What it takes to train a run again, or to carry it on elsewhere."""

from trainwright.backend.checkpoints.base.location import NoBaseError
from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.run_config import RepeatConfig, base_now, own_upload, repeat_config


class HandoverActions(RunLookup):
    def config(self, run: str) -> RepeatConfig:
        """A config that trains the run again, from any folder. It reads the data, to tell whether that has changed."""
        return repeat_config(self._folder(run), self._cache)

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
