"""Keeping an uploaded file in the workspace, where a config can name it."""

import shutil
from pathlib import Path

from trainwright.backend.data.tokenising import fingerprint


def keep_upload(upload: Path, runs_dir: Path) -> Path:
    """Under its own name, in a folder named for its content: a later file of that name cannot replace it."""
    kept = runs_dir / "uploads" / fingerprint(upload).sha256[:12] / upload.name
    kept.parent.mkdir(parents=True, exist_ok=True)
    draft = kept.with_name(f".{kept.name}")
    shutil.move(upload, draft)
    return draft.replace(kept)
