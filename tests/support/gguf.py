"""Tiny models that llama.cpp's converter takes. It refuses a byte-level tokenizer that it does not know."""

import io
import os
import random
import runpy
import sys
from unittest.mock import patch

import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer

from support import tiny
from support.forking import forking_workers
from trainwright.backend.checkpoints.gguf import programs

# It writes tools, calls and a BOS, and ends a reply on a token that is not the tokenizer's EOS.
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|start|>tools\n"
    "{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|stop|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>{% endfor %}"
    "<|stop|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
REPLY = "the old lamp sings today"
# K-quants take rows of 256 values.
_SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPE |= {"num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 1024, "initializer_range": 0.06}


def make_tokenizer(folder, template=TEMPLATE):
    rng, model = random.Random(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{tiny.sentence(rng)} user assistant" for _ in range(200)),
        model_writer=model,
        model_type="bpe",
        vocab_size=350,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True, pad_token="</s>")
    tokenizer.add_tokens(["<|start|>", "<|stop|>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def make_model(folder, kind="llama", template=TEMPLATE, **changes):
    ids = {"vocab_size": len(make_tokenizer(folder, template)), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **ids | _SHAPE | changes)).save_pretrained(folder)
    return folder


def chats(count=24):
    """Every reply is `REPLY`, which a few steps teach."""
    rng = random.Random(0)
    return [
        {"messages": [{"role": "user", "content": tiny.sentence(rng)}, {"role": "assistant", "content": REPLY}]}
        for _ in range(count)
    ]


def settings(folder, **changes):
    """Of a LoRA run that learns to give `REPLY` and stop, with its model and data in `folder`."""
    model = folder / "base" if (folder / "base").exists() else make_model(folder / "base")
    data = tiny.write_jsonl(folder / "chats.jsonl", chats())
    run = {"task": "sft", "model.name": str(model), "data.train": str(data), "data.eval_fraction": 0.2}
    return run | {"lora.rank": 8, "train.steps": 12, "train.batch_size": 4, "train.learning_rate": 3e-3} | changes


def converting_by_fork(monkeypatch):
    """The real converter in a process of its own, without the seconds that importing torch takes each time."""
    convert = programs.convert

    def as_script(_python, command):
        torch.set_num_threads(1)  # The parent's threads are gone.
        sys.argv, sys.stderr = [*command[1:]], os.fdopen(2, "w", closefd=False)
        runpy.run_path(command[1], run_name="__main__")

    def by_fork(*arguments, **options):
        with forking_workers(), patch.object(os, "execv", as_script):
            convert(*arguments, **options)

    monkeypatch.setattr(programs, "convert", by_fork)
