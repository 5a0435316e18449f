"""The same steps, from the same weights and with the same labels, by us and by TRL. Each runs in its own process."""

import dataclasses
import inspect
import json
import os
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

from benchmarks.measuring import MODEL, Figures, Table

OPTIMIZATIONS = (
    "no padding", "head on labels only", "shared prefixes", "fused LoRA", "fused layers", "allocator",
    "small micro-batches", "oneDNN", "FlashAttention", "compile",
)  # fmt: skip
FOR_A_CPU = "allocator", "small micro-batches", "oneDNN"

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
    is_quantized: bool = False
    warm_up_steps: int = 1
    objective: str = "sft"
    precision: str = "fp32"
    """On a CPU. A GPU computes in bf16."""

    settings: dict[str, Any] = field(default_factory=dict)
    """Keys of our config that replace those of `config`."""

    @property
    def name(self) -> str:
        return self.file.stem + ", full" * self.is_full + ", QLoRA" * self.is_quantized

    @property
    def is_bf16(self) -> bool:
        import torch

        from llmfoundry.engines.precision import choose_precision

        return self.on_gpu or choose_precision(self.precision, torch.device("cpu")) == "amp_bf16"

    def per_step(self, values: list[float]) -> float:
        return mean(values[self.warm_up_steps :])

    def config(self) -> dict[str, Any]:
        return {
            "model": {
                "pretrained_model_name_or_path": self.model,
                "peft_config": None if self.is_full else {},
                "load_in_4bit": self.is_quantized,
            },
            "objective": self.objective,
            "train_loader": {"dataset": {"path": str(self.file), "shuffle": False}},
            "global_train_batch_size": self.batch_size,
            "max_duration": f"{self.steps}ba",
            "optimizer": {"lr": _RATE},
            "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
            "precision": "amp_bf16" if self.on_gpu else self.precision,
            "seed": _SEED,
            "save_num_checkpoints_to_keep": 0,
        }


def race_trl(table: Table, name: str, job: Job, sizes: Collection[int] = (1, 4)) -> tuple[Figures, Figures]:
    """Times a step beside TRL's, without activation checkpointing and with the best of these micro-batch sizes."""
    options = {size: {"gradient_checkpointing": False, "per_device_train_batch_size": size} for size in sizes}
    peers = {f"TRL, {size} at a time": partial(_per_step, trl_trainer, job, options[size]) for size in sizes}
    return table.race(name, partial(_per_step, ours, job), peers, tolerance=0.02 if job.is_bf16 else 1e-3)


def _per_step(train: Callable[..., Figures], job: Job, *arguments: Any) -> Figures:
    figures = train(job, *arguments)
    return figures | {"seconds": job.per_step(figures["seconds"])}


def ours(job: Job, without: Collection[str] = ()) -> Figures:
    import llmfoundry

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        config = {**job.config(), **job.settings, "save_folder": folder}
        if "compile" in without:
            config["compile"] = False
        if "no padding" in without:
            config |= {"fast_path": False, "device_train_microbatch_size": "auto" if job.on_gpu else 4}
        for name in patches().keys() & without:
            stack.enter_context(patches()[name])
        # It is no part of a step, and takes longer than all of these together.
        stack.enter_context(mock.patch("llmfoundry.training.loop.write_final"))
        steps: list[dict[str, Any]] = []
        started = time.perf_counter()
        llmfoundry.train(config, callback=lambda line: steps.append({**line, "ended": time.perf_counter() - started}))
        plan = json.loads(Path(folder, "run-info/validation.json").read_text())["plan"]
    # On a GPU the peak is that of the tensors.
    estimate = plan["memory_bytes"] - plan["memory_parts"]["runtime"] * job.on_gpu
    return {**{key: [step[key] for step in steps] for key in steps[0]}, "estimate_gb": estimate / 1e9}


def trl_trainer(job: Job, options: dict[str, Any]) -> Figures:
    model = trl_model(job, is_packed=bool(options.get("padding_free")))
    # 8 is TRL's default.
    steps = job.batch_size // options.get("per_device_train_batch_size", 8)
    options = {**options, "max_length": None, "gradient_accumulation_steps": steps}
    if job.objective != "sft":
        return train_in_trl(job, model, _tokenizer_for_pairs(job.model), options)
    with job.file.open("rb") as rows:
        options["assistant_only_loss"] = "messages" in json.loads(next(rows))
    return train_in_trl(job, model, marked_tokenizer(job.model), options)


def trl_model(job: Job, is_packed: bool = False) -> Any:
    """Returns the model with the adapter that we start from."""
    # transformers imports DeepSpeed, which would otherwise print its choice among the tables.
    os.environ["DS_ACCELERATOR"] = "cuda" if job.on_gpu else "cpu"
    import peft
    import torch
    import transformers

    from llmfoundry.config.schema.model import NF4, LoraConfig
    from llmfoundry.models import quantization
    from llmfoundry.models.lora.adapter import add_lora, draw_adapters

    quantization.import_without_hub_kernel()
    dtype = torch.bfloat16 if job.is_bf16 and not job.is_full else torch.float32
    loading: dict[str, Any] = {"dtype": dtype}
    if job.is_quantized:
        settings = quantization.bitsandbytes_settings(NF4, dtype)
        loading |= {"quantization_config": settings, "device_map": {"": "cuda" if job.on_gpu else "cpu"}}
    if is_packed:
        loading["attn_implementation"] = _register_packed_attention()
    kind = (
        transformers.AutoModelForImageTextToText if "processor" in job.settings else transformers.AutoModelForCausalLM
    )
    model: peft.PeftModel = kind.from_pretrained(job.model, use_kernels=False, **loading)
    if not job.is_full:
        model = add_lora(model, LoraConfig(task_type="CAUSAL_LM"), None)
        draw_adapters(model, LoraConfig(), _SEED)
    return model


def train_in_trl(job: Job, model: Any, tokenizer: Any, options: dict[str, Any], **arguments: Any) -> Figures:
    """Returns a list for each figure that TRL logs at each step, and for `seconds`. `arguments` go to the trainer."""
    import datasets
    import transformers
    import trl

    figures: Figures = {}

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *arguments: Any, **others: Any) -> None:
            self.started = time.perf_counter()

        def on_log(self, *arguments: Any, logs: dict[str, float], **others: Any) -> None:
            if "loss" in logs:
                for name, value in {**logs, "seconds": time.perf_counter() - self.started}.items():
                    figures.setdefault(name, []).append(value)

    with tempfile.TemporaryDirectory() as folder:
        same = {"learning_rate": _RATE, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
        config_type, trainer_type = (getattr(trl, job.objective.upper() + kind) for kind in ("Config", "Trainer"))
        device = {"use_cpu": not job.on_gpu, "bf16": job.is_bf16}
        settings = config_type(
            folder, max_steps=job.steps, logging_steps=1, **same, **device, **{"save_strategy": "no"} | options
        )
        rows = datasets.Dataset.from_json(str(job.file))
        rows = rows.take(min(len(rows), job.steps * job.batch_size))
        trainer = trainer_type(
            model, args=settings, train_dataset=rows, processing_class=tokenizer, callbacks=[Stopwatch], **arguments
        )
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    return figures


def _register_packed_attention() -> str:
    """Packing is meant for the flash-attn package, which has to be compiled. torch has the same kernel."""
    import transformers
    from torch.nn.attention.varlen import varlen_attn

    def attend(module: Any, query: Any, key: Any, value: Any, mask: None, scaling: float, **given: Any) -> Any:
        by_token = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
        rows = (given[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
        grouped: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
        output: Any = varlen_attn(*by_token, *rows, scale=scaling, window_size=(-1, 0), **grouped)
        return output[None], None

    transformers.AttentionInterface.register("packed", attend)
    return "packed"


def marked_tokenizer(name: str = MODEL) -> Any:
    """SmolLM2's, with the markers that TRL needs around each reply and its end token."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert _MESSAGE in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(_MESSAGE, _MARKED_MESSAGE)
    return tokenizer


def _tokenizer_for_pairs(name: str) -> Any:
    """TRL would also score the line break after the token that ends the reply."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    without_last_break = "'<|im_end|>'}}{{ '' if loop.last and message['role'] == 'assistant' else '\n' }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("'<|im_end|>' + '\n'}}", without_last_break)
    return tokenizer


def patches() -> dict[str, Any]:
    """What turns each optimization off."""
    import torch

    from llmfoundry.data.batch import forest
    from llmfoundry.models import capabilities

    def with_every_token_in_the_head(*arguments: Any, build: Any = forest.build_forest) -> forest.Forest:
        built = build(*arguments)
        labels = built.labels
        others = torch.isin(torch.arange(built.computed_tokens), labels.sources, invert=True).nonzero().flatten()
        added = {"sources": others, "targets": 0 * others, "weights": 0.0 * others}
        longer: dict[str, Any] = {key: torch.cat([getattr(labels, key), added[key]]) for key in added}
        return dataclasses.replace(built, labels=dataclasses.replace(labels, **longer))

    only_packing = dataclasses.replace(capabilities.FAST_PATH, shares_prefixes=False)
    return {
        "head on labels only": mock.patch.object(forest, "build_forest", with_every_token_in_the_head),
        "shared prefixes": mock.patch.object(capabilities, "FAST_PATH", only_packing),
        "fused LoRA": mock.patch("llmfoundry.models.optimize.fuse_adapters"),
        "fused layers": mock.patch("llmfoundry.models.optimize.fuse_layers", return_value=False),
        "small micro-batches": mock.patch.dict("llmfoundry.preflight.plan.ENOUGH_TOKENS", clear=True),
        "oneDNN": mock.patch("llmfoundry.models.fused.matmul.prefers_onednn", return_value=False),
        "FlashAttention": mock.patch("llmfoundry.models.attention.choice.has_flash_kernel", return_value=False),
        "allocator": mock.patch("llmfoundry.models.optimize.keep_freed_memory"),
    }
