"""Making a folder's tokenizer and model config stop on the token that was trained to end a reply.

`generate` reads only the generation config, but servers and converters read one of the other two.
"""

import json
from pathlib import Path

from trainwright.backend.checkpoints.verify.model_files import CONFIG_FILE, Settings, read_settings
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.checkpoints.verify.vocabulary import Vocabulary

_TOKENIZER_FILE = "tokenizer_config.json"


def stop_tokenizer_on(folder: Path, token: str) -> None:
    settings = read_settings(folder / _TOKENIZER_FILE) or {}
    if (former := settings.get("eos_token")) == token:
        return
    _write(folder / _TOKENIZER_FILE, settings | {"eos_token": token})
    template = folder / "chat_template.jinja"
    if isinstance(former, str) and template.exists() and "eos_token" in (text := template.read_text("utf-8")):
        # The template must go on writing the text that was trained on.
        template.write_text(f"{{% set eos_token = {json.dumps(former)} %}}\n{text}", encoding="utf-8")


def stop_config_on(folder: Path, token: int) -> None:
    if (config := read_settings(folder / CONFIG_FILE)) is not None:
        for section in _text_sections(config):
            if token not in _stops(section):
                section["eos_token_id"] = token
        _write(folder / CONFIG_FILE, config)


def check_all_stop(token: int, vocabulary: Vocabulary | None, folder: Path, found: Findings) -> None:
    config = read_settings(folder / CONFIG_FILE)
    stops = {
        CONFIG_FILE: config is None or all(token in _stops(section) for section in _text_sections(config)),
        _TOKENIZER_FILE: vocabulary is None or vocabulary.ids.get(vocabulary.roles.get("eos_token", "")) == token,
    }
    for file in (file for file, agrees in stops.items() if not agrees):
        found.fault(
            f"{file} does not stop on token {token}, which ends a reply, so a server that goes by it would run on. "
            "Restore it from a copy, or use another checkpoint."
        )


def _text_sections(config: Settings) -> list[Settings]:
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return [config]
    return [inner, config] if config.get("eos_token_id") is not None else [inner]


def _stops(section: Settings) -> list[object]:
    stops = section.get("eos_token_id")
    return stops if isinstance(stops, list) else [stops]


def _write(file: Path, settings: Settings) -> None:
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
