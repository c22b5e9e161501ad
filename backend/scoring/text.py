"""Scores of a generated answer against its reference. Each library is imported when it is first needed."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, NoReturn

from trainwright.backend.config.tasks import CUSTOM_METRIC, TEXT_METRICS, MetricSpec, is_custom_metric, is_reward_score
from trainwright.backend.errors import refusal
from trainwright.backend.scoring.custom import CustomFunction
from trainwright.backend.scoring.reasoning import after_reasoning
from trainwright.backend.units import listed

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen after a word, a digit or a bracket is no sign: "3-5" ends in 5.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)\]-])-[$€£¥]?)?(?P<top>{_DIGITS})(?:/(?P<bottom>\d*[1-9]\d*))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_ENDS_IN_NUMBER = re.compile(r"\d[\W_]*(?:[^\W\d]+[\W_]*)?$")
"""A unit may follow it."""
_UNSPACED = r"\u3040-\u30ff\u4e00-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|\w[^ {_UNSPACED}]*")
"""In Chinese and Japanese, each character counts as one."""
_MOST_DIGITS = 1000
_TAIL = 80


@dataclass(frozen=True)
class TextMetric:
    spec: MetricSpec
    compare: Callable[[str, str, str], float]
    """Of an answer, its reference and their prompt."""
    needs_whole_answer: bool = False
    """Whether an answer that was cut off scores 0, whatever it holds."""

    def score(self, answer: str, reference: str, prompt: str = "", cut_off: bool = False) -> float:
        """Of what follows the reasoning, in the answer and the reference alike."""
        if cut_off and self.needs_whole_answer:
            return 0.0
        return float(self.compare(after_reasoning(answer, prompt, cut_off), after_reasoning(reference), prompt))


def is_text_metric(name: str) -> bool:
    return name in TEXT_METRICS or (is_custom_metric(name) and not is_reward_score(name))


def text_metric(name: str, key: str = "metric") -> TextMetric:
    """`key` is named in a refusal. A user's file is only read here: the first score imports it."""
    if is_custom_metric(name):
        function = CustomFunction(name, key)
        return TextMetric(function.spec, function)
    if name not in TEXT_METRICS:
        raise refusal(key, f"{name!r:.80} is no text metric. Use {listed([*TEXT_METRICS, CUSTOM_METRIC], 'or')}.")
    return TextMetric(TEXT_METRICS[name], *_BUILT_IN[name])


def suited_metrics(references: Sequence[str]) -> list[str]:
    """The built-in ones that say something about answers like these."""
    answers = [after_reasoning(reference) for reference in references]
    tests = {"final_number": _ends_in_number, "valid_json": _is_json_document}
    return [name for name in TEXT_METRICS if name not in tests or 2 * sum(map(tests[name], answers)) > len(answers)]


def final_number(text: str) -> Fraction | None:
    """The one in the last `\\boxed{}`, or else the first on the line of the last `####`, or else the last of all."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$"))
    marked = [*_BOXED.findall(text)[-1:], *re.findall(r"####[ \t]*([-+$€£¥.]*\d[^\n]*)\s*\Z", text)]
    found = next(filter(None, map(_NUMBER.search, marked)), None) or [None, *_NUMBER.finditer(text)][-1]
    if found is None or len(found[0]) > _MOST_DIGITS:
        return None
    value = Fraction(found["top"].replace(",", "")) / int(found["bottom"] or 1)
    return -value if found["minus"] else value


def _ends_in_number(text: str) -> bool:
    return bool(_ENDS_IN_NUMBER.search(text[-_TAIL:])) and not _is_json_document(text)


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> NoReturn:  # Python's reader alone takes NaN and Infinity.
        raise ValueError(constant)

    try:
        json.loads(text, parse_constant=refuse, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _is_json_document(text: str) -> bool:
    return text.startswith(("{", "[")) and _is_json(text)


class _Words:
    """For ROUGE. Its own tokenizer drops every letter outside a to z."""

    @staticmethod
    def tokenize(text: str) -> list[str]:
        # Indian scripts and Thai write most vowels as marks, which are no letters to a regular expression.
        return _WORD.findall("".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in text.lower()))


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_Words)


@cache
def _chrf() -> Any:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF()


def _same_text(answer: str, reference: str, _prompt: str) -> bool:
    return unicodedata.normalize("NFC", answer) == unicodedata.normalize("NFC", reference)


def _same_number(answer: str, reference: str, _prompt: str) -> bool:
    return (wanted := final_number(reference)) is not None and final_number(answer) == wanted


_BUILT_IN: dict[str, tuple[Callable[[str, str, str], float], bool]] = {
    "exact_match": (_same_text, True),
    "final_number": (_same_number, True),
    "rouge_l": (lambda answer, reference, _: _rouge().score(reference, answer)["rougeL"].fmeasure, False),
    "chrf": (lambda answer, reference, _: _chrf().sentence_score(answer, [reference]).score / 100, False),
    "valid_json": (lambda answer, *_: _is_json(answer), True),
}
