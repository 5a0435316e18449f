"""The model types that can be written as GGUF, with their settings and weights in llama.cpp's names and layout."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from llmfoundry.models.merge import LazyModel
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.terminal import log

_ARCHITECTURES = {
    "gemma": MODEL_ARCH.GEMMA,
    "gemma2": MODEL_ARCH.GEMMA2,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "mixtral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
}
# The text model inside these is written, without the towers.
_WITH_TOWERS = "gemma3", "mistral3"
# llama.cpp knows the 27B models by their depth, and scales their attention by the width over the heads.
_LAYERS_OF_27B = {MODEL_ARCH.GEMMA2: 46, MODEL_ARCH.GEMMA3: 62}

_TOWER = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")
_ROWS_AT_ONCE = 4096


def cannot_convert(reason: str) -> ConfigError:
    advice = "Export it as merged, and try convert_hf_to_gguf.py from llama.cpp's repository."
    return ConfigError("--format", f"{reason} {advice}")


@dataclass(frozen=True)
class Architecture:
    kind: MODEL_ARCH
    config: Any
    """transformers' config of the text model."""

    @classmethod
    def of(cls, published: Any) -> "Architecture":
        """Raises unless llama.cpp would compute what transformers does."""
        config = published.get_text_config() if published.model_type in _WITH_TOWERS else published
        if config.model_type not in _ARCHITECTURES:
            known = ", ".join(name.removesuffix("_text") for name in _ARCHITECTURES)
            raise cannot_convert(f"gguf is written for {known}, and this model is a {config.model_type}.")
        if config is not published and getattr(config, "final_logit_softcapping", None):
            raise cannot_convert(f"transformers' {published.model_type} ignores the soft-cap that its config has.")
        architecture = cls(_ARCHITECTURES[config.model_type], config)
        if setting := architecture._unsupported_setting():
            raise cannot_convert(f"gguf is not written for a {config.model_type} with its {setting}.")
        if config.model_type.startswith("qwen3") and architecture.rope["rope_type"] == "yarn":
            log.warning("Ollama before 0.30 computes Qwen 3's YaRN wrongly. Use a later version, or llama-server.")
        return architecture

    @property
    def is_gemma(self) -> bool:
        return self.kind in (MODEL_ARCH.GEMMA, MODEL_ARCH.GEMMA2, MODEL_ARCH.GEMMA3)

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        """The settings of the rotary embeddings, or in Gemma 3 those of the layers with full attention."""
        return self.config.rope_parameters.get("full_attention", self.config.rope_parameters)

    @property
    def query_scale(self) -> float:
        """What the queries must be multiplied by, since llama.cpp does not read Gemma's `query_pre_attn_scalar`."""
        if self.kind not in _LAYERS_OF_27B:
            return 1.0
        config = self.config
        is_27b = config.num_hidden_layers == _LAYERS_OF_27B[self.kind]
        assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_size
        return (assumed / config.query_pre_attn_scalar) ** 0.5

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        config, window = self.config, getattr(self.config, "sliding_window", None)
        # llama.cpp has no sliding window for the others. They are the same model up to the window's length.
        context = min(config.max_position_embeddings, window) if window and not self.is_gemma else None
        writer.add_context_length(context or config.max_position_embeddings)
        writer.add_vocab_size(config.vocab_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._add_rope(writer)
        if experts := getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None):
            writer.add_expert_count(experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
            writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", config.intermediate_size))
        if self.kind in _LAYERS_OF_27B and (period := self._window_period()):
            writer.add_sliding_window(config.sliding_window)
            writer.add_sliding_window_pattern(period)
        if self.kind == MODEL_ARCH.GEMMA2:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if cap := getattr(config, "final_logit_softcapping", None):
            writer.add_final_logit_softcapping(cap)

    def _add_rope(self, writer: gguf.GGUFWriter) -> None:
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        if local := self.config.rope_parameters.get("sliding_attention"):
            writer.add_rope_freq_base_swa(local["rope_theta"])
        if self.rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.rope["rope_type"]))
            writer.add_rope_scaling_factor(self.rope["factor"])
        if self.rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])

    def _window_period(self) -> int | None:
        """Returns N if every Nth layer has full attention and the others have the window, and some layer is full."""
        is_full = [kind == "full_attention" for kind in self.config.layer_types]
        period = is_full.index(True) + 1 if any(is_full) else 1
        return period if is_full == [(number + 1) % period == 0 for number in range(len(is_full))] else None

    def _unsupported_setting(self) -> str | None:
        config, rope = self.config, self.rope
        scalings = ("default", "linear", "yarn", *(["llama3"] if self.kind == MODEL_ARCH.LLAMA else []))
        yarn_extras = "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        is_gemma2, is_moe = self.kind == MODEL_ARCH.GEMMA2, self.kind == MODEL_ARCH.QWEN3MOE
        unsupported = {
            "rope_parameters": rope["rope_type"] not in scalings or any(map(rope.get, yarn_extras)),
            "activation": not activation.startswith("gelu") if self.is_gemma else activation != "silu",
            "attention_bias": getattr(config, "attention_bias", False) and self.kind != MODEL_ARCH.LLAMA,
            "layer_types": self.kind in _LAYERS_OF_27B and not self._window_period(),
            "missing soft-caps": is_gemma2 and not (config.attn_logit_softcapping and config.final_logit_softcapping),
            "dense layers": is_moe and (config.mlp_only_layers or config.decoder_sparse_step != 1),
            "norm_topk_prob": is_moe and not config.norm_topk_prob,
        }
        return next((name for name, is_unsupported in unsupported.items() if is_unsupported), None)


@dataclass(frozen=True)
class Tensor:
    """A weight that is read on demand, so that only one is in memory at a time."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]

    def stored_type(self, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
        """Vectors and routers stay in fp32, and rows that do not fill whole blocks are not quantized."""
        if len(self.shape) == 1 or "ffn_gate_inp" in self.name:
            return GGMLQuantizationType.F32
        return GGMLQuantizationType.F16 if self.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted

    def stored_bytes(self, kind: GGMLQuantizationType) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, kind))

    def stored_as(self, kind: GGMLQuantizationType) -> NDArray[np.generic]:
        pieces = self.read().reshape(-1, self.shape[-1]).split(_ROWS_AT_ONCE)
        return np.concatenate([gguf.quantize(rows.float().numpy(), kind) for rows in pieces])


def tensors_of(model: LazyModel, architecture: Architecture) -> list[Tensor]:
    names = gguf.get_tensor_name_map(architecture.kind, architecture.config.num_hidden_layers)
    tensors = [*_rope_factors(architecture)]
    for stored in _parts(model):
        if not (ours := names.get_name(stored.name, try_suffixes=(".weight", ".bias"))):
            # This is the head of a Gemma, if training has untied it from the embeddings.
            raise cannot_convert(f"llama.cpp has no place for this model's {stored.name}.")
        tensors.append(Tensor(ours, stored.shape, partial(_in_their_layout, ours, stored, architecture)))
    return tensors


def read_back(file: Path, architecture: Architecture, like: LazyModel) -> LazyModel:
    """Returns the model with the weights that llama.cpp finds in the file."""
    names = gguf.get_tensor_name_map(architecture.kind, architecture.config.num_hidden_layers)
    stored, own = {each.name: each for each in _TensorReader(file).tensors}, _text_weights(like)

    def values_of(name: str) -> torch.Tensor:
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias")) or name]
        return _in_our_layout(tensor.name, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), architecture)

    def read(weight: torch.Tensor) -> torch.Tensor:
        if not (name := own.get(weight)):
            return like.read(weight)
        parts = [*map(values_of, _names_of_parts(name))]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    return LazyModel(like.model, read)


class _TensorReader(gguf.GGUFReader):
    """Steps over the lists in the header. gguf would take seconds to make arrays of each token and each merge."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, orig_offs + struct.calcsize("<IQ")
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + int.from_bytes(data[end : end + 8], "little")
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end - orig_offs, [], [], [GGUFValueType.ARRAY]


def _text_weights(model: LazyModel) -> dict[torch.Tensor, str]:
    """Returns the name that each weight has without towers. Tied weights go by that of the embeddings."""
    names: dict[torch.Tensor, str] = {}
    for key, weight in model.weights.items():
        if not _TOWER.match(key):
            names.setdefault(weight, _TEXT_MODEL.sub("model.", key).replace("model.lm_head", "lm_head"))
    return names


def _names_of_parts(name: str) -> list[str]:
    """transformers joins two of the experts' matrices, which llama.cpp keeps apart."""
    if name.endswith("experts.gate_up_proj"):
        return [f"{name.replace('gate_up', half)}.weight" for half in ("gate", "up")]
    return [f"{name}.weight" if name.endswith("experts.down_proj") else name]


def _parts(model: LazyModel) -> Iterator[Tensor]:
    def split(values: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
        return values.chunk(count, 1) if count > 1 else (values,)

    def read(name: str, weight: torch.Tensor, count: int, number: int) -> torch.Tensor:
        return split(model.to_store(name, weight), count)[number]

    for weight, name in _text_weights(model).items():
        names = _names_of_parts(name)
        for number, part in enumerate(split(weight, len(names))):
            yield Tensor(names[number], tuple(part.shape), partial(read, name, weight, len(names), number))


def _in_their_layout(name: str, stored: Tensor, architecture: Architecture) -> torch.Tensor:
    values = stored.read()
    if _is_interleaved(name, architecture):
        values = values.unflatten(0, (-1, 2, architecture.head_size // 2)).transpose(1, 2).flatten(0, 2)
    offset, scale = _offset_and_scale(name, architecture)
    return values if (offset, scale) == (0, 1) else (values.float() + offset) * scale


def _in_our_layout(name: str, values: torch.Tensor, architecture: Architecture) -> torch.Tensor:
    if _is_interleaved(name, architecture):
        values = values.unflatten(0, (-1, architecture.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
    offset, scale = _offset_and_scale(name, architecture)
    return values if (offset, scale) == (0, 1) else values / scale - offset


def _is_interleaved(name: str, architecture: Architecture) -> bool:
    """transformers rotates a head's first half with its second, and llama.cpp each entry with its neighbour."""
    return architecture.kind == MODEL_ARCH.LLAMA and name.split(".")[-2] in ("attn_q", "attn_k")


def _offset_and_scale(name: str, architecture: Architecture) -> tuple[int, float]:
    layer = name.split(".")[-2]
    is_query = (architecture.kind, layer) in ((MODEL_ARCH.GEMMA2, "attn_q"), (MODEL_ARCH.GEMMA3, "attn_q_norm"))
    # Gemma stores the weights of a norm minus 1.
    return int(architecture.is_gemma and layer.endswith("norm")), architecture.query_scale if is_query else 1


def _rope_factors(architecture: Architecture) -> Iterator[Tensor]:
    """Llama 3 slows each rotary frequency by a factor of its own, which llama.cpp reads from a tensor."""
    if architecture.rope["rope_type"] == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](architecture.config, "cpu")
        plain = architecture.rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        yield Tensor("rope_freqs.weight", (len(scaled),), lambda: plain / scaled)
