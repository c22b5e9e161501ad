"""Why an attempt failed, in a sentence, and whether another could do better."""

import errno
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from trainwright.backend.errors import disk_full, is_bad_access
from trainwright.backend.preflight.hardware.kernels import liger_may_run
from trainwright.backend.store.files import read_record, read_tail
from trainwright.backend.store.records import FailureKind, Heartbeat, Stall
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.host import free_disk_bytes
from trainwright.backend.telemetry.readings import RankDeath

# What a rank sees when another has died.
_ECHOES = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGILL", "SIGBUS")
_LOG_BYTES = 1 << 20
"""After a fault's own words, each rank may print all of its stacks."""


@dataclass(frozen=True)
class Failure:
    cause: str
    """For a lasting fault, with the next step."""
    fault: FailureKind
    kernel: str | None = None
    """The one to blame, as in `Compute.kernels_off`."""
    evidence: str = "it faulted"
    """Against that kernel, as a clause that reads after "since"."""
    fix: tuple[str, ...] = ()
    """The overrides that `cause` advises."""


def own_failure(beats: Sequence[Heartbeat]) -> Failure | None:
    """The first that a rank reported, other than the loss of another rank."""
    for beat in sorted(beats, key=lambda beat: beat.time):
        if beat.failure and beat.fault == "kernel":
            return Failure(beat.failure, "kernel", beat.kernel, f"it faulted while {beat.phase} at step {beat.step}")
        if beat.failure and not any(echo in beat.failure for echo in _ECHOES):
            return Failure(beat.failure, beat.fault or "lasting", fix=tuple(beat.fix))
    return None


def diagnose(
    run: RunFolder,
    beats: Sequence[Heartbeat],
    status: int,
    kernel_killed: bool = False,
    stall: Stall | None = None,
    log_start: int = 0,
) -> Failure:
    """`kernel_killed` says that Linux ended some process for lack of memory during the attempt.

    Earlier attempts wrote the first `log_start` bytes of the log.
    """
    if status == errno.ENOSPC and not own_failure(beats):
        return Failure(disk_full(run.spec().estimate.checkpoint_bytes, free_disk_bytes(run.path)), "lasting")
    log = read_tail(run.log_file, max(0, min(_LOG_BYTES, log_bytes(run) - log_start))).decode(errors="replace")
    death = read_record(file, RankDeath) if (file := RankDeath.file(run)).exists() else None
    failure = own_failure(beats) or (
        Failure(stall.summary, "passing") if stall else _unreported(log, death, beats, status, kernel_killed)
    )
    if failure.fault == "passing" and (evidence := _against_liger(log, death, beats, stall)):
        spec = run.spec()
        if spec.compute.device == "cuda" and liger_may_run(spec.config.compute, spec.compute):
            return Failure(f"{failure.cause} Liger is suspected, since {evidence}.", "kernel", "liger", evidence)
    return failure


def log_bytes(run: RunFolder) -> int:
    return run.log_file.stat().st_size if run.log_file.exists() else 0


def _unreported(
    log: str, death: RankDeath | None, beats: Sequence[Heartbeat], status: int, kernel_killed: bool
) -> Failure:
    if status < 0:
        return Failure(f"The launcher was killed by {signal.Signals(-status).name}.", "passing")
    if death:
        rank, name = death.rank, death.signal
        place = next((f" while {beat.phase} at step {beat.step}" for beat in beats if beat.rank == rank), "")
        if name == "SIGKILL" and kernel_killed:
            return Failure(f"Rank {rank} was killed by the kernel{place}, because memory ran out.", "memory")
        return Failure(f"Rank {rank} was killed by {name}{place}.", "passing")
    lines = log[-(1 << 14) :].strip().splitlines() or [""]
    error = next((line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception): ", line)), lines[-1])
    # With no rank begun it is the installation; with some, a process was lost and left no word.
    return Failure(
        f"Training ended without finishing: {error:.400} The log has more.", "passing" if beats else "lasting"
    )


def _against_liger(log: str, death: RankDeath | None, beats: Sequence[Heartbeat], stall: Stall | None) -> str | None:
    """What no rank can report: NCCL's watchdog aborts it on a bad access, and a compiler's crash ends it at once."""
    if is_bad_access(log):
        return "a GPU kernel made a bad access"
    if stall and any(report.in_kernel for report in stall.ranks):
        return "a GPU kernel hung"
    if stall and any(report.phase == "choosing kernels" for report in stall.ranks):
        return "the run stalled while its kernels were being compiled and proved"
    choosing = {beat.rank for beat in beats if beat.phase == "choosing kernels"}
    if death and death.signal in _CRASHES and death.rank in choosing:
        return "a rank crashed while its kernels were being compiled and proved"
    return None
