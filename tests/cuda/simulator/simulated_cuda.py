"""Gives a CPU build of torch a `cuda` device. It is not a GPU: its memory and its kernels are the CPU's.

Any Python process has it if this folder is on PYTHONPATH and SIMULATED_CUDA_BYTES is the size of the card:

    PYTHONPATH=tests/cuda/simulator SIMULATED_CUDA_BYTES=2e9 python -m llmfoundry train run.yaml

SIMULATED_CUDA_CAPABILITY=7.5 makes it a card without bf16, and SIMULATED_CUDA_DEVICES=2 gives two ranks a card each.
"""

import ctypes
import fcntl
import hashlib
import importlib.machinery
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

FOLDER = Path(__file__).parent
BYTES, CAPABILITY = "SIMULATED_CUDA_BYTES", "SIMULATED_CUDA_CAPABILITY"


def obstacle():
    """Why this machine cannot have the device, if it cannot. It does not import torch."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "The simulated device needs Linux and g++."
    if any(_torch_folder().glob("lib/libtorch_cuda*")) or any(_torch_folder().glob("lib/libtorch_hip*")):
        return "The simulated device needs a CPU build of torch."
    return None


def variables(total_bytes):
    """What to add to the environment of a process that is to have the device."""
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, BYTES: str(int(total_bytes))}


def is_on():
    return BYTES in os.environ


def turn_on_with_torch():
    """Have the device appear when torch is imported, so that a process without torch starts as quickly as ever."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        if "torch" in sys.modules:
            raise RuntimeError("The simulated device must be turned on before torch is imported.")
        sys.meta_path.insert(0, _Finder())


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        # First, because torch looks for CUDA's hooks only once.
        library = ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
        super().exec_module(module)
        import torch_cuda

        torch_cuda.install(library, int(float(os.environ[BYTES])), os.environ.get(CAPABILITY, "9.0"))


class _BitsAndBytesLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        # It would look for its CUDA library. The device runs its kernels for the CPU instead.
        with mock.patch("torch.cuda.is_available", return_value=False):
            super().exec_module(module)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        loader = {"torch": _TorchLoader, "bitsandbytes": _BitsAndBytesLoader}.get(name)
        if spec := loader and importlib.machinery.PathFinder.find_spec(name):
            spec.loader = loader(name, spec.origin)
        return spec


def build():
    """The device's library, which is compiled once for each source and each torch."""
    source, torch = FOLDER / "device.cpp", _torch_folder()
    digest = hashlib.sha256(source.read_bytes() + bytes(torch) + (torch / "version.py").read_bytes()).hexdigest()
    target = FOLDER / "__pycache__" / f"device-{digest[:16]}.so"
    target.parent.mkdir(exist_ok=True)
    with (target.parent / "build.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            staged = target.with_suffix(".partial")
            links = f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"
            command = "g++", "-std=c++20", "-shared", "-fPIC", source, f"-I{torch}/include", *links, "-o", staged
            subprocess.run(command, check=True)
            staged.replace(target)
    return target


def _torch_folder():
    return Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent
