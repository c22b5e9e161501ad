"""A foreign file's keys. Reading one changes nothing: it counts as carried only once it is marked so."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainwright.backend.config.documents import read_document
from trainwright.backend.errors import InputError, refusal

KeyPath = tuple[str, ...]


def printable(text: str) -> str:
    """On one line, with every line break and control character spelt out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


@dataclass
class _Ledger:
    carried: set[KeyPath] = field(default_factory=set)
    reasons: dict[KeyPath, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    """A key and its value. One that the file lacks holds None, and marking it does nothing."""

    file: Path
    value: Any
    path: KeyPath = ()
    ledger: _Ledger = field(default_factory=_Ledger)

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
        return Entry(self.file, value, (*self.path, str(key)), self.ledger)

    def walk(self) -> Iterator["Entry"]:
        yield self
        for child in self.children():
            yield from child.walk()

    def use(self) -> None:
        """Mark this key as carried. Keys under it are not: each must earn its own mark."""
        if self.given:
            self.ledger.carried.add(self.path)

    def drop(self, why: str) -> None:
        """Give the reason why this key, with all under it, is not carried. It outweighs `use`."""
        if self.given:
            self.ledger.reasons[self.path] = why

    @property
    def used(self) -> bool:
        return self.path in self.ledger.carried

    @property
    def reason(self) -> str | None:
        paths = (self.path[:length] for length in range(len(self.path), 0, -1))
        return next((self.ledger.reasons[path] for path in paths if path in self.ledger.reasons), None)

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


def read_entries(path: Path) -> Entry:
    return Entry(path.absolute(), read_document(path))
