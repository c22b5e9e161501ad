import shutil

import pytest
import yaml

from support.commands import command
from trainwright.backend import Workspace


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory, config):
    """One whole run from the command line, on two ranks, and what the command printed."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "run.yaml").write_text(yaml.safe_dump(config | {"name": "[red]first[/] \x1b[2J"}))
    workspace = Workspace(folder / "runs")
    overrides = ["train.steps=12", "compute.processes=2", "checkpoint.every_steps=4", "checkpoint.keep=3"]
    return workspace, command(workspace, "train", folder / "run.yaml", *overrides, "--json")


@pytest.fixture
def finished(trained_once, workspace):
    """That run, moved into the test's own workspace."""
    original, printed = trained_once
    shutil.copytree(original.runs_dir, workspace.runs_dir)
    return workspace.show(printed["id"])
