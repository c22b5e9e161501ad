"""HTML from templates. They escape every value, so that names, data and logs stay text."""

import time
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from trainwright.assets import ASSETS
from trainwright.backend import units


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    return "just now" if seconds < 90 else f"{units.duration(seconds)} ago"


def _model_name(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


_templates = Environment(
    loader=FileSystemLoader(ASSETS / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "size": units.size,
    "duration": units.duration,
    "number": units.number,
    "counted": units.counted,
    "percent": units.percent,
    "score": units.score,
    "metric": lambda name: {"macro_f1": "macro F1", "rouge_l": "ROUGE-L"}.get(name, name.replace("_", " ")),
    "word": units.word,
    "ago": _ago,
    "clock": lambda moment: time.strftime("%d %b %H:%M:%S", time.localtime(moment)),
    "model_name": _model_name,
}


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)
