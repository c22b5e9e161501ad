"""The independent answer: a plain, padded PyTorch loop over stock transformers and peft, with none of our code."""

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler


def labelled_chat(tokenizer, row):
    """Built piece by piece, for the tests' own template."""
    ids, labels = [tokenizer.bos_token_id], [-100]
    for message in row["messages"]:
        pieces = [(f"<|start|>{message['role']}\n", False), (message["content"] + "<|end|>", True), ("\n", False)]
        for text, is_content in pieces:
            piece = tokenizer.encode(text, add_special_tokens=False)
            ids += piece
            labels += piece if is_content and message["role"] == "assistant" else [-100] * len(piece)
    return ids, labels


def padded(examples):
    width = max(len(ids) for ids, _ in examples)
    return {
        "input_ids": torch.tensor([ids + [1] * (width - len(ids)) for ids, _ in examples]),
        "attention_mask": torch.tensor([[1] * len(ids) + [0] * (width - len(ids)) for ids, _ in examples]),
        "labels": torch.tensor([labels + [-100] * (width - len(labels)) for _, labels in examples]),
    }


def load_stock(model_dir):
    """As the README tells a user to."""
    if (model_dir / "adapter_config.json").exists():
        name = peft.PeftConfig.from_pretrained(model_dir).base_model_name_or_path
        base = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
        return peft.PeftModel.from_pretrained(base, model_dir).eval()
    model, report = AutoModelForCausalLM.from_pretrained(
        model_dir, output_loading_info=True, attn_implementation="eager"
    )
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    return model.eval()


def chat_loss(model, model_dir, rows):
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    with torch.no_grad():
        return model(**padded([labelled_chat(tokenizer, row) for row in rows])).loss.item()


def plain_loop(
    model_dir, rows, *, steps, batch_size, rate, lora=False, warmup=0, schedule="cosine", decay=0.0, label=labelled_chat
):
    """Each step's loss, gradient norm, rate and token count."""
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    model = AutoModelForCausalLM.from_pretrained(model_dir, attn_implementation="eager")
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [parameter], "weight_decay": decay * (parameter.ndim > 1)} for parameter in trained]
    optimizer = torch.optim.AdamW(groups, lr=rate)
    scheduler = get_scheduler({"constant": "constant_with_warmup"}.get(schedule, schedule), optimizer, warmup, steps)
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    history = []
    for step in range(steps):
        batch = padded([label(tokenizer, row) for row in batches[step % len(batches)]])
        loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        tokens = int(batch["attention_mask"].sum())
        history.append(
            {"loss": loss.item(), "grad_norm": norm.item(), "rate": scheduler.get_last_lr()[0], "tokens": tokens}
        )
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return history
