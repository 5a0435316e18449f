"""A model together with the parts that run beside it. They start out absent, and `optimize.py` puts them in place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from llmfoundry.data.batch.forest import Forest
from llmfoundry.models.attention.choice import BLOCKS
from llmfoundry.models.attention.context_parallel import AllTokens
from llmfoundry.models.attention.forest import CHUNKED_FOREST_ATTENTION, FOREST_ATTENTION, AttentionPlan
from llmfoundry.models.families import family_of
from llmfoundry.models.fused.head import SlicedHead
from llmfoundry.models.graphs import GraphPool, ReplayedDecoder
from llmfoundry.models.hybrid.mixers import use_mixer_plans
from llmfoundry.models.hybrid.plan import ForestPlan
from llmfoundry.models.lora.adapter import share_configs_with_copies
from llmfoundry.models.neftune import EmbeddingNoise
from llmfoundry.models.towers import text_decoder


class ModelRunner(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.head: SlicedHead | None = None
        """Computes the logits a slice at a time. Without it, the model builds the full logits."""

        self.forest: ForestRunner | None = None
        """Without it, the model reads padded rows."""

        self.decodes_on_forests = True
        """Otherwise transformers generates, even if the model reads forests."""

        self.searches_beams = False
        """Whether an encoder-decoder's replies come from our own beam search. Otherwise transformers generates."""

        self.own_tokens = AllTokens()
        """The tokens of a micro-batch that this rank computes. Every rank still returns the sums of all of them."""

        self.noise: EmbeddingNoise | None = None
        self.logits_in_training: Callable[..., Tensor] | None = None
        """Stands in for `stock_logits`, to run the model in another runtime."""

        self.conversions: dict[object, object] = {}
        """The converters that have run, each with the setting that it had."""

    def logits(self, **inputs: Tensor) -> Tensor:
        compute = self.logits_in_training if self.logits_in_training and self.training else self.stock_logits
        return compute(**inputs).float()

    def stock_logits(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs).logits

    def head_logits(self, states: Tensor) -> Tensor:
        """Returns the logits in fp32 for some of the decoder's last states. It needs the sliced head."""
        assert self.head
        return self.head.logits(self.model.get_output_embeddings(), self.head.scaled(states))


class ForestRunner:
    """Switches a causal model's decoder to forest attention, and runs it over a forest."""

    def __init__(self, model: Any) -> None:
        family = family_of(model.config)
        assert family, "only tested types are given a forest"
        self.decoder = text_decoder(model)
        self.make_attention_plan = BLOCKS
        self.has_fused_layers = False
        self.replayed_decoder: ReplayedDecoder | None = None
        self.graphs_of_decoding: GraphPool | None = None
        self._stock_attention = self.decoder.config._attn_implementation
        self._forest_attention = CHUNKED_FOREST_ATTENTION if family.has_chunked_attention else FOREST_ATTENTION
        share_configs_with_copies(self.decoder)
        self.decoder.set_attn_implementation(self._forest_attention)
        use_mixer_plans(self.decoder)

    def __call__(self, forest: Forest, own: AllTokens, kept: Tensor) -> Tensor:
        """Runs this rank's tokens of the forest, and returns the last states of those at the indices `kept`."""
        is_training = self.decoder.training and torch.is_grad_enabled()
        if is_training and self.replayed_decoder and (states := self.replayed_decoder(forest)) is not None:
            return states.index_select(0, kept)
        plan = own.attention(self.make_attention_plan(forest), forest)
        ids, positions = own.take(forest.input_ids), own.position_ids(forest)
        return self.states(ids, positions, plan, kept, mixer_plan=ForestPlan(forest))

    def states(self, ids: Tensor, positions: Tensor, plan: AttentionPlan, kept: Tensor, **others: Any) -> Tensor:
        """Returns the last states of the tokens at the indices `kept`, under any plan of attention."""
        if self.has_fused_layers:
            others["kept_tokens"] = kept
        output = self.decoder(
            input_ids=ids[None], position_ids=positions[None], attention_plan=plan, use_cache=False, **others
        )
        states = output.last_hidden_state.squeeze(0)
        return states if self.has_fused_layers else states.index_select(0, kept)

    @contextmanager
    def stock_attention(self) -> Iterator[None]:
        """In this block the model reads padded rows again, as transformers' own generation needs."""
        self.decoder.set_attn_implementation(self._stock_attention)
        try:
            yield
        finally:
            self.decoder.set_attn_implementation(self._forest_attention)
