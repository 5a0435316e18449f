"""A model without its run: an export, an adapter, a `final/` that has moved, or a name on the hub.

It is used as a `Run` is. A folder that we have saved says how its rows were read, and any other is known by its class.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from pydantic import ValidationError
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, hub

from llmfoundry.checkpoints.records import METRICS
from llmfoundry.checkpoints.run_folder import FINAL, REPORT, check_final
from llmfoundry.checkpoints.store import CHECKPOINTS
from llmfoundry.checkpoints.stored_config import CONFIG
from llmfoundry.config import Config
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.model import QUANTIZATIONS, ModelConfig, ProcessorConfig, TokenizerConfig
from llmfoundry.config.schema.task import TEXT_GENERATION, TEXT_TO_TEXT, TaskConfig
from llmfoundry.data.rows.tools import parse_tools
from llmfoundry.distributed.world import settle_deepspeed_device
from llmfoundry.engines.precision import COMPUTE_DTYPES, precision_for_use
from llmfoundry.engines.spread import move_or_spread
from llmfoundry.models.attention.forest import without_cudnn_attention
from llmfoundry.models.generation.generator import USUAL_NEW_TOKENS
from llmfoundry.models.hub import go_offline_if_unreachable, pinned, reporting_unavailable
from llmfoundry.models.identity import check_same_base
from llmfoundry.models.lora.stored import merged_model_around, tokenizer_of_adapter
from llmfoundry.models.quantization import compute_in_fp32
from llmfoundry.models.save import USAGE_FILE, model_names
from llmfoundry.models.translator import TranslatorConfig
from llmfoundry.models.vision.processor_files import template_for_images
from llmfoundry.preflight.openers import opener_for
from llmfoundry.runs.run import Run, opened_run, reading
from llmfoundry.storage import folders
from llmfoundry.storage.location import Location, Url, locate
from llmfoundry.storage.output_folder import UNFINISHED
from llmfoundry.tasks.task import Task, TaskModule
from llmfoundry.utils.exceptions import ConfigError, ModelUnavailableError, RunFolderError
from llmfoundry.utils.terminal import log

# By the end of the name of transformers' class, or by peft's name for it.
_TASKS = {
    ("ForSequenceClassification", "SEQ_CLS"): "text-classification",
    ("ForTokenClassification", "TOKEN_CLS"): "token-classification",
    ("ForQuestionAnswering", "QUESTION_ANS"): "question-answering",
    ("SEQ_2_SEQ_LM",): TEXT_TO_TEXT,
}
_OTHER_FORMATS = {
    "*.gguf": "It is a GGUF model, which llama.cpp and Ollama run. Name its run, or a merged export.",
    "model.bin": "It is a CTranslate2 model, which quickmt runs. Name its run.",
    UNFINISHED: "The command that wrote it did not finish. Export it again.",
}


@dataclass(frozen=True)
class Pretrained:
    location: str
    """What the user named, for messages."""

    name: str
    """A folder on this machine, or a name on the hub."""

    trust_code: bool = False

    @property
    def longest_reply(self) -> int:
        return self.config().task.max_new_tokens or USUAL_NEW_TOKENS

    @property
    def training_dtype(self) -> torch.dtype:
        """The type that an adapter's base was quantized from."""
        return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(self._usage.get("dtype", ""), torch.float32)

    def config(self) -> Config:
        """Returns a config for this model. Its data set has the format of the rows, and no file."""
        with reporting_unavailable(self.location):
            try:
                # A stranger's file must not name code to run, nor have its `${...}` filled in.
                dataset = FormatConfig.model_validate(self._usage.get("dataset", {})).model_dump(exclude_unset=True)
                # Nor may it say where images are looked for.
                dataset |= {"image_folder": None, "fetch_images": False}
                settings = {"task": TaskConfig.model_validate(self._task_settings()), "model": self._model}
                config = Config.model_validate({**settings, "train_loader": {"dataset": {**dataset, "path": "rows"}}})
            except ValidationError as error:
                problem = error.errors()[0]
                raise ValueError(f"its {'.'.join(map(str, problem['loc']))} is not valid: {problem['msg']}") from None
        return self.with_model(config)

    def with_model(self, config: Config) -> Config:
        """Returns any config with this model, its tokenizer and its processor in place of its own."""
        with reporting_unavailable(self.location):
            # Where an adapter has no tokenizer, that of its base is used.
            name = tokenizer_of_adapter(self.name) if self._adapter else None
            tokenizer = TokenizerConfig(name=name, chat_template_date=self._usage.get("chat_template_date"))
        own = {"model": self._model, "tokenizer": tokenizer, "is_stock_model": False, "optimizer.disable_grad": []}
        return config.with_changes({**own, "processor": ProcessorConfig()})

    def tuned_task(self, config: Config) -> Task:
        """Returns the task whose `load_module` gives this model."""
        self._check_remote_code()
        task = opener_for(self.with_model(config)).stored_task(Path())
        if not (task.has_own_template or self._usage):
            # Some models are published with a template for their processor alone.
            template = template_for_images(task.config.model, task.architecture)
            templated = self.with_model(config).with_changes({"tokenizer.chat_template": template})
            task = opener_for(templated).stored_task(Path()) if template else task
        if self._adapter:
            try:
                check_same_base(task.config.model, task.architecture)
            except ConfigError:
                base = self._model.pretrained_model_name_or_path
                reason = f"{base} is no longer the model that this adapter was trained on. {self._about_base}"
                raise ModelUnavailableError(self.location, reason) from None
        if self._usage.get("is_preprocessed"):
            log.warning(f"{self.location} was trained on what a preprocessing_fn wrote, and only its run applies that.")
        task.is_templated = bool(self._usage.get("is_templated", task.has_own_template))
        task.tools, task.had_images = parse_tools(self._usage.get("tools")), bool(self._usage.get("has_images"))
        return task

    def restore(self, module: TaskModule) -> TaskModule:
        return module

    @cached_property
    def _usage(self) -> dict[str, Any]:
        return self._read(USAGE_FILE)

    @cached_property
    def _adapter(self) -> dict[str, Any]:
        return self._read(ADAPTER_CONFIG_NAME)

    @cached_property
    def _model(self) -> ModelConfig:
        settings: dict[str, Any] = {"pretrained_model_name_or_path": self.name}
        if self._adapter:
            base = str(self._adapter.get("base_model_name_or_path") or "")
            if not (Path(base).is_dir() if base.startswith((".", "/")) else base):
                raise ModelUnavailableError(self.location, f"its base model {base!r} is not there. {self._about_base}")
            settings = {
                "pretrained_model_name_or_path": base,
                "revision": self._adapter.get("revision"),
                "pretrained_lora_id_or_path": self.name,
                **{each.key: True for each in QUANTIZATIONS if self._usage.get(each.key)},
            }
        return ModelConfig(**settings, trust_remote_code=self.trust_code)

    @property
    def _about_base(self) -> str:
        return f"Write where its base is now under base_model_name_or_path in its {ADAPTER_CONFIG_NAME}."

    def _task_settings(self) -> dict[str, Any]:
        architecture = {} if self._adapter else self._read(CONFIG_NAME, is_required=True)
        classes = [self._adapter.get("task_type") or "", *(architecture.get("architectures") or ())]
        name = next((task for ends, task in _TASKS.items() if any(each.endswith(ends) for each in classes)), None)
        if name == "text-classification" and architecture.get("problem_type") == "multi_label_classification":
            name = "multi-label-classification"
        is_decoder = any(architecture.get(key) for key in ("is_decoder", "is_encoder_decoder", "causal"))
        if not (name or is_decoder) and architecture.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            raise ValueError("it is an encoder that has not been trained for a task. Finetune it first")
        if architecture.get("model_type") == TranslatorConfig.model_type:
            raise ValueError("a translator that was trained from scratch needs its run. Name that run's save_folder")
        usual = TEXT_TO_TEXT if architecture.get("is_encoder_decoder") else TEXT_GENERATION
        settings = {"name": name or usual, **self._usage.get("task", {})}
        if settings["name"] == "question-answering":
            settings.setdefault("allow_no_answer", False)
        if settings["name"].endswith("classification") and architecture:
            names = architecture.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
            if len(names) < 2 or architecture.get("problem_type") == "regression":
                raise ValueError("it gives scores and not classes, and regression is not offered")
            settings["labels"] = [names[number] for number in sorted(names, key=int)]
        elif settings["name"].endswith("classification") and "labels" not in settings:
            raise ValueError("an adapter does not hold the labels of its head. Merge it into its base with peft")
        return settings

    def _check_remote_code(self) -> None:
        name = pinned(self._model).pretrained_model_name_or_path
        with reporting_unavailable(name):
            written, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=self._model.revision)
        needs_code = written.get("auto_map") and written.get("model_type") not in transformers.CONFIG_MAPPING
        if needs_code and not self.trust_code:
            raise ConfigError(
                "--trust-code", f"{name} needs the Python code that comes with it. If you trust it, set this."
            )

    def _read(self, file: str, is_required: bool = False) -> dict[str, Any]:
        raising = (f"_raise_exceptions_for_{kind}" for kind in ("missing_entries", "connection_errors"))
        with reporting_unavailable(self.name):
            found = hub.cached_file(self.name, file, **dict.fromkeys(raising, is_required))
            return dict(json.loads(Path(found).read_bytes())) if found else {}


Model = Run | Pretrained


@contextmanager
def opened_model(path: str | Path, trust_code: bool = False) -> Iterator[Model]:
    """Opens a run as `opened_run` does, and anything else as a model."""
    named = locate(path).resolve()
    with reading(named):
        is_run = _is_in_a_run(named)
    if is_run:
        with opened_run(path, trust_code) as run:
            yield run
        return
    settle_deepspeed_device()
    if isinstance(named, Url):
        with TemporaryDirectory(dir=folders.cache_folder().resolve(), ignore_cleanup_errors=True) as folder:
            with reading(named):
                named.download_folder(Path(folder), lambda name: model_names([name]) or name == UNFINISHED)
            yield Pretrained(str(path), _model_folder(Path(folder), str(path)), trust_code)
    elif _may_be_on_the_hub(str(path)):
        go_offline_if_unreachable()
        yield Pretrained(str(path), str(path), trust_code)
    else:
        yield Pretrained(str(path), _model_folder(named, str(path)), trust_code)


def load_for_use(model: Model, task: Task, device: torch.device) -> tuple[Any, str]:
    """Returns the model's module on `device`, or spread over all devices, and the precision to compute in."""
    # On a CPU, generating token by token is no faster in 16 bits, and a probability would depend on its batch.
    precision = precision_for_use("fp32" if device.type == "cpu" else task.config.precision, device, task.architecture)
    dtype = COMPUTE_DTYPES[precision]
    if task.config.model.quantization and dtype == torch.float32 and model.training_dtype != dtype:
        # Dequantized to fp32, the weights would differ from the run's by more than a short run changes them.
        module = task.load_module(model.training_dtype, device)
        compute_in_fp32(module)
    else:
        module = task.load_module(dtype, device)
    module = model.restore(module).eval()
    move_or_spread(module.model, device)
    return module, precision


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """A model that is spread over devices may have layers on the CPU."""
    autocast = partial(torch.autocast, dtype=COMPUTE_DTYPES[precision], enabled=precision != "fp32")
    with without_cudnn_attention(), autocast(device.type), autocast("cpu"):
        yield


def _is_in_a_run(named: Location) -> bool:
    """A model may have been moved next to the user's own config.yaml, which does not make that folder a run."""
    if named.name == FINAL and (named.parent / CONFIG).exists():
        return any((named.parent / record).exists() for record in (REPORT, METRICS))
    return not _has_model(named) and (named.parent.name == CHECKPOINTS or (named / CONFIG).exists())


def _has_model(folder: Location) -> bool:
    return any((folder / name).exists() for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME))


def _may_be_on_the_hub(name: str) -> bool:
    """A path that starts in a folder here is mistyped, and is nothing to ask the hub about."""
    parts = Path(name).parts
    return len(parts) in (1, 2) and not name.startswith(("/", ".", "~")) and not Path(parts[0]).exists()


def _model_folder(folder: Path, as_named: str) -> str:
    for pattern, reason in _OTHER_FORMATS.items():
        if folder.match(pattern) or any(folder.glob(pattern)):
            raise RunFolderError(reason).at(as_named)
    if (folder / "MLmodel").exists():
        folder /= "model"
    if not _has_model(folder):
        reason = "It is not a run's save_folder, nor one of its checkpoints, nor a folder with a model or an adapter."
        raise RunFolderError(reason).at(as_named)
    check_final(folder)
    return merged_model_around(str(folder)) or str(folder)
