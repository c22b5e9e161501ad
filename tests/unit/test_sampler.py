"""Drawing tokens: from the distribution that was asked for, and from each sample's seed alone."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from trainwright.backend.config.schema import SamplingSettings
from trainwright.backend.core.strategies.inference import Alone
from trainwright.backend.core.tasks.generation.sampler import Sampler

DRAWS = 8000


def drawn(logits, seeds, vocabulary=None, **settings):
    asked = SamplingSettings(**{"max_new_tokens": 1, "temperature": 1.0} | settings)
    sampler, rows = Sampler(asked, Alone(torch.device("cpu"), 0, 1), vocabulary, False), list(range(len(seeds)))
    return sampler.chooser(rows, [(0, seed) for seed in seeds])(logits, rows), sampler


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, None, 1.0), (0.6, 9, 1.0), (1.5, 20, 0.7)])
def test_tokens_follow_the_distribution_that_transformers_would_draw_from(temperature, top_k, top_p):
    logits = torch.randn(1, 29, generator=torch.Generator().manual_seed(0))
    tokens, sampler = drawn(logits.expand(DRAWS, -1), range(DRAWS), temperature=temperature, top_k=top_k, top_p=top_p)
    tempered = wanted = TemperatureLogitsWarper(temperature)(None, logits)
    for warper in (TopKLogitsWarper(top_k or 29), TopPLogitsWarper(top_p)):
        wanted = warper(None, wanted)
    shares, counts = wanted[0].double().softmax(0), torch.bincount(tokens, minlength=29)
    assert not counts[shares == 0].any()
    assert chisquare(counts[shares > 0], DRAWS * shares[shares > 0]).pvalue > 1e-3
    assert sampler.log_probabilities[0] == pytest.approx([tempered.log_softmax(1)[0, tokens[0]].item()])


@given(st.integers(1, 70), st.permutations(range(6)), st.integers(1, 6))
def test_a_sample_does_not_depend_on_its_batch(width, order, count):
    logits, some = torch.randn(6, width, generator=torch.Generator().manual_seed(width)), order[:count]
    assert torch.equal(drawn(logits[some], some)[0], drawn(logits, range(6))[0][some])


def test_rounding_in_the_logits_of_a_large_vocabulary_changes_no_token():
    noise = torch.Generator().manual_seed(0)
    logits = torch.randn(300, 50_000, generator=noise)
    rounded = logits + 1e-5 * torch.randn(logits.shape, generator=noise)
    assert torch.equal(drawn(logits, range(300))[0], drawn(rounded, range(300))[0])


def test_no_id_past_the_vocabulary_is_drawn():
    assert drawn(torch.arange(10.0).expand(200, -1), range(200), vocabulary=4)[0].max() == 3
