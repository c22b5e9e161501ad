"""The memory traffic of one LoRA pass of a Llama of 8B on a simulated GPU, against that of an earlier commit."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from support.traffic import ATTENTION, ELEMENT_WISE, MATMUL
from support.traffic_step import BASELINE, count
from trainwright.backend.manager.gpu_report.cases import ON_GPU

BASELINE_COMMIT = "45b7ca2"
"""The last whose fast paths were all sequences of eager operators."""
TARGET = 0.4
LISTED_FROM = 10**8


def count_baseline(shape):
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "archive", "--prefix=trainwright/", BASELINE_COMMIT, "backend"]
        archive = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return count(shape, [BASELINE], [False, True], folder)


def total(counts, kind, unit="bytes"):
    return sum(counts[unit][kind].values())


def report(columns):
    def line(title, cells):
        print(f"{title:44}" + "".join(f"{cell:>12}" for cell in cells))

    line("", columns)
    for kind in (ELEMENT_WISE, MATMUL, ATTENTION):
        moved = [total(each, kind) for each in columns.values()]
        line(f"{kind}, GB", (f"{each / 1e9:,.1f}" for each in moved))
        line("  against the baseline", (f"{each / total(columns[BASELINE], kind):.1%}" for each in moved))
        line("  launches", (f"{total(each, kind, 'launches'):,}" for each in columns.values()))
        parts = [each["bytes"][kind] for each in columns.values()]
        largest = {name: max(part.get(name, 0) for part in parts) for each in parts for name in each}
        for name in sorted(largest, key=largest.get, reverse=True):
            if largest[name] >= LISTED_FROM:
                line(f"    {name}"[:44], (f"{part[name] / 1e9:,.1f}" if name in part else "" for part in parts))


if __name__ == "__main__":
    shape = next(case.shape for case in ON_GPU if case.model == "8B")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=shape.num_hidden_layers)
    shape = shape.model_copy(update={"num_hidden_layers": parser.parse_args().layers})
    counts, shares = count_baseline(shape) | count(shape, ["none", "native", "liger"], [False, True]), []
    for checkpointing in (False, True):
        print(f"\n{'With' if checkpointing else 'Without'} activation checkpointing")
        columns = {kernels: each for (kernels, recomputing), each in counts.items() if recomputing == checkpointing}
        report(columns)
        shares.append(total(columns["liger"], ELEMENT_WISE) / total(columns[BASELINE], ELEMENT_WISE))
    sys.exit(None if max(shares) <= TARGET else f"Liger's element-wise traffic is over {TARGET:.0%} of the baseline's.")
