"""Sending each call to the kernel that was chosen for it, or else to the model's own code."""

import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch

from trainwright.backend.core.kernels.site import Arguments, Kernel, Provider, Site

Choices = dict[Hashable, list[Kernel]]
"""By a call's signature, in order of preference."""


@dataclass
class Case:
    """Calls that are alike, so that one proof serves them all."""

    name: str
    site: Site
    example: Arguments
    members: list[tuple[Site, Hashable]] = field(default_factory=list)


class Dispatcher:
    """A context manager, since some sites are functions that the whole process shares."""

    def __init__(self, network: Any, operations: Iterable[type[Site]], accumulate: bool) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            sites = [site for operation in operations for site in operation.find(network, accumulate)]
        self._chosen: dict[Site, Choices] = {site: {} for site in sites}
        self._cases: dict[str, Case] | None = None
        self._used: set[tuple[str, Provider]] = set()
        self.calls: Counter[tuple[str, Provider]] = Counter()
        """By operation and provider."""

    def __enter__(self) -> Self:
        for site, choices in self._chosen.items():
            site.names[site.name] = partial(self._call, site, choices)
        return self

    def __exit__(self, *_: object) -> None:
        for site in self._chosen:
            site.names[site.name] = site.own

    def survey(self, run_pass: Callable[[], object]) -> list[Case]:
        """The new kinds of call that a pass really makes, with the widths and types that they have on the device."""
        cases = self._cases = {}
        try:
            run_pass()
        finally:
            self._cases = None
        return list(cases.values())

    def use(self, case: Case, providers: Sequence[Provider]) -> None:
        for site, signature in case.members:
            offered = {kernel.provider: kernel for kernel in site.kernels()}
            self._chosen[site][signature] = [offered[provider] for provider in providers]

    def _call(self, site: Site, choices: Choices, /, *arguments: Any, **keywords: Any) -> Any:
        signature = site.signature(*arguments, **keywords)
        if self._cases is not None and signature is not None and signature not in choices:
            name = repr((site.title, signature, site.describe(arguments)))
            self._cases.setdefault(name, Case(name, site, arguments)).members.append((site, signature))
            choices[signature] = []
        for kernel in choices.get(signature, ()):
            if kernel.supports(*arguments):
                self.calls[site.title, kernel.provider] += 1
                self._used.add((site.title, kernel.provider))
                return kernel.run(*arguments)
        return site.own(*arguments, **keywords)

    def culprit(self, error: BaseException) -> tuple[str, Provider] | None:
        """The kernel whose code an error came from, if any. Where an operation has run two, Liger's is suspected."""
        titles = {
            module: site.title
            for site in self._chosen
            for module in (type(site).__module__, *(f"liger_kernel.ops.{name}" for name in site.liger_modules))
        }
        modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
        suspects = [
            (titles[module], provider)
            for module in reversed(modules)
            if module in titles
            for provider in ("liger", "native")
        ]
        return next((used for suspect in suspects for used in self._used if used == suspect), None)
