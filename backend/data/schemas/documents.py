"""Rows that are a text, or its token ids."""

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.fields import unpacked
from trainwright.backend.data.schemas.parts import Parts


def read_text(parts: Parts) -> str:
    return parts.text("text")


def read_ids(parts: Parts) -> list[int]:
    name, ids = parts.required("input_ids")
    ids = unpacked(name, ids)
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise DataError(f'"{name}" must be a list of token ids, none negative. Mend or remove the row.')
    mask = unpacked("attention_mask", parts.fields.get("attention_mask"))
    if mask is not None and (not isinstance(mask, list) or len(mask) != len(ids)):
        raise DataError(f'"attention_mask" is not as long as "{name}". Mend or remove the row.')
    real = range(len(ids)) if mask is None else [at for at, visible in enumerate(mask) if visible]
    labels = parts.fields.get("labels")
    if isinstance(labels, list) and (len(labels) != len(ids) or any(labels[at] != ids[at] for at in real[1:])):
        raise DataError(f'"labels" differ from "{name}", and would be ignored. Remove them to learn every token.')
    return ids if mask is None else [ids[at] for at in real]
