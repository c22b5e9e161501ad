"""Why an attempt failed, in a sentence."""

import re
import signal
from collections.abc import Sequence

from trainwright.backend.store.files import read_tail
from trainwright.backend.store.records import Heartbeat
from trainwright.backend.store.run_folder import RunFolder

# What a rank sees when another has died.
_ECHOES = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


def own_failure(beats: Sequence[Heartbeat]) -> str | None:
    """The first that a rank reported, other than the loss of another rank."""
    failures = (beat.failure for beat in sorted(beats, key=lambda beat: beat.time) if beat.failure)
    return next((failure for failure in failures if not any(echo in failure for echo in _ECHOES)), None)


def diagnose(run: RunFolder, beats: Sequence[Heartbeat], status: int) -> str:
    if failure := own_failure(beats):
        return failure
    lines = read_tail(run.log_file, 1 << 14).decode(errors="replace").strip().splitlines() or [""]
    if status < 0:
        return f"The launcher was killed by {signal.Signals(-status).name}. Resume to go on from the last checkpoint."
    if killed := re.search(r"^Rank (\d+) ended with status -(\d+)\.$", "\n".join(lines[-8:]), re.MULTILINE):
        name = signal.Signals(int(killed[2])).name
        place = next((f" while {beat.phase} at step {beat.step}" for beat in beats if beat.rank == int(killed[1])), "")
        hint = ", which is also how the kernel ends a process when memory runs out" if name == "SIGKILL" else ""
        return f"Rank {killed[1]} was killed by {name}{place}{hint}. Resume to go on from the last checkpoint."
    error = next((line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception): ", line)), lines[-1])
    return f"Training ended without finishing: {error:.400} The log has more."
