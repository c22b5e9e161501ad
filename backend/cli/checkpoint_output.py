"""How checkpoints and verdicts are printed."""

import time
from collections.abc import Sequence

from trainwright.backend.checkpoints.verification import Verdict
from trainwright.backend.cli.output import print_table, say
from trainwright.backend.store.summaries import CheckpointInfo
from trainwright.backend.units import score, size


def print_checkpoints(checkpoints: Sequence[CheckpointInfo]) -> None:
    if not checkpoints:
        say("No checkpoints yet.")
        return
    rows = [
        (
            info.run_id,
            str(info.step),
            ", ".join(f"{name} {score(name, value)}" for name, value in info.scores.items())
            + (" (best)" if info.best else ""),
            size(info.size_bytes),
            {True: "ok", False: "damaged", None: "not verified"}[info.ok],
            time.strftime("%Y-%m-%d %H:%M", time.localtime(info.created_at)),
            info.model_dir,
        )
        for info in checkpoints
    ]
    print_table(("Run", "Step", "Held-out", "Size", "Verdict", "Saved", "Model"), rows)


def print_verdict(verdict: Verdict) -> None:
    for line in verdict.checked:
        say(line)
    for line in verdict.problems:
        say(line, "red")
    say("Verified." if verdict.ok else "Verification failed.", "green" if verdict.ok else "red")
