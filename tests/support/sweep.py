"""Whether to run every combination, which takes too long for `make test`."""

import os

SWEEP = bool(os.environ.get("TRAINWRIGHT_TEST_SWEEP"))
