"""The process in which rewards run. It calls a user's function as TRL does."""

import asyncio
import inspect
import os
import random
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from statistics import fmean
from types import ModuleType
from typing import Any

import numpy as np

from trainwright.backend.errors import in_brief, spelt_out
from trainwright.backend.scoring.rewards.built_in import BUILT_IN
from trainwright.backend.scoring.rewards.functions import GIVEN, RewardFunction
from trainwright.backend.scoring.rewards.messages import Fault, Question, SampleGroup, Scores
from trainwright.backend.scoring.user_code import as_number
from trainwright.backend.units import counted
from trainwright.backend.workers import send

_ONE_EACH = "Make it return a list with one finite number for each completion."
_MOST_LOGGED = 16


class _Caller:
    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}
        self._functions: dict[str, RewardFunction] = {}
        self._runner = asyncio.Runner()  # One loop for all calls, since a client may be bound to it.

    def answer(self, question: Question) -> Scores:
        if score := BUILT_IN.get(question.reward):
            groups, settings = question.groups, question.settings
            return Scores(values=[score(each, group, settings) for group in groups for each in group.completions])
        if question.reward not in self._functions:
            self._functions[question.reward] = RewardFunction(question.reward)
        code, logged = self._functions[question.reward], defaultdict[str, list[float]](list)
        try:
            function = self._function(code, question.code)
            returned = self._call(function, question, logged) if question.groups else []
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # A user's code can fail in any way.
            traceback.print_exc()
            return Scores(fault=_raised(error, code, question))
        if fault := _fault_in(returned, question):
            return Scores(fault=fault)
        means = {name: fmean(values) for name, values in list(logged.items())[:_MOST_LOGGED]}
        return Scores(values=[*map(as_number, returned)], logged=means)

    def _function(self, code: RewardFunction, module: str) -> Callable[..., Any]:
        if module not in self._modules:
            self._modules[module] = code.run_file()
        function: Callable[..., Any] = getattr(self._modules[module], code.name)
        return function

    def _call(self, function: Callable[..., Any], question: Question, logged: dict[str, list[float]]) -> Any:
        def log_metric(name: str, value: object) -> None:
            if (number := as_number(value)) is not None:
                logged[spelt_out(str(name))[:80]].append(number)

        arguments = _arguments(question) | {"log_metric": log_metric, "log_extra": lambda *_, **__: None}
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        # So that a function which draws gives a resumed run the same.
        random.seed(f"{question.seed} {question.state.global_step}")
        np.random.seed([question.seed, question.state.global_step])
        returned = function(**arguments)
        returned = self._runner.run(returned) if inspect.iscoroutine(returned) else returned
        is_many = isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set)
        return list(returned) if is_many and getattr(returned, "ndim", None) != 0 else returned


def _as_text(group: SampleGroup, question: Question) -> bool:
    return group.row.is_text if question.settings.reward_input == "auto" else question.settings.reward_input == "text"


def _arguments(question: Question) -> dict[str, Any]:
    """Each sample has values of its own, so that a function may change them."""
    samples = [(group, each, _as_text(group, question)) for group in question.groups for each in group.completions]
    return {
        **{
            name: [deepcopy(group.row.fields.get(name)) for group, _, _ in samples]
            for name in question.fields
            if name not in GIVEN
        },
        "prompts": [group.row.request if is_text else deepcopy(group.row.messages) for group, _, is_text in samples],
        "completions": [
            each.text if is_text else [{"role": "assistant", "content": each.text}] for _, each, is_text in samples
        ],
        "completion_ids": [each.ids for _, each, _ in samples],
        "trainer_state": question.state,
    }


def _raised(error: BaseException, code: RewardFunction, question: Question) -> Fault:
    line = code.line_of(error)
    cause = spelt_out(f"raised {in_brief(error)}{f' at {code.file.name}{line}' * bool(line)}")
    if not question.groups:
        return Fault(cause=f"{cause} as its file was imported", advice="Mend it.")
    if not isinstance(error, TypeError | AttributeError):
        return Fault(cause=cause, advice="Mend it.")
    is_text = _as_text(question.groups[0], question)
    given, other = ("a text", "messages") if is_text else ("a list of messages", "text")
    advice = f"Mend it. Each completion was {given}: if it expects {other}, set grpo.reward_input to {other}."
    return Fault(cause=cause, advice=advice)


def _fault_in(returned: Any, question: Question) -> Fault | None:
    count = sum(len(group.completions) for group in question.groups)
    if not isinstance(returned, list):
        return Fault(cause=f"returned {_shown(returned)}", advice=_ONE_EACH)
    if len(returned) != count:
        cause = f"returned {counted(len(returned), 'value')} for {counted(count, 'completion')}"
        return Fault(cause=cause, advice=_ONE_EACH)
    for at, value in enumerate(returned):
        if value is None and not question.settings.allow_none:
            has_others = len(question.settings.rewards) > 1
            advice = " If None means that it does not apply there, set grpo.allow_none." * has_others
            fix = ["grpo.allow_none=true"] * has_others
            return Fault(cause="returned None", advice=_ONE_EACH + advice, sample=at, fix=fix)
        if value is not None and as_number(value) is None:
            return Fault(cause=f"returned {_shown(value)}", advice=_ONE_EACH, sample=at)
    return None


def _shown(value: object) -> str:
    return spelt_out(f"{value!r:.80}")


def main() -> None:
    # A program that a reward starts must not read the questions.
    questions = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.dont_write_bytecode = True  # The run's copy of the code stays as it was made.
    caller = _Caller()
    for line in questions:
        scores = caller.answer(Question.model_validate_json(line))
        sys.stderr.flush()
        send(scores)
