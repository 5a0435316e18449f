"""The same steps, from the same weights and with the same labels, by us and by TRL. Each runs in its own process."""

import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.measuring import MODEL, Figures

OPTIMIZATIONS = ("no padding", "head on labels only", "shared prefixes", "fused LoRA", "allocator", "compile")

_SEED, _RATE = 17, 2e-5
_MESSAGE = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
_MARKED_MESSAGE = (
    "{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}"
)


@dataclass(frozen=True)
class Job:
    file: Path
    is_full: bool = False
    steps: int = 3
    batch_size: int = 16
    model: str = MODEL
    on_gpu: bool = False

    @property
    def name(self) -> str:
        return self.file.stem + ", full" * self.is_full

    def config(self) -> dict[str, Any]:
        return {
            "model": {"pretrained_model_name_or_path": self.model, "peft_config": None if self.is_full else {}},
            "train_loader": {"dataset": {"path": str(self.file), "shuffle": False}},
            "global_train_batch_size": self.batch_size,
            "max_duration": f"{self.steps}ba",
            "optimizer": {"lr": _RATE},
            "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
            "precision": "amp_bf16" if self.on_gpu else "fp32",
            "seed": _SEED,
            "save_num_checkpoints_to_keep": 0,
        }


def ours(job: Job, without: Collection[str] = ()) -> Figures:
    import llmfoundry

    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        config = {**job.config(), "save_folder": folder, "compile": job.on_gpu and "compile" not in without}
        if "no padding" in without:
            config |= {"fast_path": False, "device_train_microbatch_size": 4}
        for name in _patches().keys() & without:
            patches.enter_context(_patches()[name])
        estimate = llmfoundry.validate(config)["plan"]["memory_bytes"]
        steps = [*map(json.loads, (llmfoundry.train(config).folder / "metrics.jsonl").read_text().splitlines())]
    return {**{key: [step[key] for step in steps] for key in steps[0]}, "estimate_gb": estimate / 1e9, **_gpu_peak(job)}


def trl_trainer(job: Job, options: dict[str, Any]) -> Figures:
    # transformers imports DeepSpeed, which would otherwise print its choice among the tables.
    os.environ["DS_ACCELERATOR"] = "cuda" if job.on_gpu else "cpu"
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from llmfoundry.config.model import LoraConfig
    from llmfoundry.models.lora import add_lora, draw_adapters

    dtype = torch.bfloat16 if job.on_gpu and not job.is_full else torch.float32
    model: peft.PeftModel = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)
    if not job.is_full:
        model = add_lora(model, LoraConfig(task_type="CAUSAL_LM"), None)
        draw_adapters(model, LoraConfig(), _SEED)
    rows = datasets.Dataset.from_json(str(job.file)).take(job.steps * job.batch_size)
    figures: Figures = {"seconds": [], "loss": []}

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *arguments: Any, **others: Any) -> None:
            self.started = time.perf_counter()

        def on_log(self, *arguments: Any, logs: dict[str, float], **others: Any) -> None:
            if "loss" in logs:
                figures["seconds"].append(time.perf_counter() - self.started)
                figures["loss"].append(logs["loss"])

    with tempfile.TemporaryDirectory() as folder:
        same = {"learning_rate": _RATE, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
        same |= {"assistant_only_loss": "messages" in rows.column_names, "max_length": None, "max_steps": job.steps}
        device = {"use_cpu": not job.on_gpu, "bf16": job.on_gpu}
        settings = trl.SFTConfig(folder, logging_steps=1, save_strategy="no", **same, **device, **options)
        settings.gradient_accumulation_steps = job.batch_size // settings.per_device_train_batch_size
        tokenizer = marked_tokenizer(job.model)
        trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer, callbacks=[Stopwatch])
        trainer.remove_callback(transformers.ProgressCallback)
        try:
            trainer.train()
        except torch.OutOfMemoryError:
            return {}
    return {**figures, **_gpu_peak(job)}


def marked_tokenizer(name: str = MODEL) -> Any:
    """SmolLM2's, with the markers that TRL needs around each reply and its end token."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert _MESSAGE in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(_MESSAGE, _MARKED_MESSAGE)
    return tokenizer


def _gpu_peak(job: Job) -> Figures:
    import torch

    return {"peak_gb": torch.cuda.max_memory_allocated() / 1e9} if job.on_gpu else {}


def _patches() -> dict[str, Any]:
    """What turns each optimization off."""
    import torch

    from llmfoundry.data import forest

    def with_every_token_in_the_head(sequences: Any, build: Any = forest.build_forest) -> forest.Forest:
        built = build(sequences)
        others = torch.isin(torch.arange(built.computed_tokens), built.sources, invert=True).nonzero().flatten()
        added = {"sources": others, "targets": 0 * others, "weights": 0.0 * others}
        return dataclasses.replace(built, **{key: torch.cat([getattr(built, key), added[key]]) for key in added})

    return {
        "head on labels only": mock.patch.object(forest, "build_forest", with_every_token_in_the_head),
        "shared prefixes": mock.patch.object(forest, "MIN_SHARED_TOKENS", 2**31),
        "fused LoRA": mock.patch("llmfoundry.tasks.causal_modules.fuse_adapters"),
        "allocator": mock.patch("llmfoundry.training.tuning.keep_freed_memory"),
    }
