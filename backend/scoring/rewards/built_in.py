"""The built-in rewards. Each scores one sample from 0 to 1."""

import re
from collections.abc import Callable
from functools import partial

from trainwright.backend.config.schema import GrpoConfig
from trainwright.backend.scoring.rewards.messages import Completion, SampleGroup
from trainwright.backend.scoring.text import text_metric

NEED_A_REFERENCE = ("exact_match", "final_number")


def _as_metric(name: str, sample: Completion, group: SampleGroup, _settings: GrpoConfig) -> float:
    references = group.row.references if name in NEED_A_REFERENCE else [""]
    return max(text_metric(name).score(sample.text, each, group.prompt_end, sample.cut_off) for each in references)


def _pattern(sample: Completion, _group: SampleGroup, settings: GrpoConfig) -> float:
    return float(bool(re.search(settings.pattern or "", sample.text.strip(), re.DOTALL)))


def _length(sample: Completion, _group: SampleGroup, settings: GrpoConfig) -> float:
    if sample.cut_off or not sample.text.strip():  # Or saying nothing would be the safest answer.
        return 0.0
    target = settings.target_length or 0
    return 1 - max(0, len(sample.ids) - 1 - target) / (settings.max_new_tokens - target)


BUILT_IN: dict[str, Callable[[Completion, SampleGroup, GrpoConfig], float]] = {
    **{name: partial(_as_metric, name) for name in (*NEED_A_REFERENCE, "valid_json")},
    "pattern": _pattern,
    "length": _length,
}
