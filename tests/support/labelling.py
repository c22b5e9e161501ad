"""Tiny models that have a head or real kinds of tokenizer, and made-up rows with labels, scores and tags."""

import functools
import random
import string

import torch
import transformers
from transformers import AutoConfig, BertTokenizer

from support import tiny

MOODS = ("positive", "neutral", "negative")
TAGS = ("O", "B-PLACE", "I-PLACE", "B-BIRD")


def word_pieces(folder):
    """BERT's own class, which gives token types. Most words have several pieces."""
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "the", "red", "river", ",", "."]
    pieces += [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()


@functools.cache
def with_head(*labels, kind="SequenceClassification"):
    def prepare(folder):
        word_pieces(folder)
        torch.manual_seed(1)
        config = AutoConfig.from_pretrained(folder, id2label=dict(enumerate(labels)))
        getattr(transformers, f"AutoModelFor{kind}").from_config(config).save_pretrained(folder)

    return prepare


@functools.cache
def with_languages(kind, source, target):
    """The tokenizer of a translation model, with the architecture that goes with it."""

    def prepare(folder):
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
        if kind == "Nllb":
            vocabulary = {"vocab": {piece: number for number, piece in enumerate(pieces)}, "merges": []}
        else:
            vocabulary = {"vocab": [(piece, -1.0) for piece in pieces]}
        tokenizer = getattr(transformers, f"{kind}Tokenizer")(**vocabulary, src_lang=source, tgt_lang=target)
        for name in ("tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
            (folder / name).unlink()
        tokenizer.save_pretrained(folder)
        ids = {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
        still = {"attention_dropout": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
        config = AutoConfig.for_model("m2m_100" if kind == "Nllb" else "mbart", **tiny.SEQ2SEQ["bart"][1] | ids | still)
        transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)

    return prepare


def rows(count, seed=0):
    """Each serves every task, by the fields that are chosen."""
    rng, made = random.Random(seed), []
    for number in range(count):
        words, tags = [], []
        for _ in range(rng.randint(1, 4)):
            kind = rng.choice([("the", "O"), ("red river", "B-PLACE I-PLACE"), ("bird", "B-BIRD"), ("sings", "O")])
            words, tags = words + kind[0].split(), tags + kind[1].split()
        made.append(
            {
                "first": " ".join(words),
                "second": tiny.sentence(rng, 1, 7),
                "mood": MOODS[number % 3],
                "things": [word for word in ("bird", "river", "sings") if word in words],
                "amount": len(words) / 4,
                "parts": words,
                "marks": tags,
            }
        )
    return made
