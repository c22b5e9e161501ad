"""Keeping the side files that repeat the tokenizer's settings in agreement with it.

Each is an older home of a setting, and some loader prefers it to the newer one.
"""

import json
from pathlib import Path

from trainwright.backend.checkpoints.verify.model_files import Settings, read_settings
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.store.drafts import replace_file

TEMPLATE_FILE = "chat_template.jinja"
_ROLES_FILE = "special_tokens_map.json"
_ADDED_FILE = "added_tokens.json"
_TEMPLATE_HOMES = ("processor_config.json", "chat_template.json")
"""In the order in which `AutoProcessor` prefers them, both before the Jinja file."""


def processor_template(folder: Path) -> str | None:
    """The chat template that `AutoProcessor` would take in place of the tokenizer's, if there is one."""
    homes = ((read_settings(folder / name) or {}).get("chat_template") for name in _TEMPLATE_HOMES)
    return next((template for template in homes if isinstance(template, str)), None)


def agree_with_tokenizer(folder: Path) -> None:
    """A file that agrees already keeps its bytes."""
    if (roles := _agreeing_roles(folder)) is not None:
        _update(folder / _ROLES_FILE, roles)
    if added := read_settings(folder / _ADDED_FILE):
        tokens = (read_settings(folder / "tokenizer.json") or {}).get("added_tokens", [])
        ids = {token["content"]: token["id"] for token in tokens}
        _update(folder / _ADDED_FILE, {token: ids[token] for token in added if token in ids})
    if (folder / "additional_chat_templates").is_dir():  # `AutoProcessor` refuses a folder that has both.
        (folder / "chat_template.json").unlink(missing_ok=True)


def agree_on_template(folder: Path) -> None:
    """For a run that was trained with the template in the Jinja file."""
    template = (folder / TEMPLATE_FILE).read_text(encoding="utf-8")
    for name in _TEMPLATE_HOMES:
        if (settings := read_settings(folder / name)) and settings.get("chat_template") is not None:
            _update(folder / name, settings | {"chat_template": template})


def check_agreement(folder: Path, found: Findings) -> None:
    """For a model that was trained on chats."""
    advice = "Restore it from a copy, or use another checkpoint."
    if _agreeing_roles(folder) != read_settings(folder / _ROLES_FILE):
        found.fault(f"{_ROLES_FILE} names other tokens than training used, and a loader prefers it. {advice}")
    jinja = folder / TEMPLATE_FILE
    if jinja.exists() and processor_template(folder) not in (None, jinja.read_text(encoding="utf-8")):
        found.fault(f"The processor has another chat template than {TEMPLATE_FILE}, which training used. {advice}")


def _agreeing_roles(folder: Path) -> Settings | None:
    if (roles := read_settings(folder / _ROLES_FILE)) is None:
        return None
    ours = read_settings(folder / "tokenizer_config.json") or {}
    return {
        role: token if not role.endswith("_token") or _text(token) == _text(ours.get(role)) else ours[role]
        for role, token in roles.items()
        if not role.endswith("_token") or ours.get(role) is not None
    }


def _text(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _update(file: Path, settings: Settings) -> None:
    if settings != read_settings(file):  # Replaced, since the file may be a hard link to the cache's.
        replace_file(file, (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode(), False)
