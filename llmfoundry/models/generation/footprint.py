"""The memory that generating takes, and how much of the free memory it may. The plan goes by this too."""

import math
from typing import Any

import torch

from llmfoundry.models.families import family_of, head_shape
from llmfoundry.models.generation.recurrent import state_bytes
from llmfoundry.models.generation.sampler import Sampling

# With more rows than this, a token is hardly cheaper to decode.
MOST_ROWS = 256

# The rest is for reading the prompts.
_SHARE_OF_A_BATCH, _SHARE_OF_THE_COPIES, _SHARE_OF_GATHERED_WEIGHTS = 1 / 3, 1 / 4, 1 / 2
# A sample takes about this many vectors of the vocabulary's size in fp32, and more if they have to be sorted.
_VECTORS_OF_A_SAMPLE, _VECTORS_OF_A_SORT = 3, 5
_LAYERS_WITHOUT_KEYS = "linear_attention", "mamba", "conv", "mlp", "moe"


def tokens_that_fit(architecture: Any, free: int, of_rows: int = 0) -> int:
    """Returns for how many tokens there is room to keep keys and values, beside `of_rows`. They are counted in fp32."""
    return int((_SHARE_OF_A_BATCH * free - of_rows) / (2 * torch.float32.itemsize * values_per_token(architecture)))


def values_per_token(architecture: Any) -> int:
    """Returns the size of a token's keys in all layers. Its values are as many."""
    text = architecture.get_text_config()
    width = math.prod(head_shape(architecture)[1:]) if family_of(architecture) else getattr(text, "hidden_size", 1)
    without_keys = sum(each in _LAYERS_WITHOUT_KEYS for each in getattr(text, "layer_types", None) or ())
    return width * max(1, getattr(text, "num_hidden_layers", 1) - without_keys)


def row_bytes(model: Any, sampling: Sampling) -> int:
    """Returns what a row takes however long it is: its logits, and a hybrid's states, which are held twice."""
    vectors = _VECTORS_OF_A_SAMPLE + _VECTORS_OF_A_SORT * (sampling.top_p < 1)
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", 0)
    return vectors * vocabulary * torch.float32.itemsize + 2 * state_bytes(model)


def has_room_for_copies(weights: int, free: int) -> bool:
    """Whether so many weights in fp32 may keep a copy in 16 bits. Otherwise each step casts them again."""
    return 2 * weights <= _SHARE_OF_THE_COPIES * free


def has_room_to_gather(weight_bytes: int, free: int) -> bool:
    return weight_bytes <= _SHARE_OF_GATHERED_WEIGHTS * free
