"""Why a key that nothing carried was left behind."""

import re
from typing import Any

from trainwright.backend.importers.draft import Draft, Entry

UNKNOWN = "has no counterpart here. Check whether your run depends on it."
LIGER = "is left to compute.kernels: auto takes Liger's where they are faster, liger always, and native never."

Changes = tuple[tuple[str, tuple[Any, ...], str], ...]
"""Keys that change what is learned: their names, the values that mean what we do anyway, and what happens instead."""

_CHANGES: Changes = (
    ("train_on_prompt|train_on_inputs", (False,), "the loss mask covers only replies, never prompts"),
    ("mask_history", (False,), "every reply of a chat is trained on, not just the last"),
    ("max_samples|shards", (), "every row is used. Give a source max_rows or a weight to use fewer"),
    ("data_seed", (), "the order of rows follows seed, and data.split_seed picks only the validation rows"),
    ("mix_strategy", ("concat",), "data sets are joined, and each row is seen once an epoch"),
    ("interleave_probs", (), "data sets are joined, and each row is seen once an epoch"),
    ("pissa_init|loraplus_lr_ratio|relora(_steps)?", (False,), "adapters are plain LoRA"),
    ("peft_layers_to_transform", (), "every block gets adapters"),
    ("use_(galore|apollo|badam|muon|adam_mini)", (False,), "the optimizer is the one in train.optimizer"),
    ("unfrozen_parameters|use_llama_pro", (False,), "without a lora section, it is full fine-tuning"),
    ("adapter_name_or_path|lora_model_dir", (), "training starts without that adapter. Merge it into the model first"),
    ("resume_from_checkpoint", (False,), "training starts at step 1. Set model.name to that folder for its weights"),
    ("ref_model|ref_model_name_or_path", (), "the reference is the model as it starts"),
    ("neftune_noise_alpha", (0,), "no noise is added to embeddings"),
    ("(dpo_)?label_smoothing(_factor)?", (0,), "labels are not smoothed"),
    ("pref_ftx|rpo_alpha", (0,), "no supervised term is added to the preference loss"),
    ("(kto_)?(un)?desirable_weight|kto_(chosen|rejected)_weight", (1,), "both kinds of row weigh the same"),
    ("max_(prompt|completion)_(length|len)", (), "the only limit is data.max_length, on the whole row"),
    ("adam_epsilon", (1e-8,), "AdamW's epsilon is 1e-8"),
    ("lr_scheduler_kwargs|cosine_min_lr_ratio", (0,), "cosine and linear schedules fall to zero"),
    (
        "special_tokens|tokens|(add|new)_(special_)?tokens|eos_token|eot_tokens|tokenizer_config"
        "|tokenizer_name(_or_path)?",
        (),
        "the model's tokenizer is used as it is. Save a changed one into a model folder",
    ),
    ("default_system(_message)?", (), "no system prompt is added. Put it in the rows"),
    ("video_(max_pixels|min_pixels|fps|maxlen)|audio_sampling_rate", (), "video and audio are not supported"),
    ("image_resize_algorithm", ("bicubic",), "large images are scaled down with the bicubic filter"),
    ("do_train", (True,), "an imported config always trains"),
)

# Keys whose loss leaves the recipe as it was. Each pattern must match the start of a dotted key.
_HARMLESS = {
    r"(.*\.)?trust_remote_code$": (
        "is never inherited. If the model needs its own code, read that code, then set model.trust_remote_code."
    ),
    r"push_(dataset_)?to_hub|hub_|hf_(hub_token|use_auth)": "is never inherited: nothing is uploaded.",
    r"report_to|(use_)?(wandb|swanlab|mlflow|comet|tensorboard|trackio)|logging_|log_level|plot_loss|disable_tqdm"
    r"|steps_per_print|wall_clock_breakdown|(trl\.)?(log_(completions|unique_prompts|multimodal)|num_completions_to)": (
        "concerns logging. Every step is recorded in the run folder."
    ),
    r"(overwrite_)?output_dir|save_(only_model|safetensors|first_step)": "concerns output. Each run has a folder.",
    r"preprocessing_|dataloader_|dataset_(num_proc|processes|prepared_path)|overwrite_cache|remove_unused_columns"
    r"|skip_prepare_dataset|streaming|pad_to_|group_by_length": "concerns data loading, which needs no settings here.",
    r"per_device_eval_batch_size|eval_(batch_size|accumulation_steps|sample_packing|packing)": (
        "sizes evaluation batches, which follow compute.micro_batch_tokens."
    ),
    r"(model|tokenizer|processor)_type$": "is read from the model's own files.",
    r"(torch_)?dtype$": "sets how weights are stored, which follows from compute.precision.",
    r"fp16\.(?!enabled)": "tunes the fp16 loss scale, which adjusts itself.",
    r"(deepspeed\.)?zero_|deepspeed_config\.|fsdp_": "tunes sharding, which follows from compute.strategy.",
    r"lora_(mlp|qkv|o)_kernel": "is left to compute.kernels, which fuses LoRA's layers unless it is none.",
    r"tiled_mlp_": "tunes the tiles, whose size follows from the model's width.",
    r"tf32|gradient_checkpointing_kwargs|use_unsloth": "tunes speed or memory, not the recipe.",
    r"compute_environment|debug$|machine_rank|main_(process|training)|rdzv_|same_network|tpu_|downcast_bf16|ddp_"
    r"|enable_cpu_affinity|local_rank": "concerns starting processes, which Trainwright does itself.",
}


def note_changes(section: Entry, draft: Draft, changes: Changes = _CHANGES) -> None:
    for entry in section.children():
        for names, neutral, instead in changes:
            if re.fullmatch(names, entry.path[-1]) and not (entry.used or entry.reason):
                draft.lose_unless(entry.value in neutral, entry, f"has no counterpart: {instead}.")


def other_plugins(plugins: Entry) -> list[str]:
    """Axolotl's, other than Liger's."""
    names = map(str, plugins.value if isinstance(plugins.value, list) else [plugins.value])
    return [name for name in names if not name.endswith(".LigerPlugin")]


def harmless_reason(leaf: Entry) -> str | None:
    if not leaf.given:
        return "is empty."
    if re.match(r"(trl\.)?(use_|enable_)?liger", leaf.name):
        return LIGER
    if leaf.name == "plugins" and not other_plugins(leaf):
        return LIGER
    reason = next((reason for start, reason in _HARMLESS.items() if re.match(start, leaf.name)), None)
    return reason or ("is auto, so it sets nothing." if leaf.word() == "auto" else None)
