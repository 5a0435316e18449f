"""What makes a step faster, and changes its result only by rounding."""

import ctypes
import platform

from llmfoundry.engines.engine import Engine
from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.utils.terminal import log

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands each micro-batch's memory back to the system, and the next one faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)


def choose_kernels(engine: Engine) -> None:
    if engine.world.device.type == "cpu":
        keep_freed_memory()
    if engine.setup.config.ort:
        from llmfoundry.engines.ort import OrtLogits

        engine.module.stand_in = OrtLogits(engine.module)
    if not engine.gathers_for_each_module:
        engine.module.fuse()


def compile_kernels(engine: Engine) -> None:
    log.info("Compiling, which slows the first steps. compile: false turns it off.")
    dtype, compiles_layers = COMPUTE_DTYPES[engine.setup.precision], not engine.gathers_for_each_module
    for note in engine.module.compile_kernels(engine.world.device, dtype, compiles_layers):
        log.warning(note)
