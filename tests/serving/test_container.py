"""The Dockerfile's steps, replayed on a base that has our packages and llama.cpp already.

`tests/container` replays them on one that has only torch, and trains there.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from support import dockerfile
from support.container import SYSTEM_PATH, Engine
from support.dockerfile import CHECKOUT
from trainwright.backend import InputError
from trainwright.webui.server.proxy import as_origin

INIT = [sys.executable, CHECKOUT / "scripts/container_init.py"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory, llama_cpp):
    engine = Engine(folder := tmp_path_factory.mktemp("container"))
    if not Path(sys.base_prefix).is_relative_to("/usr"):
        engine.lend(sys.base_prefix)
    engine.lend(sys.prefix, "/base")
    engine.lend(llama_cpp.server.resolve().parents[1], "/llama.cpp")
    packages = Path("/base", Path(sysconfig.get_path("purelib")).relative_to(sys.prefix))
    engine.step(f"rm -rf {packages}/*trainwright* /base/bin/trainwright; touch /llama.cpp/convert_hf_to_gguf.py")
    engine.build({"PATH": f"/base/bin:{SYSTEM_PATH}", "TRAINWRIGHT_LLAMA_CPP": "/llama.cpp"})
    yield engine
    shutil.rmtree(folder)


def test_the_console_starts_without_root_and_its_printed_address_signs_in(engine, tmp_path):
    volumes = engine.volumes(tmp_path)
    with engine.console(volumes) as container:
        client, origin = container.client, str(container.client.base_url)
        assert client.get("/api/runs").status_code == 401
        assert "Trainwright" in client.get(container.printed, follow_redirects=True).raise_for_status().text
        assert client.get("/api/llama-cpp").json()["ready"]
        assert client.post("/api/llama-cpp/setup", headers={"Origin": origin}).json()["ready"]
        assert client.get("/api/runs", headers={"Host": "localhost:8000"}).json() == []
        assert client.get("/api/runs", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
        assert {each.uids().effective for each in [container.first, *container.first.children()]} == {1000}
        assert container.stop().splitlines() == ["Runs are kept in /runs, and continue if the console is closed."]
    token = volumes["/runs"] / ".token"
    assert container.printed == f"{origin}/?token={token.read_text()}" and token.stat().st_uid == 1000


def test_any_user_has_the_bases_torch_and_can_write_the_volumes_but_not_the_program(engine, tmp_path):
    code = (
        "import getpass, os, importlib.metadata as m, huggingface_hub.constants as c, trainwright.backend as b\n"
        "os.makedirs(c.HF_HUB_CACHE + '/model'); os.makedirs(os.path.expanduser('~/.triton')); getpass.getuser()\n"
        "print(m.distribution('torch').locate_file('').parts[1], m.version('torch'))\n"
        "print(b.__file__, os.access(b.__file__, os.W_OK))"
    )
    volumes = engine.volumes(tmp_path)
    status, said = engine.run(["python", "-c", code], volumes, user="4321:4321")
    assert (status, said) == (0, f"base {version('torch')}\n/opt/trainwright/backend/__init__.py False\n")
    assert (volumes["/cache"] / "huggingface/hub/model").is_dir()


def test_the_base_has_the_tested_torch_and_the_manual_names_what_the_image_has():
    image = dockerfile.replay((CHECKOUT / "Dockerfile").read_text(), {"PATH": ""}, lambda *_: None, lambda *_: None)
    tested = re.search(r"^torch==(.+)", (CHECKOUT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert image.base.startswith(f"pytorch/pytorch:{tested}-cuda")
    assert image.env["TRAINWRIGHT_PUBLIC_URL"] == f"http://127.0.0.1:{image.ports[0]}"
    manual = (CHECKOUT / "docs/container.md").read_text()
    assert image.base in manual and all(f":{volume} " in manual for volume in image.volumes)


def test_runs_tokens_and_environments_stay_out_of_the_image(tmp_path):
    wanted = ["README.md", "assets/samples/chats.jsonl", "backend/data/rows.py", "scripts/install.py"]
    private = ["runs/.token", ".env", ".git/config", ".venv/bin/python", "backend/data/__pycache__/rows.pyc", "a.csv"]
    for name in (*wanted, *private, "scripts/mine.sh"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    shutil.copy(CHECKOUT / ".dockerignore", tmp_path)
    assert dockerfile.context_files(tmp_path) == wanted


def test_a_public_url_is_a_scheme_a_host_and_a_port():
    assert as_origin("", "/tw") == ""
    assert as_origin("http://[::1]:8000/", "") == "http://[::1]:8000"
    assert as_origin("https://gpu.example/tw/", "/tw") == "https://gpu.example"
    for wrong in ("localhost:8000", "http://a/tw", "http://a:99999", "http://a?b", "http://[:]", "http://me@a", "/"):
        with pytest.raises(InputError, match="--public-url"):
            as_origin(wrong, "")


SUPERVISOR = """
import os, signal, subprocess, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
code = "import signal; signal.pthread_sigmask(signal.SIG_SETMASK, []); input()"
rank = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE)
print(os.getpid(), flush=True)
signal.sigwait([signal.SIGTERM])
print("asked", flush=True)
open(sys.argv[1]).read()
rank.communicate(b"save\\n")
print("saved" if rank.returncode == 0 else "lost", flush=True)
"""


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, "by itself"])
def test_the_first_process_adopts_a_supervisor_and_stays_until_its_ranks_have_saved(tmp_path, ending):
    os.mkfifo(gate := tmp_path / "gate")
    script = '(true &); ("$0" -c "$1" "$2" &); read line; exit 3'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*INIT, "sh", "-c", script, sys.executable, SUPERVISOR, gate], text=True, **pipes) as init:
        supervisor = psutil.Process(int(init.stdout.readline()))
        init.send_signal(ending) if isinstance(ending, int) else init.stdin.close()
        assert init.stdout.readline() == "asked\n"
        assert supervisor.ppid() == init.pid
        gate.write_text("")
        assert init.wait() == (143 if isinstance(ending, int) else 3)
        assert init.stdout.read() == "saved\n" and not supervisor.is_running()


def test_a_command_that_is_not_there_is_named():
    done = subprocess.run([*INIT, "doctor-of-nothing"], capture_output=True, text=True)
    assert done.returncode == 127 and "doctor-of-nothing: No such file" in done.stderr
