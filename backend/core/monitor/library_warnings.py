"""Gathering the libraries' warnings, each once, with what it means where we know."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainwright.backend.core.monitor.reporter import Reporter
from trainwright.backend.store.events import LibraryWarning

_MOST_WARNINGS = 50
_LOGGERS = ("transformers", "peft", "accelerate", "DeepSpeed", "torch._dynamo", "bitsandbytes")

_EXPLANATIONS = {
    r"cuDNN SDPA backward got grad_output\.strides": (
        "cuDNN's attention copies one gradient into the layout that it needs. The result is right, and the "
        "cost is small."
    ),
    r"strides do not match bucket view strides": "DDP copies one gradient into its bucket. The result is right.",
    r"LOAD REPORT": (
        "transformers lists stored weights that this task does not use, and the head if it is new. Any other "
        "missing weight would have ended the run."
    ),
    r"generation flags are not valid": "The model's sampling settings have no effect as they stand, and are not saved.",
    r"TensorFloat32 tensor cores": "TF32 is off on purpose, so that fp32 means fp32. Use bf16 for speed.",
    r"MatMul8bitLt: inputs will be cast": "8-bit layers round their input through fp16, as they always do on a GPU.",
    r"Failed to load CPU gemm_4bit_forward": (
        "bitsandbytes was kept from downloading a kernel from the Hub. Training does not use that kernel."
    ),
    r"is deprecated": "A library is called by a name that a later version will drop. The run is not affected.",
    r"recompile_limit": "Some of the model runs uncompiled from here on. Only speed is affected.",
    r"unauthenticated requests to the HF Hub": "Downloads may be slower. `hf auth login` lifts the limit.",
}


def explain(message: str) -> str | None:
    return next((meaning for pattern, meaning in _EXPLANATIONS.items() if re.search(pattern, message)), None)


class _Gatherer(logging.Handler):
    def __init__(self, reporter: Reporter) -> None:
        super().__init__(logging.WARNING)
        self._reporter = reporter
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if self.note(record.getMessage()) or record.levelno > logging.WARNING:
            print(f"[{record.name}] {self.format(record)}", file=sys.stderr)

    def note(self, text: str) -> bool:
        """Whether it is new. Two that differ only in their numbers or dtypes are the same warning."""
        message = re.sub(r"\x1b\[[0-9;]*m", "", text).strip().partition("\n")[0][:400]
        kind = re.sub(r"\d+|torch\.b?float", "", message)
        if kind in self._seen:
            return False
        self._seen.add(kind)
        if len(self._seen) <= _MOST_WARNINGS:
            self._reporter.record(LibraryWarning(step=self._reporter.step, message=message, explanation=explain(text)))
        return True


@contextmanager
def gathering_warnings(reporter: Reporter) -> Iterator[None]:
    gatherer, show = _Gatherer(reporter), warnings.showwarning

    def show_once(message: Warning | str, *details: Any, **more: Any) -> None:
        if gatherer.note(str(message)):
            show(message, *details, **more)

    warnings.showwarning = show_once
    # The gatherer alone writes their warnings to the log: some come with every call of a layer.
    loggers = {logger: (logger.handlers, logger.propagate) for logger in map(logging.getLogger, _LOGGERS)}
    for logger, (handlers, _) in loggers.items():
        logger.handlers, logger.propagate = [gatherer, *handlers], False
        for handler in handlers:
            handler.addFilter(_is_no_warning)
    try:
        yield
    finally:
        warnings.showwarning = show
        for logger, (handlers, propagate) in loggers.items():
            logger.handlers, logger.propagate = handlers, propagate
            for handler in handlers:
                handler.removeFilter(_is_no_warning)


def _is_no_warning(record: logging.LogRecord) -> bool:
    return record.levelno < logging.WARNING
