"""The fault campaign: kills, copies of the workspace, pins, deletes, exports and a full disk, at seeded random moments.

Every run must end with the undisturbed run's weights and losses. Every pinned model must be unchanged and every export
whole, with no stray process or draft.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path

from support import tiny
from support.campaign import KILLS, Campaign
from trainwright.backend import Workspace

LAYOUTS = [{"processes": 1}, {"processes": 2}, {"processes": 1}, {"processes": 2, "strategy": "fsdp"}]
STEPS = 400
# In 300. Each kill, and most fills, cost a restart, and each export a process that loads torch.
SHARES = {
    "kill rank": 12,
    "kill launcher": 6,
    "kill supervisor": 8,
    "kill console": 6,
    "fill disk": 20,
    "export": 8,
    "cancel export": 7,
    "kill export": 7,
    "copy": 46,
    "pin": 50,
    "delete": 70,
    "pin and delete": 60,
}


def draw(rng, count, kinds):
    """Each kind comes once before any comes twice, and then by its share."""
    places = sorted((number / SHARES[kind], kind) for kind in kinds for number in range(count))
    drawn = [kind for _, kind in places[:count]]
    rng.shuffle(drawn)
    return [(kind, rng.choice(["training", "saving", "saving", 3 if kind in KILLS else 0.3])) for kind in drawn]


@contextlib.contextmanager
def small_disk(folder):
    """Yields whether it could be mounted."""
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "none", folder], capture_output=True).returncode:
        print("The disk will not be filled: mounting a small one needs root, or `unshare -rm make faults`.")
        yield False
        return
    try:
        yield True
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options, began = parser.parse_args(), time.monotonic()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name, small_disk(disk := Path(name, "disk")) as can_fill:
        config = {
            "task": "sft",
            "model.name": tiny.make_model(Path(name, "model"), "llama-dropout"),
            "data.train": tiny.write_jsonl(Path(name, "chats.jsonl"), tiny.chats(40)),
            "train": {"batch_size": 4, "learning_rate": 5e-3},
            "checkpoint.reload_check": False,
        }
        with Campaign(Workspace(disk / "runs"), config, options.seed, STEPS) as campaign:
            events = draw(campaign.rng, options.events, [kind for kind in SHARES if can_fill or kind != "fill disk"])
            layouts = itertools.cycle(LAYOUTS)
            while events:
                run = campaign.disturb((layout := next(layouts)) | {"devices": "cpu"}, events)
                progress = f"{campaign.events.total()} events in {time.monotonic() - began:.0f} s"
                print(f"{layout}: {run.restarts} restarts, the same weights; {progress}", flush=True)
    for kind in SHARES:
        phases = {phase: count for (each, phase), count in sorted(campaign.events.items()) if each == kind}
        print(f"{sum(phases.values()):4} {kind:16}", ", ".join(f"{count} {phase}" for phase, count in phases.items()))
    print(f"{len(campaign.pinned):4} pinned models unchanged")
    for outcome, count in sorted(campaign.outcomes.items()):
        print(f"{count:4} {outcome}")
