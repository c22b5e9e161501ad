"""`clean` frees all that nothing needs, and nothing else."""

import asyncio
import io
import os
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

from support.batched import Launch, Trained
from support.commands import command, folder_of, until
from support.console import Console
from support.jobs import without_processes
from support.written import holding, write_run
from trainwright.backend import InputError, Workspace
from trainwright.backend.config.loading import load_config
from trainwright.backend.core.workers.describe import describe
from trainwright.backend.data.holds import FORM_MARK
from trainwright.backend.data.hub import remembered_file
from trainwright.backend.data.sources import SPLITS
from trainwright.backend.data.tokenize.tokens import IMAGE_ENTRY, IMAGE_TABLE
from trainwright.backend.manager.jobs import control
from trainwright.backend.manager.tidying import cleaning
from trainwright.backend.preflight.models import description_folder, locate_model
from trainwright.backend.store.files import building
from trainwright.webui.api.waiting import result
from trainwright.webui.server.uploads import keep_upload

KEY = "0123456789abcdef" * 2


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    """The session's cache is other tests' too."""
    monkeypatch.delenv("TRAINWRIGHT_CACHE")
    monkeypatch.setattr(cleaning, "_PATIENCE_SECONDS", 0)


def described(workspace, model):
    """Here, which spares a process."""
    config = load_config({"task": "sft", "model.name": model, "data.train": "unused"}).config
    with building(description_folder(locate_model(config.model), config, workspace.runs_dir / ".cache")) as draft:
        describe(draft, "sft", config.model)
    return str(model)


def upload(workspace, name, content, in_form=False):
    workspace.runs_dir.mkdir(exist_ok=True)
    (file := workspace.runs_dir.parent / name).write_bytes(content)
    kept = keep_upload(file, workspace.runs_dir)
    if not in_form:
        os.utime(kept.with_name(FORM_MARK), (0, time.time() - 25 * 3600))
    return kept


def plant(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("" if name.endswith(".lock") else '{"format_version": 1}')
    return {root / name for name in names}


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def kept_for(report):
    return {item.title: item.kept_for for group in report.groups for item in group.kept}


def test_after_a_clean_each_run_starts_resumes_exports_and_trains_again(
    workspace, copy_of, trained, config, chat_file, monkeypatch
):
    parent, lora = copy_of("full"), copy_of("lora")
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.write(chat_file, "rows/train.jsonl")
    template = b"{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    asked = config | {
        "model.name": described(workspace, workspace.starting_point(parent.id, 4)),
        "model.chat_template": str(upload(workspace, "chat.jinja", template)),
        "data.train": str(upload(workspace, "rows.zip", packed.getvalue())),
        "lora.rank": 4,
        "train.steps": 2,
    }
    launch = Launch(workspace, 1, cpu=True)
    child, resumed = launch.add(asked), launch.add_resumed(Trained(folder_of(lora)), 2)
    shutil.rmtree(child.folder.path / "parent-model")  # As in a run of an earlier release.
    unneeded = [Path(workspace.starting_point(parent.id, 2)), upload(workspace, "old.jsonl", b"{}")]
    workspace.remove(parent.id)
    cache, before = workspace.runs_dir / ".cache", files_in(workspace.runs_dir)
    assert {path.name for path in cache.iterdir()} >= {"archives", "models", "tokens"}

    shown = command(workspace, "clean", "--json")
    assert files_in(workspace.runs_dir) == before
    assert command(workspace, "clean", "--yes", "--json") == shown | {"cleaned": True}
    assert (files_in(cache), [path.exists() for path in unneeded]) == (set(), [False, False])
    assert workspace.clean().freed_bytes == 0

    launch.run()
    whole = Trained(trained["lora"]).weights
    assert all(torch.equal(value, whole[name]) for name, value in resumed.weights.items())
    without_processes(monkeypatch)
    assert workspace.export(child.folder.id, merge=True).ok
    described(workspace, asked["model.name"])
    assert workspace.check(asked).ok

    # Stock peft looks for a kept adapter's base in its run's folder. Once that is gone, the starting point is kept.
    adapter = workspace.export(child.folder.id)
    assert workspace.removal(child.folder.id).needed_by == [adapter.name]
    workspace.remove(child.folder.id, force=True)
    assert list(kept_for(workspace.clean(yes=True)).values()) == [f"It is needed by the export “{adapter.name}”."]
    assert workspace.verify(adapter.dir, behaviour=True).levels[2].outcome == "passed"
    workspace.delete_export(adapter.name)
    assert (kept_for(workspace.clean(yes=True)), Path(asked["model.name"]).exists()) == ({}, False)


@pytest.mark.parametrize("fault", ["moved", "link", "glob", "empty", "{}", "lost", "newer", "unmounted"])
def test_a_moved_or_damaged_workspace_keeps_what_a_run_may_need(workspace, tmp_path, fault):
    root, data = workspace.runs_dir, upload(workspace, "chats.jsonl", b"{}")
    (weights,) = plant(root, f".starting-points/{KEY[:12]}/first-step-4/model.safetensors")
    spare = upload(workspace, "spare.jsonl", b"[]")
    (tmp_path / "base").symlink_to(weights.parent)
    model = tmp_path / "base" if fault == "link" else weights.parent
    named = data.with_name("*.jsonl") if fault == "glob" else data
    run = write_run(root, "second", config={"model.name": str(model), "data.train": str(named)}, saves=[60])
    needed = [path.relative_to(root) for path in (data, weights)]
    if fault == "moved":
        root = root.rename(tmp_path / "elsewhere")
    elif fault == "lost":
        run.spec_file.unlink()
    elif fault == "unmounted":
        shutil.rmtree(run.path)
        run.path.symlink_to(tmp_path / "other-disk/run")
    elif fault in ("empty", "{}", "newer"):
        run.spec_file.write_text({"empty": "", "{}": "{}", "newer": '{"format_version": 2}'}[fault])
    Workspace(root).clean(yes=True)
    assert [(root / path).exists() for path in needed] == [True, True]
    assert (root / spare.relative_to(workspace.runs_dir)).exists() == (fault not in ("moved", "link", "glob"))


def test_an_uploaded_image_and_the_hubs_last_answer_stay_for_the_run_that_read_them(workspace):
    shown, unseen = upload(workspace, "cat.png", b"12345"), upload(workspace, "dog.png", b"123")
    run = write_run(workspace.runs_dir, "images", config={"data.train": "owner/rows"})
    run.data("train").mkdir(parents=True)
    np.array([(0, 0, 5, 1, 1, 0, 1)], IMAGE_ENTRY).tofile(run.data("train") / IMAGE_TABLE)
    cache = workspace.runs_dir / ".cache"
    answers = [remembered_file(name, SPLITS["train"], cache) for name in ("owner/rows", "owner/other")]
    plant(cache, *map(str, answers))
    workspace.clean(yes=True)
    assert [path.exists() for path in (shown, unseen, *answers)] == [True, False, True, False]


def test_only_our_own_files_go_from_a_shared_cache_and_the_workspace(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINWRIGHT_CACHE", str(cache := tmp_path / "shared"))
    root = workspace.runs_dir
    foreign = plant(cache, "notes.txt", f"models/{KEY}/weights.bin", "models/bert/description.json", f"pip/{KEY}.json")
    foreign |= plant(cache, f"archives/{KEY}/photo.jpg", "torch/hub/resnet.pth", "tokens/.env.20260101")
    foreign |= plant(root, ".env.20260101", "uploads/mine/rows.jsonl", "jobs/mine.sh", "exports/mine/model.bin")
    foreign |= plant(root, "jobs/sweep/job.json", "jobs/sweep/results.csv", "jobs/.env.20260101")
    foreign |= plant(tmp_path, "outside/rows.bin")
    (cache / "tokens" / KEY).symlink_to(tmp_path / "outside")
    (root / "uploads" / KEY[:12]).symlink_to(tmp_path / "outside")
    ours = KEY[::-1]
    plant(cache, f"tokens/{ours}/rows.bin", f"tokens/{ours}.images.json", f"models/{ours}/description.json")
    plant(cache, f"archives/{ours}/a.png", f"archives/{ours}.lock", f"hub-previews/{ours}/answer.json")
    plant(cache, f"kernels/{ours[:16]}.json", f"torch/{ours}.json", f"architectures/{ours}.json")
    plant(root, f".cache/tokens/{ours}/ids.bin")
    assert Workspace(root).clean(yes=True).ok
    assert files_in(tmp_path) - {root / ".queue.lock"} == foreign


def test_a_check_keeps_what_it_reads_until_its_run_exists(workspace, config, chat_file, monkeypatch):
    described(workspace, config["model.name"])
    data = upload(workspace, "chats.jsonl", chat_file.read_bytes())
    monkeypatch.setenv("TRAINWRIGHT_CACHE", str(workspace.runs_dir / ".cache"))
    sharing, reports = Workspace(workspace.runs_dir.with_name("another")), []
    _, plan = workspace.plan(
        config | {"data.train": str(data)},
        on_progress=lambda _: reports or reports.extend(each.clean(yes=True) for each in (workspace, sharing)),
    )
    reports.append(workspace.clean(yes=True))
    assert [report.freed_bytes for report in reports] == [0, 0, 0]
    assert "under way" in kept_for(reports[-1])["chats.jsonl"]
    with holding(write_run(workspace.runs_dir, "ahead", status="running")):
        run = workspace.submit(plan)
        report = workspace.clean(yes=True)
    assert kept_for(report) == {"chats.jsonl": f"It is needed by the run “{run.name}”."}
    assert files_in(workspace.runs_dir / ".cache") == set()


def test_the_first_check_of_a_workspace_holds_a_cache_that_did_not_exist(workspace, chat_file):
    reports = []
    with pytest.raises(InputError):
        workspace.data("absent.jsonl")
    assert not workspace.runs_dir.exists()
    seen = workspace.data(chat_file, whole=True, on_progress=lambda _: reports.append(workspace.clean(yes=True)))
    assert (seen.rows, list(kept_for(reports[0]))) == (40, ["Tokenized data"])


def test_what_a_form_names_stays_for_a_day_unless_that_is_waived(workspace):
    fresh, named = upload(workspace, "fresh.jsonl", b"{}", in_form=True), upload(workspace, "named.jsonl", b"[]")
    workspace.preview({"task": "sft", "model": {"name": "/absent"}, "data": {"train": [str(named)]}}, 1)
    assert set(kept_for(workspace.clean(yes=True))) == {"fresh.jsonl", "named.jsonl"}
    workspace.clean(yes=True, only="caches", in_forms=True)
    assert fresh.exists()
    workspace.clean(yes=True, only="uploads", in_forms=True)
    assert not any((workspace.runs_dir / "uploads").iterdir())
    with pytest.raises(InputError, match="'cache' is not a group"):
        workspace.clean(yes=True, only=["cache"])


def test_a_job_keeps_its_upload_while_it_is_active_or_can_be_retried(workspace, config, monkeypatch):
    data, locks = upload(workspace, "chats.jsonl", b"{}"), []
    monkeypatch.setattr(control, "launch", lambda root, job, descriptor: locks.append(descriptor))
    job = workspace.train_later(config, [f"data.train={data}"])
    workspace.clean(yes=True)
    os.close(locks.pop())
    workspace.clean(yes=True, only=["uploads"])
    assert (data.exists(), workspace.job(job.id).status) == (True, "failed")
    workspace.clean(yes=True)
    assert (data.exists(), workspace.jobs()) == (False, [])


def test_a_job_stays_until_the_request_that_waits_for_it_has_its_answer(workspace, config, monkeypatch):
    locks = []
    monkeypatch.setattr(control, "launch", lambda root, job, descriptor: locks.append(descriptor))

    def ends_and_is_cleaned(_):
        os.close(locks.pop())
        workspace.clean(yes=True)

    monkeypatch.setattr(workspace, "job_is_active", ends_and_is_cleaned)
    with pytest.raises(InputError, match="its process was killed"):
        asyncio.run(result(workspace, workspace.train_later(config)))


AT_WORK = """
import sys
from contextlib import ExitStack
from pathlib import Path
from trainwright.backend.manager.kept_exports import keeping
from trainwright.backend.manager.scratch import scratch_folder, tie_to
from trainwright.backend.store.drafts import drafting

root, run, outside, key = *map(Path, sys.argv[1:4]), sys.argv[4]
with ExitStack() as stack:
    enter = stack.enter_context
    folders = [root / "260101-0000-abcdef", root / "jobs/260101-0000-abcdef", root / ".waiting/work"]
    folders += [root / ".cache" / kind / key for kind in ("tokens", "models", "archives", "hub-previews")]
    folders += [run / name for name in ("reference", "parent-model", "base/tensors", "checkpoints/step-000099")]
    folders += [root / ".starting-points" / key[:12] / "a-step-1", enter(keeping(root, "a-step-1")), outside / "model"]
    for folder in folders:
        ((draft := enter(drafting(folder))) / "half").write_text("written")
    tie_to(scratch := enter(scratch_folder(root)), draft)
    (scratch / "half").write_text("written")
    print(len(folders) + 1, flush=True)
    input()
"""


def test_drafts_go_from_everywhere_once_their_process_is_killed_and_not_before(workspace, tmp_path):
    root, outside = workspace.runs_dir, tmp_path / "outside"
    run = write_run(root, "saving", saves=[60], status="running")
    before = files_in(run.path)
    arguments = [sys.executable, "-c", AT_WORK, root, run.path, outside, KEY]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker, holding(run):
        count = int(worker.stdout.readline()) + len(plant(run.drafts, "step-000061/half"))
        copy = Workspace(shutil.copytree(root, tmp_path / "copy", symlinks=True))
        copy.clean(yes=True)  # Its scratch folder is tied to the original's draft.
        shutil.rmtree(copy.runs_dir)
        assert workspace.clean(yes=True).freed_bytes == 0
        assert len([*tmp_path.rglob("half")]) == count
        worker.kill()
    assert [group.name for group in workspace.clean(yes=True).groups if group.items] == ["drafts"]
    assert [*tmp_path.rglob("half"), *root.glob(".scratch-*"), *outside.iterdir()] == []
    assert [*(root / "exports").iterdir(), *(root / ".starting-points").iterdir()] == []
    assert files_in(run.path) - {run.lock_file} == before


def test_over_http_and_an_upload_stays_until_its_console_is_killed(workspace):
    root, may_end = workspace.runs_dir, threading.Event()
    run = write_run(root, "old", saves=[60])

    def slowly():
        yield bytes(1 << 16)
        may_end.wait()

    with Console(root) as console:
        api = httpx.Client(base_url=f"{console.origin}/api", headers={"Authorization": f"Bearer {console.token}"})
        assert api.patch("runs/old", json={"name": "<new>", "note": "a\nb"}).json()["note"] == "a\nb"
        assert api.patch(f"runs/{run.id}", json={"note": ""}).json()["name"] == "<new>"
        assert api.patch(f"runs/{run.id}", json={"name": ""}).status_code == 422
        spare = Path(api.put("uploads/<b>.jsonl", content=b"{}").json()["path"])
        page = api.get(f"{console.origin}/live/storage").text
        assert ("&lt;new&gt;" in page, "&lt;b&gt;.jsonl" in page, "<b>.jsonl" in page) == (True, True, False)
        shown = api.get("clean", params={"only": "uploads"}).json()
        assert (api.post("clean", json={"only": ["uploads"]}).json(), spare.exists()) == (shown, True)
        assert api.post("clean", json={"yes": True, "only": ["runs"]}).status_code == 422
        assert api.post("clean", json={"yes": True}).json()["freed_bytes"] == shown["freed_bytes"] > 0
        promised = api.get(f"runs/{run.id}/removal").json()["freed_bytes"]
        assert api.delete(f"runs/{run.id}").json()["freed_bytes"] == promised
        assert api.delete(f"runs/{run.id}").status_code == 404

        def send():
            with pytest.raises(httpx.TransportError):
                api.put("uploads/large.json", content=slowly())

        (sending := threading.Thread(target=send, daemon=True)).start()
        (arriving,) = until(lambda: [*root.glob("uploads/.*/large.json")])
        workspace.clean(yes=True)
        assert arriving.exists()
    may_end.set()
    sending.join()
    workspace.clean(yes=True)
    assert not any((root / "uploads").iterdir())
