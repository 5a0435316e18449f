"""The interface between a task and the training loop."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

import torch

from llmfoundry.config import Config
from llmfoundry.config.schema.data import DatasetConfig, FormatConfig
from llmfoundry.data.batch.layout import Layout
from llmfoundry.data.batch.steps import BatchSize, Example, Tokens, TokenSequence
from llmfoundry.data.chat.images import ImageEncoder
from llmfoundry.data.chat.replies import ParsedReply
from llmfoundry.data.chat.template import ChatTemplate
from llmfoundry.data.chat.tokenization import decode
from llmfoundry.data.chunked.encoding import RecordEncoder
from llmfoundry.data.encoder import Encoder
from llmfoundry.data.images.album import Album
from llmfoundry.data.indexed.store import SourceRow
from llmfoundry.data.rows.examples import Chat, prompt_of
from llmfoundry.models.capabilities import Capabilities
from llmfoundry.models.identity import base_digests, save_base_record
from llmfoundry.models.load import ModelKind, build_empty_model, check_has_its_tower, load_model
from llmfoundry.models.lora.stored import ADAPTER_FOLDER
from llmfoundry.models.runner import ModelRunner
from llmfoundry.models.save import USAGE_FILE, copy_unread_weights, save_adapter, save_generation_settings, save_whole
from llmfoundry.models.stand_in import small_architecture, small_model_settings
from llmfoundry.models.vision.cache import FeatureCache
from llmfoundry.models.vision.processor_files import copy_processor_files
from llmfoundry.objectives.objective import Objective
from llmfoundry.scoring.completion import Completion
from llmfoundry.tasks.metrics import mean_scores
from llmfoundry.utils.compat import check_supports_images

if TYPE_CHECKING:
    from llmfoundry.models.vision.processor import Processor

Sums = dict[str, Any]
Prediction = dict[str, Any]

RUN_INFO = "run-info"
"""The subfolder of a run folder that holds what later commands need besides the weights, such as vocabularies."""


@dataclass(frozen=True)
class TextSpan:
    text: str
    is_trained: bool
    is_special: bool


class Predicted(NamedTuple):
    """What the model gave for a row, or for one turn of it."""

    record: Prediction
    """As predictions.jsonl holds it, before it is scored."""

    completion: Completion | None
    """As scorers get it. A row that asks nothing, such as a document, has none."""


class TaskModule(ModelRunner):
    """The module that an engine wraps: the model together with its loss.

    `forward(batch)` returns named sums over a micro-batch, among them `loss`. If it is also given what
    `Task.to_predict` asks of each sequence, it adds `outputs`: the model's prediction for each, as plain Python data.
    It may then also add `sums_by_sequence`, which holds each sequence's share of the sums. A causal model
    adds `requests` in place of `outputs`, so that those of many micro-batches can be decoded together.
    """

    def begin_step(self, step: int) -> None:
        """Update whatever follows a schedule, such as dropout, before each step. Steps count from 1."""

    def read_features_from(self, cache: FeatureCache | None) -> None:
        if self.vision:
            self.vision.cache = cache

    def read_ahead(self, examples: Sequence[Example]) -> None:
        """Read from the disk what the next step's examples need. Another thread calls this during a step."""
        if self.vision and isinstance(self.vision.cache, FeatureCache):
            self.vision.cache.read_ahead(examples)

    def borrowed_modules(self) -> list[torch.nn.Module]:
        """Return the submodules whose weights this forward reads directly, or that it calls a varying number of times.

        ZeRO-3 gathers their weights for the whole forward, instead of in each submodule's own hooks.
        """
        return []


class RowParser(ABC):
    """Parses a task's rows, and checks them as far as that is possible without a model."""

    reads_pairs = False
    """Whether the training rows of a classifier have two texts, once that is known."""

    def __init__(self, config: Config) -> None:
        self.settings = config.task
        self.labels: list[str] | None = None
        """The class labels of the training rows, once they are known."""

        self.learned: dict[str, Any] = {}
        """The settings that the training rows decide, by their dotted keys."""

    @abstractmethod
    def parse(self, row: object, dataset: FormatConfig) -> Any:
        """Return the row's example as a dataclass, or raise a `UserError`."""

    def identity(self) -> list[Any]:
        """Return everything that decides what `parse` accepts, apart from the data set's settings."""
        return [self.settings.model_dump(), self.labels]

    def learn(self, training_examples: Iterable[Any]) -> None:  # noqa: B027 - some tasks need nothing from them
        """Collect what the task needs from the training rows, such as their class labels.

        This is called once, before any row is encoded. The examples are read lazily.
        """


class Task(ABC):
    KIND: ClassVar[ModelKind]
    PARSER: ClassVar[type[RowParser]]

    layout: Layout
    objective: Objective | None = None
    """Only text generation has a choice of objectives."""

    frozen_task: "Task | None" = None
    """The task of the objective's teacher or named reference."""

    is_frozen = False
    """Whether this is such a task, whose model only scores the batches of another."""

    capabilities = Capabilities(limited_because="this task has no fast path")
    uses_every_parameter = False
    """Whether each micro-batch is sure to reach all trained parameters."""

    predicts_in_validation = True
    usual_scorers: ClassVar[Sequence[str]] = ()
    """The built-in scorers that judge its predictions without being asked for."""

    template: ChatTemplate | None = None
    """How chats are written as text, in a task that trains on chats."""

    has_own_template = False
    """Whether the tokenizer brings a chat template that the task uses."""

    is_templated = False
    """Set once it is known that some training row goes through a chat template."""

    had_images = False
    """Set for a trained model whose run had images."""

    tools: list[dict[str, Any]] | None = None
    """The schemas of `objective.tools`, which every prompt was given. They are stored, so that no code has to run."""

    def __init__(self, config: Config, architecture: Any, tokenizer: Any, parser: RowParser) -> None:
        self.config, self.architecture, self.tokenizer, self.parser = config, architecture, tokenizer, parser
        self._copy_processor_files = partial(copy_processor_files, config.model, architecture)
        self.album = Album()
        """The task's copies and its frozen task share it."""

        load_processor = partial(_processor_of, config, architecture, tokenizer)
        self.images = ImageEncoder(load_processor, tokenizer, config.tokenizer, self.album)

    @property
    def has_images(self) -> bool:
        """Whether a row that has been opened, or a prompt that has been encoded, has an image, or the run had any."""
        return self.had_images or bool(self.album)

    @property
    def runs_tower(self) -> bool:
        """Whether the vision tower runs in each pass. On the forest, a frozen one runs beforehand."""
        return self.has_images and bool(self.config.model.train_vision or not self.capabilities.packs)

    @property
    def processor(self) -> "Processor":
        """It is loaded when an image first needs it, once for this task and its copies."""
        return cast("Processor", self.images.processor)

    @classmethod
    def with_defaults(cls, config: Config, architecture: Any, tokenizer: Any) -> Config:
        """Return `config` with the defaults that depend on the model filled in. The task is built from the result."""
        return config

    def with_config(self, config: Config) -> Self:
        """Returns a copy that shares the tokenizer and the architecture. `config` must not change either."""
        task = copy.copy(self)
        task.config = config
        return task

    def set_capabilities(self, capabilities: Capabilities) -> None:
        """Takes fewer capabilities, for the device's check. A layout that depends on them has to follow."""
        self.capabilities = capabilities

    def stand_in(self, keeps_all_layers: bool) -> Self:
        """Returns this task for a small model with random weights, on which the device is checked."""
        changes = {"model": small_model_settings(self.config.model), "optimizer.disable_grad": []}
        task = self.with_config(self.config.with_changes(changes))
        task.architecture, task.is_frozen = small_architecture(self.architecture, keeps_all_layers), False
        return task

    def made_up_sequences(self, draw: Callable[[int], Tokens]) -> list[TokenSequence]:
        """Returns a few sequences that need all of the task's fast path. `draw(n)` gives n ordinary tokens."""
        return []

    @abstractmethod
    def encoder(self, dataset: FormatConfig) -> Encoder: ...

    def to_predict(self, example: Example, row: SourceRow) -> Sequence[Any]:
        """Return what the module needs in order to predict, for each of a row's sequences."""
        return example.sequences

    def predicted(
        self, example: Example, row: SourceRow, asked: Sequence[Any], outputs: Sequence[Any]
    ) -> list[Predicted]:
        """Return a row's turns, given what `to_predict` asked of each sequence, and the module's output for each."""
        return [_as_predicted(example, row, self.predict(row.example, outputs))]

    def predicted_if_right(self, example: Example, row: SourceRow) -> list[Predicted]:
        """The same for a model that makes no mistake. Scorers are tried on this."""
        return [_as_predicted(example, row, self.right_prediction(row.example))]

    def predict(self, example: Any, outputs: Sequence[Any]) -> Prediction:
        """Return a dict of `prediction` and `reference`, given a parsed row and the outputs of its sequences."""
        raise NotImplementedError

    def right_prediction(self, example: Any) -> Prediction:
        raise NotImplementedError

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        """Return the figures that are no scorer's mean."""
        return {}

    def figures(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        """Return all figures of any of the predictions that an evaluation has scored. No scorer runs again."""
        own = self.score(*([each[key] for each in predictions] for key in ("prediction", "reference")))
        turns = [turn for each in predictions for turn in each.get("turns", [each])]
        asked_for = [
            self.config.judged_by,
            *(each.name for each in (*self.config.metrics, *self.config.objective.rewards)),
        ]
        means = mean_scores((each.get("scores", {}) for each in turns), asked_for)
        if "exact_match" in means and ("f1" in means or "exact" in asked_for):
            means = {"exact": means["exact_match"], **means}
        if are_cut_off := [each["is_cut_off"] for each in turns if "is_cut_off" in each]:
            means["cut_off"] = 100 * sum(are_cut_off) / len(are_cut_off)
        return {name: float(value) for name, value in (own | means).items()}

    @abstractmethod
    def save(self, module: TaskModule, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Write the model to `folder`, in a form that plain transformers or peft can load."""

    @abstractmethod
    def _module(self, model: Any) -> TaskModule: ...

    def record_encoder(self, dataset: DatasetConfig) -> RecordEncoder:
        """Returns the encoder for the chunked loader. The config refuses chunks for the tasks that have none."""
        raise NotImplementedError

    def empty_module(self) -> TaskModule:
        """Build the module with parameters that have shapes but take no memory."""
        return self._module(build_empty_model(self.config.model_spec, self.architecture, self.KIND))

    def load_module(self, dtype: torch.dtype | None, device: torch.device | None = None) -> TaskModule:
        """Load the module on the CPU, or on `device` if it is quantized.

        No converter has run on it. If `dtype` is None, the weights keep their stored dtype and stay memory-mapped.
        """
        return self._module(load_model(self.config.model_spec, self.architecture, self.KIND, dtype, device))

    def base_digests(self) -> dict[str, str]:
        """Return the digests of the model that the run starts from."""
        return base_digests(self.config.model)

    def spans(self, sequence: TokenSequence) -> Iterator[TextSpan]:
        """Decode a sequence for `preview`, with a span for each run of tokens that are alike."""
        special = self._special_ids
        tokens = zip(sequence.ids.tolist(), sequence.labelled.tolist(), strict=True)
        before: list[int] = []
        for (is_trained, is_special), run in groupby(tokens, key=lambda pair: (pair[1], pair[0] in special)):
            ids = [token for token, _ in run]
            # Decoded on its own, a run of SentencePiece tokens would lose its leading space.
            text = decode(self.tokenizer, before + ids).removeprefix(decode(self.tokenizer, before))
            yield TextSpan(text, is_trained, is_special)
            before = ids[-4:] if "\ufffd" not in decode(self.tokenizer, ids[-4:]) else []

    def loss_divisor(self, size: BatchSize) -> float:
        """Return what a global batch's summed loss is divided by before its gradient is taken."""
        return size.labelled_tokens

    def store_info(self, folder: Path) -> None:  # noqa: B027 - most tasks have a tokenizer elsewhere
        """Write the files that are needed to use this task's checkpoints, such as a translator's vocabularies."""

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        """Turn the module's sums over a step or an evaluation into the figures that are logged."""
        return {name: total / size.labelled_tokens for name, total in sums.items()}

    @cached_property
    def _special_ids(self) -> set[int]:
        return {number for text, number in self.tokenizer.get_added_vocab().items() if text.strip()}

    def _save_model(self, model: Any, folder: Path, dtype: torch.dtype | None, **generation_settings: Any) -> None:
        if generation_settings:
            save_generation_settings(model, folder, generation_settings)
        if self.config.model.peft_config:
            adapter_folder = folder if self.config.saves_adapter else folder / ADAPTER_FOLDER
            save_adapter(model, adapter_folder, dtype, bool(self.config.model.allow_embedding_resizing))
            save_base_record(self.config.model, self.architecture, adapter_folder)
            self._save_usage(adapter_folder, **_quantization_of(model, self.config))
        if not self.config.saves_adapter:
            save_whole(model, folder, dtype)
            self._save_usage(folder)
        if self.config.task.is_causal and not self.config.model.has_adapter:
            copy_unread_weights(model, self.config.model, folder)

    def _save_processor(self, folder: Path) -> None:
        if self.has_images or self.config.processor.changes_images:
            self.processor.save(folder)
        else:
            self._copy_processor_files(folder)

    def _save_usage(self, folder: Path, **of_base: Any) -> None:
        """A model is meant to be published, so this has no path and names no code."""
        config, date = self.config, self.config.tokenizer.chat_template_date
        of_rows = FormatConfig.model_fields.keys() - {"image_folder", "fetch_images"}
        usage = {
            "task": config.task.with_changes({"labels": self.parser.labels}).model_dump(exclude_none=True),
            "dataset": config.first_dataset.model_dump(include=of_rows, exclude_none=True),
            "is_templated": self.is_templated,
            "is_preprocessed": bool(config.first_dataset.preprocessing_fn),
            "chat_template_date": date and date.isoformat(),
            **({"reads_pairs": True} if self.parser.reads_pairs else {}),
            **({"has_images": True} if self.has_images else {}),
            **({"tools": self.tools} if self.tools else {}),
            **of_base,
        }
        (folder / USAGE_FILE).write_text(json.dumps(usage, indent=2) + "\n", encoding="utf-8")


class GenerativeTask(Task):
    """A task whose model generates text in reply to a text. The module's outputs are `Reply`s."""

    def predicted(
        self, example: Example, row: SourceRow, asked: Sequence[Any], outputs: Sequence[Any]
    ) -> list[Predicted]:
        (reply,) = outputs
        record = {"prediction": self.text_of(reply.ids), "reference": row.example.target}
        return [_as_predicted(example, row, record | {"is_cut_off": not reply.has_ended}, reply.ids)]

    def right_prediction(self, example: Any) -> Prediction:
        return {"prediction": example.target, "reference": example.target}

    @abstractmethod
    def prompt(self, request: Chat | str) -> list[int]:
        """Return the token ids of a request, formatted as prompts were in training."""

    @abstractmethod
    def text_of(self, ids: Sequence[int]) -> str:
        """Decode generated token ids, up to the token that ends the reply."""

    @abstractmethod
    def generation_settings(self, model: Any) -> dict[str, Any]:
        """Return the generation settings that are saved with the model, such as its stop tokens."""


def _processor_of(config: Config, architecture: Any, tokenizer: Any) -> "Processor":
    check_supports_images()
    from llmfoundry.models.vision.processor import load_processor

    check_has_its_tower(config.model_spec, architecture)
    return load_processor(config.model, config.processor, architecture, tokenizer)


def _as_predicted(example: Example, row: SourceRow, record: Prediction, ids: Sequence[int] = ()) -> Predicted:
    prompt = prompt_of(row.example)
    reply, reference = (ParsedReply(record[key], record[key]) for key in ("prediction", "reference"))
    completion = Completion(prompt, reply, reference, ids, row.columns, example.file, example.line)
    return Predicted({"prompt": prompt, **record}, completion)


def _quantization_of(model: Any, config: Config) -> dict[str, Any]:
    """An adapter has learned on its base as it was quantized, and the values depend on the type that they came from."""
    if not (quantization := config.model.quantization):
        return {}
    dtype = next(filter(None, (getattr(each, "compute_dtype", None) for each in model.modules())), torch.float32)
    return {quantization.key: True, "dtype": str(dtype).removeprefix("torch.")}


def start_adding_up(of_microbatches: Sequence[Sums]) -> Callable[[], dict[str, float]]:
    """Sends the named sums of several micro-batches to the host, without waiting. The result returns their totals."""
    names = list(of_microbatches[0])
    stacked = torch.stack([sums[name].float() for sums in of_microbatches for name in names])
    on_the_host = stacked.to("cpu", non_blocking=stacked.is_cuda)
    arrival = torch.cuda.current_stream().record_event() if stacked.is_cuda else None

    def totals() -> dict[str, float]:
        if arrival:
            arrival.synchronize()
        values = on_the_host.tolist()
        return {name: sum(values[number :: len(names)]) for number, name in enumerate(names)}

    return totals
