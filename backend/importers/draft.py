"""Our config while it is being built. Each value remembers the foreign keys that it came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainwright.backend.errors import Problem
from trainwright.backend.importers.entries import Entry, printable


@dataclass
class Setting:
    value: Any
    sources: list[Entry]
    """Empty for a default of the other tool."""
    firm: bool

    def __str__(self) -> str:
        return f"{self.value} ({self.sources[0].name} in {self.sources[0].file.name})"


@dataclass
class Draft:
    deepspeed_given: bool
    files: list[tuple[str, Entry]] = field(default_factory=list)
    settings: dict[str, Setting] = field(default_factory=dict)
    notes: list[Problem] = field(default_factory=list)

    def begin(self, tool: str, root: Entry) -> Entry:
        self.files.append((tool, root))
        return root

    def has_read(self, file: Path) -> bool:
        return any(root.file.resolve() == file.resolve() for _, root in self.files)

    def get(self, key: str) -> Any:
        return self.settings[key].value if key in self.settings else None

    def set(self, key: str, value: Any, *sources: Entry, overrules: bool = False) -> None:
        """Carry `sources` as `key`; None carries nothing. Of two values the first is kept, unless one `overrules`."""
        if value is None:
            return
        new = Setting(value, [source for source in sources if source.given], firm=True)
        if not new.sources:
            self.default(key, value)
            return
        for source in new.sources:
            source.use()
        old = self.settings.get(key)
        if old is None or not old.firm:
            self.settings[key] = new
        elif old.value == value:
            old.sources += new.sources
        else:
            kept, lost = (new, old) if overrules else (old, new)
            self.settings[key] = kept
            self.note(
                key, f"is given both as {kept} and as {lost}. The first was kept. Check that it is the right one."
            )
            for source in lost.sources:
                source.drop(printable(f"disagrees with {kept.sources[0].name} in {kept.sources[0].file.name}."))

    def default(self, key: str, value: Any, *sources: Entry) -> None:
        """A value that yields to any other: the tool's default, or a switch left off that another key may turn on."""
        for source in sources:
            source.use()
        if value is not None:
            self.settings.setdefault(key, Setting(value, [source for source in sources if source.given], firm=False))

    def note(self, key: str, message: str) -> None:
        note = Problem(printable(key), printable(message))
        if note not in self.notes:
            self.notes.append(note)

    def lose(self, source: Entry, why: str) -> None:
        """Drop a key whose loss changes the run, which earns it a note as well."""
        if source.given:
            source.drop(printable(why))
            self.note(source.name, why)
