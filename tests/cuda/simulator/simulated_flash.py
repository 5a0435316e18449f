"""FlashAttention for sequences of many lengths, on the simulated device. It is off unless a test asks for it.

Like the kernel, it leaves alone the rows that are in no sequence, or beyond the greatest length that it was told.
Here they hold NaN.
"""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
from simulated_graphs import sync_debug_mode


@contextmanager
def having_flash_attention():
    kernels = {"_flash_attention_forward": _forward, "_flash_attention_backward": _backward}
    with (
        mock.patch.multiple(torch.ops.aten, **kernels),
        mock.patch("torch.backends.cuda.SDPAParams", lambda query, *_: query),
        mock.patch("torch.backends.cuda.can_use_flash_attention", lambda query: query.dtype.itemsize == 2),
    ):
        yield


def _kernel(function):
    """It gets its tensors on the host, in fp32, and waits for nothing."""

    def run(first, *others, **options):
        with sync_debug_mode("default"), torch.autocast("cpu", enabled=False):
            arguments = (_on_the_host(each) if torch.is_tensor(each) else each for each in (first, *others))
            return tuple(each.to(first) for each in function(*arguments, **options))

    return run


def _on_the_host(tensor):
    return tensor.cpu().float() if tensor.is_floating_point() else tensor.cpu()


@_kernel
def _forward(query, key, value, *sequences, **options):
    output, value = torch.full_like(query, torch.nan), _for_heads_of(query, value)
    for queries, keys, shares in _each_sequence(query, _for_heads_of(query, key), *sequences[:4], **options):
        output[queries] = torch.einsum("hqk,khd->qhd", shares, value[keys])
    return output, torch.zeros(query.shape[1], len(query))


@_kernel
def _backward(gradient, query, key, value, output, totals, *sequences, scale, **window):
    key_heads, key, value = key.shape[1], _for_heads_of(query, key), _for_heads_of(query, value)
    of_query, of_key, of_value = (torch.full_like(each, torch.nan) for each in (query, key, value))
    for queries, keys, shares in _each_sequence(query, key, *sequences[:4], scale=scale, **window):
        of_shares = torch.einsum("qhd,khd->hqk", gradient[queries], value[keys])
        of_scores = scale * shares * (of_shares - (shares * of_shares).sum(2, keepdim=True))
        of_query[queries] = torch.einsum("hqk,khd->qhd", of_scores, key[keys])
        of_key[keys] = torch.einsum("hqk,qhd->khd", of_scores, query[queries])
        of_value[keys] = torch.einsum("hqk,qhd->khd", shares, gradient[queries])
    return of_query, *(each.unflatten(1, (key_heads, -1)).sum(2) for each in (of_key, of_value))


def _for_heads_of(query, keys):
    return keys.repeat_interleave(query.shape[1] // keys.shape[1], 1)


def _each_sequence(query, key, starts, key_starts, most, most_keys, scale, window_size_left=None, **_):
    """Yields its queries, its keys and its softmax. The mask and the window are aligned to the last key."""
    for (start, stop), (first, last) in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        if first < last and stop - start <= most and last - first <= most_keys:
            distance = torch.arange(start, stop)[:, None] - stop - (torch.arange(first, last) - last)
            is_seen = (distance >= 0) & (distance <= (most_keys if window_size_left is None else window_size_left))
            scores = scale * torch.einsum("qhd,khd->hqk", query[start:stop], key[first:last])
            yield slice(start, stop), slice(first, last), scores.where(is_seen, -torch.inf).softmax(2)
