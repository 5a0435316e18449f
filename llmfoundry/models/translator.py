"""eole's pre-norm encoder-decoder as a transformers model, with eole's names for its layers.

A copy of this file goes into each saved model, so it imports nothing of llmfoundry.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

# transformers 5.17 has only the older name.
_CACHE = "cache" if "cache" in Seq2SeqLMOutput.__dataclass_fields__ else "past_key_values"


class TranslatorConfig(PreTrainedConfig):
    model_type = "llmfoundry_translator"
    attribute_map: ClassVar = {
        "intermediate_size": "encoder_ffn_dim",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    }

    source_vocab_size: int = 32768
    vocab_size: int = 32768
    hidden_size: int = 512
    encoder_layers: int = 2
    encoder_attention_heads: int = 8
    encoder_ffn_dim: int = 2048
    decoder_layers: int = 2
    decoder_attention_heads: int = 8
    decoder_ffn_dim: int = 2048
    mlp_activation_fn: str = "relu"
    norm_eps: float = 1e-5
    add_qkvbias: bool = False
    add_final_linear_bias: bool = False
    add_ffnbias: bool = False
    generator_bias: bool = True
    share_embeddings: bool = False
    share_decoder_embeddings: bool = False
    dropout: float = 0.0
    attention_dropout: float = 0.0

    is_encoder_decoder: bool = True
    use_cache: bool = True
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 1
    decoder_start_token_id: int | None = 2
    eos_token_id: int | None = 3


def sinusoids(start: int, stop: int, width: int, device: torch.device | None = None) -> Tensor:
    """Returns position encodings of shape [positions, width], with sines and cosines interleaved."""
    frequencies = 10000 ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(start, stop, device=device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def dropout(values: Tensor, probability: float) -> Tensor:
    if not probability or values.device.type != "cpu":
        return F.dropout(values, probability)
    # On a CPU, torch spends a seventh of a step on drawing 64 bits for each value. 16 are enough.
    bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    dropped = min(round(probability * 2**16), 2**16 - 1)
    kept = torch.ge(bits[: values.numel()].view(values.shape), dropped - 2**15, out=torch.empty_like(values))
    return values * kept.mul_(1 / (1 - dropped / 2**16))


def _dropout(values: Tensor, module: Any) -> Tensor:
    return dropout(values, module.config.dropout * module.training)


class Attention(nn.Module):
    def __init__(self, config: TranslatorConfig, heads: int, layer: int) -> None:
        super().__init__()
        self.config, self.heads, self.layer, width = config, heads, layer, config.hidden_size
        self.linear_query = nn.Linear(width, width, config.add_qkvbias)
        self.linear_keys = nn.Linear(width, width, config.add_qkvbias)
        self.linear_values = nn.Linear(width, width, config.add_qkvbias)
        self.final_linear = nn.Linear(width, width, config.add_final_linear_bias)

    def forward(self, hidden: Tensor, visible: Any, context: Tensor | None = None, cache: Any = None) -> Tensor:
        """Attends over `context`, or over `hidden` itself.

        `visible` broadcasts to [batch, heads, queries, keys]. For packed rows, it is the function that attends.
        """
        if cache is None:
            keys, values = self._keys_and_values(hidden if context is None else context)
        elif context is None:
            keys, values = cache.self_attention_cache.update(*self._keys_and_values(hidden), self.layer)
        else:
            if not cache.is_updated.get(self.layer):
                cache.cross_attention_cache.update(*self._keys_and_values(context), self.layer)
                cache.is_updated[self.layer] = True
            stored = cache.cross_attention_cache.layers[self.layer]
            keys, values = stored.keys, stored.values
        queries, probability = self._by_head(self.linear_query(hidden)), self.config.attention_dropout * self.training
        if callable(visible):
            return self.final_linear(visible(queries, keys, values, probability).flatten(2))
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible, probability)
        return self.final_linear(mixed.transpose(1, 2).flatten(2))

    def _keys_and_values(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        return self._by_head(self.linear_keys(seen)), self._by_head(self.linear_values(seen))

    def _by_head(self, values: Tensor) -> Tensor:
        return values.unflatten(2, (self.heads, -1)).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(self, config: TranslatorConfig, inner: int) -> None:
        super().__init__()
        self.config, self.activation = config, getattr(F, config.mlp_activation_fn)
        self.gate_up_proj = nn.Linear(config.hidden_size, inner, config.add_ffnbias)
        self.down_proj = nn.Linear(inner, config.hidden_size, config.add_ffnbias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(_dropout(self.activation(self.gate_up_proj(hidden)), self))


class Layer(GradientCheckpointingLayer):
    def __init__(self, config: TranslatorConfig, stack: str, number: int) -> None:
        super().__init__()
        self.config, heads = config, getattr(config, f"{stack}_attention_heads")
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config, heads, number)
        if stack == "decoder":
            self.precontext_layernorm = nn.LayerNorm(config.hidden_size, config.norm_eps)
            self.context_attn = Attention(config, heads, number)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.mlp = FeedForward(config, getattr(config, f"{stack}_ffn_dim"))

    def forward(self, hidden: Tensor, visible: Any, context: Tensor | None, in_context: Any, memory: Any) -> Tensor:
        hidden = hidden + _dropout(self.self_attn(self.input_layernorm(hidden), visible, None, memory), self)
        if context is not None:
            attended = self.context_attn(self.precontext_layernorm(hidden), in_context, context, memory)
            hidden = hidden + _dropout(attended, self)
        return hidden + _dropout(self.mlp(self.post_attention_layernorm(hidden)), self)


class Stack(nn.Module):
    def __init__(self, config: TranslatorConfig, name: str, vocabulary: int) -> None:
        super().__init__()
        self.config, self.gradient_checkpointing = config, False
        self.embeddings = nn.Embedding(vocabulary, config.hidden_size)
        layers = range(getattr(config, f"{name}_layers"))
        self.transformer_layers = nn.ModuleList(Layer(config, name, number) for number in layers)
        self.layer_norm = nn.LayerNorm(config.hidden_size, config.norm_eps)

    def embed(self, ids: Tensor, start: int = 0) -> Tensor:
        width = self.config.hidden_size
        hidden = self.embeddings(ids) * width**0.5
        return hidden + sinusoids(start, start + ids.shape[1], width, ids.device).to(hidden.dtype)

    def run(self, embedded: Tensor, *arguments: Any) -> Tensor:
        hidden = _dropout(embedded, self)
        for layer in self.transformer_layers:
            hidden = layer(hidden, *arguments)
        return self.layer_norm(hidden)


def _keys_in(attention_mask: Tensor | None) -> Tensor | None:
    return None if attention_mask is None else attention_mask.bool()[:, None, None]


class Encoder(Stack):
    main_input_name = "input_ids"

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> BaseModelOutput:
        return BaseModelOutput(self.run(self.embed(input_ids), _keys_in(attention_mask), None, None, None))


class Decoder(Stack):
    def forward(self, ids: Tensor, context: Tensor, attention_mask: Tensor | None, cache: Any = None) -> Tensor:
        start = 0 if cache is None else cache.get_seq_length()
        earlier = torch.ones(ids.shape[1], start + ids.shape[1], dtype=torch.bool, device=ids.device).tril(start)
        return self.run(self.embed(ids, start), earlier, context, _keys_in(attention_mask), cache)


class Translator(PreTrainedModel, GenerationMixin):
    config_class = TranslatorConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__(config)
        self.encoder = Encoder(config, "encoder", config.source_vocab_size)
        self.decoder = Decoder(config, "decoder", config.vocab_size)
        self.generator = nn.Linear(config.hidden_size, config.vocab_size, config.generator_bias)
        table = f"{'encoder' if config.share_embeddings else 'decoder'}.embeddings.weight"
        is_tied = {
            "decoder.embeddings.weight": config.share_embeddings,
            "generator.weight": config.share_decoder_embeddings,
        }
        self._tied_weights_keys = {name: table for name in is_tied if is_tied[name]}
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.generator

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        **others: Any,
    ) -> Seq2SeqLMOutput:
        cache = others.get(_CACHE, cache)
        context = (encoder_outputs or self.encoder(input_ids, attention_mask))[0]
        hidden = self.decoder(decoder_input_ids, context, attention_mask, cache)
        return Seq2SeqLMOutput(logits=self.generator(hidden), **{_CACHE: cache})
