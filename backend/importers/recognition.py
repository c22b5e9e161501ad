"""Which tool a file belongs to, judged by its keys alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.importers.draft import Entry, read_entries
from trainwright.backend.importers.leftovers import harmless_reason

Kind = Literal["LLaMA-Factory", "Axolotl", "TRL", "DeepSpeed", "accelerate", "data set list"]

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml")
"""No data has these. JSON may be either."""
TRAINERS: tuple[Kind, ...] = ("LLaMA-Factory", "Axolotl", "TRL")
_LLAMAFACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "dataset", "lora_target", "lora_rank"}
_LLAMAFACTORY_V1 = {"model_class", "peft_config", "dist_config", "kernel_config", "sample_backend", "cutoff_len"}
_TRL = {"model_name_or_path", "dataset_name", "dataset_mixer", "dataset_mixture"}
_DEEPSPEED = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_ADDRESSES = ("file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")
_TRL_DATA = {"dataset_name", "dataset_mixer", "dataset_mixture", "datasets"}
# Any one of these keys is used by other tools too. A file with one of each set is beyond doubt.
_PROOF: dict[str, tuple[set[str], ...]] = {
    "LLaMA-Factory": ({"model_name_or_path"}, {"stage", "finetuning_type", "template"}),
    "Axolotl": ({"base_model"}, {"datasets", "pretraining_dataset"}),
    "TRL": ({"model_name_or_path"}, _TRL_DATA),
    "DeepSpeed": ({"zero_optimization", "train_micro_batch_size_per_gpu"},),
    "accelerate": ({"compute_environment"},),
}


def _refuse_other_tools(root: Entry) -> None:
    keys = set(root.value)
    if "model_name_or_path" in keys:
        return
    if {"base_model", "params"} <= keys and keys & {"project_name", "backend"}:
        raise _foreign(root, "is a config of AutoTrain, which cannot be imported")
    if any(child["_component_"].given for child in root.children()):
        raise _foreign(root, "is a config of torchtune, which cannot be imported")
    if isinstance(root["model"].value, str) and "train_dataset" in keys and keys & _LLAMAFACTORY_V1:
        raise _foreign(root, "is in the format of LLaMA-Factory's v1 trainer, and only its earlier format is imported")


def _foreign(root: Entry, cause: str) -> InputError:
    return refusal(str(root.file), f"{cause}. Start from a Trainwright preset, and copy the settings over.")


def refuse_if_mistaken(tool: str, root: Entry) -> None:
    """After its keys are carried. A file that was recognised by one key must not be mostly unknown to that tool."""
    if all(keys & set(root.value) for keys in _PROOF[tool]):
        return
    given = [leaf for leaf in root.walk() if leaf.given and not leaf.children()]
    unknown = [leaf.name for leaf in given if not (leaf.used or leaf.reason or harmless_reason(leaf))]
    if 2 * len(unknown) > len(given):
        raise _foreign(
            root,
            f"seems to be another tool's config. It shares a key with {tool}'s, but {len(unknown):,} of its "
            f"{len(given):,} settings are not known as {tool}'s, such as {', '.join(unknown[:3]):.120}",
        )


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


def _is_ours(root: Entry) -> bool:
    ours = sum(str(key).partition(".")[0] in RunConfig.model_fields for key in root.value)
    return (root["model"]["name"].given or root["model.name"].given) and 2 * ours > len(root.value)


def config_kind(path: Path) -> Kind | Literal["Trainwright"] | None:
    """None for a file that is no config that is known, such as JSON data that shares a key with one."""
    try:
        root = read_entries(path)
    except InputError:
        return None
    kind: Kind | Literal["Trainwright"] | None = recognise(root) or ("Trainwright" if _is_ours(root) else None)
    if path.suffix.lower() in CONFIG_SUFFIXES:
        return kind
    if kind == "data set list":  # Rows that name their images have a `file_name` too.
        known = {*_ADDRESSES, "formatting", "ranking", "subset", "split", "folder", "num_samples", "columns", "tags"}
        entries = [set(each) for each in root.value.values() if isinstance(each, dict)]
        return kind if path.name == "dataset_info.json" or all(each <= known for each in entries) else None
    lists = [each for each in root.children() if isinstance(each.value, list) and each.children()]
    has_rows = any("dataset" not in each.name and each.name != "data.train" for each in lists)
    names_a_model = isinstance(root.first("model_name_or_path", "base_model").value, str)
    return None if has_rows or (kind in TRAINERS and not names_a_model) else kind


def read_files(paths: Sequence[Path]) -> dict[Kind, list[Entry]]:
    if not paths:
        raise refusal("import", "was given no file. Name a config of LLaMA-Factory, Axolotl or TRL.")
    files: dict[Kind, list[Entry]] = {kind: [] for kind in get_args(Kind)}
    for root in {root.file.resolve(): root for root in map(read_entries, paths)}.values():
        _refuse_other_tools(root)
        if kind := recognise(root):
            files[kind].append(root)
        elif _is_ours(root):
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
    recipes = [root for kind in TRAINERS for root in files[kind]]
    if len(recipes) > 1:
        raise refusal(
            str(recipes[1].file),
            f"is a second training config, beside {recipes[0].file.name}, and a blend of the two would be neither. "
            "Import them one at a time.",
        )
    return files
