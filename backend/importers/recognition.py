"""Which tool a file belongs to, judged by its keys alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from trainwright.backend.errors import refusal
from trainwright.backend.importers.draft import Entry, read_entries

Kind = Literal["LLaMA-Factory", "Axolotl", "TRL", "DeepSpeed", "accelerate", "data set list"]

_TRAINERS: tuple[Kind, ...] = ("LLaMA-Factory", "Axolotl", "TRL")
_LLAMAFACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "dataset", "lora_target", "lora_rank"}
_TRL = {"model_name_or_path", "dataset_name", "dataset_mixer", "dataset_mixture"}
_DEEPSPEED = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_ADDRESSES = ("file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")


def recognise(root: Entry) -> Kind | None:
    keys = set(root.value)
    if any(child.first(*_ADDRESSES).given for child in root.children()):
        return "data set list"
    if "base_model" in keys:
        return "Axolotl"
    if "finetuning_type" in keys or ("model_name_or_path" in keys and keys & _LLAMAFACTORY):
        return "LLaMA-Factory"
    if keys & _TRL:
        return "TRL"
    if keys & {"compute_environment", "distributed_type"}:
        return "accelerate"
    if keys & _DEEPSPEED or root["bf16"]["enabled"].given or root["fp16"]["enabled"].given:
        return "DeepSpeed"
    return None


def read_files(paths: Sequence[Path]) -> dict[Kind, list[Entry]]:
    if not paths:
        raise refusal("import", "was given no file. Name a config of LLaMA-Factory, Axolotl or TRL.")
    files: dict[Kind, list[Entry]] = {kind: [] for kind in get_args(Kind)}
    for root in {root.file.resolve(): root for root in map(read_entries, paths)}.values():
        if kind := recognise(root):
            files[kind].append(root)
        elif root["model"]["name"].given or root["model.name"].given:
            raise refusal(str(root.file), "is already a Trainwright config. Use it as it is.")
        else:
            raise refusal(
                str(root.file),
                "is not a config of LLaMA-Factory, Axolotl, TRL, accelerate or DeepSpeed: it has no "
                "model_name_or_path, base_model, distributed_type or zero_optimization. Give one of their files.",
            )
    if files["data set list"] and not files["LLaMA-Factory"]:
        raise refusal(
            str(files["data set list"][0].file),
            "is LLaMA-Factory's list of data sets, not a config. Import a training config that names some of them.",
        )
    recipes = [root for kind in _TRAINERS for root in files[kind]]
    if len(recipes) > 1:
        raise refusal(
            str(recipes[1].file),
            f"is a second training config, beside {recipes[0].file.name}, and a blend of the two would be neither. "
            "Import them one at a time.",
        )
    return files
