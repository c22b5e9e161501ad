"""How a core process that is no rank talks with the manager."""

import logging
import os
import sys
from typing import BinaryIO

from trainwright.backend.core.lifetime import die_with_parent


def open_channel() -> tuple[BinaryIO, BinaryIO]:
    """Requests and answers. Call it before importing any library: whatever those print then goes to the log."""
    die_with_parent()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # On a GPU it warns at every call of an 8-bit layer.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return sys.stdin.buffer, answers
