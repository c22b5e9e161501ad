"""Whether the rows have what the rewards need, and whether the rewards use what the rows have."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.data.schemas.fields import field_name
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import Problem
from trainwright.backend.scoring.reasoning import after_reasoning
from trainwright.backend.scoring.rewards.built_in import NEED_A_REFERENCE
from trainwright.backend.scoring.rewards.functions import KEY, RewardFunction, reward_functions
from trainwright.backend.scoring.text import final_number
from trainwright.backend.units import counted, first_listed

_COLUMN = "data.columns.completion"
_FEW_WORDS = 20


@dataclass
class RewardCheck:
    fields: list[str] = field(default_factory=list)
    """Those of all rows, as the rows name them."""
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


def check_rewards(config: RunConfig, splits: Iterable[TokenRows]) -> RewardCheck:
    if not config.task_spec.has_rewards:
        return RewardCheck()
    comparing = [name for name in NEED_A_REFERENCE if name in config.grpo.rewards]
    fields: dict[str, None] = {}
    lacking: list[str] = []
    lacking_fields: list[str] = []
    words: list[int] = []
    numberless: list[str] = []
    unused: set[str] = set()
    for rows in splits:
        reference = rows.summary.columns.get("completion", "").partition(".")[0]
        unused |= ({*rows.summary.for_rewards} - {reference}) | (set() if comparing else {reference})
        for index, row in enumerate(rows.prompts()):
            fields |= dict.fromkeys(row.fields)
            words += [len(after_reasoning(each).split()) for each in row.references[:1]]
            if comparing and not row.references:
                lacking_fields = lacking_fields if lacking else list(row.fields)
                lacking.append(rows.place(index))
            elif "final_number" in comparing and all(final_number(after_reasoning(x)) is None for x in row.references):
                numberless.append(rows.place(index))
    functions = reward_functions(config)
    errors = [*_of_references(comparing, lacking, numberless, lacking_fields), *_of_parameters(functions, list(fields))]
    idle = [name for name in fields if field_name(name) in unused]
    warnings = list(_of_idle(idle, functions.values(), bool(comparing)))
    if "exact_match" in comparing and words and median(words) > _FEW_WORDS:
        message = (
            f"most reference answers have over {_FEW_WORDS} words, so exact_match will hardly ever be earned. If they "
            f"end in a number, use final_number; if another field has the answer alone, name it in {_COLUMN}."
        )
        warnings.append(Problem(KEY, message))
    return RewardCheck(list(fields), errors, warnings)


def _of_references(
    rewards: list[str], lacking: list[str], numberless: list[str], fields: list[str]
) -> Iterator[Problem]:
    if lacking:
        yield Problem(
            _COLUMN,
            f"{counted(len(lacking), 'row has', 'rows have')} no reference answer, from {lacking[0]}, and {rewards[0]} "
            f"needs one. Name its field ({first_listed(fields, 12) or 'the rows have none'}), or mend the rows.",
        )
    if numberless:
        yield Problem(
            _COLUMN,
            f"{counted(len(numberless), 'reference answer has', 'reference answers have')} no number, from "
            f"{numberless[0]}, so final_number could never be earned there. Mend the rows, or use exact_match.",
        )


def _of_parameters(functions: dict[str, RewardFunction], fields: list[str]) -> Iterator[Problem]:
    for name, function in functions.items():
        if missing := [each for each in function.needed_fields if each not in fields]:
            yield Problem(
                KEY,
                f"{name} takes {missing[0]}, which is no field of the rows. A reward is given prompts, completions, "
                f"completion_ids and the fields ({first_listed(fields, 12) or 'none'}) by name, each as a list, and "
                "returns a list. Rename the parameter or the field.",
            )


def _of_idle(fields: list[str], functions: Iterable[RewardFunction], has_reference: bool) -> Iterator[Problem]:
    read = {name for each in functions for name in each.named_fields}
    if names := [f'"{name:.80}"' for name in fields if name not in read]:
        verb, them, one = ("is", "it", "it") if len(names) == 1 else ("are", "them", "one")
        message = (
            f"{first_listed(names, 12)} {verb} never shown to the model, and no reward reads {them}. If the answer "
            f"depends on {one}, name that in data.columns.input."
        )
        reference = f" A reference answer needs {_COLUMN}, and the reward exact_match or final_number."
        yield Problem("data.train", message + reference * (not has_reference))
