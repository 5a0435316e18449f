"""Builds the model to train, with its weights or without."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from llmfoundry.config.schema.model import ModelSpec
from llmfoundry.models import overrides, quantization, towers
from llmfoundry.models.families import attention_cap, family_of, has_own_head, sees_later_tokens
from llmfoundry.models.fused.experts import ungroup_odd_experts
from llmfoundry.models.hub import generation_arguments, hub_arguments, load_architecture, reporting_unavailable
from llmfoundry.models.identity import adapts_tower, other_base
from llmfoundry.models.lora.adapter import add_lora, draw_adapters, read_adapter
from llmfoundry.storage.spill import spilling_conversions
from llmfoundry.utils.compat import without_allocator_warm_up
from llmfoundry.utils.exceptions import ConfigError, ModelUnavailableError
from llmfoundry.utils.seeds import derive_seed

_NEEDS = {"CausalLM": "a decoder that sees no later tokens", "Seq2SeqLM": "an encoder-decoder"}


@dataclass(frozen=True)
class ModelKind:
    name: str
    """The end of the name of transformers' `AutoModelFor...` class."""

    peft_name: str

    @property
    def has_new_head(self) -> bool:
        return not self.name.endswith("LM")

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, f"AutoModelFor{self.name}")

    def class_for(self, spec: ModelSpec, architecture: Any) -> Any:
        """Return the auto class to build. A causal model with towers gets its published class, so it is saved in it."""
        is_text_class = any(name.endswith("ForCausalLM") for name in architecture.architectures or ())
        stays_text = spec.is_stock or (is_text_class and towers.has_text_only_class(architecture))
        if self is CAUSAL_LM and towers.has_towers(architecture) and not stays_text:
            return transformers.AutoModelForImageTextToText
        return self.auto_class

    def is_stored_in(self, architecture: Any) -> bool:
        """Whether the stored model has this kind's head. Heads for sequences and for tokens count as one kind."""
        ending = "Classification" if self.name.endswith("Classification") else f"For{self.name}"
        return any(name.endswith(ending) for name in architecture.architectures or ())

    def check(self, architecture: Any, task: str) -> bool:
        is_known = type(architecture) in self.auto_class._model_mapping or getattr(architecture, "auto_map", None)
        is_known = is_known or (self is CAUSAL_LM and towers.has_towers(architecture))
        is_misfit = self.name == "CausalLM" and sees_later_tokens(architecture)
        if not is_known or is_misfit or bool(architecture.is_encoder_decoder) != (self.name == "Seq2SeqLM"):
            needed = _NEEDS.get(self.name, "an encoder or a decoder")
            raise ConfigError("task.name", f"this {architecture.model_type} cannot do {task}, which needs {needed}.")
        return True

    def check_weight_names(self, architecture: Any) -> None:
        """A few of transformers' classes call their base by another name than the same model's checkpoints do."""
        own = self.auto_class._model_mapping.get(type(architecture), None)
        for name in (each for each in architecture.architectures or () if own and each.endswith("ForCausalLM")):
            if getattr(transformers, name, own).base_model_prefix != own.base_model_prefix:
                reason = f"transformers' {own.__name__} cannot read the weights of a {name}. Use another model."
                raise ConfigError("task.name", reason)


CAUSAL_LM = ModelKind("CausalLM", "CAUSAL_LM")


def check_has_its_tower(spec: ModelSpec, architecture: Any) -> None:
    """Raises if a model of a type that reads images is built in its class for text alone."""
    if towers.has_text_only_class(architecture) and CAUSAL_LM.class_for(spec, architecture) is CAUSAL_LM.auto_class:
        problem = "the model's text-only class, which has no vision tower."
        if spec.model.pretrained_lora_id_or_path:
            advice = "For images, train a new adapter without it."
            raise ConfigError("model.pretrained_lora_id_or_path", f"it was made for {problem} {advice}")
        advice = "For images, name the model that was published with its tower."
        raise ConfigError("model.pretrained_model_name_or_path", f"it is stored in {problem} {advice}")


def build_empty_model(spec: ModelSpec, architecture: Any, kind: ModelKind) -> Any:
    """Builds the model with parameters that have their shape and `requires_grad`, and no memory. Buffers are real."""
    quantization.check_setting(spec.model, architecture)
    if spec.model.has_adapter or quantization.stored_format(architecture):
        quantization.import_without_hub_kernel()
    model = _without_weights(spec, architecture, kind)
    model.tie_weights()
    if spec.model.pretrained and has_own_head(architecture) and not kind.has_new_head:
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    with torch.device("meta"):
        model = _choose_trained(model, spec, kind)
    if spec.model.quantization:
        quantization.check_only_adapters_change_layers(model, spec.model.quantization)
    return _ready_to_run(model, spec, kind)


def load_model(
    spec: ModelSpec, architecture: Any, kind: ModelKind, dtype: torch.dtype | None, device: torch.device | None
) -> Any:
    """Loads the model on the CPU, or on `device` if it is quantized.

    With no `dtype`, the weights keep their stored type, and so stay memory-mapped.
    """
    return _ready_to_run(_load(spec, architecture, kind, dtype, device), spec, kind)


def load_tower(spec: ModelSpec, architecture: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Loads a model of which only the vision tower and the projector have weights, frozen and never quantized."""
    is_adapted = adapts_tower(spec.model)
    settings = spec.model.with_quantization(None) if is_adapted else spec.model.plain
    spec = replace(spec, model=settings.with_changes({"train_vision": False}), frozen_patterns=())
    if spec.model.pretrained and not is_adapted and family_of(architecture):
        architecture = _without_text_layers(architecture)
    # This may happen in the middle of a step, and loading seeds the generators.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        model = towers.without_peft(_load(spec, architecture, CAUSAL_LM, None, None))
    parts = towers.vision_parts(model)
    kept = set(parts.parameters())
    for parameter in model.requires_grad_(False).parameters():
        # Buffers, such as rotary frequencies, keep their type.
        parameter.data = (parameter.data if parameter in kept else torch.empty(0)).to(device, dtype)
    parts.to(device)
    return model.eval()


def _without_text_layers(architecture: Any) -> Any:
    """Their weights would be converted or dequantized for nothing."""
    cut = copy.deepcopy(architecture)
    values = vars(cut.get_text_config())
    values.update({name: [] for name, each in values.items() if isinstance(each, list) and name.endswith("types")})
    values.update(dict.fromkeys(values.keys() & {"num_hidden_layers", "hidden_size_per_layer_input"}, 0))
    return cut


def _load(
    spec: ModelSpec, architecture: Any, kind: ModelKind, dtype: torch.dtype | None, device: torch.device | None
) -> Any:
    if spec.model.has_adapter or quantization.stored_format(architecture):
        quantization.import_without_hub_kernel()
    empty = _without_weights(spec, architecture, kind) if spec.model.pretrained else None
    torch.manual_seed(derive_seed(spec.seed, "weights"))
    if empty is not None:
        item_bytes = getattr(dtype or architecture.dtype, "itemsize", torch.float32.itemsize)
        # Quantized weights go straight to the device.
        on_the_host = 0 if spec.model.quantization else empty.num_parameters()
        with spilling_conversions(on_the_host * item_bytes):
            model = _from_weights(spec, architecture, kind, dtype, device)
        _freeze_as_in(empty, model)
    else:
        model = _from_architecture(spec, architecture, kind)
    model = _choose_trained(model, spec, kind)
    if spec.model.peft_config:
        draw_adapters(model, spec.model.peft_config, spec.seed)
    if adapter := spec.model.pretrained_lora_id_or_path:
        read_adapter(model, adapter)
    return model


def _without_weights(spec: ModelSpec, architecture: Any, kind: ModelKind) -> Any:
    try:
        with init_empty_weights(include_buffers=False), reporting_unavailable(spec.model.pretrained_model_name_or_path):
            return _from_architecture(spec, architecture, kind)
    except ModelUnavailableError as error:
        if changes := spec.model.config_overrides:
            raise overrides.refusal(changes, f"the model cannot be built with it: {vars(error)['reason']}") from None
        raise


def _from_architecture(spec: ModelSpec, architecture: Any, kind: ModelKind) -> Any:
    unquantized = quantization.without_quantization(architecture)
    options = {"trust_remote_code": spec.model.trust_remote_code, **_attention_for(spec, architecture)}
    return kind.class_for(spec, architecture).from_config(unquantized, dtype=torch.float32, **options)


def _from_weights(
    spec: ModelSpec, architecture: Any, kind: ModelKind, dtype: torch.dtype | None, device: torch.device | None
) -> Any:
    name, size = spec.model.pretrained_model_name_or_path, spec.model.quantization
    # A config can claim a narrower type than its file has. Reading in that type would round the weights.
    unclaimed = copy.deepcopy(architecture)
    unclaimed.dtype = None
    quantization.ask_for_dequantizing(unclaimed)
    if spec.model.allow_embedding_resizing:
        unclaimed.get_text_config().vocab_size = load_architecture(spec.model).get_text_config().vocab_size
    build_empty = partial(_without_weights, spec, architecture, kind)
    with reporting_unavailable(name), without_load_report(), without_allocator_warm_up():
        model, report = kind.class_for(spec, architecture).from_pretrained(
            name,
            config=unclaimed,
            dtype=dtype or "auto",
            use_safetensors=spec.model.use_safetensors,
            # Left unset, transformers fetches native code from the hub as soon as the model is on a GPU.
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **hub_arguments(spec.model),
            **({} if kind.has_new_head else generation_arguments(spec.model)),
            **_attention_for(spec, architecture),
            **(quantization.loading_arguments(size, dtype, device, unclaimed, build_empty) if size else {}),
        )
        if quantization.stored_format(architecture) and not size:
            model = quantization.dequantized(model, architecture, dtype)
    new = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    heads = tuple(f"{head}." for head in _head_names(model, kind))
    if missing := [key for key in new if not key.startswith(heads)]:
        reason = (
            f"its files lack {len(missing)} of the weights in the shape that its config gives, such as {missing[0]}."
        )
        raise ModelUnavailableError(name, reason)
    for key in new:
        _draw(model.get_parameter(key), key, getattr(architecture, "initializer_range", 0.02), spec.seed)
    if spec.model.allow_embedding_resizing:
        _add_rows(model, architecture.get_text_config().vocab_size, spec.seed)
    quantization.keep_trainable(model)
    return model


def _freeze_as_in(empty: Any, loaded: Any) -> None:
    """`from_pretrained` unfreezes what a class has frozen, such as Marian's positions or a router's balancing bias."""
    frozen = {name for name, parameter in empty.named_parameters() if not parameter.requires_grad}
    for name, parameter in loaded.named_parameters():
        if name in frozen:
            parameter.requires_grad_(False)


@contextmanager
def without_load_report() -> Iterator[None]:
    """Silences transformers' report, which would list a new head as a fault. The caller raises for real faults."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def _attention_for(spec: ModelSpec, architecture: Any) -> dict[str, str]:
    # SDPA cannot cap the scores. transformers 5.17 would choose it all the same, and leave the cap out.
    return {"attn_implementation": "eager"} if spec.ort or attention_cap(architecture) else {}


def _head_names(model: Any, kind: ModelKind) -> list[str]:
    """The modules that a task adds to the base model, and the pooler, which pretraining often leaves out."""
    names = [name for name, child in model.named_children() if child is not model.base_model]
    if getattr(model.base_model, "pooler", None):
        names.append(f"{model.base_model_prefix}.pooler")
    return [name for name in names if kind.has_new_head and any(True for _ in model.get_submodule(name).parameters())]


def _draw(parameter: torch.nn.Parameter, name: str, deviation: float, seed: int) -> None:
    """Draws a new matrix in fp32 from its name, so that it is the same in whatever type and order an engine loads."""
    if parameter.dim() > 1:
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        parameter.data = deviation * torch.randn(parameter.shape, generator=generator)


@torch.no_grad()
def _add_rows(model: Any, size: int, seed: int) -> None:
    """A new token starts near the mean of the others, so that it takes little probability from them."""
    known = model.config.get_text_config().vocab_size
    if size <= known:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for name, table in {"input": model.get_input_embeddings(), "output": model.get_output_embeddings()}.items():
        if table is not None:
            generator = torch.Generator().manual_seed(derive_seed(seed, "rows", name))
            noise = torch.randn(table.weight[known:].shape, generator=generator).to(table.weight.device)
            table.weight[known:] = table.weight[:known].mean(0, dtype=torch.float32) + 1e-3 * noise


def _choose_trained(model: Any, spec: ModelSpec, kind: ModelKind) -> Any:
    if lora := spec.model.peft_config:
        if lora.task_type not in (None, kind.peft_name):
            raise ConfigError("model.peft_config.task_type", f"for {spec.task_name} it is {kind.peft_name}.")
        saved = [*(lora.modules_to_save or ()), *_head_names(model, kind)]
        lora = lora.model_copy(update={"task_type": kind.peft_name, "modules_to_save": saved or None})
        as_written = spec.is_stock or bool(spec.model.pretrained_lora_id_or_path) or kind is not CAUSAL_LM
        try:
            model = add_lora(model, lora, spec.model.revision, as_written, spec.model.train_vision)
        except ConfigError as error:
            if adapter := spec.model.pretrained_lora_id_or_path:
                raise other_base(adapter, vars(error)["reason"].rstrip(".")) from None
            raise
    else:
        for name, parameter in model.named_parameters():
            if name in spec.stored_weights:
                parameter.requires_grad_(True)
    for pattern in spec.frozen_patterns:
        matched = [parameter for name, parameter in model.named_parameters() if re.search(pattern, f"model.{name}")]
        if not matched:
            raise ConfigError("optimizer.disable_grad", f"{pattern!r} matches no parameter's name.")
        for parameter in matched:
            parameter.requires_grad_(False)
    return model


def _ready_to_run(model: Any, spec: ModelSpec, kind: ModelKind) -> Any:
    if kind is CAUSAL_LM and not spec.is_stock:
        towers.set_towers_aside(towers.without_peft(model), spec.model.train_vision)
    ungroup_odd_experts(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("optimizer.disable_grad", "it leaves nothing to train.")
    return model
