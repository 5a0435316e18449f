"""The plan counts the memory of sampling, on GPUs that are not here."""

import pytest
import transformers
from support.configs import changed
from support.data import write_jsonl
from support.models import make_model, make_tokenizer
from support.rl import grpo_config, make_prompts

import llmfoundry

LENGTH = "objective.max_completion_length"
# The keys and values of a token, in fp32 and in bf16.
TOKEN_BYTES = 6 * 4096 * (4 + 2)


@pytest.fixture(scope="module")
def sampled(base_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    shape = {"hidden_size": 4096, "intermediate_size": 4096, "num_hidden_layers": 6, "vocab_size": 1024}
    transformers.LlamaConfig(**shape, max_position_embeddings=2**20).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").touch()
    config = grpo_config(base_config, folder, num_generations=8, max_completion_length=1000)
    model = {"pretrained_model_name_or_path": str(folder), "peft_config": {}}
    rows = write_jsonl(folder / "rows.jsonl", make_prompts(16))
    changes = {"model": model, "precision": "auto", "global_train_batch_size": 16, "max_seq_len": 2**20}
    return changed(config, {**changes, "train_loader.dataset.path": rows})


def _plan(config, gigabytes, gpus=1):
    report = llmfoundry.validate(config, gpus=gpus, gpu_memory=gigabytes)
    assert (report["errors"], [each for each in report["warnings"] if each["type"] == "memory"]) == ([], [])
    return report["plan"]


def test_the_cache_is_counted_and_a_smaller_device_samples_fewer_replies_at_a_time(sampled, capsys):
    roomy, small = _plan(sampled, 100), _plan(sampled, 24)
    assert roomy["sampling"]["cache"] == pytest.approx(128 * 1000 * TOKEN_BYTES, rel=0.02)
    assert roomy["sampling"]["cache"] < roomy["memory_bytes"] == sum(roomy["memory_parts"].values())
    assert [each["sampling"]["replies_at_a_time"] for each in (roomy, small)] == [128, 32]
    assert small["memory_bytes"] < 24e9
    assert (
        "a device samples its 128 replies 32 at a time, with a key-value cache of up to 4.7" in capsys.readouterr().err
    )


def test_fsdp_keeps_the_weights_gathered_only_if_they_fit(sampled, capsys):
    config = changed(sampled, {"fsdp_config": {}, LENGTH: 100})
    assert _plan(config, 24, gpus=8)["sampling"]["gathered"] == pytest.approx(4 * 7 * 4096**2 * 2, rel=0.05)
    assert "gathers it again" not in capsys.readouterr().err
    assert _plan(config, 3, gpus=8)["sampling"]["gathered"] == 0
    assert "gathers it again" in capsys.readouterr().err


def test_replies_that_are_too_long_for_the_device_are_told_to_be_shorter(sampled):
    config = changed(sampled, {"global_train_batch_size": 1, "objective.num_generations": 2, "max_duration": "1ba"})
    (error,) = llmfoundry.validate(changed(config, {LENGTH: 150_000}), gpus=1, gpu_memory=12)["errors"]
    assert f"lower {LENGTH}" in error["message"].lower()
    _plan(changed(config, {LENGTH: 10_000}), 12)


def test_the_replies_to_a_long_prompt_share_few_micro_batches_on_a_cpu(base_config, tmp_path):
    config = grpo_config(base_config, tmp_path, num_generations=8, max_completion_length=250)
    model = make_model(tmp_path / "model", max_position_embeddings=2048)
    rows = write_jsonl(tmp_path / "long.jsonl", [{"prompt": "cat" + " cat" * 700, "number": 1}])
    changes = {"model.pretrained_model_name_or_path": model, "train_loader.dataset.path": rows, "max_seq_len": 2048}
    plan = llmfoundry.validate(changed(config, {**changes, "global_train_batch_size": 1}))["plan"]
    prompt = (plan["tokens"] - plan["labelled_tokens"]) / plan["tokens"]
    assert plan["skipped_share"] == pytest.approx(prompt * 7 / 8, abs=0.01)
