"""Tiny random models, a small tokenizer and made-up data. Nothing here needs a network."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

WORDS = "the a red small old river stone bird lamp sings falls waits near under over quietly today and but".split()  # noqa: SIM905

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 256}
ARCHITECTURES = {
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "llama-dropout": ("llama", _LLAMA | {"attention_dropout": 0.2}),
    "qwen2": ("qwen2", _LLAMA | {"vocab_size": 384}),  # Its tokenizer class adds a token.
    "mistral": ("mistral", _LLAMA | {"sliding_window": 9}),
    "phi3": ("phi3", _LLAMA),
    "gemma2": (
        "gemma2",
        _LLAMA | {"head_dim": 8, "sliding_window": 9, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 0.7},
    ),
    "granite": ("granite", _LLAMA | {"logits_scaling": 4.0}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 3}),
    "gpt2": ("gpt2", _SMALL | {"n_positions": 256, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "gpt_neox": ("gpt_neox", _SMALL | {"intermediate_size": 48, "max_position_embeddings": 256}),
    "bloom": ("bloom", _SMALL),
}
_BERT = _SMALL | {"intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODERS = {
    "bert": ("bert", _BERT),
    "distilbert": (
        "distilbert",
        _SMALL | {"hidden_dim": 48, "dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0},
    ),
}
_EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
# Three layers have more than the twenty targets at which peft begins to shorten their names.
OTHERS = {
    "qwen2_moe": ("qwen2_moe", ARCHITECTURES["qwen2"][1] | _EXPERTS | {"num_hidden_layers": 3}),
    "cohere": ("cohere", _LLAMA),
    "falcon": ("falcon", _SMALL),
    "phimoe": ("phimoe", _LLAMA),
    "qwen3": ("qwen3", ARCHITECTURES["qwen2"][1] | {"head_dim": 8}),
}


SEQ2SEQ = {
    "t5": (
        "t5",
        {
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 2,
            "num_heads": 4,
            "dropout_rate": 0.0,
            "decoder_start_token_id": 0,
        },
    ),
    "bart": (
        "bart",
        {"d_model": 32, "dropout": 0.0, "decoder_start_token_id": 1, "forced_eos_token_id": None, "pad_token_id": 2}
        | {
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
        },
    ),
}


def sentence(rng, least=2, most=14):
    return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))


def make_tokenizer(template=CHATML):
    """It adds a BOS of its own, and pads with its EOS: both are traps."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<s>", "</s>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    rng = random.Random(0)
    tokenizer.train_from_iterator([sentence(rng) + "\nuser\nassistant" for _ in range(200)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def make_model(folder, architecture="llama", template=CHATML, **changes):
    kind, settings = (ARCHITECTURES | ENCODERS | SEQ2SEQ | OTHERS)[architecture]
    tokenizer = make_tokenizer(template)
    if architecture in ENCODERS:
        tokenizer.mask_token = "<|start|>"
        frame = processors.TemplateProcessing(single="<s> $A <|end|>", special_tokens=[("<s>", 0), ("<|end|>", 3)])
        tokenizer.backend_tokenizer.post_processor = frame
    if architecture in SEQ2SEQ:
        tokenizer.pad_token = "<|start|>"
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", 1)]
        )
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(kind, **ids | settings | {"initializer_range": 0.15} | changes)
    torch.manual_seed(0)
    kinds = dict.fromkeys(ENCODERS, AutoModelForMaskedLM) | dict.fromkeys(SEQ2SEQ, AutoModelForSeq2SeqLM)
    kinds.get(architecture, AutoModelForCausalLM).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def chats(count, seed=0):
    """Of very uneven length, a third of them with two replies."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        turns = ["user", "assistant"] * (2 if number % 3 == 0 else 1)
        rows.append({"messages": [{"role": role, "content": sentence(rng)} for role in turns]})
    return rows


def labelled(count, seed=0):
    """The first word decides the label."""
    rng, labels = random.Random(seed), {"red": "warm", "river": "wet, cold", "stone": "<hard>"}
    return [
        {"text": f"{word} {sentence(rng, 1, 9)}", "label": labels[word]} for word in rng.choices(list(labels), k=count)
    ]


def pairs(count, seed=0):
    """They serve as preference pairs, as thumbs on the completion, and as sources with targets."""
    rng = random.Random(seed)
    rows = [{"prompt": sentence(rng), "chosen": sentence(rng), "rejected": sentence(rng)} for _ in range(count)]
    return [row | {"completion": row["chosen"], "label": number % 3 > 0} for number, row in enumerate(rows)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def claim_another_layer(folder):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 3}))
