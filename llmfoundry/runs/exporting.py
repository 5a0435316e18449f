"""Exports a run's model for other tools. Nothing appears in the folder until all of it is written."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors import SafetensorError

from llmfoundry.models.merging import merge_adapter
from llmfoundry.runs import pushing
from llmfoundry.runs.model_card import model_card
from llmfoundry.runs.opening import Run
from llmfoundry.runs.quickmt import write_quickmt
from llmfoundry.tasks.translator import TranslatorTask
from llmfoundry.utils.exceptions import ConfigError, InputFileError
from llmfoundry.utils.extras import require
from llmfoundry.utils.filling import filled_folder
from llmfoundry.utils.object_store import Location
from llmfoundry.utils.spilling import scratch_beside

_PIPELINES = {
    "text-generation": "text-generation",
    "text-classification": "text-classification",
    "multi-label-classification": "text-classification",
    "token-classification": "token-classification",
}
_CHOICES = {
    "format": ("merged", "gguf", "mlflow", "ctranslate2"),
    "quantize": (None, "f16", "bf16", "q8_0", "q4_k_m"),
    "dtype": (None, "float32", "bfloat16", "float16", "int8"),
}


@dataclass(frozen=True)
class ExportOptions:
    format: str
    dtype: str | None = None
    quantize: str | None = None
    push: str | None = None
    public: bool = False

    def check(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ConfigError(f"--{name}", f"expected one of {', '.join(filter(None, choices))}; found {value!r}.")
        if self.dtype == "int8" and self.format != "ctranslate2":
            raise ConfigError("--dtype", "int8 is for --format ctranslate2.")
        if self.dtype and self.format == "gguf":
            raise ConfigError("--dtype", "for gguf, choose the type with --quantize.")
        if self.quantize and self.format != "gguf":
            raise ConfigError("--quantize", "it is for --format gguf.")
        if self.format != "merged":
            require(self.format, "--format")
        if self.push is not None:
            pushing.check_can_push(self.push)
        elif self.public:
            raise ConfigError("--public", "it goes with --push.")


def export(run: Run, out: Location, options: ExportOptions) -> None:
    if options.push and not isinstance(out, Path):
        raise ConfigError("--push", "it uploads a folder on this machine, so --out cannot be a URL.")
    options.check()
    writers = {"merged": _write_merged, "gguf": _write_gguf, "mlflow": _write_mlflow, "ctranslate2": _write_ctranslate2}
    try:
        with filled_folder(out) as folder:
            writers[options.format](run, folder, options.quantize or options.dtype)
    except (OSError, SafetensorError) as error:
        raise InputFileError(f"Cannot write it: {getattr(error, 'strerror', None) or error}.").at(str(out)) from None
    if options.push and isinstance(out, Path):
        pushing.push(out, options.push, options.public)


def _write_merged(run: Run, folder: Path, dtype: str | None) -> None:
    with scratch_beside(folder, "merging") as scratch:
        _save_merged(run, folder, getattr(torch, dtype) if dtype else None, scratch)
    (folder / "README.md").write_text(model_card(run), encoding="utf-8")


def _save_merged(run: Run, folder: Path, dtype: torch.dtype | None, scratch: Path) -> None:
    # The adapter goes into the weights as they were published, not into their 4-bit copy.
    config = run.config().with_changes({"model.load_in_4bit": False})
    task, module = run.load_mapped(config, scratch)
    if config.model.has_adapter and config.task.is_causal:
        module.model = merge_adapter(module.model, scratch, dtype)
        task.config = task.config.with_changes({"model.peft_config": None})
    else:
        dtype = dtype or torch.float32
    task.save(module, folder, dtype)


def _write_gguf(run: Run, folder: Path, quantization: str | None) -> None:
    from llmfoundry.runs.gguf.writing import GgufWriter

    writer = GgufWriter(run, quantization or "f16")
    with scratch_beside(folder, "merged") as merged:
        merged.mkdir()
        _write_merged(run, merged, writer.merged_dtype)
        writer.write(merged, folder)


def _write_mlflow(run: Run, folder: Path, dtype: str | None) -> None:
    import mlflow.transformers

    config = run.config()
    if config.task.name not in _PIPELINES:
        reason = f"MLflow loads a transformers pipeline, and there is none for {config.task.name}. Use merged."
        raise ConfigError("--format", reason)
    with scratch_beside(folder, "merged") as merged:
        merged.mkdir()
        _write_merged(run, merged, dtype)
        needed = [f"{name}=={version(name).partition('+')[0]}" for name in ("accelerate", "torch", "transformers")]
        mlflow.transformers.save_model(
            str(merged), str(folder), task=_PIPELINES[config.task.name], pip_requirements=needed
        )


def _write_ctranslate2(run: Run, folder: Path, dtype: str | None) -> None:
    config = run.config()
    if not config.translator:
        reason = (
            "ctranslate2 is for translators that were trained from scratch. Export merged, and give that to "
            "ct2-transformers-converter."
        )
        raise ConfigError("--format", reason)
    task, module = run.load(config, torch.float32)
    assert isinstance(task, TranslatorTask)
    write_quickmt(module.model, task.vocabularies, folder, dtype)
    (folder / "README.md").write_text(model_card(run), encoding="utf-8")
