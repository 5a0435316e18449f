"""Counts a step's kernels and its waits for the device, on the simulated CUDA device. The counts are of any machine."""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import made_up
from benchmarks.contenders import Job, patches
from benchmarks.measuring import MODEL, print_table

_SIMULATOR = Path(__file__).parent.parent / "tests/cuda/simulator"
# SmolLM2's layers and heads. The width changes no count.
_SHAPE = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8}
_TUNINGS: dict[str, dict[str, Any]] = {
    "LoRA": {"peft_config": {}},
    "LoRA with dropout": {"peft_config": {"lora_dropout": 0.05}},
    "QLoRA": {"peft_config": {}, "load_in_4bit": True},
    "full": {"peft_config": None},
}


def main() -> None:
    import transformers

    with tempfile.TemporaryDirectory() as scratch:
        shape = transformers.AutoConfig.for_model(
            "llama", hidden_size=72, intermediate_size=128, vocab_size=49152, **_SHAPE
        )
        transformers.AutoModelForCausalLM.from_config(shape).save_pretrained(scratch)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(scratch)
        job = Job(made_up.workload("orders", None, Path(scratch)), steps=2, batch_size=2, model=scratch, on_gpu=True)
        rows = []
        for name, tuning in _TUNINGS.items():
            (fused, waits), (stock, _) = (_count(job, tuning, off) for off in ([], ["fused layers"]))
            rows.append([name, f"{stock:,}", f"{fused:,}", f"{1 - fused / stock:.0%}", waits])
    header = "tuning", "kernels with the stock layers", "with fused layers", "fewer", "waits"
    print_table("A step of one micro-batch through 30 layers, in bf16 and without compile", header, rows)


def _count(job: Job, tuning: dict[str, Any], without: Collection[str]) -> tuple[int, int]:
    """Returns the kernels and the waits of the second step."""
    import torch

    import llmfoundry

    device, counts = sys.modules["torch_cuda"].device, []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
        config = {**job.config(), "save_folder": folder, "compile": False}
        config["model"] |= tuning
        for name in without:
            stack.enter_context(patches()[name])
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")

        def note(line: object) -> None:
            counts.append((device.kernels, sum("synchronizing CUDA" in str(each.message) for each in caught)))

        llmfoundry.train(config, callback=note)
        torch.cuda.set_sync_debug_mode("default")
    (kernels, waits), (later_kernels, later_waits) = counts
    return later_kernels - kernels, later_waits - waits


if __name__ == "__main__":
    if "SIMULATED_CUDA_BYTES" in os.environ:
        main()
    else:
        sys.path.append(str(_SIMULATOR))
        simulator = __import__("simulated_cuda")
        if obstacle := simulator.obstacle():
            print(f"Kernels are not counted. {obstacle}")
        else:
            command = sys.executable, "-m", "benchmarks.kernels"
            sys.exit(subprocess.run(command, env=os.environ | simulator.variables(8e9)).returncode)
