"""The tasks of a pretrained encoder-decoder. A sequence is its source and then its target.

T5 is told what to write by a prefix, and multilingual models by language codes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from llmfoundry.config import Config
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.task import TaskConfig
from llmfoundry.data.batch.labels import all_to_device, stack_weights
from llmfoundry.data.batch.padded import UNLABELLED, UnpaddingLayout, pad
from llmfoundry.data.batch.steps import Tokens, TokenSequence
from llmfoundry.data.encoder import Encoder
from llmfoundry.data.images.image import images_of
from llmfoundry.data.rows.examples import Chat, PromptResponse
from llmfoundry.data.rows.formats import parse_row
from llmfoundry.data.rows.keys import pick_columns, text_in
from llmfoundry.data.translation.corpus import TextPair
from llmfoundry.data.weights import weighing
from llmfoundry.models.attention.packed import PackedRows
from llmfoundry.models.capabilities import Capabilities
from llmfoundry.models.generation.generator import USUAL_NEW_TOKENS, Decoding, Generator
from llmfoundry.models.load import ModelKind
from llmfoundry.models.packing import ENCODER_DECODERS, Packing
from llmfoundry.models.save import save_tokenizer
from llmfoundry.scoring.built_in import OF_TEXTS
from llmfoundry.tasks.heads import MADE_UP_LENGTHS, TaskEncoder, packing_capabilities
from llmfoundry.tasks.metrics import bleu_and_chrf, rouge
from llmfoundry.tasks.task import GenerativeTask, RowParser, Sums, TaskModule
from llmfoundry.utils.exceptions import ConfigError, InvalidConversationError

_T5_LANGUAGES = {"en": "English", "fr": "French", "de": "German", "ro": "Romanian"}


class PairParser(RowParser):
    def parse(self, row: object, dataset: FormatConfig) -> TextPair:
        cells = pick_columns(row, dataset.columns)
        return TextPair(*(text_in(cells, key) for key in self.settings.default_columns))


class PromptParser(RowParser):
    def parse(self, row: object, dataset: FormatConfig) -> TextPair:
        if not isinstance(example := parse_row(row, dataset), PromptResponse):
            raise InvalidConversationError("An encoder-decoder takes rows of a prompt and a response, both text.")
        return TextPair(example.prompt, example.response)


@dataclass(frozen=True)
class PairBatch:
    input_ids: Tensor
    attention_mask: Tensor
    labels: Tensor
    label_count: int
    label_places: Tensor
    """The indices of the real labels in `labels.flatten()`. Finding them on the device would need a sync."""

    weights: Tensor | None
    """That of each sequence, unless all are 1."""

    tokens: tuple[NDArray[np.bool_], NDArray[np.bool_]] | None
    """Which positions of the sources and of the targets are no padding, if the layers run on those alone."""

    @property
    def computed_tokens(self) -> int:
        if self.tokens:
            return sum(int(each.sum()) for each in self.tokens)
        return self.input_ids.numel() + self.labels.numel()

    def to(self, device: torch.device) -> PairBatch:
        tensors = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **all_to_device(tensors, device))  # type: ignore[arg-type]

    def packings(self) -> tuple[Packing, Packing]:
        """Returns the encoder's and the decoder's."""
        assert self.tokens
        sources, targets = (PackedRows(each, self.labels.device) for each in self.tokens)
        return Packing(sources), Packing(targets, context=sources)

    def for_the_head(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each label's state, token and weight, given the decoder's last states, padded or packed."""
        places, states = self.label_places, states.flatten(0, 1)
        states = states if len(states) == len(places) else states.index_select(0, places)
        # A dummy micro-batch, which only keeps this rank in step with the others, adds nothing to the loss.
        weights = torch.full_like(places, bool(self.label_count), dtype=torch.float32)
        if self.weights is not None:
            weights = self.weights.index_select(0, places // self.labels.shape[1])
        return states, self.labels.flatten().index_select(0, places), weights


class PairLayout(UnpaddingLayout):
    def collate(self, sequences: Sequence[TokenSequence]) -> PairBatch:  # type: ignore[override]
        count = sum(int(each.labelled.sum()) for each in sequences)
        # The model's own loss is a mean, so an empty micro-batch needs a placeholder label.
        sequences = sequences or [TokenSequence(np.zeros(2, np.int32), np.array([False, True]))]
        sources, targets = zip(*map(source_and_target, sequences), strict=True)
        mask, labels = pad([*map(np.ones_like, sources)], 0), pad(targets, UNLABELLED)
        places = (labels.flatten() != UNLABELLED).nonzero()[:, 0]
        weights = stack_weights(sequences) if any(each.weight != 1 for each in sequences) else None
        tokens = (mask.bool().numpy(), labels.numpy() != UNLABELLED) if self.unpads else None
        return PairBatch(pad(sources, 0), mask, labels, count, places, weights, tokens)


class Seq2SeqModule(TaskModule):
    def __init__(self, model: Any, decoding: Decoding) -> None:
        super().__init__(model)
        self.decoding = decoding

    def borrowed_modules(self) -> list[torch.nn.Module]:
        return [self.model.get_output_embeddings()] if self.head else []

    def forward(self, batch: PairBatch, sequences_to_predict: Sequence[TokenSequence] | None = None) -> Sums:
        loss = self._fast_loss(batch) if batch.tokens else self._stock_loss(batch)
        if sequences_to_predict is None:
            return {"loss": loss}
        requests = [self.decoding.request(*source_and_target(each)) for each in sequences_to_predict]
        replies = Generator(self, self.decoding, batch.input_ids.device).generate(requests)
        return {"loss": loss, "outputs": replies}

    def _stock_loss(self, batch: PairBatch) -> Tensor:
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
        output = self.model(**inputs, labels=batch.labels, use_cache=False)
        if batch.weights is None:
            return output.loss.float() * batch.label_count
        losses = F.cross_entropy(output.logits.flatten(0, 1), batch.labels.flatten(), reduction="none")
        return (losses.view_as(batch.labels) * batch.weights[:, None]).sum()

    def _fast_loss(self, batch: PairBatch) -> Tensor:
        assert self.head
        model, head, (sources, targets) = self.model, self.head, batch.packings()
        earlier = model.prepare_decoder_input_ids_from_labels(batch.labels)
        with _sparse_tied_embeddings(model):
            # A stack's states are still padded if LayerDrop has skipped all of its layers.
            context = sources.tokens.pack(sources.run(model.get_encoder(), input_ids=batch.input_ids)[0])
            states = targets.run(model.get_decoder(), input_ids=earlier, encoder_hidden_states=context)[0]
        if getattr(model.config, "scale_decoder_outputs", False):
            states = states * states.shape[-1] ** -0.5
        if hasattr(model, "final_logits_bias"):
            head = replace(head, bias=model.final_logits_bias[0])
        return head(model.get_output_embeddings(), *batch.for_the_head(states))[0]


@contextmanager
def _sparse_tied_embeddings(model: Any) -> Iterator[None]:
    """Lookups in the head's matrix add their few rows to its gradient, and do not each fill a whole one with zeros."""
    head = model.get_output_embeddings()
    matrix = head.weight if type(head) is torch.nn.Linear and head.weight.is_cpu else None
    tables = (stack.embed_tokens for stack in (model.get_encoder(), model.get_decoder()))
    tied = [each for each in tables if isinstance(each, torch.nn.Embedding) and each.weight is matrix]
    for each in tied:
        each.sparse = True
    try:
        yield
    finally:
        # DDP would expect a sparse gradient of a module that stayed so.
        for each in tied:
            each.sparse = False


class Seq2SeqTask(GenerativeTask):
    KIND = ModelKind("Seq2SeqLM", "SEQ_2_SEQ_LM")
    PARSER: ClassVar[type[RowParser]] = PairParser
    usual_scorers: ClassVar[Sequence[str]] = "exact_match", "rougeL"

    def __init__(self, config: Config, architecture: Any, tokenizer: Any, parser: RowParser) -> None:
        super().__init__(config, architecture, tokenizer, parser)
        self.set_capabilities(packing_capabilities(config, architecture, ENCODER_DECODERS))
        self._prefix = config.task.prefix or ""
        self._first_tokens = _set_languages(config.task, tokenizer)

    @classmethod
    def with_defaults(cls, config: Config, architecture: Any, tokenizer: Any) -> Config:
        weighted = (key for key, dataset in config.datasets.items() if dataset.weight_column)
        if hasattr(architecture, "router_aux_loss_coef") and (key := next(weighted, None)):
            reason = f"{architecture.model_type} adds its routers' losses to its own, and those cannot be weighted."
            raise ConfigError(f"{key}.weight_column", f"{reason} Remove this key, and repeat the rows instead.")
        return config.with_changes({"task.prefix": _prefix_for(config.task, architecture)})

    def set_capabilities(self, capabilities: Capabilities) -> None:
        # The model's own forward is used whole or not at all.
        is_fast = capabilities.unpads and capabilities.slices_head
        self.capabilities = replace(capabilities, unpads=is_fast, slices_head=is_fast)
        self.layout = PairLayout(unpads=is_fast)

    def made_up_sequences(self, draw: Callable[[int], Tokens]) -> list[TokenSequence]:
        return made_up_pairs(draw)

    def identity(self) -> list[Any]:
        return []

    def encoder(self, dataset: FormatConfig) -> Encoder:
        return weighing(TaskEncoder(self, dataset), dataset)

    def tokenize(self, example: TextPair, limit: int) -> tuple[list[TokenSequence], bool]:
        """Tokenizes the source and the target, and truncates each to `limit` tokens."""
        if not (example.source.strip() and example.target.strip()):
            return [], False
        texts = {"text": self._prefix + example.source, "text_target": example.target}
        encoded = self.tokenizer(**texts, verbose=False)
        if is_cut := max(len(encoded["input_ids"]), len(encoded["labels"])) > limit:
            encoded = self.tokenizer(**texts, truncation=True, max_length=limit)
        ids = np.array(encoded["input_ids"] + encoded["labels"], np.int32)
        return [TokenSequence(ids, np.arange(len(ids)) >= len(encoded["input_ids"]))], is_cut

    def is_true_when_cut(self, example: TextPair, limit: int) -> bool:
        """A cut target teaches the model to stop early, and a cut source teaches it to invent the rest."""
        return False

    def prompt(self, request: Chat | str) -> list[int]:
        return self.tokenizer(self._prefix + as_source(request), verbose=False)["input_ids"]

    def text_of(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    def generation_settings(self, model: Any) -> dict[str, Any]:
        task = self.config.task
        return self._first_tokens | {
            "max_new_tokens": task.max_new_tokens or USUAL_NEW_TOKENS,
            "num_beams": task.num_beams,
        }

    def save(self, module: TaskModule, folder: Path, dtype: torch.dtype | None = None) -> None:
        self._save_model(module.model, folder, dtype, **self.generation_settings(module.model))
        save_tokenizer(self.tokenizer, folder)

    def _module(self, model: Any) -> TaskModule:
        task = self.config.task
        return Seq2SeqModule(model, Decoding(self._first_tokens, task.num_beams, task.max_new_tokens))


class TextToTextTask(Seq2SeqTask):
    """Trains an encoder-decoder on prompts and responses, as llm-foundry's `hf_t5` does."""

    PARSER = PromptParser
    usual_scorers = (*OF_TEXTS,)


class SummarizationTask(Seq2SeqTask):
    def is_true_when_cut(self, example: TextPair, limit: int) -> bool:
        """A summary is commonly learned from the start of a long document."""
        return len(self.tokenizer(text_target=example.target, verbose=False)["input_ids"]) <= limit

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        return rouge(predictions, references)


class TranslationTask(Seq2SeqTask):
    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        return bleu_and_chrf(predictions, references, self.config.task.target_lang)


def _prefix_for(task: TaskConfig, architecture: Any) -> str:
    if task.prefix is not None or architecture.model_type != "t5":
        return task.prefix or ""
    if task.name == "summarization":
        return "summarize: "
    for key in ("source_lang", "target_lang"):
        if getattr(task, key) not in _T5_LANGUAGES:
            known = ", ".join(_T5_LANGUAGES)
            raise ConfigError(f"task.{key}", f"T5 knows {known}, not {getattr(task, key)}. Or set task.prefix.")
    return f"translate {_T5_LANGUAGES[str(task.source_lang)]} to {_T5_LANGUAGES[str(task.target_lang)]}: "


def _set_languages(task: TaskConfig, tokenizer: Any) -> dict[str, int]:
    """Sets the tokenizer's languages, and returns the generation settings that select the target language."""
    if not hasattr(tokenizer, "src_lang"):
        return {}
    codes = {"source_lang": task.source_lang or task.target_lang, "target_lang": task.target_lang}
    ids = {key: _id_of(code, tokenizer, key) for key, code in codes.items()}
    tokenizer.src_lang, tokenizer.tgt_lang = codes.values()
    tokenizer.init_kwargs |= {"src_lang": codes["source_lang"], "tgt_lang": codes["target_lang"]}
    # The first mBART ends a target with its code, and starts the decoder with that.
    is_first = tokenizer(text_target="a")["input_ids"][0] == ids["target_lang"]
    return {"forced_bos_token_id" if is_first else "decoder_start_token_id": ids["target_lang"]}


def _id_of(code: str | None, tokenizer: Any, key: str) -> int:
    added = tokenizer.get_added_vocab() | getattr(tokenizer, "lang_code_to_id", {})
    if code not in added:
        some = ", ".join([name for name in added if name[0].isalpha()][:5])
        raise ConfigError(f"task.{key}", f"this model needs one of its language codes, such as {some}. Found {code}.")
    return added[code]


def made_up_pairs(draw: Callable[[int], Tokens]) -> list[TokenSequence]:
    return [TokenSequence(draw(length), np.arange(length) >= length // 3) for length in MADE_UP_LENGTHS]


def source_and_target(sequence: TokenSequence) -> tuple[Tokens, Tokens]:
    return sequence.ids[~sequence.labelled], sequence.ids[sequence.labelled]


def as_source(request: Chat | str) -> str:
    if images_of(request):
        raise InvalidConversationError("An encoder-decoder reads no images. Name a model that has a vision tower.")
    if isinstance(request, Chat):
        raise InvalidConversationError("An encoder-decoder takes a text, not a chat.")
    return request
