"""Pushing an export, through the real Hub library, to a stand-in on this machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from trainwright.backend import InputError

TOKEN = "hf_madeUpForThisTest"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/api/models/me/model") and self.server.repository:
            self.reply(200, self.server.repository | {"siblings": [{"rfilename": name} for name in self.server.files]})
        else:
            self.reply(404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        address = f"{constants.ENDPOINT}/me/model"
        if self.path == "/api/validate-yaml":
            self.reply(200, {})
        elif self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(403, {"error": f"{self.headers['Authorization']} may not write"})
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            hub.repository = {"id": "me/model", "private": asked.get("private", asked.get("visibility") == "private")}
            self.reply(200, {"url": address})
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply(200, {"files": [{"path": file["path"]} | modes for file in json.loads(body)["files"]]})
        else:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply(200, {"commitUrl": f"{address}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def reply(self, status, content, headers=()):
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, in_process):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repository, server.files, server.token = None, {}, TOKEN
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("public", [False, True])
def test_a_push_sends_the_export_and_is_private_unless_asked(workspace, run_of, hub, public, tmp_path):
    run, options = run_of("lora").folder.id, {"public": True} if public else {}
    report = workspace.export(run, tmp_path / "out", push="me/model", **options)
    assert report.pushed_to == f"{constants.ENDPOINT}/me/model"
    assert hub.repository["private"] is not public
    assert hub.files == {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    with pytest.raises(InputError, match="already holds files"):
        workspace.export(run, tmp_path / "again", push="me/model", **options)
    assert not (tmp_path / "again").exists()


def test_a_private_push_never_lands_in_a_public_repository(workspace, run_of, hub, tmp_path):
    hub.repository = {"id": "me/model", "private": False}
    with pytest.raises(InputError, match="exists and is public"):
        workspace.export(run_of("lora").folder.id, tmp_path / "out", push="me/model")
    assert hub.files == {}


def test_a_refused_push_keeps_the_export_and_does_not_show_the_token(workspace, run_of, hub, tmp_path, capfd):
    hub.token = "another"
    with pytest.raises(InputError, match=r"may not write.*is complete") as refused:
        workspace.export(run_of("lora").folder.id, tmp_path / "out", push="me/model")
    assert TOKEN not in str(refused.value) + "".join(capfd.readouterr())
    assert workspace.verify(tmp_path / "out").ok
    (job,) = workspace.jobs()
    assert (job.status, job.result["dir"]) == ("failed", str(tmp_path / "out")) and "may not write" in job.message
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())

    hub.token, written = TOKEN, {file.name: file.stat().st_mtime_ns for file in (tmp_path / "out").iterdir()}
    workspace.retry_job(job.id)
    assert workspace.wait_job(job.id).result["pushed_to"] == f"{constants.ENDPOINT}/me/model"
    assert {name: (tmp_path / "out" / name).stat().st_mtime_ns for name in hub.files} == written
