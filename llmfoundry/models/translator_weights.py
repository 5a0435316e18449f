"""A recipe's model: its shape, and its first weights, drawn or read."""

import json
import math
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from llmfoundry.config.eole import Model, Training
from llmfoundry.data.pairs.vocabulary import END, PADDING, START, Vocabularies
from llmfoundry.models.hub import reporting_unavailable
from llmfoundry.models.translator import Translator, TranslatorConfig
from llmfoundry.utils.exceptions import ModelUnavailableError
from llmfoundry.utils.seeds import derive_seed

_IN_EOLE = {
    "encoder.embeddings.weight": "src_emb.embeddings.weight",
    "decoder.embeddings.weight": "tgt_emb.embeddings.weight",
}
_IN_NO_SHAPE = "mlp_activation_fn", "norm_eps", "share_embeddings", "share_decoder_embeddings"
_STACK_KEYS = {"layers": "layers", "heads": "attention_heads", "transformer_ff": "ffn_dim"}


def architecture_of(model: Model, vocabularies: Vocabularies) -> TranslatorConfig:
    shared = model.model_dump(include=set(TranslatorConfig.__annotations__), exclude_none=True)
    stacks = {
        f"{stack}_{ours}": model.of_stack(stack)[theirs]
        for stack in ("encoder", "decoder")
        for theirs, ours in _STACK_KEYS.items()
    }
    source, target = vocabularies
    return TranslatorConfig(
        **{"add_final_linear_bias": model.add_qkvbias, **shared, **stacks, "hidden_size": model.width},
        source_vocab_size=len(source.tokens),
        vocab_size=len(target.tokens),
        pad_token_id=target.ids[PADDING],
        decoder_start_token_id=target.ids[START],
        eos_token_id=target.ids[END],
    )


def build_translator(architecture: TranslatorConfig, is_empty: bool = False) -> Translator:
    """Its weights have no values yet, and if it is empty no memory."""
    with init_empty_weights():
        model = Translator(architecture)
    if not is_empty:
        model.to_empty(device="cpu")
    model.tie_weights()
    return model


@torch.no_grad()
def draw_weights(model: Translator, training: Training, seed: int) -> None:
    for name, parameter in model.named_parameters():
        is_uniform = training.param_init_method == "uniform"
        if is_uniform or parameter.dim() > 1:
            bound = training.param_init if is_uniform else math.sqrt(6 / sum(parameter.shape))
            parameter.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
        else:
            parameter.fill_(name.endswith(".weight"))


def check_weights(model: Translator, folder: Path) -> None:
    """From its config and the files' headers alone."""
    _check_settings(model.config, folder)
    try:
        opened = [safe_open(file, "pt") for file in folder.glob("model*.safetensors")]
    except (OSError, SafetensorError) as error:
        raise ModelUnavailableError(str(folder), f"{error}.") from None
    stored = {name: tuple(file.get_slice(name).get_shape()) for file in opened for name in file.keys()}  # noqa: SIM118
    for name, parameter in model.named_parameters():
        if stored.get(name, stored.get(_IN_EOLE.get(name, name))) != parameter.shape:
            reason = f"it has no {name} of shape {tuple(parameter.shape)}. The model's keys must be those it had."
            raise ModelUnavailableError(str(folder), reason)
    # eole stores a factor for each layer, which is 1 in these models.
    known = {*model.state_dict(), *_IN_EOLE.values(), *(name for name in stored if name.endswith(".layer_scalar"))}
    if extra := [
        name for name in stored if name not in known and name.startswith(("encoder.", "decoder.", "generator."))
    ]:
        raise ModelUnavailableError(str(folder), f"this model has no place for its {extra[0]}.")


@torch.no_grad()
def read_weights(model: Translator, folder: Path) -> None:
    """From a checkpoint of eole's, or a run's final/."""
    stored: dict[str, Tensor] = {}
    for file in folder.glob("model*.safetensors"):
        stored |= load_file(file)
    for name, parameter in model.named_parameters():
        parameter.copy_(stored[name] if name in stored else stored[_IN_EOLE[name]])


def _check_settings(architecture: TranslatorConfig, folder: Path) -> None:
    with reporting_unavailable(str(folder)):
        stored = json.loads((folder / "config.json").read_bytes())
        # eole stores the keys that were set, under `model`.
        theirs = Model().model_dump() | stored.get("model", stored)
        for stack in ("encoder", "decoder"):
            theirs.setdefault(f"{stack}_attention_heads", theirs[stack].get("heads") or theirs["heads"])
    for key in (*_IN_NO_SHAPE, "encoder_attention_heads", "decoder_attention_heads"):
        if theirs[key] != getattr(architecture, key):
            reason = f"its {key} is {theirs[key]}, not {getattr(architecture, key)}. The model's keys must be its own."
            raise ModelUnavailableError(str(folder), reason)
