"""`Workspace`: the one object behind the console, the command line, the HTTP API and Python."""

from trainwright.backend.checkpoints.leftovers import sweep_workspace
from trainwright.backend.manager.actions.checkpoints import CheckpointActions
from trainwright.backend.manager.actions.evaluations import EvaluationActions
from trainwright.backend.manager.actions.exports import ExportActions
from trainwright.backend.manager.actions.handover import HandoverActions
from trainwright.backend.manager.actions.jobs import JobActions
from trainwright.backend.manager.actions.machine import MachineActions
from trainwright.backend.manager.actions.playground import PlaygroundActions
from trainwright.backend.manager.actions.rows import RowActions
from trainwright.backend.manager.actions.sweeps import SweepActions
from trainwright.backend.manager.actions.tidying import TidyingActions
from trainwright.backend.manager.actions.training import TrainingActions
from trainwright.backend.manager.actions.verification import VerificationActions
from trainwright.backend.manager.jobs.control import sweep_jobs
from trainwright.backend.manager.scratch import sweep_scratch


class Workspace(
    SweepActions,
    TrainingActions,
    MachineActions,
    CheckpointActions,
    VerificationActions,
    EvaluationActions,
    ExportActions,
    PlaygroundActions,
    JobActions,
    TidyingActions,
    HandoverActions,
    RowActions,
):
    """A folder of runs. It keeps no run in memory, so any number of processes may use one folder at once.

    A `run` argument is a run's id, a unique start or end of it, or its name. A `config` is the path of a file or a
    mapping, and `overrides` are `key=value` texts. `on_progress` is called with the fraction of the data that is
    tokenized. Refused input raises `InputError`.
    """

    def sweep_leftovers(self) -> None:
        """Delete the drafts that killed processes left behind."""
        sweep_workspace(self.runs_dir)
        if self.runs_dir.is_dir() and not self.read_only:
            sweep_scratch(self.runs_dir)
        sweep_jobs(self.runs_dir)
