"""A user's own metric, `FILE.py:FUNCTION`. Its file is judged by its text, and run only where answers are scored."""

import ast
import hashlib
import importlib.util
import inspect
import math
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsFloat, cast

from trainwright.backend.config.tasks import custom_metric, is_custom_metric
from trainwright.backend.errors import TrainwrightError, in_brief, refusal
from trainwright.backend.paths import shown_path, user_path
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import first_listed

_DIRECTION = "lower_is_better"
_MOST_BYTES = 1 << 22
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda


class CustomFunction:
    def __init__(self, name: str, key: str) -> None:
        """`key` is named in a refusal."""
        file, _, self.name = name.rpartition(":")
        self.file, self._key = user_path(file).absolute(), key
        nodes = list(_top_level(self._parsed(self.file)))
        self._require_function(nodes)
        self.spec = custom_metric(self.file.name, self.name, _says_lower_is_better(nodes, self.name))

    def _parsed(self, file: Path) -> ast.Module:
        shown = shown_path(file)
        try:
            if not file.is_file():
                raise refusal(self._key, f"there is no file {shown}. Check the path.")
            if file.stat().st_size > _MOST_BYTES:
                raise refusal(self._key, f"{shown} is too large for a metric's code. Check that it is the right file.")
            return ast.parse(file.read_bytes(), file.name)
        except OSError as error:
            raise refusal(self._key, f"{shown} cannot be read: {error.strerror}. Check its permissions.") from None
        except (SyntaxError, ValueError, RecursionError) as error:
            line = f" line {number}" if (number := getattr(error, "lineno", None)) else ""
            cause = getattr(error, "msg", error)
            raise refusal(self._key, f"{shown}{line} is not valid Python ({cause}). Mend it.") from None

    def _require_function(self, nodes: list[ast.AST]) -> None:
        functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        others = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
        others |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        if self.name in others or ("*" in others and self.name not in functions):
            return
        form = f"`def {self.name}(prediction, reference)`"
        if (function := functions.get(self.name)) is None:
            advice = f"It has {first_listed(list(functions), 8)}." if functions else f"Add {form} to it."
            raise refusal(self._key, f"{shown_path(self.file)} has no function {self.name:.80}. {advice}")
        if isinstance(function, ast.AsyncFunctionDef) or not (function.decorator_list or _takes_a_row(function.args)):
            place = f"{shown_path(self.file)} line {function.lineno}"
            raise refusal(self._key, f"{place} must be {form}, perhaps with a third parameter called prompt.")

    def _files(self) -> dict[Path, Path]:
        """By relative path: its own, the modules and packages beside it that it imports, and those that they do."""
        beside, waiting, found = self.file.parent, [self.file], set[Path]()
        while waiting:
            if (file := waiting.pop()) in found:
                continue
            found.add(file)
            for name in _imported(self._parsed(file)):
                if (beside / name / "__init__.py").is_file():
                    waiting += (beside / name).rglob("*.py")
                elif (beside / f"{name}.py").is_file():
                    waiting.append(beside / f"{name}.py")
        return {file.relative_to(beside): file for file in sorted(found)}

    @property
    def sha256(self) -> str:
        hashes = (hashlib.sha256(file.read_bytes()).digest() for file in self._files().values())
        return hashlib.sha256(b"".join(hashes)).hexdigest()

    def copy_to(self, folder: Path) -> None:
        for name, file in self._files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)

    def __call__(self, answer: str, reference: str, prompt: str) -> float:
        function, takes_prompt = self._loaded
        value = self._guarded(lambda: function(answer, reference, **{"prompt": prompt} if takes_prompt else {}), answer)
        try:
            number = float(value) if isinstance(value, SupportsFloat) and not isinstance(value, str) else math.nan
        except (TypeError, ValueError, OverflowError, RuntimeError):  # Such as an array of several values.
            number = math.nan
        if not math.isfinite(number):
            code = getattr(inspect.unwrap(function), "__code__", None)
            place = f"{code.co_filename} line {code.co_firstlineno}" if code else self.file
            raise TrainwrightError(
                f"{place}: {self.name} returned {value!r:.80} for the answer {answer!r:.80}. Make it return a finite "
                "number, True or False for every answer, an empty one included."
            )
        return number

    @cached_property
    def _loaded(self) -> tuple[Callable[..., Any], bool]:
        """The function, and whether it takes the prompt."""
        name = f"_metric_{hashlib.sha256(bytes(self.file)).hexdigest()[:16]}"
        module = sys.modules[name] = importlib.util.module_from_spec(
            cast(Any, importlib.util.spec_from_file_location(name, self.file))
        )
        # Last, so that a neighbour called `random.py` shadows nothing.
        sys.path.append(str(self.file.parent))
        self._guarded(lambda: exec(compile(self.file.read_bytes(), self.file, "exec", dont_inherit=True), vars(module)))
        if not callable(function := getattr(module, self.name, None)):
            raise TrainwrightError(f"{self.file} has no function {self.name} once it has run. Define one.")
        if bool(getattr(function, _DIRECTION, False)) != self.spec.lower_is_better:
            raise TrainwrightError(
                f"{self.file} sets {_DIRECTION} in a way that cannot be read without running it. After the function, "
                f"write `{self.name}.{_DIRECTION} = {not self.spec.lower_is_better}`."
            )
        try:
            return function, "prompt" in list(inspect.signature(function).parameters)[2:]
        except ValueError:  # One that is written in C may have no signature.
            return function, False

    def _guarded(self, call: Callable[[], Any], answer: str | None = None) -> Any:
        try:
            return call()
        except (Exception, SystemExit) as error:  # A user's code can fail in any way.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self.file)]
            place = f"{self.file} line {lines[-1]}" if lines else self.file
            when = "as it was imported" if answer is None else f"for the answer {answer!r:.80}"
            raise TrainwrightError(f"{place} raised {in_brief(error)}, {when}. Mend {self.name}.") from error


def kept_metric(run: RunFolder, spec: RunSpec) -> str:
    """The run's metric as `text_metric` takes it. A user's function is in the run's own copy of its file."""
    asked = spec.config.eval.metric
    return str(run.metric_code / Path(asked).name) if is_custom_metric(asked) else spec.recipe.metric


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _top_level(child)


def _takes_a_row(parameters: ast.arguments) -> bool:
    names = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
    needed = names[2 : len(names) - len(parameters.defaults)]
    needed += [each.arg for each, value in zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True) if not value]
    return (len(names) >= 2 or parameters.vararg is not None) and "prompt" not in names[:2] and {*needed} <= {"prompt"}


def _says_lower_is_better(nodes: list[ast.AST], function: str) -> bool:
    said = [
        bool(node.value.value)
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        if f"{function}.{_DIRECTION}" in map(ast.unparse, node.targets)
    ]
    return any(said[-1:])


def _imported(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
