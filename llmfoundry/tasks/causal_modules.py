"""The modules that train a causal language model: on the fast path, or on the stock path that it must match."""

import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from llmfoundry.data.forest import Forest
from llmfoundry.data.labels import Labels
from llmfoundry.data.padded import UNLABELLED, PaddedBatch, pad_prompts
from llmfoundry.data.steps import Tokens, TokenSequence
from llmfoundry.distributed.world import ContextRanks
from llmfoundry.models.attention import CHUNKED_FOREST_ATTENTION, FOREST_ATTENTION
from llmfoundry.models.attention_choice import BLOCKS, choose_attention
from llmfoundry.models.compiling import compile_layers, compile_loss
from llmfoundry.models.context_parallel import AllTokens, EveryNthToken
from llmfoundry.models.decoding import Decoding
from llmfoundry.models.families import family_of, is_dense
from llmfoundry.models.fused_experts import fuse_expert_adapters
from llmfoundry.models.fused_lora import fuse_adapters
from llmfoundry.models.head import SlicedHead
from llmfoundry.models.head_inputs import intercepting, logit_cap, logit_scale
from llmfoundry.models.hub import context_length
from llmfoundry.models.mixers import Mixers
from llmfoundry.models.tiling import run_in_tiles
from llmfoundry.models.towers import text_decoder
from llmfoundry.objectives.objective import LabelScores, Objective
from llmfoundry.tasks.label_scores import FullScores, SlicedScores
from llmfoundry.tasks.neftune import EmbeddingNoise
from llmfoundry.tasks.task import Sums, TaskModule


class CausalLM(TaskModule):
    decoding: Decoding
    noise: EmbeddingNoise | None = None
    _own = AllTokens()

    def __init__(self, model: Any, objective: Objective) -> None:
        super().__init__(model)
        self.objective = objective

    def forward(self, batch: Any, sequences_to_predict: Sequence[TokenSequence] | None = None) -> Sums:
        noise = self.noise if self.training else None
        with noise.added_to(self.model.get_input_embeddings(), batch, self._own) if noise else nullcontext():
            sums = self._sums(batch)
        return (
            sums
            if sequences_to_predict is None
            else {**sums, "outputs": self._replies(sequences_to_predict, batch.input_ids.device)}
        )

    def begin_step(self, step: int) -> None:
        if self.noise:
            self.noise.step = step

    def _sums(self, batch: Any) -> Sums:
        raise NotImplementedError

    def _replies(self, sequences: Sequence[TokenSequence], device: torch.device) -> list[tuple[list[int], list[int]]]:
        """Generate each sequence's last reply from its prompt. Returns the generated and the reference token ids."""
        pairs = {number: pair for number, each in enumerate(sequences) if (pair := _last_reply(each))}
        decoding = self.decoding if pairs else dataclasses.replace(self.decoding, max_new_tokens=1)
        # A long prompt is truncated from the left, so that it does not shorten the other replies of its micro-batch.
        context = context_length(self.model.config)
        kept = slice(context and decoding.max_new_tokens - context, None)
        prompts = [prompt[kept] for prompt, _ in pairs.values()] or [np.zeros(1, np.int32)]
        ids, mask = (each.to(device) for each in pad_prompts(prompts, is_left=True))
        written = dict(zip(pairs, decoding(self.model, ids, mask)[:, ids.shape[1] :].tolist(), strict=False))
        return [(written[n], pairs[n][1].tolist()) if n in pairs else ([], []) for n in range(len(sequences))]


def _last_reply(sequence: TokenSequence) -> tuple[Tokens, Tokens] | None:
    """Return the tokens before the last reply, and that reply. Returns None for a text that is trained whole."""
    stop = np.flatnonzero(sequence.labelled)[-1] + 1
    start = np.flatnonzero(~sequence.labelled[:stop])[-1] + 1
    return (sequence.ids[:start], sequence.ids[start:stop]) if start > 1 else None


class PlainCausalLM(CausalLM):
    """The stock padded forward with the model's own logits: the reference that the fast path must match."""

    def __init__(self, model: Any, objective: Objective, router_weight: float = 0.0) -> None:
        super().__init__(model, objective)
        self._router_weight = router_weight
        self._router_loss: Any = None

    def stock_logits(self, **inputs: torch.Tensor) -> torch.Tensor:
        output = self.model(**inputs, use_cache=False)
        self._router_loss = output.aux_loss if self._router_weight else None
        return output.logits

    def _scores(self, batch: PaddedBatch) -> LabelScores:
        logits = self.logits(input_ids=batch.input_ids, attention_mask=batch.attention_mask)
        return FullScores(logits, batch, self.training)

    def _sums(self, batch: PaddedBatch) -> Sums:
        sums = self.objective.loss(self._scores(batch), batch)
        if self.training and self._router_weight:
            labelled_tokens = (batch.labels != UNLABELLED).sum()
            sums["loss"] = sums["loss"] + self._router_weight * self._router_loss * labelled_tokens
        return sums


class _WithSlicedHead(CausalLM):
    """Runs the output head only on labelled tokens, and fuses LoRA's operations."""

    head: SlicedHead

    def __init__(self, model: Any, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        self.head, self._logit_scale = SlicedHead(logit_cap(model.config)), logit_scale(model.config)

    def borrowed_modules(self) -> list[torch.nn.Module]:
        return [self.model.get_output_embeddings()]

    def fuse(self) -> None:
        fuse_adapters(self.model)
        fuse_expert_adapters(self.model)

    def _sliced_scores(self, hidden: torch.Tensor, labels: Labels) -> SlicedScores:
        """Return the labels' scores. `hidden` is the output head's input, of shape [rows, tokens, width]."""
        predictors = hidden.flatten(0, 1).index_select(0, labels.sources)
        if self._logit_scale != 1:
            # A head whose logits are scaled has no bias, so its input can be scaled instead.
            predictors = predictors * self._logit_scale
        return SlicedScores(self.head, self.model.get_output_embeddings(), predictors, labels, self._own.add_up)


class PaddedCausalLM(_WithSlicedHead, PlainCausalLM):
    """Runs the stock padded forward and then the sliced head, for a model that does not support a forest."""

    def _scores(self, batch: PaddedBatch) -> LabelScores:
        with intercepting(self.model.get_output_embeddings()) as head_inputs:
            self.stock_logits(input_ids=batch.input_ids, attention_mask=batch.attention_mask)
        return self._sliced_scores(head_inputs.pop(), batch.listed_labels)


class ForestCausalLM(_WithSlicedHead):
    """The whole fast path: it computes no padding, each shared prefix once, and logits only for labelled tokens."""

    def __init__(self, model: Any, objective: Objective) -> None:
        super().__init__(model, objective)
        family, decoder = family_of(model.config), text_decoder(model)
        assert family, "only tested types are given a forest"
        # In a tuple, so that the decoder does not become a child of this module a second time.
        self._decoder = (decoder,)
        self._stock_attention = decoder.config._attn_implementation
        self._forest_attention = CHUNKED_FOREST_ATTENTION if family.has_chunked_attention else FOREST_ATTENTION
        decoder.set_attn_implementation(self._forest_attention)
        self.make_attention_plan = BLOCKS
        self._mixers = Mixers(decoder, family)

    def _sums(self, forest: Forest) -> Sums:
        hidden = self._decoder[0](
            input_ids=self._own.take(forest.input_ids)[None],
            position_ids=self._own.position_ids(forest)[None],
            attention_plan=self._own.attention(self.make_attention_plan(forest), forest),
            use_cache=False,
            **self._mixers.arguments(forest),
        ).last_hidden_state
        return self.objective.loss(self._sliced_scores(hidden, self._own.labels(forest.labels)), forest)

    def _replies(self, sequences: Sequence[TokenSequence], device: torch.device) -> list[tuple[list[int], list[int]]]:
        self._decoder[0].set_attn_implementation(self._stock_attention)
        try:
            return super()._replies(sequences, device)
        finally:
            self._decoder[0].set_attn_implementation(self._forest_attention)

    def run_in_tiles(self) -> None:
        run_in_tiles(self._decoder[0])

    def split_tokens_among(self, ranks: ContextRanks) -> None:
        self._own = EveryNthToken(ranks) if ranks.size > 1 else AllTokens()

    def choose_attention(self, device: torch.device, dtype: torch.dtype, may_compile: bool) -> None:
        self.make_attention_plan = choose_attention(self.model.config, dtype, device, may_compile)

    def compile_kernels(self, with_layers: bool) -> None:
        self.head.score = compile_loss(self.head.score)
        if with_layers and is_dense(self.model.config):
            compile_layers(self.model)
