"""The chat templates that come with Trainwright. Both write out tools, calls and their results."""

_CALLS = (
    "{% for call in message.tool_calls or () %}{{ '\\n' if message.content or not loop.first }}"
    "{{ '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '</tool_call>' }}"
    "{% endfor %}"
)
_TOOLS = "{% for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}"

NAMED_TEMPLATES = {
    # It uses no token that a base model has not already learned.
    "plain": (
        "{% if tools %}### Tools:" + _TOOLS + "{{ '\\n' }}{% endif %}"
        "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + (message.content or '') }}"
        + _CALLS
        + "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% if tools %}{{ '<|im_start|>system\\nYou may call these tools:' }}"
        + _TOOLS
        + "{{ '<|im_end|>\\n' }}{% endif %}"
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') }}"
        + _CALLS
        + "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}
