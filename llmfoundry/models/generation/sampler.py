"""Chooses each row's next token. A sample follows from its row's seed and its position, and from nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llmfoundry.data.batch.labels import to_device
from llmfoundry.utils.seeds import derive_seed

# Most vocabularies are a multiple of this, and need no padding.
_TOKENS_PER_BLOCK = 128
# Scales the size of a 64-bit integer to below 1, even after it was rounded up to fp32.
_TO_UNIT_INTERVAL = 2.0**-63 * (1 - 2.0**-24)


@dataclass(frozen=True)
class Sampling:
    """The limits apply at the temperature, and one after the other: `top_k`, `top_p`, `min_p`."""

    temperature: float = 0.0
    """0 always takes the likeliest token. Any other value samples, with one beam."""

    top_p: float = 1.0
    """A sample is drawn from the fewest likeliest tokens that have this much probability."""

    top_k: int = 0
    """A sample is drawn from this many of the likeliest tokens. 0 sets no limit."""

    min_p: float = 0.0
    """A token needs this share of the likeliest token's probability."""


class Sampler:
    """Takes the likeliest token after adding Gumbel noise, which is a sample that rounding seldom changes.

    It does so twice: for a block of the vocabulary, and for a token of that block. That takes a few hundred random
    numbers, and not one for each token. Each is a hash: the high bits of the product of a key for the seed and the
    position, and a fixed code for the block or the token. So the noise has no state, and is the same on every device.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._codes: Tensor | None = None

    def choose(self, logits: Tensor, seeds: Sequence[int], position: int) -> Tensor:
        """`logits` is [rows, vocabulary], with a seed for each row."""
        if not self._sampling.temperature:
            # On a CPU this too is faster than one `argmax`.
            blocks = _in_blocks(logits, -torch.inf)
            chosen = blocks.amax(-1).argmax(-1)
            return chosen * _TOKENS_PER_BLOCK + _block_of_each_row(blocks, chosen).argmax(-1)
        blocks = _in_blocks(self.weights(logits), 0.0)
        noise = self._exponential_noise(seeds, position, blocks)
        # To divide a probability by exponential noise is to add Gumbel noise to its logarithm.
        chosen = (blocks.sum(-1) / noise[:, _TOKENS_PER_BLOCK:]).argmax(-1)
        within = (_block_of_each_row(blocks, chosen) / noise[:, :_TOKENS_PER_BLOCK]).argmax(-1)
        return chosen * _TOKENS_PER_BLOCK + within

    def weights(self, logits: Tensor) -> Tensor:
        """Returns what each token's chance is proportional to. Tokens that tie at a limit are all kept."""
        sampling, logits = self._sampling, logits.float()
        if sampling.temperature != 1:
            # The floor is fp32's smallest number, below which the likeliest token would get 0 / 0.
            logits = (logits - logits.amax(-1, keepdim=True)).div_(max(sampling.temperature, 2.0**-126))
        weights = logits.softmax(-1)
        if 0 < sampling.top_k < weights.shape[1]:
            weights *= weights >= weights.topk(sampling.top_k).values[:, -1:]
        if sampling.top_p < 1:
            ranked = _descending(weights)
            totals = ranked.cumsum(-1)
            last = (totals < sampling.top_p * totals[:, -1:]).sum(-1, keepdim=True)
            weights *= weights >= ranked.gather(1, last)
        if sampling.min_p:
            weights *= weights >= sampling.min_p * weights.amax(-1, keepdim=True)
        return weights

    def _exponential_noise(self, seeds: Sequence[int], position: int, blocks: Tensor) -> Tensor:
        """Values near 0 win. They go down to 2**-63: at 2**-24, rare tokens would win too often."""
        if self._codes is None:
            codes = np.random.PCG64(0).random_raw(_TOKENS_PER_BLOCK + blocks.shape[1]).view(np.int64)
            self._codes = to_device(torch.from_numpy(codes), blocks.device)
        # An odd key loses none of a code's bits, as the product wraps around.
        keys = to_device(torch.tensor([derive_seed(seed, position) | 1 for seed in seeds]), blocks.device)
        return torch.outer(keys, self._codes).float().abs_().mul_(-_TO_UNIT_INTERVAL).log1p_().neg_()


def _in_blocks(values: Tensor, padding: float) -> Tensor:
    """From [rows, vocabulary] to [rows, blocks, the block's tokens]."""
    missing = -values.shape[1] % _TOKENS_PER_BLOCK
    return (F.pad(values, (0, missing), value=padding) if missing else values).unflatten(1, (-1, _TOKENS_PER_BLOCK))


def _block_of_each_row(blocks: Tensor, chosen: Tensor) -> Tensor:
    return blocks.gather(1, chosen[:, None, None].expand(-1, 1, _TOKENS_PER_BLOCK))[:, 0]


def _descending(values: Tensor) -> Tensor:
    # On a CPU, numpy sorts many times as fast as torch.
    return torch.from_numpy(-np.sort(-values.numpy())) if values.is_cpu else values.sort(descending=True).values
