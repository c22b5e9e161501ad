"""The chat templates that come with Trainwright. Both write out reasoning, tools, calls and their results."""

import re
from collections.abc import Mapping
from typing import Any

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.data.tokenize.chat import ChatFormat
from trainwright.backend.data.tokenize.dialect import RESERVED
from trainwright.backend.data.tokenize.vocabulary import Tokens
from trainwright.backend.errors import refusal
from trainwright.backend.store.model_description import ModelDescription

_CONTENT = "{{ message.content or '' }}"
_PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content or [] %}"
    "{{ MARKER if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
"""In its place for a model that takes images, whose processor gives a template typed parts."""
_SAID = (
    "{{ '<think>\\n' + message.reasoning_content | trim + '\\n</think>\\n\\n' if message.reasoning_content }}"
    + _CONTENT
)
_CALLS = (
    "{% for call in message.tool_calls or [] %}{{ '\\n' if message.content or not loop.first }}"
    "{{ '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '</tool_call>' }}"
    "{% endfor %}"
)
_TOOLS = "{% for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}"

NAMED_TEMPLATES = {
    # It uses no token that a base model has not already learned.
    "plain": (
        "{% if tools %}### Tools:" + _TOOLS + "{{ '\\n' }}{% endif %}"
        "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' }}"
        + _SAID
        + _CALLS
        + "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% if tools %}{{ '<|im_start|>system\\nYou may call these tools:' }}"
        + _TOOLS
        + "{{ '<|im_end|>\\n' }}{% endif %}"
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
        + _SAID
        + _CALLS
        + "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}


def chat_format(tokens: Tokens, model: ModelDescription, config: RunConfig, template: str | None) -> ChatFormat | None:
    """`template` is Jinja text, the name of one of ours, or None for the model's own."""
    if not config.task_spec.uses_chat_template:
        return None
    template = template or model.chat_template or "plain"
    if template in NAMED_TEMPLATES:
        template = ("{{ bos_token }}" if tokens.bos else "") + NAMED_TEMPLATES[template]
        if model.images:
            template = template.replace(_CONTENT, _PARTS.replace("MARKER", repr(model.images.marker)))
    return ChatFormat(
        _with_defaults(template, config.model.chat_template_kwargs),
        model.special_tokens,
        list(tokens.added.values()),
        model.images,
    )


def _with_defaults(template: str, kwargs: Mapping[str, Any]) -> str:
    """The variables become the template's own defaults, so that whatever serves the model writes what was trained."""
    for name in kwargs:
        if name in RESERVED or not name.isidentifier() or not re.search(rf"\b{name}\b", template):
            message = f'the chat template has no variable "{name:.60}" to set. Check its spelling, or remove it.'
            raise refusal("model.chat_template_kwargs", message)
    return "".join(f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in kwargs.items()) + template
