"""Each engine's command line. Every one listens on the loopback address alone, since none asks for a key."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.base.agreement import TEMPLATE_FILE
from trainwright.backend.checkpoints.gguf.report import GgufFile, GgufReport
from trainwright.backend.checkpoints.serving.entries import TITLES, Engine, ServingEntry, withheld
from trainwright.backend.store.model_description import ModelSource

VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that `--max-lora-rank` takes."""
_HOST = "127.0.0.1"
_PORTS: dict[Engine, int] = {
    "llama-server": 8080,
    "ollama": 11434,
    "vllm": 8000,
    "vllm-adapter": 8000,
    "transformers": 8000,
}
_BASE_VARIABLE = "BASE_MODEL"
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Served:
    """A model's folder, as the lines name it."""

    folder: Path
    """`.` in a model card."""
    name: str
    chats: bool
    trust_code: bool = False

    @property
    def alias(self) -> str:
        """Its name, in the letters that every engine takes."""
        return re.sub(r"[^a-z0-9]+", "-", self.name.lower())[:_LONGEST_NAME].strip("-") or "model"


def llama_server(model: Served, report: GgufReport, file: GgufFile, program: Path | None) -> ServingEntry:
    options = [_words(program or "llama-server", "--model", model.folder / str(file.file))]
    options += [_words("--mmproj", model.folder / report.projector)] if report.projector else []
    options.append(_words("--alias", model.alias, *["--jinja"] * model.chats, *_address("llama-server")))
    others = [each.quantize.upper() for each in report.kept if each is not file]
    note = f"For {' or '.join(others)}, change the end of the file's name." if others else ""
    return _entry("llama-server", model, _continued(options), model.alias, note, tested=not report.projector)


def ollama(model: Served, report: GgufReport, file: GgufFile) -> ServingEntry:
    if file.modelfile is None:
        return withheld("ollama", "This export has no Modelfile, without which Ollama may write other prompts.")
    command = _words("ollama", "create", model.alias, "--file", model.folder / file.modelfile)
    note = "Ollama must be running, as its app or as `ollama serve`. This replaces any model of that name."
    if others := [f"`{each.modelfile}`" for each in report.kept if each is not file and each.modelfile]:
        note += f" It loads {file.quantize.upper()}; for a smaller file, give {' or '.join(others)}."
    entry = _entry("ollama", model, command, model.alias, note, tested=not report.projector)
    return entry.model_copy(update={"warnings": report.ollama_warnings})


def vllm(model: Served) -> ServingEntry:
    options = [_words("vllm", "serve", model.folder), _words("--served-model-name", model.alias)]
    return _entry("vllm", model, _continued([*options, *_vllm_options(model)]), model.alias, "", tested=False)


def vllm_adapter(model: Served, base: ModelSource | None, rank: int) -> ServingEntry:
    """Without `base`, the line takes the base model's folder from a variable."""
    served = _words(base.name) if base else f'"${{{_BASE_VARIABLE}:?}}"'
    revision = f" {_words('--revision', base.revision)}" if base and base.revision else ""
    module = f"{model.alias}={model.folder}"
    if re.search("[,=]", str(model.folder)):  # vLLM splits the short form at these.
        module = json.dumps({"name": model.alias, "path": str(model.folder)}, ensure_ascii=False)
    options = [
        f"vllm serve {served}{revision}",
        _words("--served-model-name", f"{model.alias}-base"),
        _words("--enable-lora", "--max-lora-rank", min(each for each in VLLM_RANKS if each >= rank)),
        _words("--lora-modules", module),
        # Or it takes the base's, and with them the base's stop tokens.
        _words("--tokenizer", model.folder),
        _words("--generation-config", model.folder),
        *_vllm_options(model),
    ]
    note = f"Only a request for `{model.alias}` gets the adapter: any other gets the base model, or an error."
    note = note if base else f"First set `{_BASE_VARIABLE}` to the folder of the base model. {note}"
    return _entry("vllm-adapter", model, _continued(options), model.alias, note, tested=False)


def _vllm_options(model: Served) -> list[str]:
    """For some families, vLLM would choose a tokenizer and a chat template of its own."""
    return [
        *[_words("--chat-template", model.folder / TEMPLATE_FILE)] * model.chats,
        _words("--tokenizer-mode", "hf", *["--trust-remote-code"] * model.trust_code, *_address("vllm")),
    ]


def transformers_serve(model: Served, has_processor: bool) -> ServingEntry:
    command = _continued([_words("transformers", "serve", model.folder), _words(*_address("transformers"))])
    note = "It needs `transformers[serving]`."
    return _entry("transformers", model, command, str(model.folder), note, tested=not has_processor)


def _entry(engine: Engine, model: Served, command: str, name: str, note: str, tested: bool) -> ServingEntry:
    url = f"http://{_HOST}:{_PORTS[engine]}/v1"
    return ServingEntry(
        engine=engine,
        title=TITLES[engine],
        command=command,
        note=f"{note} {'It runs the code that comes with the model.' * model.trust_code}".strip(),
        tested=tested,
        base_url=url,
        model=name,
        client=_client(url, name, model.chats),
    )


def _client(url: str, name: str, chats: bool) -> str:
    if chats:
        given, route = 'messages = [{"role": "user", "content": "Hello!"}]', "chat.completions"
        arguments, answer = "messages=messages", "message.content"
    else:
        given, route = 'prompt = "Once upon a time"', "completions"
        arguments, answer = "prompt=prompt, max_tokens=64", "text"
    lines = [
        "from openai import OpenAI",
        "",
        f'client = OpenAI(base_url="{url}", api_key="none")',
        f"model = {json.dumps(name, ensure_ascii=False)}",
        given,
        f"reply = client.{route}.create(model=model, {arguments}, temperature=0)",
        f"print(reply.choices[0].{answer})",
    ]
    return "\n".join(lines)


def _address(engine: Engine) -> list[str]:
    return ["--host", _HOST, "--port", str(_PORTS[engine])]


def _words(*words: object) -> str:
    return shlex.join(map(str, words))


def _continued(parts: list[str]) -> str:
    """On one line, if that is short."""
    return whole if len(whole := " ".join(parts)) <= 100 else " \\\n  ".join(parts)
