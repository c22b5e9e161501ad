"""A run's new name and its note. Each is a file of its own, since a supervisor may be writing the run's records."""

import unicodedata
from pathlib import Path

from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.store.drafts import replace_file
from trainwright.backend.store.run_folder import MOST_NAME_LENGTH, MOST_NOTE_LENGTH, RunFolder

_NOT_TEXT = ("Cc", "Cs")
"""Control characters, and the halves of a character that stand for bytes which are not UTF-8."""


def relabel(run: RunFolder, name: str | None, note: str | None) -> None:
    """None leaves one as it is. Neither changes unless both are accepted."""
    texts = {} if name is None else {run.name_file: _checked_name(name)}
    texts |= {} if note is None else {run.note_file: _checked_note(note)}
    try:
        for file, text in texts.items():
            _keep(file, text)
    except FileNotFoundError:
        raise RunNotFoundError(Problem(run.id, "has been removed.")) from None


def name_of(run: RunFolder) -> str:
    """Also of a damaged run."""
    try:
        return run.spec().name
    except InputError:
        return run.new_name() or run.id


def _keep(file: Path, text: str) -> None:
    if text:
        replace_file(file, f"{text}\n".encode(), durable=True)
    else:
        file.unlink(missing_ok=True)


def _checked_name(name: str) -> str:
    if not (name := name.strip()):
        raise refusal("name", "is empty. Give the run a name.")
    if len(name.splitlines()) > 1:
        raise refusal("name", "has several lines. Give one, and put the rest in the run's note.")
    return _checked("name", name, MOST_NAME_LENGTH, "")


def _checked_note(note: str) -> str:
    return _checked("note", "\n".join(note.splitlines()).strip("\n").rstrip(), MOST_NOTE_LENGTH, "\n\t")


def _checked(key: str, text: str, most: int, allowed: str) -> str:
    if len(text) > most:
        raise refusal(key, f"has {len(text):,} characters, and may have {most:,}. Shorten it.")
    for letter in text:
        if unicodedata.category(letter) in _NOT_TEXT and letter not in allowed:
            raise refusal(key, f"holds {letter!a}, a control character or a byte that is not UTF-8. Leave it out.")
    return text
