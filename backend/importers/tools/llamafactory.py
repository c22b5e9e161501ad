"""LLaMA-Factory's training configs."""

from trainwright.backend.importers.draft import Draft
from trainwright.backend.importers.entries import Entry
from trainwright.backend.importers.settings import datasets, lora, model
from trainwright.backend.importers.settings.objective import carry_beta, lose_method
from trainwright.backend.importers.tools.dataset_info import named_datasets
from trainwright.backend.importers.tools.trainer import Dialect, carry_trainer

_STAGES = {"pt": "pretrain", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_PAIR_LOSSES = {"sigmoid": "dpo", "orpo": "orpo"}
_OPPOSITES = {"data.shuffle": "disable_shuffling", "compute.activation_checkpointing": "disable_gradient_checkpointing"}


def carry(root: Entry, draft: Draft, given_lists: list[Entry]) -> None:
    _task(root, draft)
    carry_beta(root["pref_beta"], draft)
    _model(root, draft)
    datasets.carry_datasets(*named_datasets(root, draft, given_lists), draft)
    datasets.carry_held_out_share(root["val_size"], draft)
    datasets.carry_max_length(root["cutoff_len"], 2048, draft)
    datasets.carry_packing(root["neat_packing" if root["neat_packing"].switch() else "packing"], draft)
    for key, name in _OPPOSITES.items():
        if (disabled := root[name].switch()) is not None:
            draft.set(key, not disabled, root[name])
    if root["pure_bf16"].switch():
        draft.set("compute.precision", "bf16", root["pure_bf16"])
        draft.note("pure_bf16", "trained weights keep an fp32 copy here, which needs more memory.")
    carry_trainer(root, draft, Dialect())
    _method(root, draft)


def _task(root: Entry, draft: Draft) -> None:
    stage, loss = root["stage"], root["pref_loss"]
    task = _STAGES.get(stage.word() if stage.given else "sft")
    if task is None:
        lose_method(stage, draft)
    elif task != "dpo" or not loss.given:
        draft.set("task", task, stage)
    elif loss.word() in _PAIR_LOSSES:
        draft.set("task", _PAIR_LOSSES[loss.word()], stage, loss)
    else:
        lose_method(loss, draft)
        stage.drop("names no task of ours with this pref_loss.")


def _model(root: Entry, draft: Draft) -> None:
    model.carry_model(root["model_name_or_path"], root["model_revision"], draft)
    model.carry_chat_template(root["template"], draft)
    model.carry_attention(root["flash_attn"], draft)
    draft.set("model.from_scratch", root["train_from_scratch"].switch(), root["train_from_scratch"])
    bits, method = root["quantization_bit"], root["quantization_method"]
    if bits.whole() in (4, 8):
        draft.set("model.quantize", f"{bits.whole()}bit", bits)
        if method.word() in ("bnb", "bitsandbytes"):
            method.use()
        else:
            draft.lose(method, "has no counterpart: model.quantize chooses only the number of bits.")
    elif bits.whole():
        draft.lose(bits, "has no counterpart, so the model is not quantised. Set model.quantize to 4bit or 8bit.")


def _method(root: Entry, draft: Draft) -> None:
    method = root["finetuning_type"]
    if method.word() == "lora" or not method.given:
        method.use()
        lora.carry_sizes(root, draft, "lora_rank", rank=8, alpha=None, dropout=0)
        if root["lora_target"].given:
            lora.carry_targets(root["lora_target"], draft)
        draft.default("lora.targets", "all-linear")
        lora.carry_whole_modules(root["additional_target"], draft)
        return
    lora.drop_unused(root, "is unused unless finetuning_type is lora.")
    if method.word() == "full":
        method.use()
    else:
        draft.lose(method, f"{method.shown} has no counterpart, so this is full fine-tuning. For LoRA, add `lora`.")
