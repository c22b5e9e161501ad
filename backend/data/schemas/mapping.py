"""Column mapping: recognising which field of a file's rows has which role."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import combinations, product
from typing import Any

from trainwright.backend.config.tasks import ON_POLICY_DISTILL, VARIANTS, TaskName
from trainwright.backend.data.rows import DataError, Row
from trainwright.backend.data.schemas import chats, fields
from trainwright.backend.data.schemas.examples import Example
from trainwright.backend.data.schemas.fields import Fields, Names, field_name, fields_of
from trainwright.backend.data.schemas.image_slots import asks_for_images, looks_like_images
from trainwright.backend.data.schemas.labelled import as_number
from trainwright.backend.data.schemas.labelled_shapes import LAST_RESORT, LIKELY, POSSIBLE, likelihood
from trainwright.backend.data.schemas.messages import is_turns
from trainwright.backend.data.schemas.parts import Parts
from trainwright.backend.data.schemas.shape import Shape
from trainwright.backend.data.schemas.shapes import OPTIONAL_ROLES, PROMPTED, RANKED, SHAPES, roles_of
from trainwright.backend.units import listed

UNUSED = "none"
"""In `data.columns`, turns off the guess for a part that a row can do without."""


@dataclass(frozen=True)
class ColumnMapping:
    shape: Shape
    names: dict[str, Names]
    sample: "FirstRows"
    question: DataError | None = None
    """What must be answered before training, where the fields can be read in two ways."""
    task: TaskName | None = None
    other_tasks: tuple[TaskName, ...] = ()
    inside_prompt: frozenset[str] = frozenset()
    text_alone: bool = False
    """Whether `data.columns.images` turns the rows' images off."""

    @cached_property
    def _image_field(self) -> str | None:
        return next((name for name in self.names.get("images", ()) if name in self.sample.names), None)

    @property
    def name(self) -> str:
        first = self.sample.values(self.names["messages"][0])[0] if self.shape.name == "messages" else None
        return "ShareGPT" if isinstance(first, list) and first and "from" in first[0] else self.shape.name

    @property
    def learned(self) -> tuple[str, str]:
        role = next(reversed(self.shape.needs))
        return role, self.names[role][0]

    @property
    def columns(self) -> dict[str, str]:
        """The field that plays each part, as `data.columns` would say it."""
        needed = {self.names[role][0].partition(".")[0] for role in self.shape.needs}
        found = {
            role: [
                name for name in names if name in self.sample.names and (role in self.shape.needs or name not in needed)
            ]
            for role, names in self.names.items()
        }
        return {role: ", ".join(names) for role, names in found.items() if names}

    @property
    def unused(self) -> list[str]:
        used = {name for names in self.names.values() for name in names} | {
            "history",
            "attention_mask",
            fields.TEMPLATE_KWARGS,
        }
        parents = {name.partition(".")[0] for name in used if name in self.sample.names}
        return [name for name in self.sample.names if "." not in name and name not in used | parents]

    def example(self, read: Row) -> Example:
        row = fields_of(read)
        for name in self.sample.thumbs if self.task and VARIANTS[self.task].rows == "chat" else ():
            if chats.thumb(row.get(name)) is False:
                raise DataError(
                    f'"{name}" is false, which marks an unwanted reply that would be taught. Set task to kto.'
                )
        settings = self.sample.numeric, self.inside_prompt, self._image_field, self.text_alone
        return self.shape.read(Parts(row, self.names, *settings, read.value))


class FirstRows:
    """The first rows of a file."""

    def __init__(self, rows: Sequence[Fields]) -> None:
        self.rows = rows
        counts = Counter(name for row in rows for name in row)
        self.names = list(counts)
        self.usual = [name for name, count in counts.items() if 2 * count >= len(rows)]
        self.numeric = frozenset(
            name for name in counts if self.all_are(name, lambda value: type(value) in (int, float))
        )
        self.thumbs = [
            name for name in fields.THUMBS if self.all_are(name, lambda value: chats.thumb(value) is not None)
        ]

    def inputs_inside(self, prompt: str) -> frozenset[str]:
        """The inputs that every row has already written into this field."""
        return frozenset(
            name
            for name in fields.CONTEXTS
            if all(row[name] in str(row.get(prompt)) for row in self.rows if isinstance(row.get(name), str))
        )

    def values(self, name: str) -> list[Any]:
        return [row[name] for row in self.rows if row.get(name) is not None] or [None]

    def all_are(self, name: str, test: Callable[[Any], bool]) -> bool:
        return all(map(test, self.values(name)))

    def is_category(self, name: str) -> bool:
        values = [str(value).strip() for value in self.values(name)]
        return max(map(len, values)) <= 64 and 2 * len(set(values)) <= len(values)

    def is_score(self, name: str) -> bool:
        numbers = list(map(as_number, self.values(name)))
        return None not in numbers and any(number and number % 1 for number in numbers)

    def may_hold_images(self, name: str) -> bool:
        """`image` can also be a container's name, and `file_name` that of any file."""
        values = self.values(name)
        if name.startswith("file_name"):
            return any(looks_like_images(value, any_address=False) for value in values)
        is_empty = all(value in (None, "", []) or value != value for value in values)
        return is_empty or any(map(looks_like_images, values)) or any(map(asks_for_images, self.rows))

    def suits(self, shape: Shape, role: str, name: str) -> bool:
        """Where one name is used for different things, the values tell them apart."""
        if name in fields.CHATS and role in ("messages", "prompt"):
            return any(is_turns(value) or str(value).lstrip()[:1] == "[" for value in self.values(name))
        if "rated chat" in shape.kinds and role == "label":
            return any(chats.thumb(value) is not None for value in self.values(name))
        if (role, name) == ("text", "content") and "role" in self.names:
            return False  # These rows are the turns of a chat.
        if (role, name) == ("label", "target"):
            return self.is_category(name) or name in self.numeric
        return role != "prompt" or not self.all_are(name, lambda value: isinstance(value, dict) and not is_turns(value))


def _layouts(sample: FirstRows, chosen: Mapping[str, str]) -> Iterator[ColumnMapping]:
    is_single = chosen.get("text_pair") == UNUSED
    chosen = {role: name for role, name in chosen.items() if (role, name) != ("text_pair", UNUSED)}
    for shape in SHAPES:
        if not chosen.keys() <= shape.needs.keys() | shape.may_have.keys():
            continue
        if "chosen" not in chosen and any(name in sample.usual for name in shape.unless):
            continue
        # A config that names its text gets no second one, unless that is named for its part.
        seconds = shape.needs.get("text_pair") if "text_pair" not in chosen else None
        if seconds and (is_single or ("text" in chosen and seconds != ("text_pair",))):
            continue
        candidates = [
            [chosen[role]]
            if role in chosen
            else [
                name
                for pattern in patterns
                for name in sample.usual
                if fnmatchcase(name, pattern) and name not in chosen.values() and sample.suits(shape, role, name)
            ]
            for role, patterns in shape.needs.items()
        ]
        optional = {
            role: (chosen[role],) if role in chosen else tuple(name for name in names if name not in chosen.values())
            for role, names in shape.may_have.items()
        }
        for names in product(*candidates):
            if len(set(names)) == len(names):
                yield ColumnMapping(
                    shape, {role: (name,) for role, name in zip(shape.needs, names, strict=True)} | optional, sample
                )


def _resolved(columns: Mapping[str, str], sample: FirstRows) -> dict[str, str]:
    chosen = {}
    for role, written in columns.items():
        name = field_name(written)
        name = f"column_{name}" if name.isdecimal() and name not in sample.names else name
        if name not in sample.names and not (name == UNUSED and role in (*OPTIONAL_ROLES, "text_pair")):
            taken = set(map(field_name, columns.values()))
            taken |= {"prompt", "instruction", *fields.QUESTIONS} if role == "completion" else set()
            nearest = difflib.get_close_matches(name, [each for each in sample.names if each not in taken], 1)
            raise DataError(
                f'data.columns.{role} names "{written}", but the fields are {_listed(sample)}. Choose one of them.',
                *(f"data.columns.{role}={name}" for name in nearest),
            )
        chosen[role] = name
    return chosen


def _guessed_without_header(sample: FirstRows) -> dict[str, str]:
    filled = [name for name in sample.names if any(sample.values(name))]
    if len(filled) == 1:
        return {"text": filled[0]}
    categories = [name for name in filled if sample.is_category(name) or sample.is_score(name)]
    texts = [name for name in filled if name not in categories]
    return {"text": texts[0], "label": categories[0]} if len(texts) == len(categories) == 1 else {}


def _listed(sample: FirstRows) -> str:
    return f"{', '.join(sample.names):.300}"


def recognise(sample: FirstRows, task: TaskName | None, columns: Mapping[str, str], headerless: bool) -> ColumnMapping:
    """With no task, the most particular shape that fits."""
    chosen = _resolved(columns, sample)
    if text_alone := chosen.get("images") == UNUSED and UNUSED not in sample.names:
        del chosen["images"]
    if headerless and not chosen:
        chosen = _guessed_without_header(sample)
        chosen = {"text": chosen["text"]} if chosen and task and VARIANTS[task].rows == "text" else chosen
    tiers: list[list[ColumnMapping]] = [[], [], []]
    for each in _layouts(sample, chosen):
        tiers[_tier(each, "label" in chosen)].append(each)
    layouts = tiers[LIKELY] + tiers[POSSIBLE]
    if not (layouts or task):  # Beside an unknown field, a prompt more likely has a reply under an unusual name.
        layouts = [each for each in tiers[LAST_RESORT] if each.shape.kinds == PROMPTED and not each.unused]
    if layouts and layouts[0].shape.kinds == RANKED and layouts[0].learned[1] not in fields.CHATS:
        # The chat beside a pair is its prompt, and lacks the last reply.
        layouts = [layout for layout in layouts if "messages" not in layout.names]
    task = task or (layouts[0].shape.tasks[0] if layouts else None)
    fitting = [layout for layout in layouts if layout.shape.suits(task)]
    fitting = fitting or [layout for layout in tiers[LAST_RESORT] if layout.shape.suits(task)]
    if not fitting:
        raise _no_fit(sample, task, layouts, chosen)
    others = dict.fromkeys(each for layout in layouts for each in layout.shape.tasks if each != task)
    # A field named `prompt` is often the finished prompt, with the input already in it.
    finished = fitting[0].names.get("prompt") == ("prompt",) and "input" not in chosen
    inside = sample.inputs_inside("prompt") if finished else frozenset()
    names = fitting[0].names
    if fitting[0].shape.kinds == PROMPTED:  # One field for all rows, so that an empty answer is not made up for.
        names = names | {"completion": tuple(name for name in names["completion"] if name in sample.names)[:1]}
    if "images" in names and "images" not in chosen:
        names = names | {"images": () if text_alone else tuple(filter(sample.may_hold_images, names["images"]))}
    return replace(
        fitting[0],
        names=names,
        question=_question(fitting),
        task=task,
        other_tasks=tuple(others),
        inside_prompt=inside,
        text_alone=text_alone,
    )


def _tier(layout: ColumnMapping, has_chosen_label: bool) -> int:
    if layout.shape.kinds == PROMPTED:  # Most rows have a prompt, among much else.
        return LAST_RESORT
    return likelihood(layout.shape, layout.names, layout.sample.rows, len(layout.unused), has_chosen_label)


def _question(fitting: Sequence[ColumnMapping]) -> DataError | None:
    role, name = fitting[0].learned
    for rival_role, rival in (layout.learned for layout in fitting[1:]):
        # A field that is named for its part wins. Which of two is a prompt is asked below.
        settled = (name == role and rival_role in (role, "text")) or fitting[0].shape.kinds == PROMPTED
        if rival != name and not settled:
            keys = " or ".join(dict.fromkeys(f"data.columns.{each}" for each in (role, rival_role)))
            return DataError(
                f'either "{name}" or "{rival}" could be the target. Say which in {keys}.',
                f"data.columns.{role}={name}",
            )
    asking = fitting[0].names.get("prompt", ("",))[0]
    for other in (layout.names["prompt"][0] for layout in fitting[1:] if "prompt" in layout.names):
        if asking == "instruction" and other in fields.QUESTIONS and other in fitting[0].unused:
            return DataError(
                f'either "instruction" or "{other}" could be the request. Name one in data.columns.prompt, and the '
                "other, if it is wanted, in data.columns.input or data.columns.system.",
                *("data.columns.prompt=instruction", f"data.columns.input={other}"),
            )
    return None


def _no_fit(
    sample: FirstRows, task: TaskName | None, layouts: Sequence[ColumnMapping], chosen: Mapping[str, str]
) -> DataError:
    needs = max(
        (shape.needs for shape in SHAPES if shape.suits(task) and not {"input_ids", "text_pair"} & {*shape.needs}),
        key=len,
        default=(),
    )
    keys = listed([f"data.columns.{role}" for role in needs] or ["data.columns"])
    for first, second in combinations(needs, 2):
        if first in chosen and chosen[first] == chosen.get(second):
            return DataError(
                f'data.columns.{first} and data.columns.{second} both name "{chosen[first]}". Give each a field of '
                f"its own: the fields are {_listed(sample)}."
            )
    if layouts:
        tasks = layouts[0].shape.tasks
        return DataError(
            f'these rows are of the shape "{layouts[0].name}", which {task} cannot use. Set task to '
            f"{listed(tasks, 'or')}, choose other data, or name the fields to use in {keys}.",
            f"task={tasks[0]}",
        )
    if task and (foreign := [role for role in chosen if role not in roles_of(task)]):
        return DataError(f"{task} has no use for data.columns.{foreign[0]}. Remove it, and set {keys}.")
    if task == VARIANTS[ON_POLICY_DISTILL].name and any(
        each.shape.kinds == PROMPTED for each in _layouts(sample, chosen)
    ):
        return DataError(
            f"the fields are {_listed(sample)}: prompts with no reply. Set distill.on_policy to learn on the student's "
            "own answers, or name the reply's field in data.columns.completion.",
            "distill.on_policy=true",
        )
    return DataError(
        f"the fields are {_listed(sample)}, which fit no known shape. Set the column mapping in {keys}"
        f"{'' if task else ', such as data.columns.text and data.columns.label'}."
    )
