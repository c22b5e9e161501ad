"""Exports, reload checks and starts are jobs: detached, on disk, listed, and open to cancelling and retrying."""

import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import httpx
import psutil
import pytest
from starlette.datastructures import QueryParams

from support import jobs, machines
from support.commands import command, stepping, until, weights
from support.console import TRAINWRIGHT, Console
from support.disks import mounted, small_disk
from support.jobs import in_threads, without_processes
from support.side_processes import side_processes
from trainwright.backend import InputError, RunNotFoundError, Workspace
from trainwright.backend.manager import kept_exports
from trainwright.backend.manager.actions import exports
from trainwright.backend.manager.jobs import control, line
from trainwright.backend.manager.jobs.kinds import export
from trainwright.backend.manager.scheduling import leases
from trainwright.backend.store.claims import CPU
from trainwright.backend.store.drafts import is_draft
from trainwright.backend.workers import program_of
from trainwright.webui.pages import checkpoint as checkpoint_page
from trainwright.webui.pages import jobs as jobs_page

MORE_THAN_THE_SERVER_HAS_THREADS = 44


def job_processes(workspace):
    found = psutil.process_iter(["cmdline"])
    commands = ((each, each.info["cmdline"] or ()) for each in found)
    return [each for each, words in commands if program_of(words) == "job" and str(workspace.runs_dir) in words]


def drafts(*folders):
    return [path for folder in folders for path in folder.rglob(".*") if is_draft(path) or "scratch" in path.name]


@pytest.fixture
def cores(monkeypatch):
    """Jobs in this process wait while this holds a run's name."""
    claimed = {CPU: "run 7"}
    monkeypatch.setattr(leases, "devices_claimed", lambda _: claimed)
    monkeypatch.setattr(leases, "this_machine", lambda: machines.CPU)
    monkeypatch.setattr(leases, "_POLL_SECONDS", 0.02)
    return claimed


def test_dozens_of_waiting_requests_hold_no_thread_and_outlive_the_console(workspace, copy_of, config, tmp_path):
    done, endless = copy_of("full"), config | {"train.steps": 10**6, "compute.devices": "cpu"}
    with Console(workspace.runs_dir) as console, ThreadPoolExecutor(MORE_THAN_THE_SERVER_HAS_THREADS) as pool:
        headers = {"Authorization": f"Bearer {console.token}"}
        api = httpx.Client(base_url=f"{console.origin}/api/", headers=headers, timeout=120, trust_env=False)
        start = api.post("train-later", json={"config": endless}).json()
        running = api.get(f"jobs/{start['id']}/wait").json()["run_id"]
        first = api.post(f"runs/{done.id}/export-later", json={"to": str(tmp_path / "first")}).json()

        def ask(number):
            if number % 2:
                return api.post(f"runs/{done.id}/verify", params={"step": 6, "behaviour": True, "cpu": True})
            return api.post(f"runs/{done.id}/export", json={"to": str(tmp_path / f"out-{number}")})

        answers = pool.map(ask, range(MORE_THAN_THE_SERVER_HAS_THREADS))
        until(lambda: len(api.get("waiting").json()) == MORE_THAN_THE_SERVER_HAS_THREADS + 1, pause=0.5)
        jobs = {job["id"]: job for job in api.get("jobs", params={"run": done.id}).json()}
        assert {job["status"] for job in jobs.values()} == {"waiting"}
        name = workspace.show(running).name
        assert jobs.pop(first["id"])["message"] == f"Waiting for the run “{name}”, on the CPU."
        assert {job["message"] for job in jobs.values()} > {
            "Waiting for 1 earlier job.",
            "Waiting for 44 earlier jobs.",
        }
        for job in jobs:
            api.post(f"jobs/{job}/cancel").raise_for_status()
        assert {(each.status_code, "was cancelled" in each.text) for each in answers} == {(422, True)}
        stepping(workspace, running)
        api.post(f"runs/{running}/stop").raise_for_status()
    assert workspace.wait_job(first["id"], 120).status == "done"
    assert (tmp_path / "first/model.safetensors").read_bytes() == weights(done)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "runs"]
    assert job_processes(workspace) == list(workspace.runs_dir.glob("jobs/*/checkpoint")) == []


def test_ctrl_c_cancels_and_a_killed_job_is_failed_until_it_is_retried(workspace, copy_of, tmp_path, monkeypatch):
    run, out = copy_of("full"), tmp_path / "out"
    asked = [TRAINWRIGHT, "export", run.id, "--to", out, "--runs-dir", workspace.runs_dir]

    def at_work():
        (process,) = until(lambda: job_processes(workspace))
        return process, until(lambda: side_processes("reload", process.pid))[0]

    # A shell has its background commands ignore Ctrl-C, and that is inherited.
    with subprocess.Popen(asked, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as waiting:
        processes = at_work()
        waiting.send_signal(signal.SIGINT)
    (job,) = workspace.jobs()
    assert (job.status, drafts(tmp_path), out.exists()) == ("cancelled", [], False)
    assert not psutil.wait_procs(processes, 30)[1]

    assert command(workspace, "jobs", "--retry", job.id[-6:], "--json")["id"] == job.id
    processes = at_work()
    processes[0].kill()
    assert not psutil.wait_procs(processes, 30)[1]
    assert "its process was killed" in command(workspace, "jobs", "--wait", job.id, status=1)

    without_processes(monkeypatch)
    workspace.retry_job(job.id)
    assert workspace.wait_job(job.id).result["dir"] == str(out)
    assert ((out / "model.safetensors").read_bytes(), drafts(tmp_path)) == (weights(run), [])
    with pytest.raises(InputError, match="is done"):
        workspace.retry_job(job.id)
    workspace.delete_job(job.id)
    assert workspace.jobs() == []


def test_an_export_that_waits_in_line_outlives_its_checkpoint(workspace, copy_of, cores, tmp_path, monkeypatch):
    without_processes(monkeypatch, in_turn=True)
    run = copy_of("full")
    saved = Path(workspace.checkpoint(run.id, 2).model_dir, "model.safetensors").read_bytes()
    first, second = (workspace.export_later(run.id, tmp_path / str(step), step=step) for step in (6, 2))
    assert workspace.export_later(run.id, tmp_path / "2", step=2).id == second.id
    with pytest.raises(InputError, match=f"being exported already, by job {second.id}"):
        workspace.export_later(run.id, tmp_path / "2", step=4)
    with pytest.raises(InputError, match="Cancel it first"):
        workspace.delete_job(second.id)
    until(lambda: [each.id for each in workspace.waiting() if each.waiting_for.startswith("run 7")] == [first.id])
    workspace.delete_checkpoint(run.id, 2)
    said = []
    assert workspace.export(run.id, say=lambda status: (said.append(status), cores.clear())).ok
    assert said[0].startswith("Waiting for 2 earlier jobs.")
    assert workspace.wait_job(second.id, 60).status == "done"
    assert (tmp_path / "2/model.safetensors").read_bytes() == saved


def test_a_job_in_line_for_a_gpu_can_be_sent_to_the_cpu(workspace, copy_of, monkeypatch):
    machines.held_by_another_program(monkeypatch)
    monkeypatch.setattr(control, "this_machine", leases.this_machine)
    monkeypatch.setattr(leases, "_PATIENCE_SECONDS", 1e9)
    without_processes(monkeypatch, in_turn=True)
    run = copy_of("full")
    first, second = (workspace.verify_later(run.id, step) for step in (4, 6))
    until(lambda: len(workspace.waiting()) == 2)
    assert [(job.status, job.wants_gpu) for job in workspace.jobs()] == [("waiting", True)] * 2
    for job in (second, first):
        assert workspace.job(first.id).status == "waiting"
        workspace.use_cpu(job.id)
        assert workspace.wait_job(job.id, 60).result["levels"][2]["outcome"] == "passed"


def test_reload_checks_in_line_share_an_answer_and_a_later_one_loads_again(workspace, copy_of, cores, monkeypatch):
    without_processes(monkeypatch, in_turn=True)
    loaded, load = [], jobs.do
    monkeypatch.setattr(jobs, "do", lambda task: loaded.append(task) or load(task))
    run = copy_of("full")
    first = workspace.verify_later(run.id, 6)
    until(workspace.waiting)
    behind = workspace.verify(run.id, 6, behaviour=True, say=lambda _: cores.clear())
    assert (workspace.job(first.id).status, behind.levels[2].outcome, len(loaded)) == ("done", "passed", 1)
    assert workspace.verify(run.id, 6, behaviour=True).ok and len(loaded) == 2


def test_a_reload_check_with_a_base_of_its_own_takes_no_other_answer(workspace, copy_of, cores, tmp_path, monkeypatch):
    without_processes(monkeypatch, in_turn=True)
    loaded, load = [], jobs.do
    monkeypatch.setattr(jobs, "do", lambda task: loaded.append(task.base) or load(task))
    run = copy_of("lora")
    base = shutil.copytree(workspace.base_folder(run.id), tmp_path / "moved")
    workspace.verify_later(run.id, 6)
    until(workspace.waiting)
    assert workspace.verify(run.id, 6, behaviour=True, base=base, say=lambda _: cores.clear()).ok
    assert loaded[1:] == [base]


def test_a_refused_start_is_a_failed_job_with_the_problems_of_its_check(workspace, config, monkeypatch):
    in_threads(monkeypatch)
    wrong = config | {"train.learning_rate": float("nan"), "report.webhook": "http://127.0.0.1:9/secret"}
    job = workspace.wait_job(workspace.train_later(MappingProxyType(wrong)).id)
    assert (job.status, job.errors) == ("failed", workspace.check(wrong).errors)
    assert "train.learning_rate" in job.message and "secret" not in job.model_dump_json()
    assert workspace.list() == []
    for name in ("", "nothing", "../jobs"):
        with pytest.raises(RunNotFoundError):
            workspace.job(name)


def test_an_export_from_a_read_only_workspace_goes_to_another_disk(workspace, copy_of, tmp_path, monkeypatch):
    run, root = copy_of("lora"), workspace.runs_dir
    (spare := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(spare))
    with mounted(root, "--bind", "-o", "ro", root):
        report = command(workspace, "export", run.id, "--to", tmp_path / "out", "--json")
        assert [job["status"] for job in command(workspace, "jobs", "--json")] == ["done"]
        assert "read-only" in command(workspace, "export", run.id, status=2).lower()
    assert report["ok"] and not list(spare.rglob("*.safetensors"))
    name = "adapter_model.safetensors"
    assert (tmp_path / "out" / name).read_bytes() == Path(run.model_dir, name).read_bytes()


def test_a_job_that_is_retried_in_a_copy_works_on_the_copy(workspace, copy_of, cores, tmp_path, monkeypatch):
    without_processes(monkeypatch, in_turn=True)
    job = workspace.export_later(copy_of("full").id)
    until(workspace.waiting)
    copy = Workspace(shutil.copytree(workspace.runs_dir, tmp_path / "备份", symlinks=True))
    assert (workspace.job(job.id).status, copy.job(job.id).status) == ("waiting", "failed")
    cores.clear()
    assert workspace.wait_job(job.id, 60).status == "done"
    copy.retry_job(job.id)
    assert copy.wait_job(job.id, 60).status == "done"
    for each in (workspace, copy):
        assert Path(each.job(job.id).result["dir"]).parents[2] == each.runs_dir


def test_a_starting_point_outlives_a_checkpoint_on_another_disk(workspace, trained, tmp_path, monkeypatch):
    in_threads(monkeypatch)
    workspace.runs_dir.mkdir(exist_ok=True)
    with small_disk(tmp_path / "disk") as disk:
        (workspace.runs_dir / "far").symlink_to(shutil.copytree(trained["full"].path, disk / "run"))
        saved = weights(workspace.show("far"))
        model = workspace.wait_job(workspace.starting_point_later("far").id, 60).result["model"]
        shutil.rmtree(disk / "run")
    assert Path(model, "model.safetensors").read_bytes() == saved


def test_a_retried_start_from_an_adapter_merges_it_once_the_damaged_merge_is_gone(workspace, copy_of, monkeypatch):
    without_processes(monkeypatch)
    run = copy_of("lora")
    merged = (model := Path(workspace.starting_point(run.id), "model.safetensors")).read_bytes()
    model.write_bytes(b"")
    job = workspace.wait_job(workspace.starting_point_later(run.id).id, 60)
    assert job.status == "failed"
    shutil.rmtree(model.parent)
    assert workspace.wait_job(workspace.retry_job(job.id).id, 60).status == "done"
    assert model.read_bytes() == merged


def test_a_cancel_that_comes_as_an_export_is_kept_stops_its_push(workspace, copy_of, monkeypatch):
    without_processes(monkeypatch)
    pushed = []
    monkeypatch.setattr(exports, "require_pushable", lambda *_: None)
    monkeypatch.setattr(export, "push_folder", lambda *asked: pushed.append(asked))
    monkeypatch.setattr(
        kept_exports, "record_whole", lambda *_: workspace.cancel_job(workspace.jobs()[0].id, wait=False)
    )
    job = workspace.wait_job(workspace.export_later(copy_of("full").id, push="owner/model").id, 60)
    assert (job.status, pushed, len(workspace.exports())) == ("cancelled", [], 1)


def test_a_verdict_that_names_a_file_in_another_encoding_is_recorded(workspace, tmp_path, monkeypatch):
    in_threads(monkeypatch)
    (folder := tmp_path / "model").mkdir()
    for name in ("config.json", "\udcff.safetensors"):
        (folder / name).write_text("{}")
    job = workspace.wait_job(workspace.verify_folder_later(folder).id, 60)
    assert (job.status, job.errors, "xff.safetensors" in job.model_dump_json()) == ("failed", [], True)


def test_the_pages_show_each_way_that_a_job_can_have_ended(workspace, copy_of, tmp_path, monkeypatch):
    without_processes(monkeypatch)
    run = copy_of("lora")

    def shown(page, **query):
        return " ".join(page.view(workspace, QueryParams(query)).split())

    workspace.export(run.id, tmp_path / "out")
    assert str(tmp_path / "out") in shown(checkpoint_page, run=run.id, step=6)
    workspace.delete_export(workspace.export(run.id).name)
    workspace.export(run.id, merge=True)
    workspace.starting_point(run.id)
    workspace.verify(run.id, 6, behaviour=True)
    workspace.verify(tmp_path / "out", behaviour=True)
    with monkeypatch.context() as patch:
        patch.setattr(line, "wait_in_line", lambda job: (job / line.CANCEL_FILE).touch())
        cancelled = workspace.wait_job(workspace.verify_later(run.id, 4).id)
    listed = shown(jobs_page)
    assert str(tmp_path / "out") in listed and "It has since been deleted." in listed
    assert f"retry-{cancelled.id}" in listed
    workspace.remove(run.id)
    assert "retry-" not in shown(jobs_page)
    with pytest.raises(RunNotFoundError, match="has been removed"):
        workspace.retry_job(cancelled.id)
