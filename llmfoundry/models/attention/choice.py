"""Which kernel computes forest attention. FlexAttention is used only if it agrees with SDPA on this very device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.data.batch.forest import build_forest
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.distributed.world import World
from llmfoundry.models import families
from llmfoundry.models.attention.blocks import BlockAttention
from llmfoundry.models.attention.flash import FlashAttention, has_flash_kernel
from llmfoundry.models.attention.flex import TILE, FlexAttention
from llmfoundry.models.attention.forest import MakePlan, PerWindow
from llmfoundry.models.families import family_of
from llmfoundry.utils.terminal import log

BLOCKS: MakePlan = partial(PerWindow, BlockAttention)
FLEX: MakePlan = partial(PerWindow, FlexAttention)

FLASH_ATTENTION, FLEX_ATTENTION, SDPA = "FlashAttention", "FlexAttention", "SDPA"
KERNELS: dict[str, MakePlan] = {FLASH_ATTENTION: FlashAttention.of, FLEX_ATTENTION: FLEX, SDPA: BLOCKS}


def suitable_kernels(architecture: Any, dtype: torch.dtype, world: World) -> tuple[str, ...]:
    """Returns their names, fastest first. A GPU that is only planned for is taken to have FlashAttention."""
    family, device = family_of(architecture), world.device
    if device.type != "cuda" or families.has_attention_dropout(architecture) or (family and family.special_attention):
        return (SDPA,)
    if families.attention_cap(architecture):
        return FLEX_ATTENTION, SDPA
    heads = families.head_shape(architecture)
    has_flash = dtype.itemsize == 2 if world.is_planned else has_flash_kernel(*heads, dtype, device)
    return (FLASH_ATTENTION, FLEX_ATTENTION, SDPA) if has_flash else (FLEX_ATTENTION, SDPA)


def first_that_works(
    names: Sequence[str], architecture: Any, dtype: torch.dtype, device: torch.device, compiles: bool
) -> str:
    """The other kernels have passed the device's check. FlexAttention is compiled for the run's own heads."""
    if names[0] != FLEX_ATTENTION:
        return names[0]
    # It is worth nothing uncompiled.
    if compiles and (reason := why_not(FLEX, architecture, dtype, device)):
        log.warning(f"{FLEX_ATTENTION} is not used, because it does not work here: {reason}")
        return SDPA
    return FLEX_ATTENTION if compiles else SDPA


def why_not(make_plan: MakePlan, architecture: Any, dtype: torch.dtype, device: torch.device) -> str | None:
    """Compares a kernel's output and gradients with SDPA's, for the model's heads, with and without a window."""
    heads, key_heads, size = families.head_shape(architecture)
    stem = list(range(2 * TILE + 9))
    sequences = [np.array(ids, np.int32) for ids in ([*stem, *stem], [*stem, 5, 6, 7], stem[9:])]
    forest = build_forest([TokenSequence(ids, np.arange(len(ids)) > 0) for ids in sequences]).to(device)
    shapes = ((1, each, forest.computed_tokens, size) for each in (heads, key_heads, key_heads))
    query, key, value = inputs = [torch.randn(each, dtype=dtype, device=device, requires_grad=True) for each in shapes]

    def outcome(make_plan: MakePlan) -> Tensor:
        plan, cap = make_plan(forest), families.attention_cap(architecture)
        output = torch.cat([plan(query, key, value, window, size**-0.5, cap, 0.0) for window in (None, 20)]).float()
        return torch.cat([each.flatten() for each in (output, *torch.autograd.grad(output.square().sum(), inputs))])

    try:
        found, expected = outcome(make_plan), outcome(BLOCKS)
    except Exception as error:
        # Each kernel has limits that it does not publish, such as tiles that must fit this GPU.
        return repr(error)[:300]
    return None if (found - expected).norm() < 0.03 * expected.norm() else "its results differ from SDPA's"
