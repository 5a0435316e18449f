"""The functions of `torch.cuda`, answered by the simulated device."""

import ctypes
import os
from types import SimpleNamespace

import torch

_SYNC_DEBUG_MODES = "default", "warn", "error"
_NOTHING_TO_DO = "_lazy_init", "init", "set_device", "synchronize", "empty_cache"

device = None


class Device:
    """Each public method replaces the function of that name. There is one device, so most ignore their arguments."""

    def __init__(self, library, total_bytes, capability):
        self._library, self._total_bytes = library, total_bytes
        self.capability = tuple(map(int, capability.split(".")))
        self.set_per_process_memory_fraction(1.0)

    def _call(self, name, *arguments):
        function = getattr(self._library, f"simulated_{name}")
        function.restype = ctypes.c_int64
        return function(*map(ctypes.c_int64, arguments))

    @property
    def kernels(self):
        return self._call("kernels")

    def is_available(self):
        return True

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def is_current_stream_capturing(self):
        return False

    def get_device_name(self, device=None):
        return "Simulated"

    def get_device_capability(self, device=None):
        return self.capability

    def get_device_properties(self, device=None):
        major, minor = self.capability
        return SimpleNamespace(
            name="Simulated", total_memory=self._total_bytes, major=major, minor=minor, multi_processor_count=132
        )

    def is_bf16_supported(self, including_emulation=True):
        return including_emulation or self.capability >= (8, 0)

    def mem_get_info(self, device=None):
        return self._total_bytes - self.memory_allocated(), self._total_bytes

    def memory_allocated(self, device=None):
        return self._call("live_bytes")

    def max_memory_allocated(self, device=None):
        return self._call("peak_bytes")

    # No freed block is kept.
    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def reset_peak_memory_stats(self, device=None):
        self._call("reset_peak")

    def get_per_process_memory_fraction(self, device=None):
        return self._fraction

    def set_per_process_memory_fraction(self, fraction, device=None):
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self._fraction = fraction
        self._call("set_cap", round(fraction * self._total_bytes))

    def get_sync_debug_mode(self):
        return self._call("sync_debug_mode")

    def set_sync_debug_mode(self, debug_mode):
        mode = debug_mode if isinstance(debug_mode, int) else _SYNC_DEBUG_MODES.index(debug_mode)
        self._call("set_sync_debug_mode", mode)

    def manual_seed(self, seed):
        # As on a GPU, a seed does not give the numbers that it gives on the CPU.
        self._call("seed", ~int(seed))

    manual_seed_all = manual_seed

    def get_rng_state(self, device="cuda"):
        state = torch.get_rng_state()
        self._call("read_generator", state.data_ptr())
        return state

    def set_rng_state(self, new_state, device="cuda"):
        self._call("write_generator", new_state.data_ptr())


def install(library, total_bytes, capability):
    global device
    device = Device(library, total_bytes, capability)
    os.environ["DS_ACCELERATOR"] = "cpu"
    for name, member in vars(Device).items():
        if callable(member) and not name.startswith("_"):
            setattr(torch.cuda, name, getattr(device, name))
    for name in _NOTHING_TO_DO:
        setattr(torch.cuda, name, lambda *_, **__: None)
    # Activation checkpointing saves the generator's state only then.
    torch.cuda._initialized = True
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: 0
