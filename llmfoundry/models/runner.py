"""A model together with the parts that run beside it. They start out absent, and `optimize.py` puts them in place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmfoundry.data.batch.forest import Forest
from llmfoundry.data.batch.labels import to_device
from llmfoundry.models.attention.choice import BLOCKS, FLEX
from llmfoundry.models.attention.context_parallel import AllTokens
from llmfoundry.models.attention.forest import CHUNKED_FOREST_ATTENTION, FOREST_ATTENTION, AttentionPlan, MakePlan
from llmfoundry.models.families import ImageTokens, family_of, image_tokens_of
from llmfoundry.models.fused.head import SlicedHead
from llmfoundry.models.graphs import GraphPool, ReplayedDecoder
from llmfoundry.models.hybrid.mixers import use_mixer_plans
from llmfoundry.models.hybrid.plan import ForestPlan, MixerPlan
from llmfoundry.models.lora.adapter import share_configs_with_copies
from llmfoundry.models.neftune import EmbeddingNoise
from llmfoundry.models.towers import text_decoder
from llmfoundry.models.vision.features import Vision
from llmfoundry.models.vision.forest import ForestImages


class ModelRunner(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.head: SlicedHead | None = None
        """Computes the logits a slice at a time. Without it, the model builds the full logits."""

        self.forest: ForestRunner | None = None
        """Without it, the model reads padded rows."""

        self.vision: Vision | None = None
        """Gives the features of images. A model without a tower has none."""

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
        self._image_tokens = image_tokens_of(model.config) or ImageTokens()
        self._padding_id, self._read_as_padding = 0, list[int]()
        if self._image_tokens.reads_padding:
            placeholders = (getattr(model.config, f"{kind}_token_id") for kind in ("image", "video", "audio"))
            self._padding_id, self._read_as_padding = self.decoder.config.pad_token_id, [*filter(None, placeholders)]
        share_configs_with_copies(self.decoder)
        self.decoder.set_attn_implementation(self._forest_attention)
        use_mixer_plans(self.decoder)

    def __call__(self, forest: Forest, own: AllTokens, kept: Tensor, vision: Vision | None = None) -> Tensor:
        """Runs this rank's tokens of the forest, and returns the last states of those at the indices `kept`."""
        images = ForestImages.of(forest, vision)
        may_replay = self.decoder.training and torch.is_grad_enabled() and not images
        if may_replay and self.replayed_decoder and (states := self.replayed_decoder(forest)) is not None:
            return states.index_select(0, kept)
        plan = own.attention(self._plan(forest, images, self.make_attention_plan), forest)
        return self._run(forest, images, own, plan, kept, ForestPlan(forest))[0]

    def read(
        self,
        forest: Forest,
        kept: Tensor,
        vision: Vision | None,
        mixer_plan: MixerPlan,
        on_keys: Callable[[Tensor, Tensor, int | None], None],
    ) -> tuple[Tensor, NDArray[np.int64]]:
        """Runs a whole forest for decoding, and shows `on_keys` each layer's keys, values and window.

        Returns the last states at the indices `kept`, and for every token the position of a text token after it.
        """
        images = ForestImages.of(forest, vision)
        # FlexAttention is worth nothing uncompiled.
        plan = self._plan(forest, images, BLOCKS if self.make_attention_plan is FLEX else self.make_attention_plan)

        def attend(query: Tensor, key: Tensor, value: Tensor, window: int | None, *options: Any) -> Tensor:
            on_keys(key, value, window)
            return plan(query, key, value, window, *options)

        states, positions = self._run(forest, images, AllTokens(), attend, kept, mixer_plan)  # type: ignore[arg-type]
        return states, positions.numpy() + 1

    def states(self, ids: Tensor, positions: Tensor, plan: AttentionPlan, kept: Tensor, **others: Any) -> Tensor:
        """Returns the last states of the tokens at the indices `kept`, under any plan of attention."""
        # DeepStack adds to the states of all tokens after a layer.
        deep_levels = len(others.get("deepstack_visual_embeds", ()))
        drops_early = self.has_fused_layers and deep_levels < len(self.decoder.layers)
        if drops_early:
            others["kept_tokens"] = kept
        for placeholder in self._read_as_padding:
            ids = ids.masked_fill(ids == placeholder, self._padding_id)
        output = self.decoder(
            input_ids=ids[None], position_ids=positions.unsqueeze(-2), attention_plan=plan, use_cache=False, **others
        )
        states = output.last_hidden_state.squeeze(0)
        return states if drops_early else states.index_select(0, kept)

    def _plan(self, forest: Forest, images: ForestImages | None, make_plan: MakePlan) -> AttentionPlan:
        if images and (layers := self._image_tokens.two_way_layers):
            return images.two_way_plan(make_plan(forest) if layers == "sliding" else None)
        return make_plan(forest)

    def _run(
        self,
        forest: Forest,
        images: ForestImages | None,
        own: AllTokens,
        plan: AttentionPlan,
        kept: Tensor,
        mixer_plan: MixerPlan,
    ) -> tuple[Tensor, Tensor]:
        """Returns the last states at the indices `kept`, and on the host each token's greatest rotary position."""
        ids, positions, greatest = own.take(forest.input_ids), own.position_ids(forest), forest.depth
        if not images:
            return self.states(ids, positions, plan, kept, mixer_plan=mixer_plan), greatest
        if self._image_tokens.has_mrope:
            on_host = images.mrope_positions()
            positions, greatest = own.take(to_device(on_host, ids.device), int(on_host.max())), on_host.amax(0)
        with images.put_into(self.decoder.get_input_embeddings(), own) as deepstack:
            ids = ids.masked_fill(ids < 0, self._padding_id)
            return self.states(ids, positions, plan, kept, mixer_plan=mixer_plan, **deepstack), greatest

    @contextmanager
    def stock_attention(self) -> Iterator[None]:
        """In this block the model reads padded rows again, as transformers' own generation needs."""
        self.decoder.set_attn_implementation(self._stock_attention)
        try:
            yield
        finally:
            self.decoder.set_attn_implementation(self._forest_attention)
