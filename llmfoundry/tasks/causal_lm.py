"""Next-token prediction on the labelled tokens: the fast path, and its plain twin."""

import copy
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
from llmfoundry.models.attention import FAST_MODEL_TYPES, FOREST_ATTENTION, plan_attention, why_not_fast
from llmfoundry.models.head import head_loss
from llmfoundry.models.loading import build_empty_model, load_model
from llmfoundry.tasks.task import Sums, TaskModule


class PlainCausalLM(TaskModule):
    """The stock padded forward with the model's own logits: the reference that the fast path must match."""

    def forward(self, batch: PaddedBatch) -> Sums:
        output = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False)
        logits = output.logits.float().flatten(0, 1)
        targets = F.pad(batch.labels[:, 1:], (0, 1), value=UNLABELLED).flatten()
        loss = F.cross_entropy(logits, targets, ignore_index=UNLABELLED, reduction="sum")
        return {"loss": loss} if self.training else {"loss": loss, "correct": (logits.argmax(-1) == targets).sum()}


class ForestCausalLM(TaskModule):
    """Computes each shared prefix once, no padding, and the head only where there is a label."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        _without_adapter_wrapper(model).set_attn_implementation(FOREST_ATTENTION)

    def borrowed_modules(self) -> list[torch.nn.Module]:
        return [self.model.get_output_embeddings()]

    def forward(self, forest: Forest) -> Sums:
        model = _without_adapter_wrapper(self.model)
        hidden = model.base_model(
            input_ids=forest.input_ids[None],
            position_ids=forest.position_ids[None],
            attention_plan=plan_attention(forest),
            use_cache=False,
        ).last_hidden_state[0]
        predictors = hidden.index_select(0, forest.sources)
        loss, correct = head_loss(model.get_output_embeddings(), predictors, forest.targets, forest.weights)
        return {"loss": loss, "correct": correct}


class CausalLMTask:
    def __init__(self, config: Config, architecture: Any, tokenizer: Any) -> None:
        self._config = config
        self.architecture = architecture
        self.tokenizer = tokenizer
        self.has_own_template = bool(tokenizer.chat_template)
        self._default_template = default_template(tokenizer)
        switches, date = config.tokenizer.chat_template_kwargs, config.tokenizer.chat_template_date
        self.template = ChatTemplate(tokenizer, self._default_template, switches, date)
        self.why_not_fast = why_not_fast(architecture) if config.fast_path else "fast_path is false"
        self._module_type = PlainCausalLM if self.why_not_fast else ForestCausalLM
        self.layout: Layout = PaddedLayout() if self.why_not_fast else ForestLayout()
        self.uses_every_parameter = architecture.model_type in FAST_MODEL_TYPES
        self.is_templated = False
        """Set once it is known that some training row goes through the chat template."""

    def encoder(self, dataset: FormatConfig) -> RowEncoder:
        return RowEncoder(self.tokenizer, self.template, dataset)

    def record_encoder(self, dataset: DatasetConfig) -> RecordEncoder:
        return RecordEncoder(self.tokenizer, self.encoder(dataset), dataset)

    def empty_module(self) -> TaskModule:
        return self._module_type(build_empty_model(self._config, self.architecture))

    def load_module(self, dtype: torch.dtype | None) -> TaskModule:
        return self._module_type(load_model(self._config, self.architecture, dtype))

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
        # peft would otherwise go to the hub, to see whether the vocabulary has changed size.
        options = {"save_embedding_layers": False} if self._config.model.peft_config else {"max_shard_size": "5GB"}
        module.model.save_pretrained(folder, **options)
        generation.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def _without_adapter_wrapper(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model
