"""The layers of a decoding step against the stock model, with their weights as they are and packed."""

import numpy as np
import peft
import pytest
import torch
from support.causal import causal_module
from support.families import tiny_model

from llmfoundry.models.fused import matmul
from llmfoundry.models.generation.forest import ForestDecoder
from llmfoundry.models.generation.layers import decoding_layers

IDS = torch.tensor([[5, 6, 7, 8, 9, 10], [5, 6, 7, 20, 21, 22]])
ADAPTERS = {
    "all": {"target_modules": "all-linear"},
    "some": {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["input_layernorm"]},
    "dora": {"target_modules": "all-linear", "use_dora": True},
}
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="Only oneDNN packs weights.")


def _adapted(model_type, adapter):
    settings = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **ADAPTERS[adapter])
    model = tiny_model(model_type)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    return peft.get_peft_model(model, settings).eval()


def _started(model):
    runner = causal_module(model, fuses_lora=True).eval()
    decoder, prompts = ForestDecoder(runner, torch.device("cpu")), [*np.array(IDS[:, :3].tolist())]
    decoder.start(prompts, decoder.read(prompts), [4, 4])
    return runner, decoder


@torch.no_grad()
@pytest.mark.parametrize("most_steps", [4, pytest.param(100, marks=needs_onednn)], ids=["plain", "packed"])
@pytest.mark.parametrize(
    ("model_type", "adapter"), [("qwen2", "all"), ("qwen3", "some"), ("llama", "dora"), ("gemma3_text", "all")]
)
def test_the_logits_are_those_of_the_stock_model(model_type, adapter, most_steps, monkeypatch):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: most_steps > 4)
    model = _adapted(model_type, adapter)
    expected = model(IDS).logits[:, 3:]
    runner, decoder = _started(model)
    with decoding_layers(runner, IDS.device, 2, most_steps):
        found = [decoder.extend(tokens) for tokens in IDS.T[3:]]
    torch.testing.assert_close(torch.stack(found, 1), expected, atol=1e-4, rtol=1e-4)


@needs_onednn
@torch.no_grad()
def test_packed_weights_are_held_once_and_come_back_even_after_an_error(monkeypatch):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    runner, decoder = _started(model := _adapted("llama", "all"))
    before = {name: each.clone() for name, each in model.state_dict().items()}

    def fail_after_a_step():
        with decoding_layers(runner, IDS.device, 2, 100):
            decoder.extend(IDS[:, 3])
            raise KeyError(sum(each.numel() for name, each in model.named_parameters() if "base_layer.weight" in name))

    with pytest.raises(KeyError, match=r"^0$"):
        fail_after_a_step()
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
    assert not any("forward" in vars(each) for each in model.modules())
