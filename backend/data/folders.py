"""The files of a folder or a glob, and an account of what was passed over on the way."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from trainwright.backend.data.formats import ARCHIVE_SUFFIXES, SUFFIXES
from trainwright.backend.data.images import IMAGE_SUFFIXES
from trainwright.backend.data.rows import kind_of
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import listed

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|changelog)(\.(md|markdown|txt))?|dataset_infos?\.json|~\$.*", re.IGNORECASE
)
_NAMED = 3

_BROKEN = "a broken link", "Mend or remove it"
_CYCLE = "a link back to a folder above it", "Remove it"
_UNREADABLE = "a folder that cannot be read", "Check its permissions"
_NOT_DATA = "a workspace, a run or a model", "Keep the data in a folder of its own"
_UNKNOWN = "not of a kind that can be read", f"If it is data, save it as one of {', '.join(SUFFIXES)}"
_ARCHIVE = "an archive, which is opened only when it is named itself", "Name it, or unpack it"
_SUBFOLDER = "a folder, which this pattern does not enter", "To read the files in it, use ** for any depth"


class Listing:
    """Linked folders are followed. Hidden files, and those about the data, are passed over without a word."""

    def __init__(self, ours: Collection[Path] = ()) -> None:
        """`ours` are the workspace and the cache."""
        self._ours = {os.path.realpath(folder) for folder in ours}
        self._passed: dict[tuple[str, str], dict[Path, None]] = {}
        self.images: list[Path] = []
        """Those in a folder of data, which its rows may name."""

    @property
    def passed_over(self) -> list[str]:
        """A sentence for each cause."""
        notes = []
        for (cause, advice), paths in self._passed.items():
            names = [*map(str, list(paths)[:_NAMED]), *[f"{len(paths) - _NAMED:,} more"] * (len(paths) > _NAMED)]
            notes.append(f"passed over {listed(names)}: {cause}. {advice}.")
        return notes

    def data_in(self, folder: Path) -> list[Path]:
        found = []
        for entry in sorted(entry for _, entries in self._walk(folder) for entry in entries):
            if _ABOUT_THE_DATA.fullmatch(entry.name) or not self._is_file(entry):
                continue
            if kind_of(entry) in SUFFIXES:
                found.append(entry)
            elif entry.suffix.lower() in IMAGE_SUFFIXES:
                self.images.append(entry)
            else:
                self._pass(entry, _ARCHIVE if entry.name.lower().endswith(ARCHIVE_SUFFIXES) else _UNKNOWN)
        return found

    def matches(self, pattern: str) -> list[Path]:
        parts = Path(pattern).parts
        found = sorted(set(self._matches(Path(), (*parts, "*") if parts[-1:] == ("**",) else parts)))
        if "**" not in parts:
            for folder in filter(Path.is_dir, found):
                self._pass(folder, _SUBFOLDER)
        return [path for path in found if not path.is_dir() and self._is_file(path)]

    def _matches(self, folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
        """One part at a time, since glob's own `**` goes round a cycle of links and into the workspace."""
        part, rest = parts[0], parts[1:]
        if part == "**":
            for inner, _ in self._walk(folder):
                yield from self._matches(inner, rest)
            return
        for path in (folder / name for name in glob.glob(part, root_dir=folder)):  # noqa: PTH207
            if not rest:
                yield path
            elif path.is_symlink() and not os.path.exists(path):  # noqa: PTH110
                self._pass(path, _BROKEN)
            elif path.is_dir() and not (glob.has_magic(part) and self._refuses(path)):
                yield from self._matches(path, rest)

    def _walk(self, root: Path) -> Iterator[tuple[Path, list[Path]]]:
        """Each folder with all in it that is no folder. One that has two names comes once."""
        waiting, seen = [root], {os.path.realpath(root): root}
        while waiting:
            folder = waiting.pop()
            try:
                entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
                folders = {entry for entry in entries if entry.is_dir()}
            except OSError:
                self._pass(folder, _UNREADABLE)
                continue
            for entry in entries:
                if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                    self._pass(entry, _BROKEN)
            yield folder, [entry for entry in entries if entry not in folders]
            for inner in sorted(folders, key=lambda each: (each.is_symlink(), each)):
                real = os.path.realpath(inner)
                if Path(os.path.realpath(folder)).is_relative_to(real):
                    self._pass(inner, _CYCLE)
                elif real in seen:
                    self._pass(inner, (f"the same folder as {seen[real]}", "To see rows more often, give a weight"))
                elif not self._refuses(inner):
                    seen[real] = inner
                    waiting.append(inner)

    def _refuses(self, folder: Path) -> bool:
        if refused := os.path.realpath(folder) in self._ours or _is_output(folder):
            self._pass(folder, _NOT_DATA)
        return refused

    def _is_file(self, path: Path) -> bool:
        if not path.is_file():
            self._pass(path, _BROKEN if not os.path.exists(path) else _UNKNOWN)  # noqa: PTH110
        return path.is_file()

    def _pass(self, path: Path, why: tuple[str, str]) -> None:
        self._passed.setdefault(why, {})[path] = None


def _is_output(folder: Path) -> bool:
    """Their JSON and text files would pass for data."""

    def has(pattern: str) -> bool:
        return bool(glob.glob(pattern, root_dir=folder))  # noqa: PTH207

    run = RunFolder(folder)
    spec, state = run.spec_file.name, run.state_file.name
    is_model = has("*config.json") and (has("*model*.safetensors") or has("pytorch_model*.bin"))
    return is_model or (has(spec) and has(state)) or (has("index.db") and has(f"*/{spec}"))
