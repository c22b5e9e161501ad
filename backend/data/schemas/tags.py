"""Tagging schemes: where a tag says that an entity begins and ends."""

import re
from collections.abc import Sequence

_PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.+))?")
_AS_IOBES = {"L": "E", "U": "S", "M": "I"}


def _has_prefixes(tags: Sequence[str]) -> bool:
    named = [tag for tag in tags if tag != "O"]
    return all(map(_PREFIXED.fullmatch, named)) or any(tag.startswith(("B-", "I-")) for tag in named)


def without_prefix(tags: Sequence[str]) -> list[str]:
    """Those that can be part of no entity, among others that have a prefix."""
    return [tag for tag in tags if tag != "O" and not _PREFIXED.fullmatch(tag)] if _has_prefixes(tags) else []


def in_iobes(tags: Sequence[str]) -> list[str]:
    """As seqeval reads them. Without prefixes, a run of one tag is an entity; with no O either, each word is one."""
    if not _has_prefixes(tags):
        return [tag if tag == "O" else f"{'I' if 'O' in tags else 'S'}-{tag}" for tag in tags]
    matches = map(_PREFIXED.fullmatch, tags)
    return [f"{_AS_IOBES.get(match[1], match[1])}-{match[2] or 'entity'}" if match else "O" for match in matches]
