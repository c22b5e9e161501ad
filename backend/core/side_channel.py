"""How a core process that is no rank talks with the manager."""

import os
import sys
from typing import BinaryIO

from trainwright.backend.core.lifetime import die_with_parent


def open_channel() -> tuple[BinaryIO, BinaryIO]:
    """Requests and answers. Call it before importing any library: whatever those print then goes to the log."""
    die_with_parent()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return sys.stdin.buffer, answers
