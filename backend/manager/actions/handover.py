"""What it takes to train a run again, or to carry it on elsewhere."""

from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.run_config import RepeatConfig, repeat_config


class HandoverActions(RunLookup):
    def config(self, run: str) -> RepeatConfig:
        """A config that trains the run again, from any folder. It reads the data, to tell whether that has changed."""
        return repeat_config(self._folder(run), self._cache)
