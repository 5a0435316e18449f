"""Exports a run's model for other tools. Nothing appears in the folder until all of it is written."""

import json
import shutil
from contextlib import chdir
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from llmfoundry.data.chat.tokenization import adds_bos
from llmfoundry.models.load import without_load_report
from llmfoundry.models.merge import LazyModel, Survival
from llmfoundry.models.quantization import round_as_quantized, stored_format
from llmfoundry.runs.export.check import ExportCheck, first_sequences, name_of, starting_model
from llmfoundry.runs.export.publish import check_can_push, model_card, push
from llmfoundry.runs.export.quickmt import score_targets, write_quickmt
from llmfoundry.runs.run import Run
from llmfoundry.storage.location import Location
from llmfoundry.storage.output_folder import filled_folder
from llmfoundry.storage.spill import scratch_beside, spilling_conversions
from llmfoundry.tasks.task import Task, TaskModule
from llmfoundry.tasks.translator import TranslatorTask
from llmfoundry.utils.exceptions import ConfigError, InputFileError
from llmfoundry.utils.extras import require
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.terminal import log

_PIPELINES = {
    "text-generation": "text-generation",
    "text-classification": "text-classification",
    "multi-label-classification": "text-classification",
    "token-classification": "token-classification",
}
_CHOICES = {
    "format": ("merged", "gguf", "mlflow", "ctranslate2"),
    "quantize": (None, "f32", "f16", "bf16", "q8_0", "q4_k_m"),
    "dtype": (None, "float32", "bfloat16", "float16", "int8"),
}
# By the base model's type. A narrower one than that would also round the weights that training has left alone.
_CANDIDATES = {torch.bfloat16: (torch.bfloat16, torch.float16), torch.float16: (torch.float16,)}
_GGUF_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
_WITHOUT_IMAGES = {
    "gguf": (
        "and a GGUF file holds no vision tower. Export merged, and run llama.cpp's convert_hf_to_gguf.py on that "
        "folder twice: as it is for the text model, and with --mmproj for the tower."
    ),
    "mlflow": "and MLflow's pipeline for text generation takes none. Export merged, and serve that folder.",
}
_PROMPT = "llmfoundryprompt"


@dataclass(frozen=True)
class ExportOptions:
    format: str
    dtype: str | None = None
    quantize: str | None = None
    push: str | None = None
    public: bool = False
    original_base: bool = False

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
            check_can_push(self.push)
        elif self.public:
            raise ConfigError("--public", "it goes with --push.")


def export(run: Run, out: Location, options: ExportOptions) -> None:
    if options.push and not isinstance(out, Path):
        raise ConfigError("--push", "it uploads a folder on this machine, so --out cannot be a URL.")
    if run.has_images and options.format in _WITHOUT_IMAGES:
        raise ConfigError("--format", f"the run was trained on images, {_WITHOUT_IMAGES[options.format]}")
    options.check()
    writers = {"merged": _write_merged, "gguf": _write_gguf, "mlflow": _write_mlflow, "ctranslate2": _write_ctranslate2}
    try:
        with filled_folder(out) as folder, scratch_beside(folder, "merging") as scratch:
            scratch.mkdir()
            writers[options.format](run, folder, options, scratch)
    except (OSError, SafetensorError) as error:
        raise InputFileError(f"Cannot write it: {getattr(error, 'strerror', None) or error}.").at(str(out)) from None
    if options.push and isinstance(out, Path):
        push(out, options.push, options.public, options.format)


def _write_merged(run: Run, folder: Path, options: ExportOptions, scratch: Path) -> Task:
    task, module, check = _load(run, options, scratch)
    candidates = _CANDIDATES.get(check.start.config.dtype, ()) if check.start else ()
    dtype = getattr(torch, options.dtype) if options.dtype else check.narrowest(candidates)
    task.save(module, folder, dtype)
    if options.dtype == "float16" and check.overflows_float16:
        log.warning("The model's activations may overflow in float16. Serve it in float32, or export it as bfloat16.")
    survival, name = check.survival(_read_back(folder, check.exact)), name_of(dtype)
    advice = (
        f'Serve it in {name}: `dtype="auto"` in transformers, or `--dtype {name}` in vLLM. Loading it in another '
        "16-bit type can round the training away."
    )
    _describe(run, folder, options, name, survival, advice)
    return task


def _write_gguf(run: Run, folder: Path, options: ExportOptions, scratch: Path) -> None:
    from llmfoundry.runs.export.gguf.file import GgufWriter

    writer = GgufWriter(run, options.quantize)
    *_, check = _load(run, options, scratch)
    names = {dtype: name for name, dtype in _GGUF_TYPES.items()}
    # fp16 keeps three more bits than bf16 does, so quantizing starts from it too.
    kind = options.quantize or names[check.narrowest([torch.float16, torch.bfloat16])]
    writer.write(check.exact.rounded(_GGUF_TYPES.get(kind, torch.float16)), folder, kind, scratch)
    survival = check.survival(writer.read_back(folder, check.exact))
    _describe(run, folder, options, kind, survival, f"Serve it in {kind}. Quantizing can round the training away.")


def _write_mlflow(run: Run, folder: Path, options: ExportOptions, scratch: Path) -> None:
    import mlflow.transformers

    if (name := run.config().task.name) not in _PIPELINES:
        reason = f"MLflow loads a transformers pipeline, and there is none for {name}. Use merged."
        raise ConfigError("--format", reason)
    (merged := scratch / "model").mkdir()
    task = _write_merged(run, merged, options, scratch)
    needed = [f"{each}=={version(each).partition('+')[0]}" for each in ("accelerate", "torch", "transformers")]
    settings: dict[str, Any] = {
        "pip_requirements": needed,
        "prompt_template": _mlflow_prompt(task, merged / "chat_template.jinja"),
    }
    if task.config.task.is_causal:
        # The pipeline would sample. A caller can override only the settings that are named here.
        greedy = {"do_sample": False, "temperature": 1.0, "repetition_penalty": 1.0}
        settings["model_config"] = greedy | {"max_new_tokens": run.longest_reply}
    # MLflow stores the path that it is given. With the dot, it cannot take that for a name on the hub.
    with chdir(scratch):
        mlflow.transformers.save_model(f"./{merged.name}", str(folder), task=_PIPELINES[name], **settings)
    shutil.copyfile(merged / "README.md", folder / "README.md")


def _mlflow_prompt(task: Task, template: Path) -> str | None:
    """MLflow's pipeline is given plain text, so it uses no chat template. This puts the same text around a prompt."""
    is_for_documents = task.config.first_dataset.apply_chat_template and not task.is_templated
    if is_for_documents or not (task.template and template.exists()):
        return None
    tokenizer, chat = task.tokenizer, [{"role": "user", "content": _PROMPT}]
    options = {"chat_template": template.read_text("utf-8"), "add_generation_prompt": True, "tokenize": False}
    text = tokenizer.apply_chat_template([*map(task.template.renderer.adapted, chat)], **options)
    if adds_bos(tokenizer):
        # The pipeline adds that one itself.
        text = text.removeprefix(tokenizer.bos_token)
    return text.replace("{", "{{").replace("}", "}}").replace(_PROMPT, "{prompt}") if _PROMPT in text else None


def _write_ctranslate2(run: Run, folder: Path, options: ExportOptions, scratch: Path) -> None:
    if not isinstance(run.tuned_task(run.config()), TranslatorTask):
        reason = (
            "ctranslate2 is for translators that were trained from scratch. Export merged, and give that to "
            "ct2-transformers-converter."
        )
        raise ConfigError("--format", reason)
    task, module, check = _load(run, options, scratch)
    assert isinstance(task, TranslatorTask)
    write_quickmt(module.model, task.vocabularies, folder, options.dtype)
    survival = check.survival_of_scores(score_targets(folder, task.vocabularies, check.pairs))
    kind = options.dtype or "float32"
    _describe(run, folder, options, kind, survival, f"Serve it in {kind}.")


def _load(run: Run, options: ExportOptions, scratch: Path) -> tuple[Task, TaskModule, ExportCheck]:
    """Returns the task, which now saves a whole model, with the trained module and the check of its export."""
    model = run.config().model
    if options.original_base and not model.quantization:
        raise ConfigError("--original-base", "it is for a run with model.load_in_4bit or model.load_in_8bit.")
    config = run.config().with_changes({"model": model.with_quantization(None)})
    task, module = run.load_mapped(config, scratch / "trained")
    start = starting_model(run, config, task, scratch / "start")
    if model.quantization and not options.original_base and not stored_format(task.architecture):
        # The adapter has learned on these values, and has learned to make up for their errors.
        round_as_quantized(
            filter(None, (module.model, start)), model.quantization, run.training_dtype, scratch / "base"
        )
    check = ExportCheck(module.model, start, first_sequences(task), module.vision, bool(model.train_vision))
    whole = task.config.with_changes({"model.peft_config": None, "model.pretrained_lora_id_or_path": None})
    return task.with_config(whole), module, check


def _read_back(folder: Path, like: LazyModel) -> LazyModel:
    """Loads what was written as transformers does for a user. The weights stay on the disk."""
    attention = "eager" if like.model.config._attn_implementation == "eager" else None
    options = {"dtype": "auto", "attn_implementation": attention, "use_kernels": False}
    with without_load_report(), spilling_conversions(sum(each.stat().st_size for each in folder.iterdir())):
        return LazyModel(type(like.model).from_pretrained(folder, **options))


def _describe(
    run: Run, folder: Path, options: ExportOptions, kind: str, survival: Survival | None, advice: str
) -> None:
    """Says how much of the training the export keeps, and writes the same into its card."""
    unknown = "cannot be compared with the model that the run started from, which is gone or has changed"
    verdict = f"In {kind}, the export {survival or unknown}."
    if not survival or survival.is_enough:
        log.info(verdict)
    elif options.dtype or options.quantize:
        flag = user_key("--dtype" if options.dtype else "--quantize")
        log.warning(f"{verdict} Without {flag}, it is written in a type that keeps the training.")
    else:
        log.warning(verdict)
    if options.original_base:
        advice += " The adapter is merged into the unquantized base, and the figures below are of the quantized one."
    if tools := run.report["plan"].get("tools"):
        (folder / "tools.json").write_text(json.dumps(tools, indent=2) + "\n", encoding="utf-8")
        advice += " It was trained with the tools of `tools.json`, so send those with each request."
    (folder / "README.md").write_text(model_card(run, f"{verdict} {advice}"), encoding="utf-8")
