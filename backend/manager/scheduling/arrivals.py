"""Queueing several runs as one: whatever happens on the way, the workspace gets all of them or none.

They are made in a draft, which one rename turns into `.arriving`. From then on they count as queued, and if their
submitter dies before it has moved them all out, whoever next looks at the queue moves the rest.
"""

import contextlib
from pathlib import Path

from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.files import sync

_ARRIVING = ".arriving"


def are_arriving(root: Path) -> bool:
    return (root / _ARRIVING).is_dir()


def admit(root: Path) -> None:
    """Under the queue lock."""
    if are_arriving(root):
        for run in sorted((root / _ARRIVING).iterdir()):
            if (root / run.name).is_dir():  # The workspace was copied while this one was on its way.
                remove_folder(run)
            else:
                run.rename(root / run.name)
        (root / _ARRIVING).rmdir()


def queue_together(root: Path, draft: Path) -> None:
    """Under the queue lock, so none has started yet if they must go back. `draft` holds only their folders."""
    admit(root)
    names = [run.name for run in draft.iterdir()]
    sync(draft)
    draft.rename(root / _ARRIVING)
    try:
        admit(root)
    except BaseException:
        with contextlib.suppress(OSError):  # Then they stay queued, and are admitted later.
            for name in names:
                if not (root / _ARRIVING / name).exists():
                    (root / name).rename(root / _ARRIVING / name)
            (root / _ARRIVING).rename(draft)
        raise
