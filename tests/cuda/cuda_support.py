"""What the checks of a device share."""

import importlib.util
import os
from unittest import mock

import pytest
import torch
from support import make_model

# Heads of 64, which the GPU's attention kernels take.
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 192}


def make_causal_model(folder, model_type="llama", **settings):
    return make_model(folder, model_type, **{**SHAPE, "initializer_range": 0.05, **settings})


def on_the_cpu():
    """A context in which the product's runs and commands stay off the card."""
    return mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true")


def need(*libraries):
    """Skip without one of `libraries`. CI has them all, so there it fails."""
    for library in libraries:
        if not importlib.util.find_spec(library):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{library} is not installed.")


def need_precision(precision):
    has_card = torch.cuda.is_available()
    if precision == "amp_bf16" and has_card and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("This card has no bf16.")
