"""The gate, the API and downloads, on a real console."""

import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest

from support import reference, tiny
from support.commands import command
from support.console import Console
from trainwright.backend import Workspace

ROUTES = [
    "/",
    "/run",
    "/config",
    "/theme.css",
    "/api/runs",
    "/api/openapi.json",
    "/api/uploads/x",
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
    return Workspace(console.runs_dir).list()[-1]


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_needs_the_token_our_host_and_our_origin(client, route):
    for method in ("GET", "POST"):
        assert client.request(method, route, headers={"Authorization": ""}).status_code == 401
        assert (
            client.request(method, route, headers={"Authorization": "Bearer wrong"}, params={"token": "é"}).status_code
            == 401
        )
        for header in (
            {"Host": "elsewhere.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"X-Forwarded-Host": "elsewhere.example", "Origin": "http://elsewhere.example"},
        ):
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
    assert client.get("/api/runs").json()[-1] == client.get(f"/api/runs/{run.id}").json() == run.model_dump()
    workspace, base = Workspace(Path(run.dir).parent), f"/api/runs/{run.id}"
    written = [json.loads(line) for line in Path(run.dir, "events.jsonl").read_text().splitlines()]
    steps = [event for event in written if event["kind"] == "step"]
    assert client.get(f"{base}/metrics").json() == steps
    assert client.get(f"{base}/metrics?after=10").json() == steps[10:] != []
    assert client.get(f"{base}/timeline").json() == [notice.model_dump() for notice in workspace.timeline(run.id)]
    log = Path(run.dir, "train.log").read_bytes()
    assert [client.get(f"{base}/logs?offset={at}").content for at in (0, 5, -9, 10**9)] == [log, log[5:], log[-9:], b""]
    assert client.get(f"{base}/logs").headers["content-type"].startswith("text/plain")
    assert client.post(f"{base}/move?position=1").status_code == 422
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


def test_the_best_checkpoint_can_be_named_but_not_deleted_by_that_name(client, run):
    base = f"/api/runs/{run.id}"
    best = min(client.get(f"{base}/checkpoints").json(), key=lambda each: each["scores"]["loss"])["step"]
    assert f"-step-{best}.tar" in client.head(f"{base}/checkpoints/best/download").headers["content-disposition"]
    assert client.post(f"{base}/verify?step=best").json()["levels"][0]["summary"].startswith(f"Step {best}:")
    assert client.delete(f"{base}/checkpoints/best").status_code == 422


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


def test_bad_requests_are_refused_in_words(client, console, run):
    def keys(response):
        assert response.status_code == 422
        return [error["key"] for error in response.json()["errors"]]

    assert keys(client.post("/api/runs", content="task: sft")) == ["body"]
    assert keys(client.post("/api/runs", json={"confg": {}})) == ["config", "confg"]
    assert {"task", "model.name"} <= set(keys(client.post("/api/runs", json={"config": {"task": "x"}})))
    assert keys(client.post(f"/api/runs/{run.id}/export", json={"dtype": "int3"})) == ["dtype"]
    assert keys(client.post(f"/api/runs/{run.id}/checkpoints/12/ask", json={"prompt": " "})) == ["prompt"]
    assert keys(client.post("/api/import", files={"files": ("a.yaml", b"[")})) == ["a.yaml"]
    latin = json.dumps({"config": {"task": "sft", "model.name": run.model, "data.train": "caf\udce9.csv"}})
    assert keys(client.post("/api/runs", content=latin, headers={"Content-Type": "application/json"})) == ["data.train"]
    before = sorted(console.runs_dir.glob("uploads/**/*"))
    assert keys(client.put("/api/uploads/.hidden", content="x")) == ["name"]
    assert keys(client.put("/api/uploads/empty.jsonl")) == ["empty.jsonl"]
    assert sorted(console.runs_dir.glob("uploads/**/*")) == before
    assert client.delete("/api/exports/%2e%2e").status_code == 404


def test_the_openapi_description_and_the_manual_list_the_same_routes(client):
    description = client.get("/api/openapi.json").json()
    described = {
        (method.upper(), re.sub(r"{(\w+)}", lambda name: name[1].upper(), path))
        for path, methods in description["paths"].items()
        for method in methods
    }
    manual = (Path(__file__).parents[2] / "docs/http.md").read_text()
    assert described == set(re.findall(r"`(GET|POST|PUT|PATCH|DELETE) (/api/(?!openapi)[\w/.-]+)", manual))
    assert description["components"]["securitySchemes"] == {"token": {"type": "http", "scheme": "bearer"}}
    assert all(target.startswith("#/") for target in re.findall(r'"\$ref": "(.*?)"', json.dumps(description)))


def test_a_run_is_submitted_followed_verified_exported_and_downloaded_with_curl_alone(
    console, config, chat_file, tmp_path
):
    def curl(path, *options, body=None):
        options += ("-H", "Content-Type: application/json", "-d", json.dumps(body)) if body is not None else ()
        command = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", "-H", f"Authorization: Bearer {console.token}"]
        done = subprocess.run([*command, *options, f"{console.origin}/api/{path}"], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout and json.loads(done.stdout)

    data = curl("uploads/", "-T", chat_file)["path"]
    assert Path(data).read_bytes() == chat_file.read_bytes()
    assert curl("data", body={"data": data})["rows"] == 40
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    assert curl("import", "-F", "files=@ds.json")["config"]["compute"]["strategy"] == "zero2"
    chosen = curl("import", "-F", "files=@ds.json", "-F", "overrides=grpo.rewards=[valid_json]")
    assert chosen["config"]["grpo"]["rewards"] == ["valid_json"]

    overrides = ["train.steps=6", "lora.rank=4", "checkpoint.every_steps=3"]
    submission = {"config": config | {"data.train": data}, "overrides": overrides}
    assert curl("check", body=submission)["recipe"]["steps"] == 6
    run = curl("runs", body=submission)["id"]
    assert curl(f"runs/{run}/wait?timeout=0")["status"] == "running"
    assert curl(f"runs/{run}/wait?timeout=600")["status"] == "finished"
    assert [step["step"] for step in curl(f"runs/{run}/metrics")] == [1, 2, 3, 4, 5, 6]
    assert curl(f"runs/{run}/verify", "-X", "POST")["ok"]
    assert curl(f"runs/{run}/checkpoints/6/pin", "-X", "PUT")["pinned"]
    curl(f"runs/{run}/checkpoints/3", "-X", "DELETE")
    assert [info["step"] for info in curl(f"runs/{run}/checkpoints")] == [6]

    merged = curl(f"runs/{run}/export", body={"merge": True})["name"]
    curl(f"runs/{run}/checkpoints/6/download", "-OJ")
    curl(f"exports/{merged}/download", "-OJ")
    curl(f"exports/{merged}", "-X", "DELETE")
    assert curl("exports") == []
    losses = []
    for name in (f"{run}-step-6", merged):
        subprocess.run(["tar", "xf", f"{name}.tar"], cwd=tmp_path, check=True)
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=tmp_path / name, check=True)
        losses.append(reference.chat_loss(reference.load_stock(tmp_path / name), tmp_path / name, tiny.chats(8)))
    assert not (tmp_path / merged / "adapter_config.json").exists()
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


def test_a_port_in_use_is_refused(console):
    assert "is in use" in command(Workspace(console.runs_dir), "ui", "--port", console.port, status=2)
