"""Performance tuning that makes a step faster, and changes its result only by rounding."""

import ctypes
import platform

import torch

from llmfoundry.engines.engine import Engine
from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.models.compiling import configure_compiler, why_not_compile
from llmfoundry.models.loading import fetch_hub_kernels
from llmfoundry.utils.terminal import log

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Stops glibc from returning each micro-batch's memory to the system, which the next one would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)


def can_compile(device: torch.device) -> bool:
    if reason := why_not_compile(device):
        log.warning(f"Nothing is compiled, because torch.compile does not work here: {reason}")
        return False
    log.info("Compiling, which delays the first step. compile: false turns it off.")
    configure_compiler()
    return True


def choose_kernels(engine: Engine, compiles: bool) -> None:
    config, device = engine.setup.config, engine.world.device
    if device.type == "cpu":
        keep_freed_memory()
    if config.ort:
        from llmfoundry.engines.ort import OrtLogits

        engine.module.ort_forward = OrtLogits(engine.module)
    if config.model.use_kernels:
        fetch_hub_kernels(engine.module.model)
    if not engine.gathers_for_each_module:
        engine.module.fuse()
    engine.module.choose_attention(device, COMPUTE_DTYPES[engine.setup.precision], compiles)
