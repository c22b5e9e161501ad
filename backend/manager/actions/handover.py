"""What it takes to train a run again, or to carry it on elsewhere."""

from trainwright.backend.manager.actions.lookup import RunLookup


class HandoverActions(RunLookup):
    pass
