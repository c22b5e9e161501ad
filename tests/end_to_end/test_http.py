"""The gate, the API and downloads, on a real console."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest

from support.commands import command
from support.console import Console
from trainwright.backend import Workspace

ROUTES = [
    "/",
    "/run",
    "/config",
    "/theme.css",
    "/api/runs",
    "/live/runs",
    "/gradio_api/info",
    "/gradio_api/upload",
    "/x",
]


@pytest.fixture(scope="module")
def console(trained_once, tmp_path_factory):
    with Console(shutil.copytree(trained_once[0].runs_dir, tmp_path_factory.mktemp("http") / "runs")) as console:
        yield console


@pytest.fixture
def client(console):
    with httpx.Client(
        base_url=console.origin, headers={"Authorization": f"Bearer {console.token}"}, timeout=60, trust_env=False
    ) as client:
        yield client


@pytest.fixture
def run(console):
    return Workspace(console.runs_dir).list()[0]


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_needs_the_token_our_host_and_our_origin(client, route):
    for method in ("GET", "POST"):
        assert client.request(method, route, headers={"Authorization": ""}).status_code == 401
        assert (
            client.request(method, route, headers={"Authorization": "Bearer wrong"}, params={"token": "é"}).status_code
            == 401
        )
        for header in ({"Host": "elsewhere.example"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
            assert client.request(method, route, headers=header).status_code == 403


def test_the_token_becomes_a_cookie_and_leaves_the_address(client, console):
    del client.headers["Authorization"]
    response = client.get(f"{console.origin}//elsewhere.example/run", params={"id": "x", "token": console.token})
    assert response.headers["location"] == "/elsewhere.example/run?id=x"
    assert "HttpOnly" in response.headers["set-cookie"]
    assert console.token not in response.headers["set-cookie"]
    assert client.get("/api/runs").status_code == 200
    assert (console.runs_dir / ".token").stat().st_mode & 0o077 == 0


def test_the_api_mirrors_the_commands(client, run):
    assert client.get("/api/runs").json() == [client.get(f"/api/runs/{run.id}").json()] == [run.model_dump()]
    assert len(client.get(f"/api/runs/{run.id}/metrics").json()) == 12
    assert client.get(f"/api/runs/{run.id}/logs").headers["content-type"].startswith("text/plain")
    assert client.post(f"/api/runs/{run.id}/verify").json()["ok"]
    assert client.get("/api/runs/nothing").status_code == 404
    assert (
        client.post(f"/api/runs/{run.id}/resume", json={"overrides": ["seed=1"]}).json()["errors"][0]["key"] == "seed"
    )


def test_a_download_holds_the_model_and_its_checksums_and_nothing_else(client, run, tmp_path):
    (Path(run.model_dir) / "stray.txt").write_text("not in the manifest")
    response = client.get(f"/api/runs/{run.id}/checkpoints/12/download")
    assert int(response.headers["content-length"]) == len(response.content)
    with tarfile.open(fileobj=io.BytesIO(response.content)) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / f"{run.id}-step-12"
    saved = {path.name for path in Path(run.model_dir).iterdir()} - {"stray.txt"}
    assert {path.name for path in folder.iterdir()} == saved | {"SHA256SUMS", "trainwright-manifest.json"}
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)
    assert Workspace(tmp_path).verify(folder).ok
    (folder / "tokenizer.json").write_text("{}")
    assert not Workspace(tmp_path).verify(folder).ok


def test_a_download_reaches_nothing_outside_its_checkpoint(client, run, console):
    folder, download = Path(run.dir) / "checkpoints", f"/api/runs/{run.id}/checkpoints"
    secret = console.runs_dir / "secret"
    linked = folder / "step-000004/model/config.json"
    linked.rename(secret)
    linked.symlink_to(secret)
    manifest = json.loads((folder / "step-000008/manifest.json").read_text())
    manifest["files"]["model/../../../../secret"] = manifest["files"]["model/config.json"]
    (folder / "step-000008/manifest.json").write_text(json.dumps(manifest))
    assert [client.get(f"{download}/{step}/download").status_code for step in (4, 8, 5)] == [422, 422, 404]
    assert client.get(f"/gradio_api/file={secret}").status_code == 403


def test_a_port_in_use_is_refused(console):
    assert "is in use" in command(Workspace(console.runs_dir), "ui", "--port", console.port, status=2)
