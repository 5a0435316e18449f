"""Prepares the libraries for a process that makes many tiny runs."""

import importlib
import os
import sys
from contextlib import redirect_stdout, suppress

import torch

from llmfoundry.utils.compat import freeze_objects

LIBRARIES = (
    "llmfoundry.training.job",
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
)
_KERNELS = torch.library.Library("aten", "IMPL")


def skip_work_without_effect():
    """torch spends a twentieth of a tiny run on filling tensors that have no memory, and on seeding absent devices."""
    _KERNELS.impl("normal_", lambda tensor, *_, **__: tensor, "Meta", allow_override=True)
    hides_cuda = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    for device in (torch.xpu, torch.mtia, *[torch.cuda] * hides_cuda):
        device.manual_seed_all = lambda seed: None


def import_and_freeze_libraries(with_deepspeed=True):
    """Imports what a run would import on its way, so that the garbage collector need not search it in each run."""
    skip_work_without_effect()
    with redirect_stdout(sys.stderr):
        for library in ("llmfoundry.engines.zero",) * with_deepspeed + LIBRARIES:
            with suppress(ImportError):
                importlib.import_module(library)
    freeze_objects()
