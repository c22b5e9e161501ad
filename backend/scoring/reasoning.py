"""Telling a model's answer from the reasoning before it."""

MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<|channel>", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
)
"""What opens the reasoning and what closes it, in each family of chat templates."""


def is_marker(token: str) -> bool:
    """Whether this special token is one, or a part of one, and so must stay in a decoded answer."""
    return any(token in marker for pair in MARKERS for marker in pair)


def after_reasoning(text: str, prompt: str = "", cut_off: bool = False) -> str:
    """Empty if the reasoning never ended. A template may open it itself, at the end of the prompt."""
    if ends := [at + len(closing) for _, closing in MARKERS if (at := text.rfind(closing)) >= 0]:
        text, prompt = text[max(ends) :], ""
    openings = tuple(opening for opening, _ in MARKERS)
    is_unfinished = text.lstrip().startswith(openings) or (cut_off and prompt.rstrip().endswith(openings))
    return "" if is_unfinished else text.strip()
