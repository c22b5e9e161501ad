"""Which engines serve each form of a model: a whole one, an adapter, or GGUF files."""

from pathlib import Path

from trainwright.backend.checkpoints.base.adapter import AdapterTensors
from trainwright.backend.checkpoints.base.location import base_at_hand
from trainwright.backend.checkpoints.gguf.report import GGUF, GgufReport
from trainwright.backend.checkpoints.outputs import Recorded, read_recorded
from trainwright.backend.checkpoints.serving import engines
from trainwright.backend.checkpoints.serving.adapters import rank_of, vllm_obstacle
from trainwright.backend.checkpoints.serving.engines import Served
from trainwright.backend.checkpoints.serving.entries import NeededExport, Serving, ServingEntry, withheld
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE, ADAPTER_FILE, read_settings
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.errors import refusal
from trainwright.backend.store.model_description import ModelSource

_HERE = Path()
_MERGED = NeededExport(format="hf", merge=True)
_UNMERGED = "Needs the adapter merged into its base."


def serving_gguf(report: GgufReport, folder: Path | None = None, program: Path | None = None) -> Serving:
    """Without `folder`, the lines are a card's, to be run beside the files. `program` is an installed llama-server."""
    if not report.kept:
        return Serving(obstacle="This export has none of its GGUF files left.")
    file = report.kept[0]
    name = Path(str(file.file)).stem.removesuffix(f"-{file.quantize.upper()}")
    model = Served(folder or _HERE, name, report.is_chat)
    other_form = "Needs a Hugging Face folder, with any adapter merged."
    return Serving(
        entries=[
            engines.llama_server(model, report, file, program),
            engines.ollama(model, report, file),
            withheld("vllm", other_form, _MERGED),
            withheld("transformers", other_form, _MERGED),
        ]
    )


def serving_folder(folder: Path, name: str, *, for_card: bool = False, merged: bool = False) -> Serving:
    """Of a checkpoint's model folder, or an export of one. A card's lines have no path of this machine.

    With `merged`, they are for the model that merging the folder's adapter gives.
    """
    recorded = read_recorded(folder)
    task = TASKS[recorded.task]
    if not task.generates:
        return Serving(obstacle="This model generates no text, so it has no chat or completions endpoint.")
    if task.head != "causal_lm":
        return Serving(obstacle="This is an encoder-decoder model, and these endpoints are for causal language models.")
    model = Served(_HERE if for_card else folder, name, task.chats, recorded.own_code)
    entries = [withheld(each, "Needs a GGUF file.", NeededExport(format=GGUF)) for each in ("llama-server", "ollama")]
    if is_adapter := (folder / ADAPTER_CONFIG_FILE).exists() and not merged:
        entries.append(withheld("vllm", _UNMERGED, _MERGED))
        entries.append(_as_adapter(folder, model, recorded, for_card))
    else:
        entries.append(engines.vllm(model))
    if recorded.own_code:
        entries.append(withheld("transformers", "Loads only transformers' classes, and this model has its own code."))
    elif is_adapter:
        entries.append(withheld("transformers", _UNMERGED, _MERGED))
    else:
        entries.append(engines.transformers_serve(model, recorded.loading.has_processor))
    return Serving(entries=entries)


def _as_adapter(folder: Path, model: Served, recorded: Recorded, for_card: bool) -> ServingEntry:
    try:
        settings, tensors = read_settings(folder / ADAPTER_CONFIG_FILE), AdapterTensors.of(folder)
    except (OSError, ValueError):
        settings = None
    if settings is None:
        raise refusal(str(folder), f"has a damaged {ADAPTER_CONFIG_FILE} or {ADAPTER_FILE}. Restore it from a copy.")
    if obstacle := vllm_obstacle(folder, recorded, settings, tensors):
        return withheld("vllm-adapter", obstacle, _MERGED)
    base = recorded.base
    if base and Path(base.name).is_absolute():
        found = None if for_card else base_at_hand(base, folder)
        base = ModelSource(name=str(found), revision=None) if found else None
    return engines.vllm_adapter(model, base, rank_of(tensors))
