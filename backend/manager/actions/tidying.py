"""Removing, renaming and annotating runs, and freeing what nothing needs."""

from trainwright.backend.manager.actions.lookup import RunLookup


class TidyingActions(RunLookup):
    pass
