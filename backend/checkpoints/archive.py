"""A checkpoint's model folder as a tar archive that is never stored: its bytes come straight from the files."""

import hashlib
import io
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.card import CARD_FILE
from trainwright.backend.checkpoints.card_scores import with_scores
from trainwright.backend.checkpoints.manifest import (
    CHECKSUMS_FILE,
    DOWNLOAD_MANIFEST,
    MODEL_FOLDER,
    FileEntry,
    Manifest,
    is_inside,
    read_manifest,
)
from trainwright.backend.errors import refusal
from trainwright.backend.store.evaluations import EvaluationReport

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Archive:
    """The same checkpoint always gives the same bytes, so any part of them can be asked for again."""

    name: str
    parts: list[tuple[bytes | Path, int]]
    """Each with its size."""
    fingerprint: str
    """Changes whenever the bytes may have."""

    @property
    def size(self) -> int:
        return sum(size for _, size in self.parts)

    def stream(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        with ExitStack() as stack:
            # All files are opened first, so that pruning the checkpoint cannot cut a download short.
            sources = [
                (io.BytesIO(part) if isinstance(part, bytes) else stack.enter_context(part.open("rb")), size)
                for part, size in self.parts
            ]
            offset = 0
            for source, size in sources:
                first, last = max(0, start - offset), min(size, stop - offset)
                source.seek(min(first, size))
                for at in range(first, last, _CHUNK_BYTES):
                    chunk = source.read(wanted := min(_CHUNK_BYTES, last - at))
                    if len(chunk) < wanted:
                        raise OSError(f"A file of {self.name} was cut short during its download.")
                    yield chunk
                offset += size


def checksums(files: dict[str, FileEntry]) -> str:
    """As `sha256sum -c` reads them."""
    return "".join(f"{entry.sha256}  {file}\n" for file, entry in files.items())


def travelling(manifest: Manifest) -> Manifest:
    """For the model folder once it has left its checkpoint."""
    return manifest.model_copy(update={"files": manifest.model_files})


def archive_of(checkpoint: Path, name: str, evaluations: Sequence[EvaluationReport] = ()) -> Archive:
    """Only what the manifest lists, with checksums for `sha256sum -c` and a manifest for `verify`.

    A card with the scores of `evaluations` follows the saved files, and so replaces the saved card on extraction. In
    that one's place it would move the weights, and corrupt a download that `curl -C` resumes after a new evaluation.
    """
    manifest = read_manifest(checkpoint)
    members: list[tuple[str, bytes | Path]] = [
        (file, _as_saved(checkpoint, file, entry)) for file, entry in manifest.model_files.items()
    ]
    if evaluations and CARD_FILE in manifest.model_files:
        card = with_scores((checkpoint / MODEL_FOLDER / CARD_FILE).read_text(encoding="utf-8"), evaluations).encode()
        members.append((CARD_FILE, card))
        entry = FileEntry(size=len(card), sha256=hashlib.sha256(card).hexdigest())
        manifest.files[f"{MODEL_FOLDER}/{CARD_FILE}"] = entry
    members.append((CHECKSUMS_FILE, checksums(manifest.model_files).encode()))
    # With only the fields that were stored, so that an upgrade changes no byte of a download that is being resumed.
    members.append((DOWNLOAD_MANIFEST, travelling(manifest).model_dump_json(indent=2, exclude_unset=True).encode()))

    parts: list[bytes | Path] = []
    for file, content in members:
        header = tarfile.TarInfo(f"{name}/{file}")
        header.size, header.mtime = _size(content), int(manifest.created_at)
        parts += [header.tobuf(), content, bytes(-header.size % tarfile.BLOCKSIZE)]
    parts.append(bytes(2 * tarfile.BLOCKSIZE))
    # The checksums stand for the files' content, and their times for any change since.
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else str(part.stat().st_mtime_ns).encode())
    return Archive(f"{name}.tar", [(part, _size(part)) for part in parts], digest.hexdigest()[:32])


def single_file(checkpoint: Path, file: str, entry: FileEntry) -> Archive:
    """A file of the model folder by itself, with no tar around it."""
    return Archive(Path(file).name, [(_as_saved(checkpoint, file, entry), entry.size)], entry.sha256)


def _as_saved(checkpoint: Path, file: str, entry: FileEntry) -> Path:
    path = checkpoint / MODEL_FOLDER / file
    whole = ".." not in Path(file).parts and is_inside(path, checkpoint) and path.is_file()
    if not whole or path.stat().st_size != entry.size:
        raise refusal(file, "is not the file that was saved. Verify the checkpoint to see what changed.")
    return path


def _size(part: bytes | Path) -> int:
    return len(part) if isinstance(part, bytes) else part.stat().st_size
