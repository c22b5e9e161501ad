"""Choosing a run's kernels: each is proved, the faster is taken, and all ranks take the same."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

from trainwright.backend.core.device import DTYPES, Group, device_fault, device_name, is_out_of_memory
from trainwright.backend.core.faults import KernelError
from trainwright.backend.core.kernels.dispatch import Case, Dispatcher
from trainwright.backend.core.kernels.findings import Notebook, Seconds
from trainwright.backend.core.kernels.proof import Bench, Trial
from trainwright.backend.core.kernels.registry import OPERATIONS
from trainwright.backend.core.kernels.site import Provider
from trainwright.backend.errors import FixableError, TrainwrightError, in_brief, is_bad_access
from trainwright.backend.store.events import Observation
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder

_FEW_TOKENS = 7
_OWN_CODE = "own"


def kernel_name(provider: Provider, title: str) -> str:
    return f"{provider} {title}"


class Kernels:
    def __init__(self, network: Any, spec: RunSpec, group: Group) -> None:
        self._spec, self._group, self._asked = spec, group, spec.config.compute.kernels
        self._bench = Bench(group.device, DTYPES[spec.compute.precision])
        self._in_the_way = _block_obstacle(spec)
        operations = [each for each in OPERATIONS if not (each.in_blocks and self._in_the_way)]
        self.dispatcher = Dispatcher(network, () if self._asked == "none" else operations, spec.compute.unwrapped)
        self._providers: list[Provider] = ["native"]
        self._lacks_liger = self._asked == "auto" and group.device.type == "cuda" and not find_spec("liger_kernel")
        if self._asked == "liger" or (self._asked == "auto" and group.device.type == "cuda" and not self._lacks_liger):
            self._providers.insert(0, "liger")
        self._flaws: dict[str, str] = {}
        self._seconds: dict[str, Counter[str]] = defaultdict(Counter)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """An error that a kernel is to blame for leaves as a `KernelError`, and the run restarts without it."""
        with self.dispatcher:
            try:
                yield
            except Exception as error:
                if fault := device_fault(error, self._bench.device):
                    if "liger" in self._providers and "liger" not in self._off() and is_bad_access(str(fault)):
                        raise KernelError("liger") from fault
                    raise fault  # noqa: B904
                if not isinstance(error, TrainwrightError) and (found := self.dispatcher.culprit(error)):
                    raise KernelError(kernel_name(found[1], found[0])) from error
                raise

    def choose(
        self, run: RunFolder, resuming: bool, trial_pass: Callable[[], object], beat: Callable[[], None]
    ) -> list[str]:
        """Every rank must call this together. Returns an alert for each new flaw."""
        if self._asked == "none":
            return []
        notebook = Notebook(run, self._setup())
        # With no steps to agree with, a kernel may be tried again: what it lacked may have been installed since.
        known = self._flaws_of_all_ranks(notebook.flaws if resuming else {})
        settled: list[tuple[Case, list[Provider], Seconds | None]] = []
        # A kernel's output may be of another type than the model's own, and then the next call is a new case.
        while any(self._gathered(bool(cases := self.dispatcher.survey(trial_pass)))):
            settled += self._settle(cases, notebook, beat)
            self._seconds.clear()
            for case, proved, seconds in settled:
                self.dispatcher.use(case, self._ranked(case, self._still_on(case, proved), seconds))
        if self._group.rank == 0:
            notebook.keep(self._flaws)
        if self._bench.device.type == "cuda":
            torch.cuda.empty_cache()
        return _alerts({name: flaw for name, flaw in self._flaws.items() if name not in known})

    def _settle(
        self, cases: list[Case], notebook: Notebook, beat: Callable[[], None]
    ) -> list[tuple[Case, list[Provider], Seconds | None]]:
        """Each case, the providers that passed its proof, and rank 0's timings of them."""
        proved, timed = {}, {}
        for case in cases:
            beat()
            proved[case.name] = self._prove(case)
        self._flaws_of_all_ranks(self._flaws)
        for case in cases:
            beat()
            if self._group.rank == 0 and self._is_contested(providers := self._still_on(case, proved[case.name])):
                name = f"{case.name} on {self._token_counts()[-1]} tokens"
                timed[case.name] = notebook.seconds(name, partial(self._time, case, providers))
        timed = self._gathered(timed)[0]
        return [(case, proved[case.name], timed.get(case.name)) for case in cases]

    def _still_on(self, case: Case, providers: list[Provider]) -> list[Provider]:
        return [each for each in providers if self._is_on(case.site.title, each)]

    def _setup(self) -> str:
        """Whatever could change a proof or a timing, apart from the call itself."""
        versions = [_version(name) for name in ("trainwright", "liger-kernel", "triton")]
        return repr((self._asked, device_name(self._bench.device), self._bench.dtype, torch.__version__, versions))

    def _gathered(self, mine: Any) -> list[Any]:
        everyone = [mine] * self._group.size
        dist.all_gather_object(everyone, mine)
        return everyone

    def _flaws_of_all_ranks(self, mine: dict[str, str]) -> set[str]:
        self._flaws = {name: flaw for each in reversed(self._gathered(mine)) for name, flaw in each.items()}
        return set(self._flaws)

    def _off(self) -> dict[str, str]:
        return self._spec.compute.kernels_off | self._flaws

    def _is_on(self, title: str, provider: Provider) -> bool:
        return provider in self._providers and self._off().keys().isdisjoint((provider, kernel_name(provider, title)))

    def _token_counts(self) -> list[int]:
        """On a GPU a whole micro-batch too: it costs little there, and its size can select other code."""
        whole = max(self._spec.micro_batch_in_effect, self._spec.data.longest_row)
        return [_FEW_TOKENS, whole] if self._bench.device.type == "cuda" else [_FEW_TOKENS]

    def _prove(self, case: Case) -> list[Provider]:
        """Those that take such a call."""
        title = case.site.title
        providers = [each.provider for each in case.site.kernels() if self._is_on(title, each.provider)]
        for tokens in self._token_counts():
            trial = None
            for provider in providers:
                try:
                    trial = trial or Trial(case, self._bench, tokens)
                    flaw = trial.flaw(trial.kernels[provider]) if provider in trial.kernels else None
                except Exception as error:  # A compiler, a driver or a library of another version can fail in any way.
                    if is_out_of_memory(error) or device_fault(error, self._bench.device):
                        raise
                    traceback.print_exc()
                    flaw = f"it failed ({in_brief(error)})"
                if flaw:
                    self._flaws[kernel_name(provider, title)] = flaw
            providers = [each for each in self._still_on(case, providers) if trial and each in trial.kernels]
        return providers

    def _is_contested(self, providers: list[Provider]) -> bool:
        """A deterministic run must not depend on a stopwatch."""
        return "liger" in providers and self._asked == "auto" and not self._spec.config.compute.deterministic

    def _time(self, case: Case, providers: list[Provider]) -> Seconds:
        trial = Trial(case, self._bench, self._token_counts()[-1])
        seconds: Seconds = {provider: trial.seconds(trial.kernels[provider]) for provider in providers}
        return seconds if len(seconds) > 1 else seconds | {_OWN_CODE: trial.seconds(None)}

    def _ranked(self, case: Case, providers: list[Provider], seconds: Seconds | None) -> list[Provider]:
        """A slower kernel comes after Liger's, for the calls that are too large for it."""
        if not seconds or "liger" not in seconds or "liger" not in providers:
            return providers
        rival = min(taken for name, taken in seconds.items() if name != "liger")
        for name, taken in (("liger", seconds["liger"]), ("rival", rival)):
            self._seconds[case.site.title][name] += taken * len(case.members)  # type: ignore[assignment]
        return providers if seconds["liger"] <= rival else [each for each in providers if each != "liger"]

    def observations(self) -> dict[str, Observation]:
        """After a pass, with the dispatcher's calls counted from its start."""
        calls, of_layers = self.dispatcher.calls, {each.title for each in OPERATIONS if each.in_blocks}
        ran = next((each for each in ("liger", "native") if any(provider == each for _, provider in calls)), "none")
        fused = [f"{count:,} {title}" for (title, _), count in calls.items() if title in of_layers]
        unfused = "compute.kernels is none" if self._asked == "none" else self._in_the_way or "no layer qualified"
        return {
            "kernels": Observation(asked=self._asked, ran=ran, note=self._note()),
            "fused_layers": Observation(
                asked="auto", ran=bool(fused), note=f"calls in one pass: {', '.join(fused)}" if fused else unfused
            ),
        }

    def _note(self) -> str:
        parts = [
            f"{provider}: {', '.join(titles)}"
            for provider in ("liger", "native")
            if (titles := [title for title, each in self.dispatcher.calls if each == provider])
        ]
        place = f"{device_name(self._bench.device)} in {self._spec.compute.precision}"
        parts.append(f"each proved on {place}, gradients included" if parts else "the model's own code ran")
        if speeds := [f"{title} {each['rival'] / each['liger']:.2f}" for title, each in self._seconds.items()]:
            parts.append(f"Liger's speed against the alternative's: {', '.join(speeds)}")
        parts += [f"off: {name}, since {why}" for name, why in self._off().items()]
        return "; ".join(parts + ["Liger is not installed"] * self._lacks_liger)

    def require_as_asked(self, observed: Observation) -> None:
        """Only before the first step. A run that has begun goes on with what works."""
        if self._asked == "liger" and observed.ran != "liger" and not self._spec.compute.kernels_off:
            raise FixableError(
                f"compute.kernels: liger was asked for, but none of its kernels ran ({observed.note}). Resume with "
                "compute.kernels=auto.",
                "compute.kernels=auto",
            )


def _block_obstacle(spec: RunSpec) -> str | None:
    if spec.compute.compile:
        return "the compiler fuses them"
    return "ZeRO-3 must see each layer run by itself" if spec.compute.strategy == "zero3" else None


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _alerts(flaws: dict[str, str]) -> list[str]:
    """One for each cause, which several kernels may share."""
    return [
        f"Switched off: {', '.join(name for name in flaws if flaws[name] == flaw)}. In its proof {flaw}. The run goes "
        "on with the next best code, and learns the same."
        for flaw in dict.fromkeys(flaws.values())
    ]
