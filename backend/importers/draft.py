"""A foreign file's keys, and our config while it is being built from them.

Reading a key changes nothing: it counts as carried only once it is marked so. Each of our values remembers the foreign
keys that it came from.
"""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainwright.backend.config.documents import read_document
from trainwright.backend.config.tasks import ON_POLICY_DISTILL, VARIANTS, TaskSpec
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.paths import with_home

KeyPath = tuple[str, ...]


def printable(text: str) -> str:
    """On one line, with every line break and control character spelt out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


@dataclass(frozen=True)
class Entry:
    """A key and its value. One that the file lacks holds None, and marking it does nothing."""

    file: Path
    value: Any
    path: KeyPath = ()
    carried: set[KeyPath] = field(default_factory=set)
    reasons: dict[KeyPath, str] = field(default_factory=dict)
    """These two are shared by all entries of a file."""

    @property
    def name(self) -> str:
        return printable(".".join(self.path))

    @property
    def given(self) -> bool:
        return self.value not in (None, "", [], {})

    @property
    def shown(self) -> str:
        return f"{self.value!r:.60}"

    def __getitem__(self, key: str) -> "Entry":
        return self._child(key, self.value.get(key) if isinstance(self.value, dict) else None)

    def first(self, *keys: str) -> "Entry":
        """The first that is given of several spellings of one key."""
        return next((self[key] for key in keys if self[key].given), self[keys[0]])

    def children(self) -> list["Entry"]:
        """A list of plain values has none: it is one setting."""
        if isinstance(self.value, dict):
            return [self._child(key, value) for key, value in self.value.items()]
        if isinstance(self.value, list) and any(isinstance(item, dict | list) for item in self.value):
            return [self._child(index, item) for index, item in enumerate(self.value)]
        return []

    def _child(self, key: object, value: Any) -> "Entry":
        return Entry(self.file, value, (*self.path, str(key)), self.carried, self.reasons)

    def walk(self) -> Iterator["Entry"]:
        yield self
        for child in self.children():
            yield from child.walk()

    def use(self) -> None:
        """Mark this key as carried. Keys under it are not: each must earn its own mark."""
        if self.given:
            self.carried.add(self.path)

    def drop(self, why: str) -> None:
        """Give the reason why this key, with all under it, is not carried. It outweighs `use`."""
        if self.given:
            self.reasons[self.path] = why

    @property
    def used(self) -> bool:
        return self.path in self.carried

    @property
    def reason(self) -> str | None:
        paths = (self.path[:length] for length in range(len(self.path), 0, -1))
        return next((self.reasons[path] for path in paths if path in self.reasons), None)

    def left_over(self) -> list["Entry"]:
        leaves = (entry for entry in self.walk() if not entry.children())
        return [leaf for leaf in leaves if leaf.reason or not leaf.used]

    def wrong(self, wanted: str) -> InputError:
        return refusal(self.name, f"{self.shown} is not {wanted}. Mend it in {printable(self.file.name)}.")

    def number(self) -> float | None:
        if not self.given or self.word() in ("auto", "none"):
            return None
        try:
            number = float(self.value) if isinstance(self.value, str) else self.value
        except ValueError:
            raise self.wrong("a number") from None
        if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < 2**63:
            raise self.wrong("a number")
        return int(number) if number == int(number) else float(number)

    def whole(self, least: int = 0) -> int | None:
        number = self.number()
        if number is not None and not (isinstance(number, int) and number >= least):
            raise self.wrong(f"a whole number of at least {least}")
        return number

    def switch(self) -> bool | None:
        word = self.word()
        if not self.given or word == "auto":
            return None
        if word not in ("true", "yes", "1", "false", "no", "none", "0"):
            raise self.wrong("true or false")
        return word in ("true", "yes", "1")

    def word(self) -> str:
        """In lower case, for comparing with fixed choices. YAML turns a bare `no` into `false`."""
        return str(self.value).strip().lower() if isinstance(self.value, str | int | float) else ""

    def text(self) -> str | None:
        if not self.given:
            return None
        if isinstance(self.value, bool) or not isinstance(self.value, str | int | float):
            raise self.wrong("text")
        text = str(self.value)
        if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in text):
            raise self.wrong("valid text")
        return text

    def names(self) -> list[str]:
        """From a list, or from text with commas."""
        if isinstance(self.value, list):
            texts = [self._child(index, item).text() or "" for index, item in enumerate(self.value)]
        else:
            texts = (self.text() or "").split(",")
        return [text.strip() for text in texts if text.strip()]

    def sections(self) -> list["Entry"]:
        """From a list of mappings, or a single one."""
        sections = [self] if isinstance(self.value, dict) else self.children()
        if self.given and not (sections and all(isinstance(section.value, dict) for section in sections)):
            raise self.wrong("a list of sections")
        return sections if self.given else []

    def locate(self, written: str) -> Path | None:
        """These tools read paths from the folder they were started in: this one, or the config's or one above it."""
        expanded = with_home(written)
        for folder in (Path.cwd(), *self.file.parents):
            path = os.path.normpath(folder / expanded)
            # Unlike Path's, these answer no for a name that is too long or a folder that may not be read.
            if os.path.exists(path) or ("*" in written and next(glob.iglob(path), None)):  # noqa: PTH110, PTH207
                return Path(path)
        return None

    def locate_file(self, written: str) -> Path | None:
        path = self.locate(written)
        return path if path and path.is_file() else None


def read_entries(path: Path) -> Entry:
    return Entry(path.absolute(), read_document(path))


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
    overrides: dict[str, Any] = field(default_factory=dict)
    """The user's own values, which replace whatever the files give."""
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

    @property
    def task_spec(self) -> TaskSpec:
        """That of `sft` while there is no task."""
        return VARIANTS[ON_POLICY_DISTILL if self.get("distill.on_policy") else self.get("task") or "sft"]

    @property
    def samples(self) -> bool:
        return self.task_spec.samples

    def set(self, key: str, value: Any, *sources: Entry, default: Any = None, overrules: bool = False) -> None:
        """Carry `sources` as `key`; None leaves `default`. Of two values the first is kept, unless one `overrules`."""
        if value is None:
            self.default(key, default)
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

    def lose_unless(self, matches: bool, source: Entry, why: str) -> None:
        """For a key that is carried only where it asks for what we do anyway."""
        if matches:
            source.use()
        else:
            self.lose(source, why)
