"""A run's new name and its note. Each is a file of its own, since a supervisor may be writing the run's records."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainwright.backend.config.keys import KEYS, SECRET_KEYS
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.manager.comparison import settings_in_effect, shown_setting
from trainwright.backend.store.drafts import replace_file
from trainwright.backend.store.run_folder import MOST_NAME_LENGTH, MOST_NOTE_LENGTH, RunFolder

_FIELD = re.compile(r"\{([\w.]+)\}")
_NOT_TEXT = ("Cc", "Cs")
"""Control characters, and the halves of a character that stand for bytes which are not UTF-8."""


def relabel(labels: Mapping[RunFolder, tuple[str | None, str | None]]) -> None:
    """Each run's name and note, where None leaves one as it is. Nothing changes unless all are accepted."""
    texts = {run.name_file: _checked_name(name) for run, (name, _) in labels.items() if name is not None}
    texts |= {run.note_file: _checked_note(note) for run, (_, note) in labels.items() if note is not None}
    for file, text in texts.items():
        try:
            _keep(file, text)
        except FileNotFoundError:
            raise RunNotFoundError(Problem(file.parent.name, "has been removed.")) from None


def names_after(runs: Sequence[RunFolder], pattern: str) -> list[str]:
    def filled(number: int, run: RunFolder) -> str:
        own = {"name": name_of(run), "id": run.id, "n": str(number)}
        return _FIELD.sub(lambda field: own.get(field[1]) or _setting(run, field[1]), pattern)

    return [_checked_name(filled(number, run)) for number, run in enumerate(runs, 1)]


def notes_after(runs: Sequence[RunFolder], addition: str) -> list[str]:
    if not addition.strip():
        raise refusal("note", "is empty, so there is nothing to add. Write one.")
    return [f"{run.user_note()}\n{addition}" for run in runs]


def _setting(run: RunFolder, key: str) -> str:
    """A secret is no part of a name."""
    if key not in KEYS or key in SECRET_KEYS:
        fields = "{name}, {id}, {n}, or a config key such as {train.learning_rate}"
        raise refusal("name", f"has {{{key}}}, which cannot be filled in. Use {fields}.")
    value = settings_in_effect(run.spec()).get(key)
    return shown_setting(value) if value is not None else "none"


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
