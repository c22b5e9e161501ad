"""From tokens back to their text, and to their place in a file."""

import re

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support import tiny
from trainwright.backend.data.steps import step_rows
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.spelling import Spelling


def with_decoder(tokens, decoder):
    """Its ids have a gap."""
    tokenizer = Tokenizer(models.WordLevel({token: 2 * number for number, token in enumerate(tokens)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if decoder:
        tokenizer.decoder = decoder
    return tokenizer


def llama_like():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return with_decoder(["▁a", "b", "▁", "<0xC3>", "<0xA9>", "😀", "\0"], decoders.Sequence(steps))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny.make_tokenizer().backend_tokenizer,
        llama_like,
        lambda: with_decoder(["a", "##b", ".", "[SEP]"], decoders.WordPiece()),
        lambda: with_decoder(["a", "b"], None),
    ],
)
def test_spellings_decode_as_their_tokenizer_does(make, tmp_path):
    tokenizer = make()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    spelling = Spelling.of(tmp_path / "tokenizer.json")
    for ids in np.random.RandomState(0).randint(2 * tokenizer.get_vocab_size() + 3, size=(200, 9), dtype=np.int32):
        assert spelling.decode(ids) == tokenizer.decode(ids.tolist(), skip_special_tokens=False)


@pytest.mark.parametrize("make", [lambda: tiny.make_tokenizer().backend_tokenizer, llama_like])
def test_the_pieces_of_a_long_row_add_up_to_its_text(make):
    tokenizer = make()
    spelt = [0, 2, 4, 6, 8, 10] if make is llama_like else tokenizer.encode("the café 😀 über red 日本").ids
    ids = np.tile(np.array(spelt, np.int32), 30)
    row = EncodedRow(ids, np.random.RandomState(0).rand(len(ids)) < 0.5)
    pieces = row.pieces(lambda some: tokenizer.decode(some.tolist(), skip_special_tokens=False))
    assert "".join(text for text, _ in pieces) == tokenizer.decode(ids.tolist(), skip_special_tokens=False)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_each_row_of_a_long_text_has_the_line_at_which_it_begins(workspace, config, tmp_path, ending):
    lines = [f"[{number}] the café {' '.join(tiny.WORDS[: number % 17])}" for number in range(1, 2001)]
    (file := tmp_path / "book.txt").write_bytes(ending.join(lines).encode())
    _, plan = workspace.plan(config | {"task": "pretrain", "data.train": str(file), "data.eval_fraction": 0})
    rows = plan.data.train
    assert file.stat().st_size > 1 << 16, "it must be read in several blocks"
    for row in (rows[at] for at in range(len(rows) - 1)):
        text = plan.encoder.vocabulary.decode(row.ids)
        first = re.search(r"\[(\d+)\]", text)
        assert row.line == int(first[1]) - text.count("\n", 0, first.start())


def test_the_order_of_an_epoch_is_the_one_that_earlier_releases_trained_in():
    order = np.random.RandomState([7, 1]).permutation(70_000)
    assert step_rows(2, 70_000, 70_000, 7) == (1, order.tolist())
