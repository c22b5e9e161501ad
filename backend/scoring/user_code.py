"""A user's own `FILE.py:FUNCTION`. Its file is judged by its text, and run only where answers are scored."""

import ast
import hashlib
import importlib.util
import math
import shutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, SupportsFloat, cast

from trainwright.backend.errors import refusal
from trainwright.backend.paths import shown_path, user_path
from trainwright.backend.units import finite, first_listed

Definition = ast.FunctionDef | ast.AsyncFunctionDef

_MOST_BYTES = 1 << 22
_SCOPES = Definition | ast.ClassDef | ast.Lambda


class UserCode:
    role: ClassVar[str]
    parameters: ClassVar[str]
    """As advice shows them."""

    def __init__(self, name: str, key: str) -> None:
        """`key` is named in a refusal."""
        file, _, self.name = name.rpartition(":")
        self.file, self.key = user_path(file).absolute(), key
        self.form = f"`def {self.name}({self.parameters})`"
        self.nodes = list(_top_level(self.parsed(self.file)))
        self.definition = self._definition()
        """None if only running the file would tell its parameters."""

    def parsed(self, file: Path) -> ast.Module:
        shown = shown_path(file)
        try:
            if not file.is_file():
                raise refusal(self.key, f"there is no file {shown}. Check the path.")
            if file.stat().st_size > _MOST_BYTES:
                message = f"{shown} is too large for a {self.role}'s code. Check that it is the right file."
                raise refusal(self.key, message)
            return ast.parse(file.read_bytes(), file.name)
        except OSError as error:
            raise refusal(self.key, f"{shown} cannot be read: {error.strerror}. Check its permissions.") from None
        except (SyntaxError, ValueError, RecursionError) as error:
            line = f" line {number}" if (number := getattr(error, "lineno", None)) else ""
            cause = getattr(error, "msg", error)
            raise refusal(self.key, f"{shown}{line} is not valid Python ({cause}). Mend it.") from None

    def _definition(self) -> Definition | None:
        functions = {node.name: node for node in self.nodes if isinstance(node, Definition)}
        others = {node.asname or node.name for node in self.nodes if isinstance(node, ast.alias)}
        others |= {node.id for node in self.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        if self.name in others or ("*" in others and self.name not in functions):
            return None
        if (function := functions.get(self.name)) is None:
            advice = f"It has {first_listed(list(functions), 8)}." if functions else f"Add {self.form} to it."
            raise refusal(self.key, f"{shown_path(self.file)} has no function {self.name:.80}. {advice}")
        return function

    def files(self) -> dict[Path, Path]:
        """By relative path: its own, the modules and packages beside it that it imports, and those that they do."""
        beside, waiting, found = self.file.parent, [self.file], set[Path]()
        while waiting:
            if (file := waiting.pop()) in found:
                continue
            found.add(file)
            for name in _imported(self.parsed(file)):
                if (beside / name / "__init__.py").is_file():
                    waiting += (beside / name).rglob("*.py")
                elif (beside / f"{name}.py").is_file():
                    waiting.append(beside / f"{name}.py")
        return {file.relative_to(beside): file for file in sorted(found)}

    @property
    def sha256(self) -> str:
        hashes = (hashlib.sha256(file.read_bytes()).digest() for file in self.files().values())
        return hashlib.sha256(b"".join(hashes)).hexdigest()

    def copy_to(self, folder: Path) -> None:
        for name, file in self.files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)

    def run_file(self) -> ModuleType:
        name = f"_{self.role}_{hashlib.sha256(bytes(self.file)).hexdigest()[:16]}"
        module = sys.modules[name] = importlib.util.module_from_spec(
            cast(Any, importlib.util.spec_from_file_location(name, self.file))
        )
        # Last, so that a neighbour called `random.py` shadows nothing.
        sys.path.append(str(self.file.parent))
        exec(compile(self.file.read_bytes(), self.file, "exec", dont_inherit=True), vars(module))
        return module

    def line_of(self, error: BaseException) -> str:
        """Such as " line 7", if the error passed through the file."""
        frames = traceback.extract_tb(error.__traceback__)
        return "".join(
            [f" line {frame.lineno}" for frame in frames if Path(frame.filename).name == self.file.name][-1:]
        )


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _top_level(child)


def _imported(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def as_number(value: object) -> float | None:
    """None unless it is a single finite number, True or False."""
    try:
        number = float(value) if isinstance(value, SupportsFloat) and not isinstance(value, str) else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):  # Such as an array of several values.
        return None
    return finite(number)
