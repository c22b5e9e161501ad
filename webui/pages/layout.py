"""What a live page is laid out from: regions that the console draws, with Gradio's components between them."""

from collections.abc import Callable
from typing import Any

import gradio as gr
from starlette.datastructures import QueryParams

from trainwright.backend.manager.workspace import Workspace

View = Callable[[Workspace, QueryParams], str]

QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
"""For every event listener."""


def region(name: str = "main") -> gr.HTML:
    """It shows the page's `<template data-region="NAME">`. The main one shows all that is in no such template."""
    return gr.HTML(
        f"<div class='tw live' data-region='{name}'></div>",
        apply_default_css=False,
        js_on_load="trainwright.region(element.querySelector('.live'))",
        elem_classes="tw-region",
    )
