"""HTML from templates. They escape every value, so that names, data and logs stay text."""

import re
import shlex
import time
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from trainwright.assets import ASSETS
from trainwright.backend import units
from trainwright.backend.config.tasks import is_custom_metric, reward_name, stored_metric
from trainwright.backend.manager.results import MENDABLE, GgufReport, JobInfo, choosing
from trainwright.webui.wording import for_console


def _time(moment: float, words: str, kind: str) -> Markup:
    """`times.js` puts it in the browser's zone. It has no double quotes, so it may stand in a `title` too."""
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))
    return Markup("<time class='{}' datetime='{}'>{}</time>").format(kind, stamp, words)


def _clock(moment: float) -> Markup:
    return _time(moment, time.strftime("%d %b %H:%M:%S UTC", time.gmtime(moment)), "clock")


def _ago(moment: float) -> Markup:
    seconds = time.time() - moment
    span = f"{seconds / 3600:.0f} h" if 3 * 3600 < seconds < 48 * 3600 else units.duration(seconds)
    return _time(moment, "just now" if seconds < 90 else f"{span} ago", "ago")


def _prose(message: str) -> Markup:
    """A message of the backend, which marks commands with backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(for_console(message)))))


def _brief_time(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def _model_name(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def failure_key(job: JobInfo) -> str:
    """By which a browser knows a failure that it has shown. A job that fails again after a retry has another."""
    return f"{job.id} {job.ended_at}"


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
    "score": lambda name, value: stored_metric(name).format(value),
    "scored": units.scored,
    "change": units.change,
    "span": units.span,
    "file_name": lambda path: Path(path).name,
    "metric": lambda name: stored_metric(name).title,
    "reward_name": reward_name,
    "brief_time": _brief_time,
    "word": units.word,
    "ago": _ago,
    "prose": _prose,
    "clock": _clock,
    "model_name": _model_name,
    "failure_key": failure_key,
    "shell": shlex.quote,
    "gguf_report": GgufReport.model_validate,
    "gguf_answer": choosing.answer,
    "gguf_legend": choosing.legend,
    "gguf_fate": choosing.fate,
    "gguf_safer": choosing.safer,
    "mendable": lambda problems: any(each.endswith(MENDABLE) for each in problems),
}
_templates.tests["code"] = is_custom_metric


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)
