"""Faults that are reported to a user in words, never as a traceback."""

import errno
import re
import shlex
import sys
from dataclasses import dataclass

from trainwright.backend.units import size


def spelt_out(text: str) -> str:
    """Python holds a byte of a name that is not UTF-8 as a lone surrogate, which no JSON, page or log can take."""
    text = re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) - 0xDC00:x}", text)
    return text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong: the config key or file it concerns, then the cause and the next step."""

    key: str
    message: str
    fix: tuple[str, ...] = ()
    """Overrides, each `key=value`, that would mend it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", spelt_out(self.key))
        object.__setattr__(self, "message", spelt_out(self.message))
        object.__setattr__(self, "fix", tuple(each for each in self.fix if each == spelt_out(each)))

    def __str__(self) -> str:
        return f"{self.key}: {self.message}"


class TrainwrightError(Exception):
    """A fault whose message says all that a user needs."""


class FixableError(TrainwrightError):
    """A fault of a run, with the overrides, each `key=value`, that its message advises."""

    def __init__(self, message: str, *fix: str) -> None:
        super().__init__(message)
        self.fix = fix


class InputError(TrainwrightError):
    """The input was refused and nothing was changed."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = list(problems)


class RunNotFoundError(InputError):
    """No run, or no checkpoint of it, answers to the name given."""


def refusal(key: str, message: str, *fix: str) -> InputError:
    return InputError(Problem(key, message, fix))


def not_utf8(name: str) -> str:
    return f"{spelt_out(name):.200} is not UTF-8 text, so a run could not record it. Give it another name."


def is_disk_full(error: OSError) -> bool:
    """Of bytes or of inodes, or for this user's quota."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def disk_problem(error: OSError) -> Problem:
    if is_disk_full(error):
        advice = "Make room, by deleting checkpoints, exports or runs, and try again."
    elif error.errno == errno.EROFS:
        advice = "Nothing can be changed there. Use a folder that can be written, or a copy in one."
    else:
        advice = "Check the path and its disk."
    return Problem(f"{error.filename or 'workspace'!s:.500}", f"{error.strerror or error}. {advice}")


def disk_full(needed_bytes: int, free_bytes: int) -> str:
    return (
        f"The disk is full: a checkpoint needs {size(needed_bytes)}, and {size(free_bytes)} is free. Earlier "
        "checkpoints are whole: make room, then resume."
    )


def in_brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}".rstrip(".: ")


def is_bad_access(text: str) -> bool:
    """Whether this has CUDA's words for a kernel that went astray. It does not say which kernel."""
    signs = ("illegal memory access", "misaligned address", "illegal instruction", "unspecified launch failure")
    return any(sign in text for sign in signs)


def how_to_install(extra: str) -> str:
    """By this very Python, and editable, as `make run` installs it."""
    return f"`{shlex.quote(sys.executable)} -m pip install -e '.[{extra}]'` in the checkout"
