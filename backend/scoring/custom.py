"""A user's own metric."""

import ast
import inspect
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from trainwright.backend.config.tasks import custom_metric, is_custom_metric
from trainwright.backend.errors import TrainwrightError, in_brief, refusal
from trainwright.backend.paths import shown_path
from trainwright.backend.scoring.user_code import UserCode, as_number
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder

_DIRECTION = "lower_is_better"


class CustomFunction(UserCode):
    role, parameters = "metric", "prediction, reference"

    def __init__(self, name: str, key: str) -> None:
        super().__init__(name, key)
        if (function := self.definition) and (
            isinstance(function, ast.AsyncFunctionDef) or not (function.decorator_list or _takes_a_row(function.args))
        ):
            place = f"{shown_path(self.file)} line {function.lineno}"
            raise refusal(key, f"{place} must be {self.form}, perhaps with a third parameter called prompt.")
        self.spec = custom_metric(self.file.name, self.name, _says_lower_is_better(self.nodes, self.name))

    def __call__(self, answer: str, reference: str, prompt: str) -> float:
        function, takes_prompt = self._loaded
        value = self._guarded(lambda: function(answer, reference, **{"prompt": prompt} if takes_prompt else {}), answer)
        if (number := as_number(value)) is None:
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
        if not callable(function := getattr(self._guarded(self.run_file), self.name, None)):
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
            when = "as it was imported" if answer is None else f"for the answer {answer!r:.80}"
            place = f"{self.file}{self.line_of(error)}"
            raise TrainwrightError(f"{place} raised {in_brief(error)}, {when}. Mend {self.name}.") from error


def kept_metric(run: RunFolder, spec: RunSpec) -> str:
    """The run's metric as `text_metric` takes it. A user's function is in the run's own copy of its file."""
    asked = spec.config.eval.metric
    return str(run.metric_code / Path(asked).name) if is_custom_metric(asked) else spec.recipe.metric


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
