"""A checkpoint's model folder as a tar archive that is never stored: its bytes come straight from the files."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.manifest import DOWNLOAD_MANIFEST, MODEL_FOLDER, is_inside, read_manifest
from trainwright.backend.errors import refusal

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Archive:
    name: str
    parts: list[bytes | Path]
    size: int

    def stream(self) -> Iterator[bytes]:
        with ExitStack() as stack:
            # All files are opened first, so that pruning the checkpoint cannot cut a download short.
            sources = [
                io.BytesIO(part) if isinstance(part, bytes) else stack.enter_context(part.open("rb"))
                for part in self.parts
            ]
            for source in sources:
                while chunk := source.read(_CHUNK_BYTES):
                    yield chunk


def archive_of(checkpoint: Path, name: str) -> Archive:
    """Only what the manifest lists, with checksums for `sha256sum -c` and a manifest for `verify`."""
    manifest = read_manifest(checkpoint)
    files = manifest.model_files
    members: dict[str, bytes | Path] = {}
    for file, entry in files.items():
        path = checkpoint / MODEL_FOLDER / file
        whole = ".." not in Path(file).parts and is_inside(path, checkpoint) and path.is_file()
        if not whole or path.stat().st_size != entry.size:
            raise refusal(file, "is not the file that was saved. Verify the checkpoint to see what changed.")
        members[file] = path
    members["SHA256SUMS"] = "".join(f"{entry.sha256}  {file}\n" for file, entry in files.items()).encode()
    members[DOWNLOAD_MANIFEST] = manifest.model_copy(update={"files": files}).model_dump_json(indent=2).encode()

    parts: list[bytes | Path] = []
    for file, content in members.items():
        header = tarfile.TarInfo(f"{name}/{file}")
        header.size, header.mtime = _size(content), int(manifest.created_at)
        parts += [header.tobuf(), content, bytes(-header.size % tarfile.BLOCKSIZE)]
    parts.append(bytes(2 * tarfile.BLOCKSIZE))
    return Archive(f"{name}.tar", parts, sum(map(_size, parts)))


def _size(part: bytes | Path) -> int:
    return len(part) if isinstance(part, bytes) else part.stat().st_size
