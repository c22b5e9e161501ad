"""One rank, as torchrun starts it. The argument is the run's folder; the self-test gives several."""

import sys
from pathlib import Path

from trainwright.backend.core.lifetime import die_with_parent
from trainwright.backend.core.quick_imports import quick_imports

if __name__ == "__main__":
    die_with_parent()

    with quick_imports():
        from trainwright.backend.core.train.rank import run_rank

    run_rank([Path(argument) for argument in sys.argv[1:]])
