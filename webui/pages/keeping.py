"""Keeping what is in a live page's form through a reload and Back. The browser holds it, for each tab."""

import json

import gradio as gr
from gradio.components import Component
from gradio.context import Context
from gradio.events import Dependency


def keep_in_tab(name: str, *components: Component) -> Dependency:
    """Under this name, apart for each run and step. Returns the event that restores the values."""
    assert Context.root_block
    every = list(components)
    for index, each in enumerate(every):
        each.elem_id = each.elem_id or f"{name}-{index}"
    fields = json.dumps([{"id": each.elem_id, "blank": each.value} for each in every])
    restore = f"(...now) => trainwright.keptValues('{name}', now, {fields})"
    opening = Context.root_block.load(None, every, every, js=restore)
    changes = [each.change for each in components]  # type: ignore[attr-defined]
    gr.on(changes, None, every, js=f"(...now) => trainwright.keepValues('{name}', now)", trigger_mode="multiple")
    return opening
