"""What goes wrong only on a GPU: a race with its copies, an exit that waits for NCCL, and overflow in fp16."""

import pytest
import torch
from cuda_support import make_causal_model, on_the_cpu, train
from support.configs import LORA
from support.data import write_jsonl
from support.preferences import make_pairs
from transformers import AutoModelForCausalLM

import llmfoundry
from llmfoundry.training import policy


def test_offloaded_weights_are_overwritten_only_once_the_device_is_idle(config, card, tmp_path, monkeypatch):
    events, write, wait = [], policy._swap_weights, torch.cuda.synchronize

    def noting(engine, weights):
        events.append("write")
        write(engine, weights)

    monkeypatch.setattr(policy, "_swap_weights", noting)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *device: (events.append("wait"), wait(*device)))
    changes = {"train_loader.dataset.path": write_jsonl(tmp_path / "pairs.jsonl", make_pairs(2)), "max_duration": "1ba"}
    train(config, tmp_path / "run", changes | {"model.peft_config": LORA, "fsdp_config.cpu_offload": True})
    assert [events[n + 1 : n + 2] for n, event in enumerate(events) if event == "write"] == [["wait"]] * 2


@pytest.mark.simulated
def test_a_model_that_overflows_in_fp16_is_used_in_fp32(config, chats, card, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder := make_causal_model(tmp_path / "model", "gemma3_text"))
    model.model.layers[0].post_feedforward_layernorm.weight.data[0] = 1e6
    model.save_pretrained(folder)
    changes = {"model.pretrained_model_name_or_path": folder, "max_duration": "1ba", "precision": "bf16"}
    with on_the_cpu():
        run = train(config, tmp_path / "run", changes | {"task.max_new_tokens": 2})
        expected = llmfoundry.generate(run, "red")
    with card.without_bf16():
        assert llmfoundry.generate(run, "red") == expected
        assert llmfoundry.evaluate(run, data=chats, rows=1)[0]["tuned"]["loss"] > 0
