"""`make gpu-check`: each precision under each engine, on every GPU of this machine, against the plain path in fp32.

Then what only CUDA has: FlexAttention, a step that never waits, and the memory of QLoRA.
"""

import numpy as np
import pytest
import torch
import transformers
from support import (
    ENGINES,
    LORA,
    ROOT,
    WORDS,
    assert_each_example_once_per_epoch,
    assert_same_curve,
    assert_stock_libraries_agree,
    changed,
    make_model,
    make_tokenizer,
    train_on_ranks,
    write_jsonl,
)

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.data.forest import build_forest
from llmfoundry.data.steps import TokenSequence
from llmfoundry.models.attention_blocks import BlockAttention
from llmfoundry.models.attention_flex import FlexAttention
from llmfoundry.tasks.causal_modules import ForestCausalLM

TOLERANCES = {"fp32": 1e-4, "amp_fp16": 0.02, "amp_bf16": 0.05}
TUNINGS = {"full": None, "lora": LORA}
CUDA = torch.device("cuda")
CASES = [(engine, precision, tuning) for engine in ENGINES for precision in TOLERANCES for tuning in TUNINGS]


@pytest.fixture(scope="module")
def configs(base_config, chats, tmp_path_factory):
    """A model with heads of a size that the GPU's attention kernels take."""
    shape = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 512}
    model = make_model(tmp_path_factory.mktemp("model"), initializer_range=0.02, **shape)
    shared = {"model.pretrained_model_name_or_path": model, "eval_loader.dataset.path": chats, "optimizer.lr": 1e-4}
    return {name: changed(base_config, {**shared, "model.peft_config": each}) for name, each in TUNINGS.items()}


@pytest.fixture(scope="module")
def references(configs, tmp_path_factory):
    return {
        name: llmfoundry.train({**each, "fast_path": False, "save_folder": str(tmp_path_factory.mktemp(name))}).folder
        for name, each in configs.items()
    }


@pytest.fixture(scope="module")
def launched(configs, tmp_path_factory):
    root = tmp_path_factory.mktemp("gpus")
    jobs = [
        {
            **configs[tuning],
            **ENGINES[engine],
            "precision": precision,
            "compile": precision == "amp_bf16",
            "save_folder": root / engine / precision / tuning,
        }
        for engine, precision, tuning in CASES
    ]
    train_on_ranks(max(1, torch.cuda.device_count()), jobs, root)
    return root


@pytest.mark.parametrize(("engine", "precision", "tuning"), CASES)
def test_the_fast_path_has_the_plain_curve(launched, references, chats, engine, precision, tuning):
    run = launched / engine / precision / tuning
    assert_same_curve(run, references[tuning], rel=TOLERANCES[precision])
    assert_each_example_once_per_epoch(run, examples=11, steps_per_epoch=3, epochs=2)
    assert_stock_libraries_agree(run, chats, rel=TOLERANCES[precision])


def _random_forest(seed):
    """Between 1,025 and 2,048 tokens, which is one bucket."""
    random = np.random.default_rng(seed)
    stem = random.integers(4, 99, 300)
    sequences = [
        np.append(stem[: random.integers(300)], random.integers(4, 99, random.integers(140, 210))) for _ in range(8)
    ]
    return build_forest([TokenSequence(ids.astype(np.int32), np.arange(len(ids)) > 0) for ids in sequences])


@pytest.mark.parametrize(("window", "cap"), [(None, None), (150, None), (150, 2.0)])
def test_flex_agrees_with_sdpa_and_is_compiled_once(window, cap):
    def outcome(kernel, inputs):
        output = kernel(*inputs, 0.125, cap, 0.0)
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    for seed in range(3):
        forest = _random_forest(seed).to(CUDA)
        inputs = [torch.randn(1, n, forest.computed_tokens, 64, device=CUDA, requires_grad=True) for n in (4, 2, 2)]
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            found = outcome(FlexAttention(forest, window), inputs)
        torch.testing.assert_close(found, outcome(BlockAttention(forest, window), inputs), rtol=1e-2, atol=1e-2)


def test_a_compiled_micro_batch_neither_waits_nor_is_compiled_again(configs):
    folder = configs["full"]["model"]["pretrained_model_name_or_path"]
    module = ForestCausalLM(transformers.AutoModelForCausalLM.from_pretrained(folder)).to(CUDA).train()
    assert module.compile_kernels(CUDA, torch.float32, with_layers=True) == []
    module(_random_forest(0).to(CUDA))["loss"].backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            module(_random_forest(1).to(CUDA))["loss"].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_qlora_has_the_plain_curve(configs, tmp_path):
    config = changed(configs["lora"], {"model.load_in_4bit": True})
    runs = [
        llmfoundry.train({**config, "fast_path": on, "save_folder": str(tmp_path / str(on))}) for on in (True, False)
    ]
    assert_same_curve(runs[0].folder, runs[1].folder, rel=1e-3)


def test_the_8b_qlora_recipe_fits_in_24_gb(tmp_path, capsys):
    """Random weights in the shape of the recipe's model, and examples of its full length."""
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    with CUDA:
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**shape), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    del model
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": " ".join([word] * 4000)} for word in WORDS[:4]])
    overrides = [f"model.pretrained_model_name_or_path={tmp_path / 'model'}", f"save_folder={tmp_path / 'run'}"]
    overrides += [f"tokenizer.name={tmp_path / 'model'}", f"train_loader.dataset.path={rows}"]
    config = load_config(ROOT / "yamls/8b-qlora.yaml", overrides).model_dump(mode="json", exclude_none=True)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    # Past this the run fails. The context takes about a gigabyte more.
    torch.cuda.set_per_process_memory_fraction(min(1.0, 23e9 / torch.cuda.get_device_properties().total_memory))
    try:
        llmfoundry.train(config)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    with capsys.disabled():
        print(f"\nThe 8B QLoRA recipe took {torch.cuda.max_memory_reserved() / 1e9:.1f} GB at its peak.")
    assert (tmp_path / "run/final/adapter_model.safetensors").exists()
