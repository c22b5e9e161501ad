"""The memory estimate against the peak of a dry run: on the cases that it was fitted to, and on others.

The argument is a JSONL file with `instruction`, `input` and `output`, from which each task's rows are made. More
arguments pick a set (`fitted` or `held-out`) or cases by words of their titles, or set a key for all, as in
`compute.kernels=none`. On a GPU the peak is what torch reserved, so CUDA's context is left out.

Change the estimate only by what the fitted set shows. If a held-out case shows a mistake, move it to the fitted set,
and write a new one down here before measuring it.
"""

import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from trainwright.backend import Workspace

SMOL, SMOL_360 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
DISTILGPT2, GPT2 = "distilbert/distilgpt2", "openai-community/gpt2"
FP32, BF16, LORA = "compute.precision=fp32", "compute.precision=bf16", "lora.rank=16"
CHECKPOINTING, ONE_ROW, FOUR_ROWS = "compute.activation_checkpointing=true", "train.batch_size=1", "train.batch_size=4"
LONG_ROW = ("data.max_length=2048", ONE_ROW, CHECKPOINTING)
HALF_OF_32 = "compute.checkpointed_blocks=16"

# Mixtures of experts with random weights, of 110M to 190M parameters, with SmolLM2's tokenizer.
SHAPE = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 4}
MIXTURES = {
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 256, "head_dim": 64},
    "qwen2_moe": {
        "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384,
        "shared_expert_intermediate_size": 1536,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 1536},
    "olmoe": {"num_experts": 24, "num_experts_per_tok": 6, "intermediate_size": 320, "num_hidden_layers": 10},
    "granitemoe": {"num_local_experts": 12, "num_experts_per_tok": 4, "intermediate_size": 448},
    "glm4_moe": {
        "n_routed_experts": 16, "num_experts_per_tok": 6, "moe_intermediate_size": 320, "n_shared_experts": 2,
        "first_k_dense_replace": 1, "intermediate_size": 2048, "hidden_size": 640, "head_dim": 64,
        "num_hidden_layers": 10,
    },
}  # fmt: skip

FITTED = {
    "SmolLM2-135M, LoRA, bf16": ("sft", SMOL, BF16, LORA, FOUR_ROWS),
    "SmolLM2-135M, LoRA, fp32": ("sft", SMOL, FP32, LORA),
    "SmolLM2-135M, full fine-tuning, bf16": ("sft", SMOL, BF16, FOUR_ROWS),
    "SmolLM2-135M, full fine-tuning, fp32": ("sft", SMOL, FP32),
    "SmolLM2-135M, LoRA, long row, checkpointing, bf16": ("pretrain", SMOL, BF16, LORA, *LONG_ROW),
    "SmolLM2-360M, LoRA, long row, checkpointing, bf16": ("pretrain", SMOL_360, BF16, LORA, *LONG_ROW),
    "SmolLM2-135M, 4-bit QLoRA, dropout, bf16": ("sft", SMOL, BF16, LORA, "model.quantize=4bit", "lora.dropout=0.1"),
    "SmolLM2-135M, DoRA, 15 blocks checkpointed, bf16": (
        "sft", SMOL, BF16, LORA, FOUR_ROWS, "lora.dora=true", "compute.checkpointed_blocks=15",
    ),
    "Qwen3 MoE, LoRA, bf16": ("sft", "qwen3_moe", BF16, LORA, FOUR_ROWS),
    "Qwen3 MoE, full fine-tuning, fp32": ("sft", "qwen3_moe", FP32),
    "Qwen2 MoE, LoRA with experts, bf16": ("sft", "qwen2_moe", BF16, LORA, FOUR_ROWS, "lora.experts=true"),
    "Mixtral, full fine-tuning, bf16": ("sft", "mixtral", BF16, FOUR_ROWS),
    "DistilGPT2, full fine-tuning, fp32": ("pretrain", DISTILGPT2, FP32),
    "DistilBERT, classify, bf16": ("classify", "distilbert/distilbert-base-uncased", BF16, FOUR_ROWS),
    "BERT, mlm, 8-bit optimizer, fp32": ("mlm", "google-bert/bert-base-cased", FP32, "train.optimizer=adamw_8bit"),
    "Flan-T5 small, seq2seq, fp32": ("seq2seq", "google/flan-t5-small", FP32),
    "SmolLM2-135M, DPO with LoRA, fp32": ("dpo", SMOL, FP32, LORA, ONE_ROW),
    "DistilGPT2, full fine-tuning, FSDP on two, fp32": (
        "pretrain", DISTILGPT2, FP32, "compute.processes=2", "compute.strategy=fsdp",
    ),
}  # fmt: skip
HELD_OUT = {
    "SmolLM2-360M, long row, half checkpointed, bf16": ("pretrain", SMOL_360, BF16, LORA, *LONG_ROW, HALF_OF_32),
    "SmolLM2-360M, DoRA, dropout, fp32": ("sft", SMOL_360, FP32, LORA, ONE_ROW, "lora.dora=true", "lora.dropout=0.05"),
    "SmolLM2-360M, ORPO with LoRA, bf16": ("orpo", SMOL_360, BF16, LORA),
    "GPT-2, LoRA, bf16": ("pretrain", GPT2, BF16, LORA),
    "RoBERTa, classify, full fine-tuning, fp32": ("classify", "FacebookAI/roberta-base", FP32),
    "OLMoE, LoRA, fp32": ("sft", "olmoe", FP32, LORA, FOUR_ROWS),
    "Granite MoE, full fine-tuning, bf16": ("sft", "granitemoe", BF16, FOUR_ROWS),
    "GLM-4 MoE, LoRA with experts, bf16": ("sft", "glm4_moe", BF16, LORA, FOUR_ROWS, "lora.experts=true"),
}
# With no validation, whose large batch of answers the estimate counts and a dry run leaves out.
GRPO = "grpo.rewards=length", "grpo.target_length=8", "grpo.max_new_tokens=96", "data.eval_fraction=0"
TEACHER = f"distill.teacher={SMOL_360}"
FEEDBACK = {
    "SmolLM2-135M, GRPO with LoRA, bf16": ("grpo", SMOL, BF16, LORA, *GRPO, FOUR_ROWS),
    "SmolLM2-135M, GRPO with KL, full, fp32": ("grpo", SMOL, FP32, *GRPO, "grpo.beta=0.04", "grpo.generations=4"),
    "SmolLM2-135M from 360M, full, bf16": ("distill", SMOL, BF16, TEACHER),
    "SmolLM2-135M from 360M, on-policy LoRA, fp32": (
        "distill", SMOL, FP32, LORA, TEACHER, FOUR_ROWS, "distill.on_policy=true", "distill.max_new_tokens=96",
    ),
}  # fmt: skip
SETS = {"fitted": FITTED, "held-out": HELD_OUT, "feedback": FEEDBACK}


def rows_for(task, rows):
    for number, row in enumerate(rows):
        prompt, reply = f"{row['instruction']} {row['input']}"[:500], row["output"]
        pair = {"prompt": prompt, "chosen": reply, "rejected": rows[number - 1]["output"]}
        yield {
            "sft": {"prompt": prompt, "completion": reply},
            "distill": {"prompt": prompt, "completion": reply},
            "grpo": {"prompt": prompt},
            "dpo": pair,
            "orpo": pair,
            "classify": {"text": f"{prompt} {reply}", "label": "long" if len(reply) > 300 else "short"},
            "seq2seq": {"source": reply, "target": row["instruction"][:200]},
        }.get(task, {"text": f"{prompt} {reply}"})


def build_mixture(family, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **ids, **SHAPE | MIXTURES[family])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def config_of(case, source, folder):
    """With the case's data and model made in the folder."""
    task, model, *overrides = case
    if LONG_ROW[0] in overrides:  # Forty replies in each.
        replies = [row["output"] for row in source]
        source = [source[at] | {"output": " ".join(replies[at : at + 40])} for at in range(0, len(source), 40)]
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows_for(task, source)))
    if model in MIXTURES and not (model := folder / model).exists():
        # Not in this process: those that it starts would inherit its peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(build_mixture, model.name, model).result()
    config = {"task": task, "model.name": model, "data": {"train": data, "max_length": 256}, "train.batch_size": 2}
    return config | {"eval.samples": 0, "checkpoint.reload_check": False}, overrides


def error_of(title, report):
    if not report.ok:
        sys.exit("\n".join(map(str, report.errors)))
    parts, measured = report.estimate.parts, report.rehearsal.peak_bytes
    estimate = report.estimate.peak_bytes - parts["runtime"] * (report.compute.device == "cuda")
    error, shares = estimate / measured - 1, " ".join(f"{part} {count >> 20}" for part, count in parts.items())
    print(f"{title:52}{estimate >> 20:6} MiB estimated{measured >> 20:6} measured{error:+7.1%}  {shares}", flush=True)
    return error


if __name__ == "__main__":
    source, errors = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()], []
    settings, words = ([each for each in sys.argv[2:] if ("=" in each) == is_key] for is_key in (True, False))
    with tempfile.TemporaryDirectory() as name:
        workspace = Workspace(Path(name) / "runs")
        for group, cases in SETS.items():
            if titles := [title for title in cases if any(word in f"{group} {title}" for word in words or [""])]:
                print(f"The {group} set")
            for title in titles:
                config, overrides = config_of(cases[title], source, Path(name))
                errors.append(error_of(title, workspace.check(config, overrides + settings, rehearse=True)))
    if not errors:
        sys.exit(f"No case has {' or '.join(words)} in its title.")
    sys.exit(None if min(errors) >= -0.05 and max(errors) <= 0.15 else "Some are outside -5% to +15%.")
