"""What our own processes spare themselves while they import libraries. Each library does all that it did before.

Nothing here applies to a program that only imports Trainwright.
"""

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

_this_thread = threading.local()


@contextmanager
def at_start() -> Iterator[None]:
    """Surrounds a process's first imports. The shortcuts below hold from then on."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    gc.disable()  # While large libraries load, it would spend a fifth of the time finding nothing.
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _without_pandas(_module: ModuleType) -> Iterator[None]:
    """sqlite-utils imports it, where it is installed, only to know the type of its timestamps."""
    _this_thread.hidden = "pandas"
    try:
        yield
    finally:
        _this_thread.hidden = None


@contextmanager
def _with_scipy_on_first_use(_module: ModuleType) -> Iterator[None]:
    """Every model imports the losses of object detectors, and those take one function from SciPy."""
    name, stand_in = "scipy.optimize", ModuleType("scipy.optimize")

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def real(attribute: str) -> Any:
        if attribute.startswith("__"):  # The import system's own questions.
            raise AttributeError(attribute)
        withdraw()
        return getattr(import_module(name), attribute)

    def linear_sum_assignment(*arguments: Any, **keywords: Any) -> Any:
        return real("linear_sum_assignment")(*arguments, **keywords)

    vars(stand_in).update(__getattr__=real, linear_sum_assignment=linear_sum_assignment)
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        withdraw()


@contextmanager
def _with_one_quick_scan(module: ModuleType) -> Iterator[None]:
    """transformers reads the source of all its models twice, and goes through every line for the last `__all__`."""
    yield
    names = vars(module)
    if scan := names.get("create_import_structure_from_path"):
        names["create_import_structure_from_path"] = functools.cache(scan)  # Its own cache is too small to help.
    if exported := names.get("fetch__all__"):
        names["fetch__all__"] = lambda source: exported(source[source.rfind("\n__all__") + 1 :])


_SHORTCUTS: dict[str, Callable[[ModuleType], AbstractContextManager[None]]] = {
    "sqlite_utils.db": _without_pandas,
    "transformers.loss.loss_utils": _with_scipy_on_first_use,
    "transformers.utils.import_utils": _with_one_quick_scan,
}
"""Each surrounds the running of a module's code."""


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _SHORTCUTS[self.name](module):
            super().exec_module(module)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == getattr(_this_thread, "hidden", None):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name not in _SHORTCUTS:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, specs), None)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec
