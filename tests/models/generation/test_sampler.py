"""Samples against their distribution, and its limits against those of transformers."""

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from llmfoundry.models.generation.sampler import Sampler, Sampling


def _assert_frequencies(tokens, probabilities):
    counts = torch.bincount(tokens, minlength=len(probabilities))
    assert stats.chisquare(counts, probabilities.double() / probabilities.double().sum() * len(tokens)).pvalue > 1e-3


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_samples_follow_softmax_and_positions_and_seeds_are_independent(temperature):
    logits, sampler, count = torch.linspace(-1, 1, 6), Sampler(Sampling(temperature)), 20_000
    # The blocks have one, two and three of the tokens, some of them in the same places.
    tokens = torch.tensor([1, 129, 130, 257, 258, 299])
    spread = torch.full((300,), -torch.inf).index_copy_(0, tokens, logits).expand(count, -1)
    first, second = (torch.searchsorted(tokens, sampler.choose(spread, range(count), place)) for place in (0, 1))
    probabilities = (logits / temperature).softmax(0)
    _assert_frequencies(first, probabilities)
    for one, other in ((first, second), (first[::2], first[1::2])):
        _assert_frequencies(one * len(logits) + other, probabilities.outer(probabilities).flatten())


def test_the_rare_tokens_of_a_large_vocabulary_get_their_share_and_banned_ones_none():
    logits, sampler = torch.zeros(150_000), Sampler(Sampling(1))
    logits[0], logits[100_000:] = np.log(100_000), -torch.inf
    tokens = torch.cat([sampler.choose(logits.expand(10, -1), range(10), place) for place in range(30)])
    assert tokens.max() < 100_000
    # The likely token, and the two halves of the others.
    _assert_frequencies((tokens + 49_999) // 50_000, torch.tensor([2, 1, 1]))


@pytest.mark.parametrize(
    "sampling", [Sampling(0.7, top_k=5), Sampling(2, min_p=0.2), Sampling(1.5, 0.8, 12, 0.1), Sampling(1, top_k=99)]
)
def test_the_limits_are_those_of_transformers(sampling):
    logits = torch.tensor(np.random.default_rng(0).normal(0, 2, (8, 50)), dtype=torch.float32)
    limits = [
        transformers.TopKLogitsWarper(sampling.top_k or 50),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    expected = transformers.LogitsProcessorList(limits)(None, logits / sampling.temperature).softmax(-1)
    weights = Sampler(sampling).weights(logits)
    torch.testing.assert_close(weights / weights.sum(-1, keepdim=True), expected, atol=0, rtol=1e-4)


def test_without_a_temperature_the_first_of_the_likeliest_tokens_is_taken():
    logits = torch.randint(-50, 0, (20, 300), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(Sampler(Sampling()).choose(logits, range(20), 0), logits.argmax(-1))
