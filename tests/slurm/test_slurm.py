"""A real Slurm of two nodes, started here on this machine. It needs root: run it with `make test-slurm`."""

import json
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.commands import folder_of, processes_of, until
from support.console import TRAINWRIGHT

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/linear
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=30
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=main Nodes=one,two Default=YES PriorityTier=1
PartitionName=urgent Nodes=one,two PriorityTier=2
"""
ENDLESS = {"train.steps": 10**6, "eval.every_steps": 10**6}


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, cwd="/").stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder, host = Path(name), socket.gethostname().split(".")[0]
        (folder / "slurm.conf").write_text(
            SETTINGS.format(host=host, folder=folder, ports=[free_port() for _ in range(3)])
        )
        (folder / "state").mkdir()
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        files = [
            f"--{option}={folder}/{file}"
            for option, file in (
                ("socket", "munge.socket"),
                ("key-file", "key"),
                ("pid-file", "munge.pid"),
                ("seed-file", "seed"),
            )
        ]
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]
        try:
            until((folder / "munge.socket").exists, 20)
            commands = (["slurmctld", "-D"], ["slurmd", "-D", "-N", "one"], ["slurmd", "-D", "-N", "two"])
            daemons += [subprocess.Popen(command) for command in commands]
            until(lambda: slurm("sinfo", "-h", "-p", "main", "-o", "%D %t").strip() == "2 idle", 60)
            yield
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def on_two_nodes(config):
    return config | {"compute": {"launcher": "slurm", "nodes": 2, "strategy": "fsdp"}}


def reaches(workspace, run, condition, seconds=240):
    def check():
        now = workspace.show(run.id)
        assert now.status != "failed", now.diagnosis + workspace.logs(run.id)
        return condition(now) and now

    return until(check, seconds)


def test_two_nodes_stop_resume_are_pre_empted_and_learn_what_one_process_does(workspace, on_two_nodes, config):
    run = workspace.train(on_two_nodes | ENDLESS | {"compute.slurm.setup": "echo set up on $SLURM_JOB_NUM_NODES nodes"})
    running = reaches(workspace, run, lambda now: now.step > 3)
    assert (running.observed["nodes"].ran, len(running.rank_pids)) == (2, 2)
    assert "set up on 2 nodes" in workspace.logs(run.id)
    stopped = workspace.stop(run.id)
    assert (stopped.status, workspace.checkpoints(run.id)[-1].step) == ("stopped", stopped.step)
    for node, name in enumerate(("telemetry.jsonl", "telemetry-1.jsonl")):
        samples = map(json.loads, (Path(run.dir) / name).read_text().splitlines())
        assert {rank["rank"] for sample in samples for rank in sample["ranks"]} == {node}

    job = workspace.resume(run.id).slurm_job
    reaches(workspace, run, lambda now: now.step > stopped.step + 3)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    paused = reaches(workspace, run, lambda now: now.status == "queued")
    assert workspace.checkpoints(run.id)[-1].step == paused.step
    assert reaches(workspace, run, lambda now: now.step > paused.step).slurm_job == job

    assert workspace.stop(run.id, force=True).status == "stopped"
    until(lambda: not processes_of(run), 30)
    local = workspace.train(config | ENDLESS)
    reaches(workspace, local, lambda now: now.step > paused.step)
    found, expected = ([step.loss for step in workspace.metrics(each.id)[: paused.step + 1]] for each in (run, local))
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_time_limit_saves_and_requeues_and_a_cancelled_job_stays_ended(workspace, on_two_nodes):
    run = workspace.train(on_two_nodes | ENDLESS | {"compute.slurm.time": "2", "compute.nodes": 1})
    reaches(workspace, run, lambda now: now.step > 0)
    paused = reaches(workspace, run, lambda now: now.status == "queued")
    assert workspace.checkpoints(run.id)[-1].step == paused.step
    until(lambda: re.search("Restarts=1", slurm("scontrol", "show", "job", run.slurm_job)), 60)
    reaches(workspace, run, lambda now: folder_of(now).state().attempt == 2 and now.status == "running")
    slurm("scancel", run.slurm_job)
    assert workspace.wait(run.id, 120).status == "interrupted"
    until(lambda: not processes_of(run), 30)


def test_a_job_that_slurm_refuses_says_why(workspace, on_two_nodes):
    run = workspace.train(on_two_nodes | {"compute.slurm.partition": "no such; echo"})
    assert run.status == "failed"
    assert "invalid partition" in run.diagnosis.lower()


def test_foreground_uses_an_allocation_that_the_user_holds(workspace, config, tmp_path):
    (tmp_path / "run.json").write_text(
        json.dumps(config | {"train.steps": 3, "compute": {"nodes": 2, "strategy": "hsdp"}})
    )
    train = [TRAINWRIGHT, "train", tmp_path / "run.json", "--foreground", "--json", "--runs-dir", workspace.runs_dir]
    run = json.loads(
        subprocess.check_output(["salloc", "--quiet", "--nodes=2", *train], stdin=subprocess.DEVNULL, timeout=240)
    )
    assert (run["status"], run["observed"]["nodes"]["ran"], run["observed"]["strategy"]["ran"]) == (
        "finished",
        2,
        "hsdp",
    )
