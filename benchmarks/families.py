"""Takes a tiny random model of every generating architecture through the product, and writes docs/models.md."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

import trainwright.backend.core  # noqa: F401  Before the libraries, as in every process of the core.
from support.families import CLASS_NAMES
from support.family_page import page
from support.family_sweep import read_result, sweep
from support.family_verdict import CRASHED, WRONG

ROOT = Path(__file__).parent.parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types to try; with any, docs/models.md is left as it is")
    parser.add_argument("--resume", action="store_true", help="keep earlier results, apart from failures")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="architectures at a time")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "families", help="for results and logs")
    options = parser.parse_args()
    if unknown := set(options.names) - CLASS_NAMES.keys():
        parser.error(f"transformers has no generating model of type {', '.join(sorted(unknown))}")
    names = options.names or sorted(CLASS_NAMES)

    def is_settled(name):
        result = read_result(options.results, name)
        return options.resume and result and result.verdict not in (CRASHED, WRONG)

    for result in sweep([name for name in names if not is_settled(name)], options.results, options.jobs):
        print(f"{result.model_type:<28}{result.seconds:5.1f} s  {result.verdict}  {result.reason}", flush=True)
    results = [read_result(options.results, name) for name in names]
    print(", ".join(f"{count} {verdict}" for verdict, count in Counter(each.verdict for each in results).items()))
    if not options.names:
        (ROOT / "docs" / "models.md").write_text(page(results))
    if failed := [each.model_type for each in results if each.verdict in (CRASHED, WRONG)]:
        sys.exit(f"Failed: {' '.join(failed)}. Their logs are in {options.results}.")


if __name__ == "__main__":
    main()
