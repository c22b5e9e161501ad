"""Long work that is not training."""

import builtins

from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.scheduling.waiting import send_to_cpu, waiting_work
from trainwright.backend.store.summaries import WaitingWork


class JobActions(RunLookup):
    def waiting(self) -> builtins.list[WaitingWork]:
        """The reload checks, exports and playground questions that wait for a device, the longest waiting first."""
        return waiting_work(self.runs_dir)

    def use_cpu(self, work: str) -> None:
        """Run the work with this id in `waiting` on the CPU instead of a GPU."""
        send_to_cpu(self.runs_dir, work)
