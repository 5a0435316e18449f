"""Text generation and chat: the task and its module."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from llmfoundry.config import Config
from llmfoundry.config.schema.data import DatasetConfig, FormatConfig
from llmfoundry.config.schema.objective import SFTConfig
from llmfoundry.data.batch.forest import ForestLayout
from llmfoundry.data.batch.layout import Layout
from llmfoundry.data.batch.padded import PaddedLayout
from llmfoundry.data.batch.steps import BatchSize, Example, Tokens, TokenSequence
from llmfoundry.data.chat.calls import Tools
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.chat.replies import ParsedReply, ReplyParser
from llmfoundry.data.chat.served_template import served_template
from llmfoundry.data.chat.template import ChatTemplate, default_template, with_defaults
from llmfoundry.data.chat.tokenization import decode
from llmfoundry.data.chunked.encoding import RecordEncoder
from llmfoundry.data.encoder import Encoder
from llmfoundry.data.indexed.store import SourceRow
from llmfoundry.data.rows.examples import Chat, prompt_of
from llmfoundry.data.weights import weighing
from llmfoundry.models import families
from llmfoundry.models.capabilities import BEGAN_WITH_PADDING, Capabilities, capabilities_of
from llmfoundry.models.families import family_of, is_dense
from llmfoundry.models.fused.head import intercepting
from llmfoundry.models.generation.generator import Decoding, Generator, Reply, Request, RequestBatch
from llmfoundry.models.hub import context_length
from llmfoundry.models.load import CAUSAL_LM
from llmfoundry.models.save import save_tokenizer
from llmfoundry.models.towers import reads_images
from llmfoundry.models.vision.features import Vision
from llmfoundry.objectives import build_objective
from llmfoundry.objectives.objective import LabelScores, Objective
from llmfoundry.objectives.scores import FullScores, SlicedScores
from llmfoundry.scoring.built_in import BUILT_IN
from llmfoundry.tasks.task import GenerativeTask, Predicted, RowParser, Sums, TaskModule
from llmfoundry.tasks.turns import WHOLE_LAST_REPLY, Turn, turns_of

# A prefix of this length is cached once in decoding, and spans several chunks of a recurrent layer.
_LONG_PREFIX = 136


class ExampleParser(RowParser):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._objective = build_objective(config.objective)

    def parse(self, row: object, dataset: FormatConfig) -> Any:
        return self._objective.parse(row, dataset)

    def identity(self) -> list[Any]:
        return [*super().identity(), self._objective.settings.name]


class CausalLMTask(GenerativeTask):
    KIND = CAUSAL_LM
    PARSER = ExampleParser
    # Generating replies takes many times as long as computing the loss.
    predicts_in_validation = False
    usual_scorers = (*BUILT_IN,)
    objective: Objective
    template: ChatTemplate
    _ends: list[int]
    """The tokens that end a reply. Some are the model's own, so they are known once it has loaded."""

    def __init__(self, config: Config, architecture: Any, tokenizer: Any, parser: RowParser) -> None:
        super().__init__(config, architecture, tokenizer, parser)
        longest = max(dataset.max_seq_len or 0 for dataset in config.datasets.values())
        self.objective = build_objective(config.objective, longest or None)
        self.has_own_template = bool(tokenizer.chat_template)
        self._default_template = default_template(tokenizer)
        switches, date = config.tokenizer.chat_template_kwargs, config.tokenizer.chat_template_date
        self.template = ChatTemplate(tokenizer, self._default_template, switches, date)
        self._reply_parser = ReplyParser(tokenizer, self.template)
        self._turn_encoders: dict[str, RowEncoder] = {}
        self.capabilities = capabilities_of(config.model_spec, architecture)
        if config.keeps_padding:
            self.capabilities = self.capabilities.padded(BEGAN_WITH_PADDING)
        if config.keeps_stock_layers:
            self.capabilities = replace(self.capabilities, fuses_layers=False)
        if config.neftune_noise_alpha:
            # The noise on a token depends on the length of its sequence.
            self.capabilities = replace(self.capabilities, shares_prefixes=False)
        self.layout = self._layout(families.short_context(architecture))
        self.uses_every_parameter = is_dense(architecture)

    @classmethod
    def with_defaults(cls, config: Config, architecture: Any, tokenizer: Any) -> Config:
        left_open = (key for key, dataset in config.datasets.items() if dataset.apply_chat_template is None)
        return config.with_changes({f"{key}.apply_chat_template": bool(tokenizer.chat_template) for key in left_open})

    def share_layout_with(self, teacher: "CausalLMTask") -> None:
        """Give this task and its teacher a layout that both support, since they read the same micro-batches."""
        both = self.capabilities, teacher.capabilities
        reason = both[0].limited_because or (both[1].limited_because and f"for the teacher, {both[1].limited_because}")
        for task in (self, teacher):
            task.capabilities = replace(
                task.capabilities,
                packs=all(each.packs for each in both),
                shares_prefixes=all(each.shares_prefixes for each in both),
                limited_because=reason,
            )
        self.layout = teacher.layout = self._layout(self.layout.short_context or teacher.layout.short_context)

    def set_capabilities(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.layout = self._layout(self.layout.short_context)

    def stand_in(self, keeps_all_layers: bool) -> Self:
        task = super().stand_in(keeps_all_layers)
        task.objective = build_objective(SFTConfig())
        return task

    def made_up_sequences(self, draw: Callable[[int], Tokens]) -> list[TokenSequence]:
        """They branch at two depths. The prefix has few labels, so that the branches count."""
        stem = draw(min(_LONG_PREFIX, (context_length(self.architecture) or 2 * _LONG_PREFIX) // 3))
        fork = np.append(stem, draw(6))
        rows = [np.append(start, draw(length)) for start, length in ((stem, 5), (stem, 11), (fork, 7), (fork, 14))]
        return [TokenSequence(ids, np.arange(len(ids)) > len(stem) - 3) for ids in rows]

    def encoder(self, dataset: FormatConfig) -> Encoder:
        return weighing(self.objective.encoder(self._row_encoder(dataset)), dataset)

    def record_encoder(self, dataset: DatasetConfig) -> RecordEncoder:
        return RecordEncoder(self.tokenizer, self._row_encoder(dataset), dataset)

    def loss_divisor(self, size: BatchSize) -> float:
        return self.objective.divisor(size)

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        return self.objective.metrics(sums, size)

    def prompt(self, request: Chat | str) -> list[int]:
        if isinstance(request, str) and self.is_templated:
            request = Chat([{"role": "user", "content": request}])
        return self._prompt_encoder.prompt(request)

    def text_of(self, ids: Sequence[int]) -> str:
        written = itertools.takewhile(lambda token: token not in self._ends, ids)
        return self._without_templates_space(decode(self.tokenizer, [*written]))

    def parse_reply(self, prompt: Sequence[int], reply: Sequence[int], tools: Tools = None) -> ParsedReply:
        parsed = self._reply_parser.parse(prompt, reply, self._ends, tools)
        text, content = map(self._without_templates_space, (parsed.text, parsed.content))
        return replace(parsed, text=text, content=content)

    def to_predict(self, example: Example, row: SourceRow) -> list[list[Turn]]:
        """Each turn goes with the first sequence that starts with its prompt."""
        wanted, asked = self.objective.wanted_reply(row.example), [list[Turn]() for _ in example.sequences]
        if (settings := row.dataset.model_dump_json()) not in self._turn_encoders:
            self._turn_encoders[settings] = self._row_encoder(row.dataset.with_changes(WHOLE_LAST_REPLY))
        encoder, sequences = self._turn_encoders[settings], example.sequences
        found = turns_of(row.example, sequences[wanted or 0], encoder, self._reply_parser, row.dataset)
        for shortened, prompt, reference in found:
            limit = Decoding({}, max_new_tokens=self.config.task.max_new_tokens).request(prompt, reference).limit
            alike = (number for number, each in enumerate(sequences) if np.array_equal(each.ids[: len(prompt)], prompt))
            turn = Turn(prompt, limit, reference=reference, is_wanted=wanted is not None, example=shortened)
            asked[next(alike, wanted or 0)].append(turn)
        return asked

    def predicted(
        self, example: Example, row: SourceRow, asked: Sequence[list[Turn]], outputs: Sequence[list[Reply]]
    ) -> list[Predicted]:
        answered = zip(itertools.chain(*asked), itertools.chain(*outputs), strict=True)
        turns = [
            turn.answered(reply, self.parse_reply, self.tokenizer.decode, example, row) for turn, reply in answered
        ]
        return turns or [Predicted({"prompt": prompt_of(row.example), "prediction": "", "reference": ""}, None)]

    def predicted_if_right(self, example: Example, row: SourceRow) -> list[Predicted]:
        asked = self.to_predict(example, row)
        outputs = [[Reply(turn.reference.tolist(), has_ended=True) for turn in each] for each in asked]
        return self.predicted(example, row, asked, outputs)

    def generation_settings(self, model: Any) -> dict[str, Any]:
        known = model.generation_config.eos_token_id
        has_turns = self.is_templated or self.has_own_template
        end_of_turn = self.tokenizer.convert_tokens_to_ids(self.template.stop_tokens) if has_turns else []
        stops = [*end_of_turn, self.tokenizer.eos_token_id, *(known if isinstance(known, list) else [known])]
        return {"eos_token_id": [each for each in dict.fromkeys(stops) if each is not None]}

    @property
    def saved_template(self) -> Any:
        """The chat template that is saved with the model, or a dict of them, or None."""
        template, switches = self.tokenizer.chat_template, self.config.tokenizer.chat_template_kwargs
        if self.is_templated:
            template = template or self._default_template
            template = with_defaults(self.images.taught(template) if self.has_images else template, switches)
        renderer, dataset = self.template.renderer, self.config.first_dataset
        return served_template(template, self.tokenizer, renderer, dataset, self.is_templated, self.has_images)

    def save(self, module: TaskModule, folder: Path, dtype: torch.dtype | None = None) -> None:
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = self.saved_template
        self._save_model(module.model, folder, dtype, **self.generation_settings(module.model))
        save_tokenizer(tokenizer, folder)
        self._save_processor(folder)

    def _without_templates_space(self, reply: str) -> str:
        """A run on text keeps the space, since its rewards have seen it and must not change in a resume."""
        return reply.removeprefix(" ") if self.has_images and self._reply_parser.writes_a_space_first else reply

    @cached_property
    def _prompt_encoder(self) -> RowEncoder:
        return self._row_encoder(self.config.first_dataset)

    def _row_encoder(self, dataset: FormatConfig) -> RowEncoder:
        return RowEncoder(self.tokenizer, self.template, dataset, self.images)

    def _layout(self, short_context: int | None) -> Layout:
        keeps_whole = self.objective.keeps_examples_whole
        if self.capabilities.packs:
            is_recurrent = bool((family := family_of(self.architecture)) and family.recurrent_layer)
            return ForestLayout(short_context, keeps_whole, self.capabilities.shares_prefixes, is_recurrent)
        return PaddedLayout(short_context, keeps_whole)

    def _module(self, model: Any) -> TaskModule:
        router_weight = 0.0
        if families.wants_router_loss(self.config.model_spec):
            router_weight = getattr(self.architecture.get_text_config(), "router_aux_loss_coef", 0.0)
        module = CausalLM(model, self.objective, router_weight)
        if reads_images(model):
            module.vision = Vision(model, self)
        self._ends = self.generation_settings(model)["eos_token_id"]
        ends = {"eos_token_id": self._ends, "pad_token_id": self._ends[0]}
        module.decoding = Decoding(ends, self.config.task.num_beams, self.config.task.max_new_tokens)
        return module


class FrozenLMTask(CausalLMTask):
    """A model that only scores the batches of another: a reference or a teacher."""

    is_frozen = True

    def _module(self, model: Any) -> TaskModule:
        module = super()._module(model)
        return module.requires_grad_(False) if self.is_frozen else module


class CausalLM(TaskModule):
    """With no converter it runs the stock padded forward, which is the reference that the fast path must match.

    The fast path computes no padding, each shared prefix once, and logits only for labelled tokens. A model that cannot
    read a forest may still have the sliced head.
    """

    decoding: Decoding

    def __init__(self, model: Any, objective: Objective, router_weight: float = 0.0) -> None:
        super().__init__(model)
        self.objective = objective
        self._router_weight = router_weight
        self._router_loss: Any = None

    def forward(self, batch: Any, requests: Sequence[Sequence[Request]] | None = None) -> Sums:
        if isinstance(batch, RequestBatch):
            generator = Generator(self, self.decoding, batch.device, batch.sampling, most_rows=batch.most_rows)
            return {"replies": generator.generate(batch.requests)}
        if requests is not None:
            states, read = Generator(self, self.decoding, batch.input_ids.device).read_along(batch, requests)
            return {**self._itemized_sums(self._scores(batch, states), batch), "requests": read}
        noise = self.noise if self.training else None
        with (
            self.vision.in_a_pass() if self.vision else nullcontext(),
            noise.added_to(self.model.get_input_embeddings(), batch, self.own_tokens) if noise else nullcontext(),
        ):
            sums = self.objective.loss(self._scores(batch), batch)
        if self.training and self._router_weight:
            labelled_tokens = batch.listed_labels.weights.sum()
            sums["loss"] = sums["loss"] + self._router_weight * self._router_loss * labelled_tokens
        return sums

    def stock_logits(self, **inputs: Tensor) -> Tensor:
        ids = inputs["input_ids"]
        with self.vision.stock_inputs(ids) if self.vision else nullcontext({"input_ids": ids}) as with_pixels:
            output = self.model(**(inputs | with_pixels), use_cache=False)
        self._router_loss = output.aux_loss if self._router_weight else None
        return output.logits

    def begin_step(self, step: int) -> None:
        if self.noise:
            self.noise = replace(self.noise, step=step)

    def borrowed_modules(self) -> list[torch.nn.Module]:
        head = [self.model.get_output_embeddings()] if self.head else []
        return [*head, *(self.vision.parts if self.vision else ())]

    def _scores(self, batch: Any, states: Tensor | None = None) -> LabelScores:
        """`states` are those that predict a forest's labels, if it has been run already."""
        if not self.head:
            logits = self.logits(input_ids=batch.input_ids, attention_mask=batch.attention_mask)
            return FullScores(logits, batch, self.training)
        projection = self.model.get_output_embeddings()
        if self.forest:
            labels = self.own_tokens.labels(batch.labels)
            states = self.forest(batch, self.own_tokens, labels.sources, self.vision) if states is None else states
        else:
            with intercepting(projection) as head_inputs:
                self.stock_logits(input_ids=batch.input_ids, attention_mask=batch.attention_mask)
            labels = batch.listed_labels
            states = head_inputs.pop().flatten(0, 1).index_select(0, labels.sources)
        return SlicedScores(self.head, projection, self.head.scaled(states), labels, self.own_tokens.add_up)

    def _itemized_sums(self, scores: LabelScores, batch: Any) -> Sums:
        if (columns := self.objective.sums_by_sequence(scores)) is None:
            return self.objective.loss(scores, batch)
        rows = zip(*(each.tolist() for each in columns.values()), strict=True)
        itemized = [dict(zip(columns, row, strict=True)) for row in rows]
        return {**{name: each.sum() for name, each in columns.items()}, "sums_by_sequence": itemized}
