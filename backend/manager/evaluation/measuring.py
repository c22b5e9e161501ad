"""Having the core score both models, in a turn on a device."""

import select
import time
from collections.abc import Callable
from pathlib import Path

from trainwright.backend.errors import refusal
from trainwright.backend.manager.jobs.side_process import POLL_SECONDS, side_process
from trainwright.backend.manager.scheduling.leases import Lease, Need, Say, lease_device
from trainwright.backend.scoring.messages import Progress, Request
from trainwright.backend.workers import Worker, encoded


def measure(root: Path, request: Request, need: Need, say: Say, show_progress: Callable[[float], None]) -> str:
    """Makes way for any run, and goes on after it with the parts that are left. Returns the device, in words."""
    while True:
        with lease_device(root, need, say=say) as lease:
            assert lease, "only a cancel ends the wait"
            say(f"Starting on {lease.label}.")
            with side_process("evaluate", lease) as side:
                if _follow(side, request, lease, say, show_progress):
                    return lease.label


def _follow(side: Worker, request: Request, lease: Lease, say: Say, show_progress: Callable[[float], None]) -> bool:
    """False if a run came first."""
    pipe, status = side.process.stdout, ""
    assert side.process.stdin and pipe
    side.process.stdin.write(encoded(request))
    asked_at = time.monotonic()
    while True:
        if select.select([pipe], [], [], POLL_SECONDS)[0]:
            if not (line := pipe.readline()):
                raise refusal("model", f"could not be scored, since {side.death()}. Retry it.")
            if (progress := Progress.model_validate_json(line)).failed:
                raise refusal("model", progress.status)
            if progress.done:
                return True
            if progress.status != status:
                say(status := progress.status)
            show_progress(progress.share)
        if time.monotonic() - asked_at >= POLL_SECONDS:
            if lease.is_wanted():
                return False
            asked_at = time.monotonic()
