import functools
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from support import tiny
from trainwright.backend import Workspace
from trainwright.backend.cli.app import app
from trainwright.backend.config.loading import load_config
from trainwright.backend.core.workers.describe import describe
from trainwright.backend.preflight.models import description_folder, locate_model
from trainwright.backend.store.files import building

pytest.register_assert_rewrite("support.on_cuda")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One cache for all workspaces, and no way out to the hub or to the developer's own runs."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINWRIGHT_CACHE", str(folder))
        patch.setenv("TRAINWRIGHT_RUNS", str(tmp_path_factory.mktemp("default-runs")))
        patch.setenv("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from more, and crawl on a busy machine.
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        for name in ("TRAINWRIGHT_TOKEN", "TRAINWRIGHT_PUBLIC_URL"):
            patch.delenv(name, raising=False)
        yield folder


@pytest.fixture(scope="session")
def model(tmp_path_factory, cache):
    """Makes a tiny model's folder. It is described here, which spares each one a process of its own."""

    @functools.cache
    def make(architecture="llama", task="sft", prepare=None, **changes):
        folder = tiny.make_model(tmp_path_factory.mktemp("models") / f"tiny-{architecture}", architecture, **changes)
        if prepare:
            prepare(folder)
        config = load_config({"task": task, "model.name": folder, "data.train": "unused"}).config
        with building(description_folder(locate_model(config.model), config, cache)) as draft:
            describe(draft, task, config.model)
        return folder

    return make


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", tiny.chats(40))


@pytest.fixture(scope="session")
def config(model, chat_file):
    """A whole config by dotted key, for a test to change with `|`."""
    return {
        "task": "sft",
        "model.name": str(model()),
        "data.train": str(chat_file),
        "train.batch_size": 4,
        "train.learning_rate": 5e-3,
        "compute.precision": "fp32",
        # Each costs time in every run, and has tests of its own.
        "checkpoint.reload_check": False,
        "eval.samples": 0,
    }


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path / "runs")
    yield workspace
    for run in workspace.list():
        if run.status in ("queued", "running"):
            workspace.stop(run.id, force=True)


@pytest.fixture
def cli(workspace):
    def invoke(*arguments, status=0):
        result = CliRunner().invoke(app, [*map(str, arguments), "--runs-dir", str(workspace.runs_dir)])
        assert result.exit_code == status, result.output
        return result.output

    return invoke


@pytest.fixture(scope="session")
def public_data():
    if "TRAINWRIGHT_TEST_DATA" not in os.environ:
        pytest.skip("TRAINWRIGHT_TEST_DATA names no folder of public sample files")
    return Path(os.environ["TRAINWRIGHT_TEST_DATA"])


@pytest.fixture(scope="session")
def cases():
    if "TRAINWRIGHT_TEST_CASES" not in os.environ:
        pytest.skip("TRAINWRIGHT_TEST_CASES names no folder of hard cases")
    return Path(os.environ["TRAINWRIGHT_TEST_CASES"])


@pytest.fixture(scope="session")
def stand_in_nvml(tmp_path_factory):
    """The environment in which a new process finds the stand-in where it looks for NVIDIA's library."""
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(tiny.__file__).with_name("stand_in_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "NVML_PID_FILE": str(folder / "pid")}
