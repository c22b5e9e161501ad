"""Gradio's own controls in the console's colours, which `console.css` defines for light and dark."""

import gradio as gr

_COLOURS = {
    "body_background_fill": "var(--page)",
    "body_text_color": "var(--ink)",
    "body_text_color_subdued": "var(--faint)",
    "background_fill_primary": "var(--card)",
    "background_fill_secondary": "var(--wash)",
    "block_background_fill": "transparent",
    "block_title_text_color": "var(--ink)",
    "block_info_text_color": "var(--faint)",
    "border_color_primary": "var(--line)",
    "input_background_fill": "var(--card)",
    "input_background_fill_focus": "var(--card)",
    "input_border_color": "var(--edge)",
    "input_border_color_focus": "var(--accent)",
    "input_placeholder_color": "var(--faint)",
    "checkbox_label_background_fill": "var(--card)",
    "checkbox_label_background_fill_hover": "var(--wash)",
    "checkbox_label_background_fill_selected": "var(--accent-wash)",
    "checkbox_label_border_color": "var(--edge)",
    "button_primary_background_fill": "var(--button)",
    "button_primary_background_fill_hover": "var(--button-hover)",
    "button_secondary_background_fill": "var(--card)",
    "button_secondary_background_fill_hover": "var(--wash)",
    "button_secondary_text_color": "var(--ink)",
    "checkbox_border_color": "var(--edge)",
    "block_border_width": "0px",
    "input_border_width": "1px",
    "checkbox_label_border_width": "1px",
}

THEME = gr.themes.Base(
    primary_hue="blue",
    neutral_hue="slate",
    font=[gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"],
    font_mono=[gr.themes.LocalFont("IBM Plex Mono", weights=(400, 700)), "ui-monospace", "monospace"],
).set(
    **_COLOURS,
    **{f"{name}_dark": value for name, value in _COLOURS.items()},
    block_padding="0px",
    block_title_text_weight="600",
    block_title_text_size="13px",
    block_info_text_size="12px",
    input_padding="7px 10px",
    input_radius="6px",
    checkbox_label_padding="6px 12px",
    layout_gap="14px",
    form_gap_width="14px",
)
