"""A causal language model under an objective: the fast path, and its plain twin."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llmfoundry.data.forest import Forest
from llmfoundry.data.padded import UNLABELLED, PaddedBatch, pad_prompts
from llmfoundry.data.steps import Tokens, TokenSequence
from llmfoundry.models import architectures
from llmfoundry.models.attention import FOREST_ATTENTION
from llmfoundry.models.attention_choice import BLOCKS, choose_attention
from llmfoundry.models.compiling import compile_layers, compile_loss
from llmfoundry.models.decoding import Decoding
from llmfoundry.models.fused_lora import fuse_adapters
from llmfoundry.models.head import SlicedHead
from llmfoundry.models.hub import context_length
from llmfoundry.objectives.objective import Objective
from llmfoundry.tasks.label_scores import FullScores, SlicedScores
from llmfoundry.tasks.task import Sums, TaskModule


class CausalLM(TaskModule):
    decoding: Decoding

    def __init__(self, model: Any, objective: Objective) -> None:
        super().__init__(model)
        self.objective = objective

    def forward(self, batch: Any, sequences_to_predict: Sequence[TokenSequence] | None = None) -> Sums:
        sums = self._sums(batch)
        return (
            sums
            if sequences_to_predict is None
            else {**sums, "outputs": self._replies(sequences_to_predict, batch.input_ids.device)}
        )

    def _sums(self, batch: Any) -> Sums:
        raise NotImplementedError

    def _replies(self, sequences: Sequence[TokenSequence], device: torch.device) -> list[tuple[list[int], list[int]]]:
        """What the model writes in place of each sequence's last reply, and that reply."""
        pairs = {number: pair for number, each in enumerate(sequences) if (pair := _last_reply(each))}
        decoding = self.decoding if pairs else dataclasses.replace(self.decoding, max_new_tokens=1)
        # A prompt loses its start rather than shorten the replies of its micro-batch.
        context = context_length(self.model.config)
        kept = slice(context and decoding.max_new_tokens - context, None)
        prompts = [prompt[kept] for prompt, _ in pairs.values()] or [np.zeros(1, np.int32)]
        ids, mask = (each.to(device) for each in pad_prompts(prompts, is_left=True))
        written = dict(zip(pairs, decoding(self.model, ids, mask)[:, ids.shape[1] :].tolist(), strict=False))
        return [(written[n], pairs[n][1].tolist()) if n in pairs else ([], []) for n in range(len(sequences))]


def _last_reply(sequence: TokenSequence) -> tuple[Tokens, Tokens] | None:
    """What comes before it, and the reply. A text that is trained whole has none."""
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

    def _sums(self, batch: PaddedBatch) -> Sums:
        logits = self.logits(input_ids=batch.input_ids, attention_mask=batch.attention_mask)
        sums = self.objective.loss(FullScores(logits, batch, self.training), batch)
        if self.training and self._router_weight:
            labelled_tokens = (batch.labels != UNLABELLED).sum()
            sums["loss"] = sums["loss"] + self._router_weight * self._router_loss * labelled_tokens
        return sums


class ForestCausalLM(CausalLM):
    """Computes each shared prefix once, no padding, and the head only where there is a label."""

    head: SlicedHead

    def __init__(self, model: Any, objective: Objective) -> None:
        super().__init__(model, objective)
        self._stock_attention = model.config._attn_implementation
        _without_adapter_wrapper(model).set_attn_implementation(FOREST_ATTENTION)
        self.make_attention_plan = BLOCKS
        self.head = SlicedHead(getattr(model.config, "final_logit_softcapping", None))

    def borrowed_modules(self) -> list[torch.nn.Module]:
        return [self.model.get_output_embeddings()]

    def _sums(self, forest: Forest) -> Sums:
        model = _without_adapter_wrapper(self.model)
        hidden = model.get_decoder()(
            input_ids=forest.input_ids[None],
            position_ids=forest.position_ids[None],
            attention_plan=self.make_attention_plan(forest),
            use_cache=False,
        ).last_hidden_state[0]
        predictors = hidden.index_select(0, forest.labels.sources)
        scores = SlicedScores(self.head, model.get_output_embeddings(), predictors, forest.labels)
        return self.objective.loss(scores, forest)

    def _replies(self, sequences: Sequence[TokenSequence], device: torch.device) -> list[tuple[list[int], list[int]]]:
        _without_adapter_wrapper(self.model).set_attn_implementation(self._stock_attention)
        try:
            return super()._replies(sequences, device)
        finally:
            _without_adapter_wrapper(self.model).set_attn_implementation(FOREST_ATTENTION)

    def fuse(self) -> None:
        fuse_adapters(self.model)

    def choose_attention(self, device: torch.device, dtype: torch.dtype, may_compile: bool) -> None:
        self.make_attention_plan = choose_attention(self.model.config, dtype, device, may_compile)

    def compile_kernels(self, with_layers: bool) -> None:
        self.head.score = compile_loss(self.head.score)
        if with_layers and self.model.config.model_type in architectures.DENSE_TYPES:
            compile_layers(self.model)


def _without_adapter_wrapper(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model
