import os

import pytest
import torch
from hypothesis import settings
from support import make_chats, make_model, write_jsonl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The tests are the same on every machine; `make gpu-check` is for CUDA. Tiny models only lose time to threads.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["ACCELERATE_USE_CPU"] = "true"
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _own_token_cache(tmp_path_factory):
    os.environ["LLMFOUNDRY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """Its head is tied to its embeddings."""
    return make_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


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
