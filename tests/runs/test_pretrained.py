"""`generate` on models without their runs, and its samples."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from support.commands import invoke
from support.configs import LORA, changed
from support.data import write_jsonl
from support.models import make_model

import llmfoundry
from llmfoundry.models import capabilities
from llmfoundry.models.generation.forest import ForestDecoder
from llmfoundry.models.generation.sampler import Sampler, Sampling
from llmfoundry.utils.exceptions import UserError

SHORT = {"max_new_tokens": 6}


@pytest.mark.parametrize("is_templated", [True, False])
def test_an_adapter_and_an_export_reply_as_their_run(is_templated, config, llama, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"q": f"the {each}", "a": "sat"} for each in ("cat", "dog")])
    dataset = {"path": rows, "columns": {"prompt": "q", "response": "a"}, "apply_chat_template": is_templated}
    dataset |= {"system_prompt": "red", "prompt_template": "Hello {{ prompt }} on"}
    base = shutil.copytree(llama, tmp_path / "base")
    model = {"pretrained_model_name_or_path": str(base), "peft_config": LORA}
    run = llmfoundry.train(changed(config, {"train_loader.dataset": dataset, "model": model})).folder
    asked = [{"q": "a bird"}, {"q": "the log"}]
    expected = llmfoundry.generate(run, asked, **SHORT)
    merged = llmfoundry.export(run, out=tmp_path / "merged")
    # The user's own YAML does not make this folder a run.
    (tmp_path / "config.yaml").write_text("model: {}")
    adapter = shutil.move(run / "final", tmp_path / "final")
    assert llmfoundry.generate(adapter, asked, **SHORT) == llmfoundry.generate(merged, asked, **SHORT) == expected
    assert llmfoundry.generate(base, ["a bird", "the log"], **SHORT) != expected

    moved = base.rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="base_model_name_or_path"):
        llmfoundry.generate(adapter, asked, **SHORT)
    make_model(base, initializer_range=0.2)
    with pytest.raises(UserError, match="no longer the model"):
        llmfoundry.generate(adapter, asked, **SHORT)
    (settings := adapter / "adapter_config.json").write_text(settings.read_text().replace(str(base), str(moved)))
    assert llmfoundry.generate(adapter, asked, **SHORT) == expected


def test_a_name_on_the_hub_replies_as_in_transformers(llama, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    pipeline = transformers.pipeline("text-generation", llama, device="cpu")
    (chat,) = pipeline([{"role": "user", "content": "the cat"}], do_sample=False, skip_special_tokens=False, **SHORT)
    assert llmfoundry.generate("someone/tiny", "the cat", **SHORT) == [chat["generated_text"][-1]["content"]]


def test_a_models_own_code_runs_only_when_it_is_trusted(llama, tmp_path):
    folder, sign = shutil.copytree(llama, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(sign)!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    asking = "generate", folder, "--prompt", "the cat", "--max-new-tokens", 6
    assert "--trust-code" in invoke(*asking, status=2).stderr
    assert not sign.exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
        # An untested type takes transformers' `generate`, so nothing about it has to be probed.
        patch.setattr(capabilities, "has_sliceable_head", None)
        assert invoke(*asking, "--trust-code").stdout == llmfoundry.generate(llama, "the cat", **SHORT)[0] + "\n"


def test_a_folder_cannot_name_a_function_to_run(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "llmfoundry.json").write_text(json.dumps({"dataset": {"preprocessing_fn": "rows.py:f"}}))
    with pytest.raises(UserError, match="preprocessing_fn is not valid"):
        llmfoundry.generate(folder, [{"prompt": "a"}])


def test_several_samples_differ_and_read_their_prompt_once(llama, monkeypatch):
    read, reading = [], ForestDecoder.read
    monkeypatch.setattr(ForestDecoder, "read", lambda self, prompts: read.append(prompts) or reading(self, prompts))
    first, second = llmfoundry.generate(llama, ["the cat", "a dog"], n=5, batch_size=3, **SHORT)
    assert len({*first, *second}) == 10
    assert [(len(batch), len({tuple(each) for each in batch})) for batch in read] == [(5, 1), (5, 1)]
    printed = invoke("generate", llama, "--prompt", "a dog", "--n", 2, "--max-new-tokens", 6).stdout.splitlines()
    assert [*map(json.loads, printed)] == [{"sample": number + 1, "reply": second[number]} for number in range(2)]
    assert "--temperature" in invoke("generate", llama, "--prompt", "a", "--n", 2, "--temperature", 0, status=2).stderr


def test_a_nucleus_gives_the_same_samples_on_both_paths_and_in_any_batch(llama, monkeypatch):
    prompts = ["the cat", "a dog sat on the mat", "red"]
    expected = llmfoundry.generate(llama, prompts, top_p=0.3, **SHORT)
    assert expected not in (llmfoundry.generate(llama, prompts, temperature=each, **SHORT) for each in (0, 1))
    assert llmfoundry.generate(llama, "a", top_p=0.9, temperature=0.0, **SHORT) == llmfoundry.generate(
        llama, "a", **SHORT
    )
    monkeypatch.setattr("llmfoundry.models.generation.generator.can_decode", lambda _: False)
    assert llmfoundry.generate(llama, prompts, top_p=0.3, batch_size=1, **SHORT) == expected


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 0.5), (0.6, 0.9), (2.0, 0.2), (1e-50, 0.9), (1.0, 1e-9)])
def test_the_nucleus_is_that_of_transformers(temperature, top_p):
    logits = torch.tensor(np.random.default_rng(0).normal(0, 2, (4, 50)), dtype=torch.float32)
    expected = transformers.TopPLogitsWarper(top_p)(None, logits.double() / temperature)
    assert torch.equal(Sampler(Sampling(temperature, top_p)).weights(logits) == 0, expected.isinf())
