"""One interface to a real and to a simulated card."""

import gc
import warnings
from contextlib import contextmanager
from unittest import mock

import simulated_cuda
import torch


class Card:
    """Sizes are in allocated bytes. On a real card they include cuBLAS's workspaces, which are never freed."""

    device = torch.device("cuda", 0)

    @property
    def is_simulated(self):
        return simulated_cuda.is_on()

    def live(self):
        """Without collecting garbage first, so that what a cycle keeps is counted."""
        return torch.cuda.memory_allocated()

    def peak(self):
        return torch.cuda.max_memory_allocated()

    def reset_peak(self):
        torch.cuda.reset_peak_memory_stats()

    def clear(self):
        """Free what earlier runs have left."""
        gc.collect()
        torch.cuda.empty_cache()
        self.reset_peak()

    @contextmanager
    def limited_to(self, size):
        """A card of `size` bytes, some of which may be in use already. On a real one the cap is on reserved bytes."""
        size, properties = int(size), torch.cuda.get_device_properties(0)
        self.clear()
        torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
        reports = {
            "mem_get_info": lambda device=None: (max(0, size - torch.cuda.memory_reserved()), size),
            "get_device_properties": lambda device=None: _Resized(properties, size),
            "get_per_process_memory_fraction": lambda device=None: 1.0,
        }
        try:
            with mock.patch.multiple(torch.cuda, **reports):
                yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    @contextmanager
    def without_bf16(self):
        """The simulated card poses as a T4."""
        import torch_cuda

        with mock.patch.object(torch_cuda.device, "capability", (7, 5)):
            yield

    @contextmanager
    def counting(self):
        """The counts can be read inside the block too."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            counts = Counts(caught)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield counts
            finally:
                torch.cuda.set_sync_debug_mode("default")
                counts.stop()


class Counts:
    def __init__(self, caught):
        self._caught, self._first_kernel, self._last_kernel = caught, _kernels_so_far(), None

    def stop(self):
        self._last_kernel = _kernels_so_far()

    @property
    def places(self):
        """The line of Python at each wait."""
        waits = (each for each in self._caught if "called a synchronizing CUDA operation" in str(each.message))
        return [f"{each.filename}:{each.lineno}" for each in waits]

    @property
    def waits(self):
        return len(self.places)

    @property
    def kernels(self):
        """None on a real card."""
        if self._first_kernel is None:
            return None
        return (_kernels_so_far() if self._last_kernel is None else self._last_kernel) - self._first_kernel


def _kernels_so_far():
    if not simulated_cuda.is_on():
        return None
    import torch_cuda

    return torch_cuda.device.kernels


class _Resized:
    def __init__(self, properties, total_memory):
        self._properties, self.total_memory = properties, total_memory

    def __getattr__(self, name):
        return getattr(self._properties, name)
