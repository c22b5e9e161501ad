"""Config files and `key=value` overrides as plain nested values, before any of them is judged."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from trainwright.backend.config.keys import KEYS
from trainwright.backend.errors import refusal, spelt_out
from trainwright.backend.text import TextError, decode, likely_slip

Document = dict[str, Any]

MAX_CONFIG_BYTES = 1 << 20
# A few lines of YAML aliases can stand for billions of keys, or for themselves.
_MAX_VALUES = 20_000
_MAX_KEYS = 10_000
_MAX_DEPTH = 20
_TOO_LARGE = "has too many keys, or nests them too deeply, to be a config. Give another file."
_IN_A_PATTERN = re.compile(r"[*+?|(){}\\]")
_MAPPING = re.compile(r"""\{\s*["']?\w+["']?\s*:""")
# tomllib takes time and memory by the square of a key's parts.
_DEEP_TOML_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{10 * _MAX_DEPTH}}}""")


class _TooLargeError(ValueError):
    pass


class _Loader(yaml.SafeLoader):
    """YAML without its silent surprises."""

    _keys = _values = _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Parsing is slow, so it stops at the limits."""
        self._keys += isinstance(index, yaml.Node)
        self._values += index is not None
        self._depth += 1
        if self._keys > _MAX_KEYS or self._values > _MAX_VALUES or self._depth > _MAX_DEPTH + 1:
            raise _TooLargeError
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        mapping = super().construct_mapping(node, deep)
        # A bare `lora:` asks for LoRA with its defaults. Read as null, it would train every weight.
        if any(key.value == "lora" and value.value == "" for key, value in node.value):
            mapping["lora"] = {}
        return mapping


# YAML 1.1 reads 2e-5 as text, 010 as 8 and 1:30 as 90. Numbers here are decimal, and dates stay text.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":float", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]*)$")
_DECIMAL = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _DECIMAL, list("-+.0123456789"))


class _Dumper(yaml.SafeDumper):
    """Writes text so that both `_Loader` and any other reader take it back as it was."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if not text.replace("\n", "").isprintable():  # Only these quotes have escapes.
            style = '"'
        else:
            style = "|" if "\n" in text else "'" if _INTEGER.match(text) or _DECIMAL.match(text) else ""
        return self.represent_scalar("tag:yaml.org,2002:str", text, style or None)

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        # Or PyYAML would leave a no-break or zero-width space as it is, where nobody can see it.
        self.allow_unicode = all(each.isascii() or each.isprintable() for each in text)
        super().write_double_quoted(text, split)
        self.allow_unicode = True


_Dumper.add_representer(str, _Dumper.represent_text)


def read_document(path: Path) -> Document:
    key = str(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise refusal(key, f"cannot be read ({error.strerror}). Give the path of a config file.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise refusal(key, "is over 1 MiB, too large for a config. Name data files under data.train instead.")
    try:
        text = decode(content)
    except TextError as error:
        raise refusal(key, f"{error}. Save the file as UTF-8.") from None
    document = _parsed(key, text, path.suffix.lower()) if text.strip() else None
    if not isinstance(document, dict):
        raise refusal(key, "holds no settings. A config needs at least task, model.name and data.train.")
    level, count, keys = [document], 0, 0
    for _ in range(_MAX_DEPTH):
        keys += sum(len(each) for each in level if isinstance(each, dict))
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = list(islice(chain.from_iterable(inner), _MAX_VALUES + 1))
        count += len(level)
    if keys > _MAX_KEYS or count > _MAX_VALUES or any(isinstance(each, dict | list) for each in level):
        raise refusal(key, _TOO_LARGE)
    return document


def _parsed(key: str, text: str, suffix: str) -> Any:
    try:
        if suffix == ".toml":
            if _DEEP_TOML_KEY.search(text):
                raise _TooLargeError
            return tomllib.loads(text)
        return json.loads(text, object_pairs_hook=_without_repeats) if suffix == ".json" else yaml.load(text, _Loader)
    except _TooLargeError:
        raise refusal(key, _TOO_LARGE) from None
    except yaml.MarkedYAMLError as error:
        # YAML may notice a slip only on the line after it.
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        suspects = [each for each in (number, number - 1) if each > 0]
        cause = f"line {number}: {error.problem}. Mend the YAML there."
        if "'\\t'" in str(error.problem):
            cause = f"line {number}: it has a tab, which YAML does not allow there. Use spaces."
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        suspects = [int(number) for number in re.findall(r"line (\d+)", str(error))[:1]]
        cause = f"cannot be parsed: {error}. Mend the file."
    lines = dict(enumerate(text.split("\n"), 1))
    for number in suspects:
        line = lines.get(number, "")
        if (suffix == ".json" or not line.lstrip().startswith("#")) and (slip := likely_slip(line)):
            raise refusal(key, f"line {number}: {slip}.")
    raise refusal(key, cause)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Document:
    document: Document = {}
    for name, value in pairs:
        if name in document:
            raise ValueError(f'"{name}" is set twice')
        document[name] = value
    return document


def parse_value(key: str, text: str) -> Any:
    """A value typed on the command line or in the form. A key that takes text gets it exactly as typed."""
    if key == "lora" and not text:
        return {}
    types = KEYS[key].types if key in KEYS else ()
    structured = text[:1] == "[" or (key in ("data.train", "data.eval") and _MAPPING.match(text))
    if text != "null" and (
        types == ("string",) or (key.startswith(("data.", "compute.slurm.")) and "array" in types and not structured)
    ):
        return text
    if key == "lora.targets" and not structured and _IN_A_PATTERN.search(text):
        return text
    if "array" in types and "," in text and not structured:
        text = f"[{text}]"
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        return text


def nested(values: Mapping[Any, Any]) -> Document:
    """A copy of `values` with dotted keys moved into their sections, and paths as text."""
    document: Document = {}
    for key, value in values.items():
        put(document, str(key), value)
    return document


def put(document: Document, key: str, value: Any) -> None:
    """Set a dotted key. A mapping is merged into its section."""
    *sections, leaf = spelt_out(key).split(".", _MAX_DEPTH)
    for section in [*sections, leaf] if isinstance(value, Mapping) else sections:
        if not isinstance(document.get(section), dict):
            document[section] = {}
        document = document[section]
    if isinstance(value, Mapping):
        for name, item in value.items():
            put(document, str(name), item)
    else:
        document[leaf] = [*map(_plain, value)] if isinstance(value, list | tuple) else _plain(value)


def take(document: Document, key: str) -> Any:
    """Remove a dotted key, and return what it held."""
    section, dot, rest = key.partition(".")
    return take(document[section], rest) if dot else document.pop(key, None)


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def flattened(document: Document, prefix: str = "") -> Document:
    """By dotted key. A key whose value is a mapping keeps it whole."""
    flat: Document = {}
    for name, value in document.items():
        key = f"{prefix}{name}"
        flat |= flattened(value, f"{key}.") if isinstance(value, dict) and key not in KEYS else {key: value}
    return flat


def to_yaml(document: Document) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
