"""Next-token prediction on the labelled tokens: the fast path, and its plain twin."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from llmfoundry.config import Config
from llmfoundry.config.data import DatasetConfig, FormatConfig
from llmfoundry.data.chunked.records import RecordEncoder
from llmfoundry.data.finetuning.encoding import RowEncoder
from llmfoundry.data.finetuning.template import ChatTemplate, default_template
from llmfoundry.data.forest import Forest, ForestLayout
from llmfoundry.data.layout import Layout
from llmfoundry.data.padded import UNLABELLED, PaddedBatch, PaddedLayout
from llmfoundry.models import architectures
from llmfoundry.models.attention import FOREST_ATTENTION, AttentionPlan, MakeKernel
from llmfoundry.models.attention_blocks import BlockAttention
from llmfoundry.models.attention_flex import FlexAttention, why_not_flex
from llmfoundry.models.compiling import compile_layers, why_not_compile
from llmfoundry.models.fused_lora import fuse_adapters
from llmfoundry.models.head import SlicedHead
from llmfoundry.models.loading import build_empty_model, load_model
from llmfoundry.tasks.task import Sums, TaskModule


class PlainCausalLM(TaskModule):
    """The stock padded forward with the model's own logits: the reference that the fast path must match."""

    def __init__(self, model: Any, router_weight: float = 0.0) -> None:
        super().__init__(model)
        self._router_weight = router_weight

    def forward(self, batch: PaddedBatch) -> Sums:
        output = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False)
        logits = output.logits.float().flatten(0, 1)
        targets = F.pad(batch.labels[:, 1:], (0, 1), value=UNLABELLED).flatten()
        loss = F.cross_entropy(logits, targets, ignore_index=UNLABELLED, reduction="sum")
        if not self.training:
            return {"loss": loss, "correct": (logits.argmax(-1) == targets).sum()}
        if self._router_weight:
            loss = loss + self._router_weight * output.aux_loss * (targets != UNLABELLED).sum()
        return {"loss": loss}


class ForestCausalLM(TaskModule):
    """Computes each shared prefix once, no padding, and the head only where there is a label."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        _without_adapter_wrapper(model).set_attn_implementation(FOREST_ATTENTION)
        self._make_kernel: MakeKernel = BlockAttention
        self._head = SlicedHead(getattr(model.config, "final_logit_softcapping", None))

    def borrowed_modules(self) -> list[torch.nn.Module]:
        return [self.model.get_output_embeddings()]

    def forward(self, forest: Forest) -> Sums:
        model = _without_adapter_wrapper(self.model)
        hidden = model.get_decoder()(
            input_ids=forest.input_ids[None],
            position_ids=forest.position_ids[None],
            attention_plan=AttentionPlan(forest, self._make_kernel),
            use_cache=False,
        ).last_hidden_state[0]
        predictors = hidden.index_select(0, forest.sources)
        loss, correct = self._head(model.get_output_embeddings(), predictors, forest.targets, forest.weights)
        return {"loss": loss, "correct": correct}

    def fuse(self) -> None:
        fuse_adapters(self.model)

    def compile_kernels(self, device: torch.device, dtype: torch.dtype, with_layers: bool) -> list[str]:
        if reason := why_not_compile(device):
            return [f"Nothing is compiled, because torch.compile does not work here: {reason}"]
        self._head = dataclasses.replace(self._head, score=torch.compile(self._head.score, dynamic=True))
        architecture = self.model.config
        if with_layers and architecture.model_type in architectures.DENSE_TYPES:
            compile_layers(self.model)
        if device.type != "cuda" or architectures.has_attention_dropout(architecture):
            return []
        if reason := why_not_flex(*architectures.head_shape(architecture), dtype, device):
            return [f"Attention runs in SDPA, because FlexAttention does not work here: {reason}"]
        self._make_kernel = FlexAttention
        return []


class CausalLMTask:
    def __init__(self, config: Config, architecture: Any, tokenizer: Any) -> None:
        architectures.check_causal(architecture)
        self._config = config
        self.architecture = architecture
        self.tokenizer = tokenizer
        self.has_own_template = bool(tokenizer.chat_template)
        self._default_template = default_template(tokenizer)
        switches, date = config.tokenizer.chat_template_kwargs, config.tokenizer.chat_template_date
        self.template = ChatTemplate(tokenizer, self._default_template, switches, date)
        self.why_not_fast = architectures.why_not_fast(config, architecture)
        layout_type = PaddedLayout if self.why_not_fast else ForestLayout
        self.layout: Layout = layout_type(architectures.short_context(architecture))
        self.uses_every_parameter = architecture.model_type in architectures.DENSE_TYPES
        self.is_templated = False
        """Set once it is known that some training row goes through the chat template."""

    def encoder(self, dataset: FormatConfig) -> RowEncoder:
        return RowEncoder(self.tokenizer, self.template, dataset)

    def record_encoder(self, dataset: DatasetConfig) -> RecordEncoder:
        return RecordEncoder(self.tokenizer, self.encoder(dataset), dataset)

    def empty_module(self) -> TaskModule:
        return self._module(build_empty_model(self._config, self.architecture))

    def load_module(self, dtype: torch.dtype | None, device: torch.device | None = None) -> TaskModule:
        return self._module(load_model(self._config, self.architecture, dtype, device))

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        perplexity = math.exp(min(means["loss"], 700))
        return {"loss": means["loss"], "perplexity": perplexity, "token_accuracy": means["correct"]}

    def save(self, module: TaskModule, folder: Path) -> None:
        tokenizer, generation = copy.copy(self.tokenizer), module.model.generation_config
        stops = [tokenizer.eos_token_id]
        if self.is_templated:
            tokenizer.chat_template = tokenizer.chat_template or self._default_template
            stops.insert(0, tokenizer.convert_tokens_to_ids(self.template.end_of_turn))
        known = generation.eos_token_id
        stops += known if isinstance(known, list) else [known]
        generation.eos_token_id = [token for token in dict.fromkeys(stops) if token is not None]
        # Published settings often conflict, and transformers refuses to save those once it sees any edit.
        generation._original_object_hash = hash(generation)
        # peft would otherwise go to the hub, to see whether the vocabulary has changed size.
        options = {"save_embedding_layers": False} if self._config.model.peft_config else {"max_shard_size": "5GB"}
        module.model.save_pretrained(folder, **options)
        generation.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    def _module(self, model: Any) -> TaskModule:
        if architectures.wants_router_loss(self._config):
            return PlainCausalLM(model, getattr(self.architecture, "router_aux_loss_coef", 0.0))
        return PlainCausalLM(model) if self.why_not_fast else ForestCausalLM(model)


def _without_adapter_wrapper(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model
