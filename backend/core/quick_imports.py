"""Importing large libraries with the garbage collector off, which would spend a fifth of the time finding nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """For the start of a process of our own. What exists at the end is never searched for garbage again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
