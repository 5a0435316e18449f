"""The fixtures of all tests. `conftest.py` loads them once the device is chosen, because they import torch."""

import functools
import gc
import os
import socket
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
import torch

from support import ROOT, commands
from support.commands import environment
from support.data import make_chats, write_jsonl
from support.libraries import skip_work_without_effect
from support.models import make_model
from support.vision import save_vision_model

skip_work_without_effect()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    commands.may_launch = item.config.getoption("device") or item.get_closest_marker("launches")
    # Tiny models only lose time to threads. This is set for each test, because some libraries change it.
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _own_token_cache(tmp_path_factory):
    os.environ["LLMFOUNDRY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _unchecked_device():
    """A run would fall back from a broken fast path, and then pass the very tests that are there to find it."""
    from llmfoundry.engines import device_check
    from llmfoundry.preflight import checks

    check, nothing = device_check.check_on_device, lambda *_, **__: None
    with (
        mock.patch.object(checks, "check_on_device", nothing),
        mock.patch.object(device_check, "check_on_device", nothing),
    ):
        yield check


@pytest.fixture
def checked_device(_unchecked_device, monkeypatch):
    """Runs and commands check their fast path, as they do outside the tests, and as if none had done so yet."""
    for module in ("engines.device_check", "preflight.checks"):
        monkeypatch.setattr(f"llmfoundry.{module}.check_on_device", _unchecked_device)
    monkeypatch.setattr("llmfoundry.engines.device_check._passed", set())


@pytest.fixture
def onednn_at_any_size(monkeypatch):
    """Where the processor prefers oneDNN, it also gets the products of tiny models."""
    monkeypatch.setattr("llmfoundry.models.fused.matmul.FEWEST_MULTIPLICATIONS", 0)


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_is_alive(_thaw_at_the_end):
    """The libraries' own objects would otherwise be searched at each collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def _thaw_at_the_end():
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _warm_server(request):
    is_needed = any(each.get_closest_marker("launches") for each in request.session.items)
    # A process that has met CUDA cannot be forked.
    if request.config.getoption("device") or not is_needed:
        yield
        return
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        os.environ["WARM_SOCKET"] = f"{folder}/socket"
        listener.bind(os.environ["WARM_SOCKET"])
        listener.listen()
        command = sys.executable, ROOT / "tests/support/scripts/warm_server.py", str(listener.fileno())
        variables = environment(DS_ACCELERATOR="cpu")
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, pass_fds=[listener.fileno()]):
            yield


@pytest.fixture(scope="session")
def exhaustive(request):
    return request.config.getoption("exhaustive")


@pytest.fixture(scope="session")
def _s3_server():
    from support.s3_server import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture
def bucket(_s3_server, monkeypatch, tmp_path):
    """A new bucket on a server of the tests' own. Only that server is known, and only its made-up credentials."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in (_s3_server.environment | {"LLMFOUNDRY_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("llmfoundry.storage.location.RETRY_SECONDS", 0.01)
    return _s3_server.new_bucket()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """Its head is tied to its embeddings."""
    return make_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Takes a name of `support.vision.VISION_MODELS`, and returns that model's folder. Each is built once."""
    return functools.cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", make_chats(11))


@pytest.fixture(scope="session")
def base_config(llama, chats):
    """Two epochs of three steps, the last of which has one example. It lacks only a save_folder."""
    return {
        "model": {"pretrained_model_name_or_path": llama},
        "train_loader": {"dataset": {"path": chats}},
        "global_train_batch_size": 5,
        "max_duration": "2ep",
        "optimizer": {"lr": 3e-3},
        "precision": "fp32",
        "ledger": True,
    }


@pytest.fixture
def config(base_config, tmp_path):
    return {**base_config, "save_folder": str(tmp_path / "run")}
