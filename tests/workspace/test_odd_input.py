"""Bodies that are too large, paths that lead nowhere, and run folders of any name, at one real console."""

import io
import json
import re
import shutil
import tarfile
from pathlib import Path
from urllib.parse import quote, unquote

import pytest

from support.disks import User, pages_of, unprivileged
from trainwright.backend import InputError, Workspace
from trainwright.backend.paths import user_path

NAMES = ["模型", "v1.0-best", "a 'b\" #1 %41 ?x&y=[ab]*", "长" * 85]
PATHS = ["~nobody/x", "~nosuchuser/x", "/tmp/a\0b", "~a\0b", "/tmp/" + "x" * 300, "/a" * 3000, "/tmp/\ud800"]
MIB = 1 << 20


@pytest.fixture(scope="module")
def root(tmp_path_factory, trained):
    root = tmp_path_factory.mktemp("odd") / "runs"
    for name in (*NAMES, "state.json", "run.json", "events.jsonl"):
        shutil.copytree(trained["full"].path, root / name)
        if (root / name / name).exists():
            (root / name / name).write_text("")
    for folder in (root, root / "exports"):
        (folder / "lost+found").mkdir(mode=0, parents=True)
    (root / "loop").symlink_to("loop")
    return root


@pytest.fixture(scope="module")
def client(root):
    with User(root, unprivileged()).console() as client:
        yield client


def file_name(response):
    header = response.headers["content-disposition"]
    plain, exact = re.fullmatch(r"""attachment; filename="([^"]+)"(?:; filename\*=UTF-8''(\S+))?""", header).groups()
    return unquote(exact) if exact else plain


@pytest.mark.parametrize("name", [*NAMES, "state.json", "run.json", "events.jsonl"], ids=lambda name: name[:12])
def test_a_renamed_or_damaged_run_has_its_pages_and_downloads(client, root, name):
    base = f"/api/runs/{quote(name)}"
    status = "finished" if name in NAMES else "damaged"
    assert client.get(base).json()["status"] == status
    assert status in pages_of(client, name, 6)["run"].lower()
    assert file_name(client.get(f"{base}/metrics.csv")).startswith(name[:40])
    download = client.get(f"{base}/checkpoints/6/download")
    assert file_name(download).startswith(name[:40])
    with tarfile.open(fileobj=io.BytesIO(download.content)) as archive:
        sent = archive.extractfile(f"{file_name(download).removesuffix('.tar')}/model.safetensors").read()
    assert sent == (root / name / "checkpoints/step-000006/model/model.safetensors").read_bytes()


def test_an_export_of_a_renamed_run_without_its_config_is_kept_under_its_name(client, root):
    name = f"{NAMES[0]} {NAMES[2]}"
    shutil.copytree(root / "run.json", root / name)
    report = client.post(f"/api/runs/{quote(name)}/export", json={}).json()
    assert (report["ok"], report["name"]) == (True, f"{name}-step-6")
    assert [each["name"] for each in client.get("/api/exports").json()] == [report["name"]]
    assert file_name(client.get(f"/api/exports/{quote(report['name'])}/download")) == f"{name}-step-6.tar"
    assert client.delete(f"/api/exports/{quote(report['name'])}").status_code == 204
    assert [path.name for path in (root / "exports").iterdir()] == ["lost+found"]


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    "route", ["/api/check", "/api/import", "/api/runs/x/checkpoints/6/ask", "/gradio_api/queue/join", "/login"]
)
def test_a_body_of_100_mb_is_refused_and_never_held(client, route, chunked):
    client.get("/api/runs")
    Path(f"/proc/{client.pid}/clear_refs").write_text("5")  # The peak starts again.
    before = peak_bytes(client.pid)
    headers = {"Content-Type": "application/json"} | ({} if chunked else {"Content-Length": str(100 * MIB)})
    answer = client.post(route, content=(b" " * MIB for _ in range(100)), headers=headers)
    assert (answer.status_code, answer.json()["ok"], answer.json()["errors"][0]["key"]) == (413, False, "body")
    assert peak_bytes(client.pid) - before < 25 * MIB


def test_bodies_within_their_limits_arrive_whole(client):
    body = json.dumps({"prompt": "", "images": ["A" * 9 * MIB], "max_tokens": 0}).encode()
    parts = (body[start : start + 99_999] for start in range(0, len(body), 99_999))
    route, headers = "/api/runs/v1.0-best/checkpoints/6/ask", {"Content-Type": "application/json"}
    assert client.post(route, content=parts, headers=headers).json()["errors"][0]["key"] == "max_tokens"
    assert client.put("/api/uploads/rows.txt", content=b"row\n" * 5 * MIB).json()["size_bytes"] == 20 * MIB
    assert client.post("/gradio_api/upload", files={"files": ("rows.txt", b"row\n" * 2 * MIB)}).status_code == 200


@pytest.mark.parametrize("path", [*PATHS, "LOOP"], ids=lambda path: ascii(path[:14]))
def test_a_path_that_no_file_can_have_is_refused_by_every_route(client, root, config, path):
    path = path.replace("LOOP", str(root / "loop/x"))
    model = str(root / "v1.0-best/checkpoints/step-000006/model")
    keys = ("model.name", "model.chat_template", "data.train", "data.eval")
    asked = [("check", {"config": config | {key: path}}) for key in keys]
    asked += [("check", {"config": path}), ("runs", {"config": path}), ("data", {"data": path})]
    asked += [("verify", {"folder": path}), ("verify", {"folder": model, "base": path})]
    asked += [("repair", {"folder": path, "to": str(root / "new")}), ("repair", {"folder": model, "to": path})]
    asked += [("runs/v1.0-best/export", {"to": path})]
    for route, body in asked:
        answer = client.post(f"/api/{route}", content=json.dumps(body), headers={"Content-Type": "application/json"})
        assert answer.status_code in (200, 404, 422), (route, body)
        assert answer.json()["errors"], (route, body)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: ascii(path[:14]))
def test_a_path_that_no_file_can_have_is_refused_in_python(workspace, path):
    for use in (Workspace, workspace.import_config, workspace.gpu_report, workspace.show):
        with pytest.raises(InputError):
            use(path)


def test_the_commands_refuse_an_unknown_home_in_words(root):
    assert "no such user has a home" in User(root).refusal("export", "v1.0-best", "--to", "~nobody/x")
    assert "no such user has a home" in User(root, ["env", "TRAINWRIGHT_CACHE=~nosuchuser/x"]).refusal("list")


def test_a_tilde_is_a_home_or_the_start_of_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ada")
    Path("~$rows.xlsx").touch()
    assert [user_path(each) for each in ("~/x", "~$rows.xlsx")] == [Path("/home/ada/x"), tmp_path / "~$rows.xlsx"]
