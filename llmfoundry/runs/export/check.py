"""Compares what an export writes, or would write, with the trained model and with the one that the run started from."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.config import Config
from llmfoundry.data.batch.padded import pad
from llmfoundry.data.batch.steps import Tokens, TokenSequence
from llmfoundry.data.encoder import EncodedRow, encode_raw
from llmfoundry.models.merge import Inputs, LazyModel, Survival, merged
from llmfoundry.models.vision.features import Vision
from llmfoundry.preflight.openers import opener_for
from llmfoundry.runs.run import Run
from llmfoundry.storage.location import locate
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.terminal import log

_SEQUENCES, _TOKENS_EACH = 8, 64
# An image cannot be cut, so no more rows with images are taken once those have this many tokens.
_IMAGE_TOKENS = 128
_MARKERS = 2
_ROWS_READ, _BYTES_READ = 100, 2**16
# A pass over the rows takes a larger model longer than its export does.
_MOST_PARAMETERS_RUN = 4e9
# Other rows may have somewhat larger activations than these few.
_LARGEST_IN_FLOAT16 = 0.75 * torch.finfo(torch.float16).max
# Some types of model have kernels that run only on a GPU, or only in 16 bits.
_CANNOT_RUN = RuntimeError, ValueError, AssertionError
_MADE_UP = TokenSequence(np.arange(4, 20, dtype=np.int32), np.arange(16) >= 8)


@dataclass(frozen=True)
class ExportCheck:
    trained: Any
    """The model as it was trained, with its adapter unmerged."""

    start: Any | None
    """The model before training. A run that holds all of its weights is also exported if that one is gone."""

    own_rows: Sequence[TokenSequence]
    vision: Vision | None
    has_trained_vision: bool

    @cached_property
    def exact(self) -> LazyModel:
        """The merged model before any rounding."""
        return merged(self.trained)

    def narrowest(self, candidates: Sequence[torch.dtype]) -> torch.dtype:
        """Returns the first of these 16-bit types that keeps the training, or else fp32. Nothing is written."""
        for dtype in candidates if self.start else ():
            survival, name = self.survival(self.exact.rounded(dtype)), name_of(dtype)
            if not (survival and survival.is_enough):
                log.info(f"Not {name}, which {survival}.")
                if dtype == torch.float16 and survival and math.isfinite(survival.error):
                    # bfloat16 is coarser, so it can help only against an overflow.
                    break
            elif dtype == torch.float16 and self.overflows_float16:
                log.info(f"Not {name}, in which the model's activations may overflow.")
            else:
                return dtype
        return torch.float32

    def survival(self, written: LazyModel) -> Survival | None:
        if not self.start:
            return None
        if not self._logits:
            return Survival.in_weights(merged(self.start), self.exact, written)
        return Survival.of([(*self._logits, written.logits(self._inputs))], "logits")

    def survival_of_scores(self, scores: Tensor) -> Survival | None:
        """Takes the log-probabilities that an exported translator gives the targets of `pairs`."""
        if not self.start:
            return None
        targets = torch.from_numpy(np.concatenate([target for _, target in self.pairs]))
        start, trained = (
            LazyModel(each).logits(self._inputs).log_softmax(-1)[range(len(targets)), targets]
            for each in (self.start, self.trained)
        )
        return Survival.of([(start, trained, scores)], "log-probabilities")

    @cached_property
    def overflows_float16(self) -> bool:
        with suppress(*_CANNOT_RUN):
            return not self.exact.largest_activation(self._raw_inputs) < _LARGEST_IN_FLOAT16
        return True

    @property
    def pairs(self) -> list[tuple[Tokens, Tokens]]:
        """For an encoder-decoder, the source and the target of each row."""
        return [(_cut(each.ids[~each.labelled]), _cut(each.ids[each.labelled])) for each in self._rows]

    @property
    def _rows(self) -> Sequence[TokenSequence]:
        return self.own_rows or [_MADE_UP]

    @cached_property
    def _logits(self) -> tuple[Tensor, Tensor] | None:
        """The logits before and after training, or None if the weights are compared instead."""
        if self.has_trained_vision and "pixel_values" not in self._raw_inputs:
            # Text would show nothing of what the tower has learned.
            return None
        if self.own_rows and self.trained.num_parameters() <= _MOST_PARAMETERS_RUN:
            with suppress(*_CANNOT_RUN):
                return LazyModel(self.start).logits(self._inputs), LazyModel(self.trained).logits(self._inputs)
        return None

    @cached_property
    def _inputs(self) -> Inputs:
        """A frozen tower takes most of a pass and is the same in each model, so its features replace the pixels."""
        inputs = self._raw_inputs
        is_frozen = "pixel_values" in inputs and not self.has_trained_vision
        if is_frozen and (features := LazyModel(self.trained).output(inputs).get("image_outputs")):
            return {**inputs, "pixel_values": None, "mm_encoder_outputs": {"image": features}}
        return inputs

    @cached_property
    def _raw_inputs(self) -> Inputs:
        architecture = self.trained.config
        if architecture.is_encoder_decoder:
            first = getattr(architecture, "decoder_start_token_id", None) or 0
            earlier = [np.append(first, target[:-1]) for _, target in self.pairs]
            return _padded([source for source, _ in self.pairs], 0) | _padded(earlier, 0, "decoder_")
        # A decoder that classifies finds a row's last token by this id.
        filler = getattr(architecture.get_text_config(), "pad_token_id", None) or 0
        rows = [_cut(each.ids) for each in self._rows]
        inputs = _padded(rows, max(filler, 0))
        if not (self.vision and (inputs["input_ids"] < 0).any()):
            return inputs
        ends = torch.cat([torch.arange(len(each))[-_TOKENS_EACH:] for each in rows]).unique()
        return inputs | self.vision.pixel_inputs(inputs["input_ids"]) | {"logits_to_keep": ends}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def starting_model(run: Run, config: Config, tuned: Task, scratch: Path) -> Any | None:
    """Returns the model that the run started from, mapped from its files, or None if those are gone or changed."""
    with suppress(UserError):
        if config.starting_checkpoint:
            return replace(run, named=locate(config.starting_checkpoint)).load_mapped(config, scratch)[1].model
        lora = config.model.peft_config
        if lora and lora.init_lora_weights and not config.model.pretrained_lora_id_or_path:
            # Such an adapter starts by changing nothing.
            config = config.with_changes({"model.peft_config": None})
        config = config.with_changes({"fast_path": False, "optimizer.disable_grad": []})
        task = run.task(config, tuned.parser)
        if run.has_its_base(task):
            return task.load_module(None).model.eval()
    return None


def first_sequences(task: Task) -> list[TokenSequence]:
    """Returns the sequences of the first training rows, or none if the data is gone."""
    with suppress(UserError):
        encoded = (row for row in islice(_encoded_rows(task), _ROWS_READ) if isinstance(row, EncodedRow))
        found = list(islice(((each, row) for row in encoded for each in row.sequences), _SEQUENCES))
        first = [each for each, _ in found]
        for image in (each for _, row in found for each in row.images):
            task.album.add(image)
        costs = [int((each.ids < 0).sum()) for each in first]
        return [each for number, each in enumerate(first) if not costs[number] or sum(costs[:number]) < _IMAGE_TOKENS]
    return []


def _encoded_rows(task: Task) -> Iterator[EncodedRow | UserError]:
    for each in opener_for(task.config).training_sources(task)[:1]:
        yield from (encode_raw(each.encoder, row) for *_, row in each.source.rows() if isinstance(row, str | dict))


def _cut(ids: Tokens) -> Tokens:
    """Keeps the end, where the reply is, and the first token, on which models rest their attention.

    A row with images keeps all up to the last of them and its markers.
    """
    start = np.flatnonzero(ids < 0).max(initial=-_MARKERS) + _MARKERS + 1
    return np.append(ids[:start], ids[start:][1 - _TOKENS_EACH :])


def _padded(rows: Sequence[Tokens], filler: int, prefix: str = "") -> dict[str, Tensor]:
    return {f"{prefix}input_ids": pad(rows, filler), f"{prefix}attention_mask": pad([*map(np.ones_like, rows)], 0)}
