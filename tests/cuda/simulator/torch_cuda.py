"""The functions of `torch.cuda`, answered by the simulated device."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import simulated_graphs
import torch

_SYNC_DEBUG_MODES = "default", "warn", "error"
_NOTHING_TO_DO = "_lazy_init", "init", "set_device", "synchronize", "empty_cache", "set_stream"
_OF_AN_H100 = {"multi_processor_count": 132, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}

device = None


class Stream(torch.Stream):
    def __new__(cls, *_, **__):
        return super().__new__(cls, device="cuda")


class Event(torch.Event):
    def __new__(cls, enable_timing=False, **_):
        return super().__new__(cls, device="cuda", enable_timing=enable_timing)


class Device:
    """Each public method replaces the function of its name. A process has one card, so most ignore their arguments."""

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
        return self._call("device_count")

    def current_device(self):
        return self._call("device_index")

    def is_current_stream_capturing(self):
        return simulated_graphs.is_capturing()

    def current_stream(self, device=None):
        return Stream()

    default_stream = current_stream

    def stream(self, stream):
        return nullcontext()

    def get_device_name(self, device=None):
        return "Simulated"

    def get_device_capability(self, device=None):
        return self.capability

    def get_device_properties(self, device=None):
        major, minor = self.capability
        return SimpleNamespace(
            name="Simulated", total_memory=self._total_bytes, major=major, minor=minor, **_OF_AN_H100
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

    def memory_stats(self, device=None):
        sizes = {"current": self.memory_allocated(), "peak": self.max_memory_allocated()}
        return {f"{kind}_bytes.all.{when}": sizes[when] for kind in ("allocated", "reserved") for when in sizes}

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
    for name, member in vars(Device).items():
        if callable(member) and not name.startswith("_"):
            setattr(torch.cuda, name, getattr(device, name))
    for name in _NOTHING_TO_DO:
        setattr(torch.cuda, name, lambda *_, **__: None)
    # Activation checkpointing saves the generator's state only then.
    torch.cuda._initialized = True
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: device.current_device()
    torch.cuda.Stream, torch.cuda.Event = Stream, Event
    torch.cuda.CUDAGraph, torch.cuda.graph = simulated_graphs.CUDAGraph, simulated_graphs.graph
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: 0
    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = _resize_storage, _clone_storage
    _let_gloo_pose_as_nccl()


def _clone_storage(storage):
    """A CPU build of torch has no constructor for a storage on CUDA."""
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device).untyped_storage().copy_(storage)


def _resize_storage(storage, size):
    """FSDP2 frees and restores gathered weights in this way."""
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    if not device._call("resize_storage", storage._cdata, size):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    return storage


def _let_gloo_pose_as_nccl():
    """Like NCCL's, such a group refuses tensors on the CPU."""
    c10d = torch.distributed.distributed_c10d
    configure = c10d.BackendConfig.__init__
    c10d.BackendConfig.__init__ = lambda self, backend: configure(self, "cuda:gloo" if backend == "nccl" else backend)
    c10d.Backend.backend_type_map["nccl"] = c10d.ProcessGroup.BackendType.GLOO
