"""Chooses the device, which has to happen before torch is imported. The fixtures are in `support/fixtures.py`."""

import os
import tempfile
from pathlib import Path

import pytest
import simulated_cuda

DEVICE_CHECKS = Path(__file__).parent / "cuda"
SIMULATED_BYTES = 16e9
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cuda", "simulated", "cpu"],
        help="Run the checks in tests/cuda on this. The other tests are alike on every machine.",
    )
    parser.addoption("--all-models", action="store_true", help="Also run the slow cases of every model type.")
    parser.addoption("--exhaustive", action="store_true", help="Try every fault of storage and many drawn configs.")
    parser.addoption(
        "--kills", type=int, help="How often tests/checkpoints/test_kills.py kills a run, over all engines."
    )


def pytest_collection_modifyitems(config, items):
    for option in ("all_models", "exhaustive"):
        if not config.getoption(option):
            items[:] = [item for item in items if not item.get_closest_marker(option)]


def pytest_ignore_collect(collection_path, config):
    """The checks of a device and the other tests cannot share a process."""
    if collection_path.name == "cuda" or collection_path.name.startswith("test_"):
        return collection_path.is_relative_to(DEVICE_CHECKS) != bool(config.getoption("device")) or None
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "all_models: runs only with --all-models")
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    if device := config.getoption("device"):
        _leave_the_hub(config)
        _choose(device)
    else:
        os.environ |= ON_THE_CPU
        _seed_hypothesis()
    config.pluginmanager.import_plugin("support.fixtures")
    config.pluginmanager.import_plugin("support.last_stacks")


def _leave_the_hub(config):
    """With an empty cache, so that nothing which this machine once fetched can hide a request."""
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": cache.name}


def _choose(device):
    os.environ.pop("ACCELERATE_USE_CPU", None)
    # Or a run on the CPU, if it came first, would settle DeepSpeed's device for this process and its children.
    os.environ["DS_ACCELERATOR"] = "cpu" if device == "cpu" else "cuda"
    if device == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError("--device cuda needs a CUDA GPU, and torch finds none.")
    elif device == "cpu":
        os.environ |= ON_THE_CPU
    elif not (obstacle := simulated_cuda.obstacle()):
        if not simulated_cuda.is_on():
            os.environ |= simulated_cuda.variables(SIMULATED_BYTES)
        simulated_cuda.turn_on_with_torch()
    elif os.environ.get("CI"):
        raise pytest.UsageError(obstacle)


def _seed_hypothesis():
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")
