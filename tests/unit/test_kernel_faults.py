"""What follows a fault of a kernel or of CUDA: who is blamed, what is switched off, and for how long."""

import json
import sys

import pytest
import torch

from support.machines import with_gpus
from trainwright.backend.config.schema import ComputeConfig
from trainwright.backend.core.faults import KernelError, explain
from trainwright.backend.core.kernels.findings import Notebook
from trainwright.backend.manager.scheduling import submission
from trainwright.backend.manager.scheduling.submission import create_run, respecified
from trainwright.backend.manager.supervision.diagnosis import Failure, diagnose
from trainwright.backend.manager.supervision.recovery import decide
from trainwright.backend.manager.supervision.supervisor import _conclude
from trainwright.backend.preflight import check
from trainwright.backend.preflight.hardware.kernels import kernels_in_words
from trainwright.backend.store.files import write_record
from trainwright.backend.store.records import Compute, Heartbeat, RankReport, Stall
from trainwright.backend.telemetry.readings import RankDeath

WATCHDOG = (
    "[rank0]:[E ProcessGroupNCCL.cpp:2057] [PG ID 0 Rank 0] Process group watchdog thread terminated with exception: "
    "CUDA error: an illegal memory access was encountered\n" + "frame #1: c10::Error::Error()\n" * 2000
)
OFF = {"liger RMS norms": "it faulted"}


def kill(run, name):
    run.ranks.mkdir(exist_ok=True)
    write_record(RankDeath.file(run), RankDeath(rank=0, signal=name))


def beat(phase="training", rank=0, **failure):
    return Heartbeat(
        rank=rank, host="", pid=0, pid_created_at=0, attempt=1, time=rank, step=7, phase=phase, peak_bytes=0, **failure
    )


@pytest.fixture
def make_run(workspace, config, monkeypatch):
    """On a machine with one GPU. It is never started."""
    for module in (check, submission):
        monkeypatch.setattr(module, "machine_for", lambda _: with_gpus(1))

    def make(changes=None, off=None, log="", signal=None):
        run = create_run(workspace.runs_dir, workspace.plan(config | (changes or {}))[1])
        spec = run.spec()
        spec.compute.kernels_off = off or {}
        write_record(run.spec_file, spec)
        run.update_state(status="cancelled")
        run.log_file.write_text(log)
        if signal:
            kill(run, signal)
        return run

    return make


def test_each_kernel_goes_off_once_and_leaves_the_restarts_for_other_faults(make_run):
    run = make_run({"recovery.max_restarts": 1})
    before = run.spec()
    for name in ("liger RMS norms", "liger"):
        failure = diagnose(run, [beat(failure="A kernel faulted (E).", fault="kernel", kernel=name)], 1)
        assert _conclude(run, failure)
    assert _conclude(run, Failure("The network failed.", "passing"))
    assert not _conclude(run, failure)
    assert [notice.message for notice in run.state().notices] == [
        "A kernel faulted (E). Restart with liger RMS norms switched off; the recipe is unchanged.",
        "A kernel faulted (E). Restart with all of Liger's kernels switched off; the recipe is unchanged.",
        "The network failed. Restart 1 of 1.",
        "A kernel faulted (E). That was with liger switched off already. Resume with compute.kernels=none, which runs "
        "the model's own code.",
    ]
    before.compute.kernels_off = dict.fromkeys(("liger RMS norms", "liger"), "it faulted while training at step 7")
    assert (run.spec(), run.state().status, run.state().restarts) == (before, "failed", 3)


@pytest.mark.parametrize(
    ("log", "signal", "phase", "blamed"),
    [
        (WATCHDOG, "SIGABRT", "training", True),
        (WATCHDOG + "srun: error: task 0: Aborted\n", None, "training", True),
        *[("", name, "choosing kernels", True) for name in ("SIGSEGV", "SIGABRT", "SIGILL", "SIGBUS")],
        ("", "SIGKILL", "choosing kernels", False),
        ("", "SIGSEGV", "training", False),
        ("", "SIGSEGV", "loading the model", False),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_rank_that_dies_with_no_word_is_blamed_on_liger_only_with_evidence(make_run, log, signal, phase, blamed):
    run = make_run({"recovery.max_restarts": 0}, log=log, signal=signal)
    failure = diagnose(run, [beat(phase)], 1)
    assert (failure.fault, failure.kernel) == (("kernel", "liger") if blamed else ("passing", None))
    restart = decide(failure, run, run.spec(), run.state()).restart_with
    assert (restart and list(restart.kernels_off)) == (["liger"] if blamed else None)


def test_liger_is_not_blamed_where_it_cannot_have_run(make_run, monkeypatch):
    log = WATCHDOG
    settings = [{"compute.kernels": "native"}, {"compute.kernels": "none"}, {"compute.devices": "cpu"}]
    runs = [*(make_run(each, log=log) for each in settings), make_run(off={"liger": "it faulted"}, log=log)]
    assert [diagnose(run, [beat()], 1).fault for run in runs] == ["passing"] * 4
    run = make_run(off=OFF, log=log)
    assert diagnose(run, [beat()], 1).kernel == "liger"
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    assert diagnose(run, [beat()], 1).fault == "passing"


def test_an_earlier_attempts_bad_access_is_no_evidence(make_run):
    run = make_run(log=WATCHDOG, signal="SIGABRT")
    run.update_state(attempt=run.state().attempt + 1)
    assert "SIGABRT" not in diagnose(run, [beat()], 1, log_start=len(WATCHDOG)).cause
    kill(run, "SIGKILL")
    failure = diagnose(run, [beat()], 1, log_start=len(WATCHDOG))
    assert failure == Failure("Rank 0 was killed by SIGKILL while training at step 7.", "passing")


@pytest.mark.parametrize(("fault", "found"), [("passing", "kernel"), ("memory", "memory"), ("lasting", "lasting")])
def test_another_ranks_word_outweighs_the_log_unless_it_only_lost_its_peer(make_run, fault, found):
    beats = [beat(), beat(rank=1, failure="It failed.", fault=fault)]
    assert diagnose(make_run(log=WATCHDOG, signal="SIGABRT"), beats, 1).fault == found


@pytest.mark.parametrize(
    ("phase", "in_kernel", "kernel"),
    [
        ("choosing kernels", False, "liger"),
        ("preparing", False, None),
        ("training", True, "liger"),
        ("training", False, None),
    ],
)
def test_a_stall_is_blamed_on_liger_in_a_compiler_or_a_kernel(make_run, phase, in_kernel, kernel):
    place = {"rank": 0, "host": "", "step": 7, "phase": phase, "line": None, "stack": ""}
    report = RankReport(**place, frozen=False, collective=None, in_kernel=in_kernel)
    failure = diagnose(make_run(), [beat(phase)], -9, stall=Stall(time=0, summary="No progress.", ranks=[report]))
    assert (failure.kernel, failure.cause.startswith("No progress.")) == (kernel, True)


@pytest.mark.parametrize(
    ("overrides", "in_job", "off"),
    [
        ([], False, OFF),
        ([], True, OFF),
        (["compute.micro_batch_tokens=99"], False, OFF),
        (["compute.kernels=auto"], False, {}),
    ],
)
def test_a_kernel_stays_off_over_a_resume_unless_the_user_chooses_anew(make_run, monkeypatch, overrides, in_job, off):
    monkeypatch.setattr(submission, "this_machine", lambda: with_gpus(1))
    assert respecified(make_run(off=OFF), overrides, in_job).compute.kernels_off == off


def test_a_run_stored_before_there_were_kernels_can_be_resumed(make_run):
    run = make_run()
    stored = json.loads(run.spec_file.read_text())
    del stored["config"]["compute"]["kernels"], stored["compute"]["kernels_off"]
    run.spec_file.write_text(json.dumps(stored))
    spec = respecified(run, ["compute.micro_batch_tokens=99"])
    assert (spec.config.compute.kernels, spec.compute.kernels_off) == ("auto", {})


@pytest.mark.parametrize(
    ("error", "step"),
    [
        (RuntimeError("CUDA error: no kernel image is available for execution on the device"), "trainwright doctor"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ARCH_MISMATCH when calling `cublasGemmEx`"), "trainwright doctor"),
        (RuntimeError("CUDA error: the provided PTX was compiled with an unsupported toolchain."), "Update it"),
        (
            torch.distributed.DistBackendError(
                "NCCL error: unhandled cuda error\nCuda failure 'CUDA driver version is insufficient for CUDA runtime "
                "version'"
            ),
            "Update it",
        ),
        (RuntimeError("CUDA error: system has unsupported display driver / cuda driver combination"), "Restart the"),
        (RuntimeError("CUDA error: invalid device ordinal"), "nvidia-smi"),
        (RuntimeError("CUDA error: system not yet initialized"), "fabricmanager"),
        (RuntimeError("CUDA error: unspecified launch failure"), None),
        (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), None),
    ],
)
def test_a_cuda_error_that_a_restart_cannot_mend_is_lasting_and_has_a_next_step(make_run, error, step):
    words, fault, _ = explain(error, make_run())
    assert fault == ("lasting" if step else "passing")
    assert (step or "The log has") in words


def test_a_kernel_that_the_gpu_cannot_load_is_only_switched_off(make_run):
    error = KernelError("liger RMS norms")
    error.__cause__ = RuntimeError("Triton Error [CUDA]: device kernel image is invalid")
    assert explain(error, make_run())[1] == "kernel"


def test_findings_leave_no_draft_and_disturb_no_listing(make_run, workspace, monkeypatch):
    monkeypatch.delenv("TRAINWRIGHT_CACHE")
    run = make_run()
    folders = [run.path / "kernels", workspace.runs_dir / ".cache" / "kernels"]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / ".0123456789abcdef.json.1f2e3d4c").touch()
    notebook = Notebook(run, "a GPU")
    notebook.seconds("a call", lambda: {"liger": 1.0})
    notebook.keep({})
    assert [[file.suffix for file in folder.iterdir()] for folder in folders] == [[".json"]] * 2
    workspace.recover()
    assert [info.id for info in workspace.list()] == [run.id]
    assert Notebook(run, "a GPU").seconds("a call", lambda: pytest.fail("it was timed again")) == {"liger": 1.0}


@pytest.mark.parametrize(
    ("asked", "device", "words"),
    [
        ({}, "cpu", "native"),
        ({}, "cuda", "liger or native, whichever is faster on the GPU"),
        ({"deterministic": True}, "cuda", "liger"),
        ({"kernels": "none"}, "cuda", "none: the model's own code"),
        (
            {"kernels": "liger", "compile": True},
            "cuda",
            "liger; with compile, only for attention and the cross-entropy",
        ),
    ],
)
def test_check_says_which_kernels_may_run(asked, device, words):
    compute = Compute.model_construct(device=device, strategy="ddp", compile=asked.get("compile"), kernels_off={})
    assert kernels_in_words(ComputeConfig(**asked), compute) == words
