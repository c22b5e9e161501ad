"""What changes several controls at once: a preset, a switch of task or method, and a fix.

Each takes the form and gives the next one, with a notice of whatever it replaced. The browser holds both.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from markupsafe import Markup
from pydantic import BaseModel, field_validator

from trainwright.backend.config.documents import Document, flattened, nested, parse_value, put
from trainwright.backend.config.keys import KEYS
from trainwright.backend.config.presets import load_presets
from trainwright.backend.config.tasks import TASKS
from trainwright.webui import form
from trainwright.webui.form import BLANK, METHOD, PRESET, Values
from trainwright.webui.pages.new_run import wording

_MODEL, _DATA, _RATE = "model.name", "data.train", "train.learning_rate"
_RECIPE = (
    *("train.", "lora.", "preference.", *form.TASK_SECTIONS),
    *("model.from_scratch", "model.quantize", "eval.metric", "data.packing"),
)
"""What a preset decides even where it names no value. The rest is about the user's data, model and machine."""
_FOR_A_METHOD = (_RATE, "model.from_scratch", "model.quantize")


@cache
def presets() -> dict[str, Document]:
    return {preset.title: preset.values for preset in load_presets()}


class Form(BaseModel):
    values: Values
    settled: Values = {}
    """The preset, task and method that the other values were last fitted to."""
    placed: Values = {}
    """What a preset put in, as opposed to what was typed, cloned or imported."""
    files: list[str] = []
    """The imported ones."""

    @field_validator("values")
    @classmethod
    def _fitted(cls, values: Values) -> Values:
        title = next((each for each in presets() if each == values.get(PRESET)), None)
        return form.taken_back(values) | {PRESET: title}

    def is_placed(self, name: str) -> bool:
        return name in self.placed and self.placed[name] == self.values.get(name)

    def holding(self, changes: Values, **others: Any) -> "Form":
        """With these values, and settled."""
        values = Form(values=self.values | changes).values
        settled = {name: values[name] for name in (PRESET, "task", METHOD)}
        return self.model_copy(update={"values": values, "settled": settled, **others})


class Notice(BaseModel):
    html: str
    can_undo: bool


class Edited(BaseModel):
    form: Form
    notice: Notice | None = None


def notice(title: str, lines: Sequence[str]) -> Notice:
    html = wording.render("notice", title=title, lines=lines, kind="warning" if lines else "done")
    return Notice(html=html, can_undo=True)


def refused(title: str, lines: Sequence[str]) -> Notice:
    return Notice(html=wording.render("notice", title=title, lines=lines, kind="error"), can_undo=False)


def replaced(before: Form, after: Form, names: Iterable[str]) -> list[Markup]:
    """A line for each of these that has another value now."""
    return [
        Markup("{} went from {} to {}.").format(
            wording.subject(name), wording.value(name, before.values[name]), wording.value(name, after.values[name])
        )
        for name in names
        if before.values[name] != after.values[name]
    ]


def typed(current: Form) -> list[str]:
    """The names of the values that are the user's own."""
    return [
        name for name in KEYS if name != "task" and current.values[name] != BLANK[name] and not current.is_placed(name)
    ]


def misfits(values: Values) -> list[Markup]:
    """A line for each value that its control cannot show."""
    return [
        Markup("{} cannot be {}, so it has its default.").format(wording.subject(name), f"{value!r:.60}")
        for name, value in values.items()
        if not form.fits(name, value)
    ]


def sample() -> Form:
    return with_preset(Form(values={}), next(iter(presets()))).form


def with_preset(current: Form, title: str) -> Edited:
    preset = presets()[title]
    wanted = form.to_values(preset)
    placed = {name: wanted[name] for name in preset if name != "task"}
    if _MODEL not in placed:
        placed |= _model_for(current, wanted["task"])
    if _DATA not in placed and current.is_placed(_DATA):
        placed[_DATA] = current.values[_DATA]
    # A column mapping goes with its data, and a chat template with its model.
    gone = [
        name.split(".")[0] + "." for name in (_MODEL, _DATA) if name in placed and placed[name] != current.values[name]
    ]
    reset = [name for name in KEYS if name.startswith((*_RECIPE, *gone)) or current.is_placed(name)]
    changes = {name: wanted[name] for name in (*reset, "task", METHOD)} | placed | {PRESET: title}
    after = current.holding(changes, placed=placed, files=[])
    lost = replaced(current, after, typed(current))
    return Edited(form=after, notice=notice(f"Applied the preset “{title}”.", lost))


def _model_for(current: Form, task: str) -> Values:
    """A preset's model stays only for a task that has the same head."""
    if not current.is_placed(_MODEL):
        return {}
    earlier = TASKS.get(current.settled.get("task", ""))
    if earlier and earlier.head == TASKS[task].head:
        return {_MODEL: current.values[_MODEL]}
    named = [each for each in presets().values() if _MODEL in each]
    return {_MODEL: next((each for each in named if each["task"] == task), named[0])[_MODEL]}


def settled(current: Form) -> Edited:
    """Follows a choice of preset, task or method. What a preset set for another task or method does not stay."""
    values = current.values
    if values[PRESET] and values[PRESET] != current.settled.get(PRESET):
        return with_preset(current, values[PRESET])
    switched = [name for name in ("task", METHOD) if values[name] != current.settled.get(name, values[name])]
    if not switched:
        return Edited(form=current.holding({}))
    names = [name for name in KEYS if name not in (_MODEL, _DATA)] if "task" in switched else _FOR_A_METHOD
    model = _model_for(current, values["task"])
    changes = {name: BLANK[name] for name in names if current.is_placed(name)} | model
    placed = {name: value for name, value in current.placed.items() if name not in changes} | model
    after = current.holding(changes | {PRESET: None}, placed=placed)
    lines = replaced(current, after, changes)
    title = f"The values that were filled in for another {switched[0]} were taken out."
    return Edited(form=after, notice=notice(title, lines) if lines else None)


def with_rates(current: Form, around_auto: Callable[[Document], list[str]]) -> Edited:
    """Learning rates around `auto` for this task and method, which make a sweep."""
    rates = around_auto(form.to_config(current.values | {_RATE: ""}))
    # They count as a preset's, so that they do not outlast the method or task that they are for.
    after = current.holding({_RATE: ", ".join(rates)}, placed=current.placed | {_RATE: ", ".join(rates)})
    title = f"The form now starts a run for each of {len(rates)} learning rates, around auto."
    return Edited(form=after, notice=notice(title, replaced(current, after, {_RATE} & {*typed(current)})))


def with_fix(current: Form, overrides: Sequence[str]) -> Edited:
    config = nested(form.to_config(current.values))
    keys = []
    for key, _, text in (override.partition("=") for override in overrides):
        put(config, key, parse_value(key, text))
        keys.append(key)
    wanted = form.to_values({key: value for key, value in flattened(config).items() if value is not None})
    changes = {name: wanted[name] for name in KEYS for key in keys if f"{key}.".startswith(f"{name}.")}
    if "lora.rank" in changes:
        changes[METHOD] = "lora"
    placed = {name: value for name, value in current.placed.items() if name not in changes}
    return settled(current.model_copy(update={"values": current.values | changes, "placed": placed}))
