"""Why an attempt failed, in a sentence, and whether another could do better."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from trainwright.backend.store.files import read_tail
from trainwright.backend.store.records import Fault, Heartbeat
from trainwright.backend.store.run_folder import RunFolder

# What a rank sees when another has died.
_ECHOES = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


@dataclass(frozen=True)
class Failure:
    cause: str
    """For a lasting fault, with the next step."""
    fault: Fault


def own_failure(beats: Sequence[Heartbeat]) -> Failure | None:
    """The first that a rank reported, other than the loss of another rank."""
    for beat in sorted(beats, key=lambda beat: beat.time):
        if beat.failure and not any(echo in beat.failure for echo in _ECHOES):
            return Failure(beat.failure, beat.fault or "lasting")
    return None


def diagnose(run: RunFolder, beats: Sequence[Heartbeat], status: int, kernel_killed: bool = False) -> Failure:
    """`kernel_killed` says that the kernel ended some process for lack of memory during the attempt."""
    if failure := own_failure(beats):
        return failure
    if status < 0:
        return Failure(f"The launcher was killed by {signal.Signals(-status).name}.", "passing")
    lines = read_tail(run.log_file, 1 << 14).decode(errors="replace").strip().splitlines() or [""]
    if killed := re.findall(r"^Rank (\d+) ended with status -(\d+)\.$", "\n".join(lines[-8:]), re.MULTILINE):
        rank, name = int(killed[-1][0]), signal.Signals(int(killed[-1][1])).name
        place = next((f" while {beat.phase} at step {beat.step}" for beat in beats if beat.rank == rank), "")
        if name == "SIGKILL" and kernel_killed:
            return Failure(f"Rank {rank} was killed by the kernel{place}, because memory ran out.", "memory")
        return Failure(f"Rank {rank} was killed by {name}{place}.", "passing")
    error = next((line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception): ", line)), lines[-1])
    # With no rank begun it is the installation; with some, a process was lost and left no word.
    return Failure(
        f"Training ended without finishing: {error:.400} The log has more.", "passing" if beats else "lasting"
    )
