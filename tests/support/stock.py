"""Loading a saved model with transformers and peft alone, by the code in its own card."""

import contextlib

import torch
from markdown_it import MarkdownIt

IDS = torch.arange(20, 44).view(2, 12)


def by_its_card(folder, names=None):
    """`names` gains all that the code defines."""
    names = {} if names is None else names
    (code,) = [part.content for part in MarkdownIt().parse((folder / "README.md").read_text()) if part.info == "python"]
    with contextlib.chdir(folder):
        exec(code, names)
    for module in names["model"].modules():  # Or some CPUs would compute 4-bit layers in bf16.
        vars(module)["support_avx512bf16_for_cpu"] = False
    return names["model"].eval(), names["tokenizer"]


@torch.no_grad()
def logits(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, **decoder).logits.float()
