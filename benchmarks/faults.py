"""The fault campaign: SIGKILL for ranks, launchers, supervisors and consoles, at seeded random moments.

Every run must end with the undisturbed run's weights and losses, no stray process, and only whole checkpoints.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

from support import tiny
from support.campaign import TARGETS, Campaign
from trainwright.backend import Workspace

LAYOUTS = [{"processes": 1}, {"processes": 2}, {"processes": 1}, {"processes": 2, "strategy": "fsdp"}]
MOMENTS = ("starting", "training", "training", "saving", "saving")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = {
            "task": "sft",
            "model.name": tiny.make_model(folder / "model", "llama-dropout"),
            "data.train": tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(40)),
            "train": {"batch_size": 4, "learning_rate": 5e-3},
            "checkpoint.reload_check": False,
        }
        with Campaign(Workspace(folder / "runs"), config, options.seed) as campaign:
            for layout in itertools.cycle(LAYOUTS):
                if campaign.kills.total() >= options.kills:
                    break
                blows = [(campaign.rng.choice(TARGETS), campaign.rng.choice(MOMENTS)) for _ in range(9)]
                run = campaign.disturb(layout | {"devices": "cpu"}, blows)
                print(
                    f"{layout}: {run.restarts} restarts, the same weights; {campaign.kills.total()} kills", flush=True
                )
    for (target, moment), count in sorted(campaign.kills.items()):
        print(f"{count:4} of the {target}, while {moment}")
