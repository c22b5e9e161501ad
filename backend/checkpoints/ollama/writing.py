"""The Modelfile: the file, the template, the stop tokens and the sampling, and what Ollama will do differently."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from trainwright.backend.checkpoints.ollama import proof
from trainwright.backend.checkpoints.ollama.go_template import go_template
from trainwright.backend.checkpoints.ollama.layout import HOLE, OllamaChat
from trainwright.backend.checkpoints.ollama.probe import probed, said, writes_tools
from trainwright.backend.units import listed

DEFAULT_CONTEXT = 4096
"""The least that Ollama chooses by itself."""
OWN_RENDERER = ("gemma4", "laguna", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni")
"""For these GGUF architectures `ollama create` sets a RENDERER, which wins over TEMPLATE and cannot be unset."""
_INSTEAD = "Use llama-server, which runs the trained template."


@dataclass(frozen=True)
class Modelfile:
    text: str
    warnings: list[str]
    of_tools: list[str]
    """Those of the warnings that matter only to someone who sends tools."""
    checked: list[str]
    """The kinds of chat for which its template writes the trained template's text."""


def modelfile(
    gguf: str,
    projector: str | None,
    chat: OllamaChat | None,
    stops: Sequence[str],
    context: int | None,
    sampling: Mapping[str, Any],
    architecture: str | None = None,
) -> Modelfile:
    """`gguf` and `projector` are files beside it, and `architecture` is the former's `general.architecture`.

    `chat` is None for a completion model. `context` is the trained length, and `sampling` the generation config.
    """
    template, warnings, of_tools, checked = _template(chat) if chat else ("{{ .Prompt }}", [], [], [])
    if architecture in OWN_RENDERER:
        warning = f"Ollama ignores the Modelfile's template for {architecture} models, and writes prompts its own way."
        warnings, checked = [f"{warning} {_INSTEAD}"], []
    if projector:
        warnings.append(
            "Ollama puts a message's images before its text, and its prompts with images were not compared with the "
            "trained ones. For images, use llama-server."
        )
    length = max(context or 0, DEFAULT_CONTEXT)
    parameters = _sampling(sampling, length) | ({"num_ctx": length} if length > DEFAULT_CONTEXT else {})
    lines = [f"# Warning: {warning}" for warning in warnings]
    lines += [f"# The template writes what the trained one does for {listed(checked)}."] if checked else []
    lines += [f"FROM {_value(f'./{file}')}" for file in (gguf, projector) if file]
    lines += [f"PARAMETER stop {_value(stop)}" for stop in dict.fromkeys(stops)]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return Modelfile("\n".join([*lines, f'TEMPLATE """{template}"""', ""]), warnings, of_tools, checked)


def _template(chat: OllamaChat) -> tuple[str, list[str], list[str], list[str]]:
    layout = probed(chat, with_tools=True)
    outcome = proof.compared(chat, layout)
    if layout.tools and proof.TOOLS not in outcome.same:
        layout = probed(chat, with_tools=False)
        outcome = proof.compared(chat, layout)
    warnings, of_tools = [], []
    # This year; or today's weekday or the time, unless another year follows.
    now = datetime.now().strftime(r"\b(%Y\b|(%A|%H:%M)\b(?!.{0,25}\d{4}))")
    if frozen := re.search(".{0,25}" + now + ".{0,25}", "\n".join(layout.texts.values())):
        warnings.append(
            f"The chat template seems to write the date or the time, in a form that Ollama cannot: "
            f"{HOLE.sub('…', frozen[0])!r} will never change there. {_INSTEAD}"
        )
    if outcome.different:
        warnings.append(
            f"Ollama's prompt differs from the trained one for {listed(outcome.different)}: "
            f"{next(iter(outcome.different.values()))}. {_INSTEAD}"
        )
    if layout.tools:
        of_tools.append(
            "Ollama sorts a tool's parameters and a call's arguments by name, and drops the schema keywords that it "
            "does not know. To give the model tools exactly as they were sent, use llama-server."
        )
    elif writes_tools(chat):
        of_tools.append(f"Ollama cannot write or read this model's tool calls, so it will refuse tools. {_INSTEAD}")
    if chat.added_bos and chat.tried([said("user")]) == OllamaChat(chat.render).tried([said("user")]):
        warnings.append(
            f"Ollama starts each prompt with {chat.added_bos!r}, which the trained template does not write."
        )
    return go_template(layout), warnings + of_tools, of_tools, outcome.same


def _sampling(config: Mapping[str, Any], length: int) -> dict[str, float]:
    """What transformers' `generate` does. Each is written, since Ollama has other defaults."""
    given = {name: value for name, value in config.items() if value is not None}
    penalty = given.get("repetition_penalty", 1)
    return {
        "temperature": given.get("temperature", 1) if given.get("do_sample") else 0,
        "top_k": int(given.get("top_k", 50)),
        "top_p": given.get("top_p", 1),
        **{name: given[name] for name in ("min_p", "typical_p") if name in given},
        "repeat_penalty": penalty,
        **({"repeat_last_n": length} if penalty != 1 else {}),
    }


def _value(text: str) -> str:
    """A Modelfile has no escapes, only longer quotes."""
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
