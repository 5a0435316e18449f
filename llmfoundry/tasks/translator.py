"""Translation with a model that is trained from scratch on parallel text."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from llmfoundry.config import Config
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.translator import DropoutSchedule, ParallelCorpus, TranslatorSettings
from llmfoundry.data.batch.steps import BatchSize, Tokens, TokenSequence
from llmfoundry.data.rows.examples import Chat
from llmfoundry.data.translation.corpus import PairEncoder
from llmfoundry.data.translation.vocabulary import Vocabularies
from llmfoundry.models.capabilities import Capabilities
from llmfoundry.models.fused.head import SlicedHead
from llmfoundry.models.generation.generator import USUAL_NEW_TOKENS, Decoding, Generator, Reply, Request
from llmfoundry.models.identity import WEIGHTS
from llmfoundry.models.translator_weights import architecture_of, build_translator, draw_weights, read_weights
from llmfoundry.objectives.supervised import token_metrics
from llmfoundry.tasks.heads import packing_capabilities
from llmfoundry.tasks.metrics import bleu_and_chrf
from llmfoundry.tasks.seq2seq import (
    PairBatch,
    PairLayout,
    PairParser,
    Seq2SeqTask,
    as_source,
    made_up_pairs,
    source_and_target,
)
from llmfoundry.tasks.task import GenerativeTask, Sums, TaskModule, TextSpan


class TranslatorModule(TaskModule):
    decoding = Decoding({"min_new_tokens": 1})

    def __init__(self, model: Any, settings: TranslatorSettings, is_sliced: bool) -> None:
        super().__init__(model)
        self._settings = settings
        self.head = SlicedHead(smoothing=settings.label_smoothing) if is_sliced else None

    def begin_step(self, step: int) -> None:
        self.model.config.dropout, self.model.config.attention_dropout = self._settings.dropout.at(step)

    def borrowed_modules(self) -> list[torch.nn.Module]:
        return [self.model.generator] if self.head else []

    def forward(self, batch: PairBatch, sequences_to_predict: Sequence[TokenSequence] | None = None) -> Sums:
        loss, correct = self._sums(*batch.for_the_head(self._states(batch)))
        sums: Sums = {"loss": loss} if self.training else {"loss": loss, "correct": correct}
        if sequences_to_predict is not None:
            sums["outputs"] = self._translations(sequences_to_predict, batch.input_ids.device)
        return sums

    def _states(self, batch: PairBatch) -> Tensor:
        encoder, decoder = self.model.encoder, self.model.decoder
        earlier = F.pad(batch.labels[:, :-1].clamp(min=0), (1, 0), value=self.model.config.decoder_start_token_id)
        if not batch.tokens:
            context = encoder(batch.input_ids, batch.attention_mask).last_hidden_state
            return decoder(earlier, context, batch.attention_mask)
        sources, targets = batch.packings()
        embedded = sources.tokens.pack(encoder.embed(batch.input_ids))
        context = encoder.run(embedded, sources.self_attention, None, None, None)
        embedded, causal = targets.tokens.pack(decoder.embed(earlier)), partial(targets.self_attention, is_causal=True)
        return decoder.run(embedded, causal, context, targets.cross_attention, None)

    def _sums(self, states: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self.head:
            return self.head(self.model.generator, states, targets, weights)
        logits, smoothing = self.model.generator(states).float(), self._settings.label_smoothing
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return (losses * weights).sum(), ((logits.argmax(-1) == targets) * weights).sum()

    def _translations(self, sequences: Sequence[TokenSequence], device: torch.device) -> list[Reply]:
        """Each has its own length limit, so the batch does not decide where one is cut."""
        pairs = map(source_and_target, sequences)
        requests = [Request(source, 2 * max(len(source), len(target)) + 5) for source, target in pairs]
        return Generator(self, self.decoding, device).generate(requests)


class TranslatorTask(GenerativeTask):
    KIND = Seq2SeqTask.KIND
    PARSER = PairParser
    uses_every_parameter = True

    def __init__(self, config: Config, vocabularies: Vocabularies) -> None:
        self.settings, self.vocabularies = self.settings_in(config), vocabularies
        self.predicts_in_validation = self.settings.translates_in_validation
        architecture = architecture_of(self.settings.shape, vocabularies)
        super().__init__(config, architecture, None, PairParser(config))
        capabilities = packing_capabilities(config, architecture, (architecture.model_type,))
        self.set_capabilities(replace(capabilities, slices_head=config.fast_path))

    def set_capabilities(self, capabilities: Capabilities) -> None:
        self.capabilities, self.layout = capabilities, PairLayout(unpads=capabilities.unpads)

    @staticmethod
    def settings_in(config: Config) -> TranslatorSettings:
        assert config.translator
        return config.translator

    def stand_in(self, keeps_all_layers: bool) -> Self:
        task = super().stand_in(keeps_all_layers)
        no_dropout = DropoutSchedule(hidden=[0], attention=[0], after_steps=[0])
        task.settings = self.settings.with_changes({"weights_folder": None, "dropout": no_dropout})
        return task

    def made_up_sequences(self, draw: Callable[[int], Tokens]) -> list[TokenSequence]:
        return made_up_pairs(draw)

    def base_digests(self) -> dict[str, str]:
        return {WEIGHTS: "random"}

    def spans(self, sequence: TokenSequence) -> Iterator[TextSpan]:
        for vocabulary, is_target in zip(self.vocabularies, (False, True), strict=True):
            pieces = (vocabulary.tokens[each] for each in sequence.ids[sequence.labelled == is_target].tolist())
            yield TextSpan(" ".join(pieces) + ("" if is_target else "\n"), is_target, is_special=False)

    def encoder(self, dataset: FormatConfig) -> PairEncoder:
        assert self.settings.validation_corpus
        return self.corpus_encoder(self.settings.validation_corpus)

    def corpus_encoder(self, corpus: ParallelCorpus) -> PairEncoder:
        return PairEncoder(self.vocabularies, not corpus.uses_subwords, corpus.length_limits, corpus.lowest_score)

    def loss_divisor(self, size: BatchSize) -> float:
        # Each target's end token is left out of the count.
        is_by_tokens = self.settings.loss_divisor == "tokens"
        return size.labelled_tokens - size.examples if is_by_tokens else size.examples

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        return token_metrics(sums, size)

    def prompt(self, request: Chat | str) -> list[int]:
        return self.vocabularies.source.encode([as_source(request).strip()])[0]

    def text_of(self, ids: Sequence[int]) -> str:
        kept = itertools.takewhile(lambda token: token != self.architecture.eos_token_id, ids)
        return self.vocabularies.target.decode(kept)

    def generation_settings(self, model: Any) -> dict[str, Any]:
        return {
            "max_new_tokens": self.config.task.max_new_tokens or USUAL_NEW_TOKENS,
            **TranslatorModule.decoding.settings,
        }

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        return bleu_and_chrf(predictions, references)

    def store_info(self, folder: Path) -> None:
        self.vocabularies.save(folder)

    def save(self, module: TaskModule, folder: Path, dtype: torch.dtype | None = None) -> None:
        type(module.model).register_for_auto_class("AutoModelForSeq2SeqLM")
        type(self.architecture).register_for_auto_class()
        self._save_model(module.model, folder, dtype, **self.generation_settings(module.model))
        self.vocabularies.save(folder)

    def empty_module(self) -> TaskModule:
        return self._module(build_translator(copy.deepcopy(self.architecture), is_empty=True))

    def load_module(self, dtype: torch.dtype | None, device: torch.device | None = None) -> TaskModule:
        model = build_translator(copy.deepcopy(self.architecture))
        if folder := self.settings.weights_folder:
            read_weights(model, Path(folder))
        else:
            draw_weights(model, self.settings.init, self.config.seed)
        return self._module(model)

    def _module(self, model: Any) -> TaskModule:
        module = TranslatorModule(model, self.settings, self.capabilities.slices_head)
        module.begin_step(1)
        return module
