"""One launch trains the runs that these tests copy, damage, tidy and hand over."""

import shutil
import time

import pytest

from support.batched import Launch
from trainwright.backend import Workspace


@pytest.fixture(scope="session")
def trained(tmp_path_factory, config):
    """By name: `full` and `lora`, each finished, with checkpoints of steps 2, 4 and 6."""
    launch = Launch(Workspace(tmp_path_factory.mktemp("trained") / "runs"), 1, cpu=True)
    short = config | {"train.steps": 6, "checkpoint.every_steps": 2, "checkpoint.keep": 3}
    runs = {
        name: launch.add(short | {"name": name} | more) for name, more in (("full", {}), ("lora", {"lora.rank": 4}))
    }
    launch.run()
    assert [run.failure for run in runs.values()] == [None, None]
    for run in runs.values():  # As its supervisor would.
        run.folder.update_state(status="finished", ended_at=time.time())
        assert launch.workspace.verify(run.folder.id).ok
    return {name: run.folder for name, run in runs.items()}


@pytest.fixture
def copy_of(trained, workspace):
    """Copies one of them into the test's own workspace, and shows it."""

    def copy(name):
        shutil.copytree(trained[name].path, workspace.runs_dir / trained[name].id)
        return workspace.show(trained[name].id)

    return copy
