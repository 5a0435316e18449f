"""How much of the fast path a model gets.

An untested type is probed on a shrunken copy, which also shows whether it can be trained before any weights load.
"""

import copy
import dataclasses
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from llmfoundry.config.schema.model import ModelSpec
from llmfoundry.models.families import family_of, image_tokens_of, wants_router_loss
from llmfoundry.models.fused.head import intercepting, logit_cap, logit_scale
from llmfoundry.models.load import CAUSAL_LM, build_empty_model, load_model, without_load_report
from llmfoundry.utils.exceptions import ConfigError

_VOCABULARY, _HEADS, MOST_PARAMETERS = 256, 2, 100_000_000
MLP_WIDTHS = r".*intermediate_size.*|.*ffn_(hidden_size|dim)|n_inner|d_ff"
EXPERTS = r"(num|n|moe_num)_(local_|routed_)?experts"
CHOSEN_EXPERTS = r"num_experts_per_tok(en)?|top_k_experts|moe_(k|topk)"
DELTA_HEADS = r"linear_num_(key_|value_)?heads"
# The largest value that each key keeps. The layers and the sizes of heads stay, because other keys depend on them.
_LIMITS = {
    MLP_WIDTHS: 32,
    EXPERTS: 4,
    CHOSEN_EXPERTS: 2,
    r"n_group|topk_group": 1,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input": 32,
    DELTA_HEADS: _HEADS,
    r"index(er)?_n_heads": _HEADS,
    r"ngram_vocab_size_base": _VOCABULARY,
}
_TOKEN = re.compile(r".*_token_(id|index)")


@dataclass(frozen=True)
class Capabilities:
    packs: bool = False
    """Sequences can be laid end to end in one row, so no padding is computed."""

    shares_prefixes: bool = False
    """A prefix that packed sequences have in common is computed once."""

    slices_head: bool = False
    """The output head runs only on labelled tokens, a slice at a time, so the full logits never exist."""

    unpads: bool = False
    """The layers of a model with a task's head, or of an encoder-decoder, run on no padding."""

    limited_because: str | None = None
    """Why some of these capabilities are missing. The plan prints it."""

    # Each of these is used wherever it applies, unless the device's check finds fault with it.
    fuses_head: bool = True
    uses_flash: bool = True
    fuses_lora: bool = True
    fuses_layers: bool = True
    decodes_on_forests: bool = True
    multiplies_in_fp8: bool = True
    compiles_pointwise: bool = True
    replays_training: bool = True
    replays_decoding: bool = True

    @property
    def skips_padding(self) -> bool:
        return self.packs or self.unpads

    def padded(self, reason: str) -> "Capabilities":
        """Returns a causal model's capabilities without the forest."""
        if not self.packs:
            return self
        return dataclasses.replace(self, packs=False, shares_prefixes=False, limited_because=reason)


PARTS = {
    "slices_head": "the sliced head",
    "fuses_head": "the head's fused loss",
    "packs": "packed sequences",
    "unpads": "layers without padding",
    "shares_prefixes": "shared prefixes",
    "uses_flash": "FlashAttention",
    "fuses_lora": "fused adapters",
    "fuses_layers": "fused layers",
    "decodes_on_forests": "generation on a forest",
    "multiplies_in_fp8": "products in FP8",
    "compiles_pointwise": "compiled pointwise functions",
    "replays_training": "CUDA graphs in training",
    "replays_decoding": "CUDA graphs in decoding",
}
"""The fields that the device's check may turn off, each after those that it builds on, with their names."""

BEGAN_WITH_PADDING = "the run began with padding, on which its dropout depends"
FAST_PATH = Capabilities(packs=True, shares_prefixes=True, slices_head=True)


def capabilities_of(spec: ModelSpec, architecture: Any) -> Capabilities:
    """Return what can be skipped for a causal model under these settings."""
    if not spec.fast_path:
        return Capabilities(limited_because="fast_path is false")
    if spec.ort:
        return Capabilities(limited_because="ONNX Runtime runs the stock forward")
    if reason := why_untested(spec, architecture):
        return Capabilities(slices_head=has_sliceable_head(spec, architecture), limited_because=reason)
    if wants_router_loss(spec):
        return Capabilities(slices_head=True, limited_because="the router's auxiliary loss counts every token")
    if (family := family_of(architecture)) and family.no_forest_because:
        return Capabilities(slices_head=True, limited_because=family.no_forest_because)
    return FAST_PATH


def for_images(capabilities: Capabilities, architecture: Any) -> Capabilities:
    """Return what is left of a causal model's capabilities in a run that has images."""
    reason = f"the images of {architecture.model_type} are not tested on a forest"
    return capabilities if image_tokens_of(architecture) else capabilities.padded(reason)


def why_untested(spec: ModelSpec, architecture: Any) -> str | None:
    if spec.model.trust_remote_code and getattr(architecture, "auto_map", None):
        return "the model brings its own code"
    return None if family_of(architecture) else f"{architecture.model_type} is not among the tested types"


def has_sliceable_head(spec: ModelSpec, architecture: Any) -> bool:
    """Whether the model's logits are its output layer's, with only the scale and the soft-cap that its config names."""
    with quietly(), suppress(Exception), torch.no_grad():
        model = _small_model(_without_adapter(spec), architecture).eval()
        head, ids = model.get_output_embeddings(), _token_ids()
        scale, cap = logit_scale(architecture), logit_cap(architecture)
        # Random weights give logits that are too small for a soft-cap to show.
        raw = 30 * torch.randn(1, 1, head.out_features)
        with intercepting(head) as inputs, head.register_forward_hook(lambda *_: raw.clone()):
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        expected = (raw * scale / cap).tanh() * cap if cap else raw * scale
        reads_each_token = [each.shape[:-1] for each in inputs] == [ids.shape]
        is_same = logits.shape == expected.shape and torch.allclose(logits, expected, rtol=1e-5, atol=1e-5)
        return reads_each_token and is_same and (scale == 1 or head.bias is None)
    return False


def try_a_step(spec: ModelSpec, architecture: Any) -> str | None:
    """Raise if the run's adapter breaks a training step. Return the error if not even the bare copy could take one.

    That error may come from the shrinking, or from kernels that need a GPU, so it is no reason to refuse the run.
    """
    if error := error_in_a_step(_without_adapter(spec), architecture):
        return error
    if lora := spec.model.peft_config:
        # The copy lacks most tokens.
        settings = spec.model.with_changes({"peft_config": lora.with_changes({"trainable_token_indices": None})})
        if error := error_in_a_step(dataclasses.replace(spec, model=settings), architecture):
            reason = (
                f"a small copy of this {architecture.model_type} trains without an adapter, and fails with this one "
                f"({error}). Name only its attention and MLP layers in model.peft_config.target_modules."
            )
            raise ConfigError("model.peft_config", reason)
    return None


def error_in_a_step(spec: ModelSpec, architecture: Any) -> str | None:
    try:
        with quietly():
            _step(_small_model(spec, architecture))
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


def shrunken(architecture: Any, limits: Mapping[str, int] | None = None) -> Any:
    small = copy.deepcopy(architecture)
    _shrink(small, {**_LIMITS, **(limits or {})})
    return small


def _shrink(config: Any, limits: Mapping[str, int]) -> None:
    for name in config.sub_configs:
        if inner := getattr(config, name, None):
            _shrink(inner, limits)
    values = vars(config)
    sizes = "vocab_size", "hidden_size", "num_attention_heads"
    vocabulary, width, heads = (values.get(config.attribute_map.get(name, name)) for name in sizes)
    for name, value in values.items():
        if isinstance(value, int) and not isinstance(value, bool):
            values[name] = min([value, *(most for key, most in limits.items() if re.fullmatch(key, name))])
            if _TOKEN.fullmatch(name) and value >= _VOCABULARY // 2:
                values[name] = _VOCABULARY // 2 + value % 64
            elif vocabulary and "vocab_size" in name and values[name] > _VOCABULARY:
                # A model that cuts its logits to a smaller vocabulary must still do so.
                values[name] = _VOCABULARY - 8 if value < vocabulary else _VOCABULARY
    if isinstance(width, int) and isinstance(heads, int) and heads > _HEADS and width % heads == 0:
        key_heads = values.get("num_key_value_heads")
        config.hidden_size, config.num_attention_heads = width // heads * _HEADS, _HEADS
        if isinstance(key_heads, int):
            config.num_key_value_heads = _HEADS if key_heads == heads else 1
        # These multiply to the width, or to a multiple of it.
        for name in values.keys() & {"mamba_n_heads", "mamba_d_ssm"}:
            values[name] = values[name] and values[name] * _HEADS // heads


def _small_model(spec: ModelSpec, architecture: Any) -> Any:
    changes = {"pretrained": False, "pretrained_lora_id_or_path": None}
    spec = dataclasses.replace(spec, model=spec.model.with_quantization(None).with_changes(changes), frozen_patterns=())
    small = shrunken(architecture)
    if sum(each.numel() for each in build_empty_model(spec, small, CAUSAL_LM).parameters()) > MOST_PARAMETERS:
        raise ValueError("its config has sizes that could not be made small")
    return load_model(spec, small, CAUSAL_LM, None, None)


def _without_adapter(spec: ModelSpec) -> ModelSpec:
    return dataclasses.replace(spec, model=spec.model.plain)


def _step(model: Any) -> None:
    ids = _token_ids()
    with torch.enable_grad():
        model.train()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.mean().backward()
    if not all(each.grad.isfinite().all() for each in model.parameters() if each.grad is not None):
        raise FloatingPointError("its gradient is not finite")


def _token_ids() -> torch.Tensor:
    return torch.arange(16, 32).view(2, 8)


@contextmanager
def quietly() -> Iterator[None]:
    """What the libraries have to say about the copy is of no use to the user."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), without_load_report():
        yield
