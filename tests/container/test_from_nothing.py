"""The Dockerfile's steps on a base that is made as PyTorch's image is, and a run's life in the result."""

import json
import re
import shutil

import pytest

from support import gguf
from support.commands import until
from support.container import PATIENCE_SECONDS, SYSTEM_PATH, Engine
from support.dockerfile import CHECKOUT

TORCH = re.search(r"^torch==.+", (CHECKOUT / "constraints.txt").read_text(), re.MULTILINE)[0]
STEPS = 150


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    engine = Engine(folder := tmp_path_factory.mktemp("container"))
    apt = "DEBIAN_FRONTEND=noninteractive apt-get -y -qq"
    engine.step(
        f"{apt} update && {apt} install --no-install-recommends gcc python3-dev python3-pip"
        f" && {apt} purge make g++ 'python3*-venv' && rm -rf /var/lib/apt/lists/*"
        f" && python3 -m pip install --break-system-packages --no-cache-dir {TORCH}"
        " && ! python3 -m pip install six && ! python3 -m ensurepip --version && ! command -v make g++"
    )
    engine.build({"PATH": SYSTEM_PATH})
    yield engine
    shutil.rmtree(folder)


def test_doctor_finds_the_bases_torch_a_compiler_and_llama_cpp(engine, tmp_path):
    volumes = engine.volumes(tmp_path)
    status, said = engine.run(["trainwright", "doctor", "--json"], volumes)
    assert status == 0, said
    facts = (report := json.loads(said))["facts"]
    assert (report["warnings"], facts["C++ compiler"]) == ([], "found")
    assert facts["llama.cpp"] == "b9222 in /opt/trainwright/.venv/llama.cpp; its programs run"
    assert engine.run(["python", "-c", "import torch; print(torch.__file__)"], volumes)[1].startswith("/usr/local/lib/")


def test_a_run_saves_on_a_stop_ends_in_the_next_container_and_is_exported(engine, tmp_path):
    volumes = engine.volumes(tmp_path) | {"/data": tmp_path / "data"}
    volumes["/data"].mkdir()
    config = gguf.settings(volumes["/data"]) | {"name": "first", "model.name": "base", "data.train": "chats.jsonl"}
    config |= {"train.steps": STEPS, "compute.precision": "fp32", "checkpoint.every_steps": STEPS, "eval.samples": 0}
    for path in volumes["/data"].rglob("*"):
        path.chmod(0o755)

    def run():
        found = container.client.get("/api/runs/first").raise_for_status().json()
        assert found["status"] != "failed", found
        return found

    with engine.console(volumes, name_the_port=False) as container:
        origin, _, token = container.printed.partition("/?token=")
        assert origin == "http://127.0.0.1:7860"
        container.client.headers["Authorization"] = f"Bearer {token}"
        answer = container.client.post("/api/runs", json={"config": config})
        assert answer.is_success, answer.text
        seen = until(lambda: run()["step"], PATIENCE_SECONDS, 0.1)
        host = container.client.get("/api/machine").json()["name"]
        container.stop()
    (saved,) = (int(each.parent.name.removeprefix("step-")) for each in volumes["/runs"].glob("*/*/step-*/model"))
    assert seen <= saved < STEPS

    with engine.console(volumes) as container:
        client = container.client
        assert container.printed.endswith(token)
        client.get(container.printed)
        assert client.get("/api/machine").json()["name"] != host
        until(lambda: run()["status"] == "finished", PATIENCE_SECONDS, 0.5)
        assert (run()["step"], run()["restarts"]) == (STEPS, 1)
        report = client.post("/api/runs/first/export", json={"format": "gguf", "quantize": "q8_0"}).json()
        assert report["ok"], report
        assert list(volumes["/runs"].rglob("*-Q8_0.gguf"))
        until(lambda: len(container.first.children()) == 1, PATIENCE_SECONDS)  # None is left as a zombie.
