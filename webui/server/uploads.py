"""Keeping an uploaded file in the workspace, where a config can name it."""

import hashlib
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from trainwright.backend.data.holds import Hold, mark_for_form
from trainwright.backend.errors import refusal
from trainwright.backend.units import size

MAX_UPLOAD_BYTES = 20 << 30


class Upload(BaseModel):
    path: str
    size_bytes: int
    sha256: str


def plain_name(name: str) -> str:
    if not name.isprintable() or name[:1] in ("", ".") or "/" in name or len(name.encode()) > 200:
        raise refusal("name", "must be a file's name with no folder and no leading dot, such as chats.jsonl.")
    return name


def _place(name: str, sha256: str, runs_dir: Path) -> Path:
    """Under its own name, in a folder named for its content: a later file of that name cannot replace it."""
    kept = runs_dir / "uploads" / sha256[:12] / name
    kept.parent.mkdir(parents=True, exist_ok=True)
    return kept


def keep_upload(upload: Path, runs_dir: Path) -> Path:
    (uploads := runs_dir / "uploads").mkdir(parents=True, exist_ok=True)
    with Hold(uploads), tempfile.TemporaryDirectory(prefix=".", dir=uploads) as folder:
        draft = Path(shutil.move(upload, folder))
        with draft.open("rb") as content:
            kept = draft.replace(_place(upload.name, hashlib.file_digest(content, "sha256").hexdigest(), runs_dir))
        mark_for_form(runs_dir, kept)
    return kept


async def receive_upload(name: str, announced_bytes: int, chunks: AsyncIterator[bytes], runs_dir: Path) -> Upload:
    """Straight to the workspace's disk. A file that does not arrive whole leaves nothing behind."""
    name, uploads = plain_name(name), runs_dir / "uploads"
    uploads.mkdir(parents=True, exist_ok=True)
    _require_room(name, announced_bytes, shutil.disk_usage(uploads).free)
    digest, received = hashlib.sha256(), 0
    with await run_in_threadpool(Hold, uploads), tempfile.TemporaryDirectory(prefix=".", dir=uploads) as folder:
        draft = Path(folder, name)
        with draft.open("wb") as file:
            async for chunk in chunks:
                _require_room(name, received := received + len(chunk), MAX_UPLOAD_BYTES)
                digest.update(chunk)
                await run_in_threadpool(file.write, chunk)
        if not received:
            raise refusal(name, "is empty. Send the file as the request's body, as `curl -T FILE` does.")
        kept = draft.replace(_place(name, digest.hexdigest(), runs_dir))
    return Upload(path=str(kept), size_bytes=received, sha256=digest.hexdigest())


def _require_room(name: str, count: int, free: int) -> None:
    if count > MAX_UPLOAD_BYTES:
        raise refusal(name, f"is over {size(MAX_UPLOAD_BYTES)}. Copy it to the machine, and give its path.")
    if count > free:
        raise refusal(name, f"takes {size(count)}, but the workspace's disk has {size(free)} free. Free some space.")
