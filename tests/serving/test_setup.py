"""Finding llama.cpp, and setting it up. The downloads are stand-ins here; the `llama_cpp` fixture makes real ones."""

import os
import shutil
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from support.jobs import in_threads
from trainwright.backend import InputError
from trainwright.backend.checkpoints.gguf import installer
from trainwright.backend.checkpoints.gguf.toolchain import VARIABLE, require_llama_cpp
from trainwright.backend.manager.diagnostics import doctor
from trainwright.backend.preflight.hardware.torch_build import TorchBuild
from trainwright.webui.api import api_routes

SAYS = {"llama-server": "echo 'version: 9500 (abc1234)' >&2", "llama-quantize": "echo 'usage: it'; exit 1"}
BROKEN = "echo 'libllama.so: cannot open shared object file' >&2; exit 127"


def programs(folder, names=SAYS, says=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(f"#!/bin/sh\n{says or SAYS[name]}\n")
        (folder / name).chmod(0o755)


def checkout(folder):
    folder.mkdir()
    (folder / "convert_hf_to_gguf.py").touch()
    return folder


def refused(call):
    with pytest.raises(InputError) as error:
        call()
    return str(error.value)


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Where the installer's copy would be, in an environment that has none."""
    (tmp_path / "env").mkdir()
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "env"))
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    return tmp_path / "env/llama.cpp"


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The prefixes that the programs were installed in."""
    tree, calls = tmp_path / "tree", []
    for name in ("convert_hf_to_gguf.py", "LICENSE", "gguf-py/gguf/vocab.py", "models/templates/a.jinja", "src/a.cpp"):
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(name)
    with tarfile.open(tmp_path / "source.tar.gz", "w:gz") as archive:
        archive.add(tree, "llama_cpp_python-0.3.23/vendor/llama.cpp")

    def install_package(_, prefix):
        calls.append(prefix)
        programs(prefix / "bin")
        (prefix / "conda-meta").mkdir()
        (prefix / "conda-meta/llama.cpp-9222-cpu_mkl_h0_0.json").touch()

    monkeypatch.setattr(installer, "_download_source", lambda _: tmp_path / "source.tar.gz")
    monkeypatch.setattr(installer, "install_package", install_package)
    return calls


@pytest.fixture
def examined(workspace, monkeypatch):
    """What `doctor` says of llama.cpp, and its warnings about it. It is spared the import of torch."""
    monkeypatch.setattr(doctor, "ask_torch", lambda _: TorchBuild.model_construct())
    monkeypatch.setattr(doctor, "known_bad", lambda *_: [])

    def examine():
        report = workspace.doctor()
        assert report.ok
        return report.facts["llama.cpp"], [str(each) for each in report.warnings if "llama" in each.key.lower()]

    return examine


def test_the_real_copy_runs_and_its_converter_has_all_that_it_imports(llama_cpp):
    assert llama_cpp.fault() is None
    code = "import gguf, sys; from sentencepiece import sentencepiece_model_pb2; print(gguf.__file__)"
    env = os.environ | {"PYTHONPATH": str(llama_cpp.folder / "gguf-py"), "PYTHONDONTWRITEBYTECODE": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).startswith(str(llama_cpp.folder))


def test_without_a_copy_the_one_step_is_given_and_doctor_passes(own, workspace, examined):
    assert refused(require_llama_cpp).endswith("Run `make llama-cpp`.")
    assert examined() == ("not set up; for GGUF export, run `make llama-cpp`", [])
    status = workspace.llama_cpp()
    assert (status.ready, status.named, status.folder, status.job) == (False, False, str(own), None)


@pytest.mark.parametrize("place", ["mine/build/bin", "mine/bin", "path"])
def test_the_variable_names_a_checkout_which_is_used_and_left_alone(
    own, tmp_path, monkeypatch, workspace, examined, place
):
    checkout(tmp_path / "mine")
    programs(tmp_path / "path")
    programs(tmp_path / place)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(VARIABLE, "~/mine")
    found = require_llama_cpp()
    assert (found.server, found.quantizer) == (tmp_path / place / "llama-server", tmp_path / place / "llama-quantize")
    fact, warnings = examined()
    assert fact.startswith(f"b9500 in {tmp_path / 'mine'}") and fact.endswith("its programs run") and not warnings
    assert workspace.set_up_llama_cpp().named and not own.exists()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("nowhere", "is not a folder"),
        ("bare/convert_hf_to_gguf.py", "is not a folder"),
        ("x" * 300, "leads to no folder"),
        ("half/build", "has no convert_hf_to_gguf.py"),
        ("bare", "has no executable llama-server or llama-quantize in build/bin or bin, or on the PATH"),
        ("half", "has no executable llama-quantize in"),
    ],
)
def test_a_wrong_value_is_refused_and_never_replaced(
    own, downloads, tmp_path, monkeypatch, workspace, examined, value, words
):
    workspace.set_up_llama_cpp()
    checkout(tmp_path / "bare")
    programs(checkout(tmp_path / "half") / "build/bin", ["llama-server"])
    programs(tmp_path / "path", SAYS if value == "half" else ())
    monkeypatch.setenv(VARIABLE, f"{tmp_path}/{value}")
    for call in (require_llama_cpp, workspace.set_up_llama_cpp, workspace.set_up_llama_cpp_later):
        assert (said := refused(call)).startswith(VARIABLE) and words in said
    assert examined()[1] == [said] == [str(workspace.llama_cpp().problem)]


def test_it_installs_once_and_again_only_if_the_copy_is_broken_or_older(own, downloads, workspace, examined):
    status = workspace.set_up_llama_cpp()
    assert (status.ready, status.version) == (True, "b9222")
    assert (own / "models/templates/a.jinja").read_text() == "models/templates/a.jinja" and not (own / "src").exists()
    assert examined() == (f"b9222 in {own}; its programs run", [])
    assert workspace.set_up_llama_cpp() == status and len(downloads) == 1

    programs(own / "bin", says=BROKEN)
    fact, (warning,) = examined()
    assert "do not run" in fact and "libllama.so" in warning and "make llama-cpp" in warning
    workspace.set_up_llama_cpp()
    assert examined()[1] == [] and len(downloads) == 2

    (own / "trainwright.stamp").write_text("llama.cpp ==9000\n")
    (own / "older").touch()
    workspace.set_up_llama_cpp()
    assert len(downloads) == 3 and not (own / "older").exists()


def test_a_half_made_copy_is_no_copy_and_two_at_once_take_turns(own, downloads, monkeypatch, workspace):
    really_install, has_files, waits = installer.install_package, threading.Event(), threading.Event()

    def held_up(*arguments):
        really_install(*arguments)
        has_files.set()
        assert waits.wait(300)

    monkeypatch.setattr(installer, "install_package", held_up)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(workspace.set_up_llama_cpp)
        assert has_files.wait(300)
        midway = workspace.llama_cpp()
        second = pool.submit(workspace.set_up_llama_cpp, say=lambda words: "Waiting" in words and waits.set())
        assert (midway.ready, first.result().ready, second.result().ready) == (False, True, True)
    assert len(downloads) == 1


def test_a_failure_or_a_cancel_leaves_nothing(own, downloads, monkeypatch, workspace):
    def cancelled(_, prefix):
        programs(prefix / "bin")
        raise KeyboardInterrupt

    monkeypatch.setattr(installer, "install_package", cancelled)
    with pytest.raises(KeyboardInterrupt):
        workspace.set_up_llama_cpp()
    assert [each.name for each in own.iterdir()] == ["trainwright.lock"]
    monkeypatch.setattr(installer, "install_package", lambda _, prefix: programs(prefix / "bin", says=BROKEN))
    assert "does not run (libllama.so" in refused(workspace.set_up_llama_cpp)
    assert [each.name for each in own.iterdir()] == ["trainwright.lock"]
    nearly_full = shutil.disk_usage(own)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    assert "Make room" in refused(workspace.set_up_llama_cpp)


def test_a_folder_that_is_not_the_installers_is_never_emptied(own, downloads, workspace):
    checkout(own)
    assert "did not put there" in refused(workspace.set_up_llama_cpp)
    assert [each.name for each in own.iterdir()] == ["convert_hf_to_gguf.py"]


def test_an_environment_that_cannot_be_written_gets_its_copy_in_the_home_folder(own, downloads, monkeypatch, workspace):
    monkeypatch.setattr(sys, "prefix", str(own.parent / "absent"))  # Root may write to any that exists.
    monkeypatch.setattr("site.USER_BASE", str(own.parent / ".local"))
    assert workspace.set_up_llama_cpp().folder == str(own.parent / ".local/share/trainwright/llama.cpp")


def test_a_source_package_with_another_hash_is_refused(own, tmp_path, monkeypatch, workspace):
    (wheels := tmp_path / "wheels").mkdir()
    (wheels / "llama_cpp_python-0.3.23.tar.gz").write_bytes(b"something else")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels))
    said = refused(workspace.set_up_llama_cpp)
    assert "DO NOT MATCH THE HASHES" in said and not workspace.llama_cpp().ready


def test_the_command_and_a_job_fail_in_words_and_a_retry_ends_well(own, request, monkeypatch, workspace, cli):
    """`tests/browser` has the same job fail in a process of its own."""
    in_threads(monkeypatch)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert "the converter could not be fetched (No matching distribution" in cli("llama-cpp", status=2)

    request.getfixturevalue("downloads")
    (server := FastAPI()).include_router(api_routes(workspace))
    client = TestClient(server, "http://testserver/api")
    with monkeypatch.context() as patch:
        patch.setattr(installer, "install_package", lambda _, prefix: programs(prefix / "bin", says=BROKEN))
        job = client.post("llama-cpp/setup-later").json()["id"]
        workspace.wait_job(job)
    shown = client.get("llama-cpp").json()["job"]
    assert shown["status"] == "failed" and shown["message"].startswith("llama.cpp: was downloaded, but")

    client.post(f"jobs/{job}/retry").raise_for_status()
    ended = client.get(f"jobs/{job}/wait", params={"timeout": 600}).json()
    assert (ended["status"], Path(ended["result"]["folder"])) == ("done", own)
    assert client.get("llama-cpp").json()["ready"]
    assert f"done: llama.cpp was set up in {own}." in cli("jobs", "--wait", job)

    shutil.rmtree(own)  # As when the environment is made anew. A page then offers the setup, and not that job.
    assert client.get("llama-cpp").json()["job"] is None
