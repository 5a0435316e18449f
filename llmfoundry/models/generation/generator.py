"""The generator, which writes every reply: greedy, sampled or by beam search, and under any engine.

Apart from rounding, a reply follows from its own request alone. It does not depend on its batch or its rank, nor on
whether it is decoded on a forest or by transformers' `generate`, which serves the models that a forest does not.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import BaseStreamer

from llmfoundry.data.batch.labels import to_device
from llmfoundry.data.batch.padded import pad_prompts
from llmfoundry.data.batch.steps import Tokens
from llmfoundry.models.attention.context_parallel import EveryNthToken
from llmfoundry.models.families import family_of, short_context
from llmfoundry.models.generation.beams import BeamSearch
from llmfoundry.models.generation.cache import Sharing
from llmfoundry.models.generation.footprint import row_bytes, tokens_that_fit
from llmfoundry.models.generation.forest import ForestDecoder, ReadPrompt, can_decode, paths_in, read_forest
from llmfoundry.models.generation.layers import decoding_layers
from llmfoundry.models.generation.sampler import Sampler, Sampling
from llmfoundry.models.hub import context_length
from llmfoundry.models.runner import ModelRunner
from llmfoundry.utils.memory import free_bytes

USUAL_NEW_TOKENS = 256
# A batch whose prompts are longer than this has fewer rows. On a forest, only the cache is padded.
_TOKENS_PER_ROW, _TOKENS_PER_ROW_OF_A_FOREST = 512, 1024
_SPECIAL_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"
# The host waits for a GPU once in so many steps, to learn which rows have finished.
_STEPS_PER_WAIT = 8

OnToken = Callable[[int], object]


@dataclass(frozen=True)
class Request:
    """For several samples of one prompt, repeat it with other seeds. A forest reads it once for all in a batch."""

    prompt: Tokens
    limit: int
    """The most tokens in the reply. It gets fewer if the model's context ends before that."""

    seed: int = 0
    """Decides the noise of a sample. Requests with one seed get the same noise, so give each its own."""

    read: ReadPrompt | None = field(default=None, compare=False, repr=False)
    """Set if a pass with the same weights has read the prompt already."""


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    has_ended: bool
    """Whether the last of `ids` is an end token. Otherwise the reply was cut off."""

    log_probs: list[float] | None = None
    """For each token, if it was sampled outside the process."""


@dataclass(frozen=True)
class Decoding:
    """What a task decides about its replies."""

    settings: Mapping[str, Any]
    """The special tokens that replace the model's own, and the like, under transformers' names."""

    beams: int | None = None
    max_new_tokens: int | None = None

    def request(self, prompt: Tokens, reference: Tokens) -> Request:
        """By default there is room for well over the reference. Few limits occur, so that rows can share a batch."""
        ample = max(USUAL_NEW_TOKENS, 1 << (3 * len(reference) // 2).bit_length())
        return Request(prompt, self.max_new_tokens or ample)


@dataclass(frozen=True)
class RequestBatch:
    """Stands in for a micro-batch, because an engine gathers sharded weights only for the forward of its module."""

    requests: Sequence[Request]
    sampling: Sampling
    most_rows: int | None = None
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - a device is immutable

    def to(self, device: torch.device) -> "RequestBatch":
        return replace(self, device=device)


_GREEDY = Sampling()
_NO_REQUEST = Request(np.zeros(1, np.int32), limit=1)


@dataclass(frozen=True)
class Generator:
    runner: ModelRunner
    decoding: Decoding
    device: torch.device
    sampling: Sampling = _GREEDY
    is_alone: bool = False
    """Otherwise all ranks generate together. One that has finished goes on calling the model, for its collectives."""

    most_rows: int | None = None
    """A batch has fewer rows than this where their cache would not fit in memory."""

    def generate(self, requests: Sequence[Request], on_token: OnToken | None = None) -> list[Reply]:
        """Returns a reply to each request. With one request and no beams, `on_token` gets each token as it comes."""
        decode = self._decode_on_a_forest if self._uses_forest else self._decode_with_transformers
        if self.runner.searches_beams and not (self.sampling.temperature or self._has_other_ranks):
            decode = decode if on_token and self._beams == 1 else self._search_beams
        batches = [part for batch in self.batches(requests) for part in self._parts_that_fit(batch, requests)]
        replies: dict[int, Reply] = {}
        while self._on_any_rank(bool(batches)):
            numbers = batches.pop() if batches else []
            batch = [self._within_context(requests[number]) for number in numbers]
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                written = decode(batch or [_NO_REQUEST], on_token if self._beams == 1 else None)
            replies.update(zip(numbers, map(self._reply, batch, written), strict=True))
        return [replies[number] for number in range(len(requests))]

    def read_along(
        self, batch: Any, requests: Sequence[Sequence[Request]]
    ) -> tuple[Tensor | None, list[list[Request]]]:
        """Runs a micro-batch whose loss is wanted too, given the requests of each of its sequences.

        Returns the states that predict its labels, and the requests, in which each prompt that its sequence starts
        with has been read. If there is no such prompt, or decoding cannot go on from it, nothing is run.
        """
        changed = [list(each) for each in requests]
        if not (self._uses_forest and any(requests)) or isinstance(self.runner.own_tokens, EveryNthToken):
            return None, changed
        ids = batch.host_ids.numpy()
        paths = {
            (sequence, turn): path[: len(request.prompt)]
            for sequence, path in enumerate(paths_in(batch))
            for turn, request in enumerate(requests[sequence])
            if np.array_equal(ids[path[: len(request.prompt)]], request.prompt)
        }
        if not paths:
            return None, changed
        states, prompts = read_forest(self.runner, batch, [*paths.values()])
        for (sequence, turn), prompt in zip(paths, prompts, strict=True):
            changed[sequence][turn] = replace(requests[sequence][turn], read=prompt)
        return states, changed

    def batches(self, requests: Sequence[Request], size: int | None = None) -> Iterator[list[int]]:
        """Yields the numbers of the requests in each batch: those that start alike for a forest, else of like length.

        Without `size`, only requests that would change each other's replies are kept apart.
        """
        prompts = [each.prompt for each in requests]
        order: list[Any] = [each.tolist() if self._uses_forest else -len(each) for each in prompts]
        tokens_per_row = _TOKENS_PER_ROW_OF_A_FOREST if self._uses_forest else _TOKENS_PER_ROW
        batches: dict[object, list[int]] = {}
        for number in sorted(range(len(requests)), key=order.__getitem__):
            key: object = None if self._uses_forest else self._batch_key(self._within_context(requests[number]))
            if self._beams > 1 and prompts[number].min() < 0:
                # When transformers repeats a batch's images for the beams, Idefics3's rows get each other's.
                key = number
            if size and (batch := batches.get(key)):
                longest = max(len(prompts[each]) for each in (*batch, number))
                if len(batch) == size or (len(batch) + 1) * longest > size * tokens_per_row:
                    yield batches.pop(key)
            batches.setdefault(key, []).append(number)
        yield from batches.values()

    @cached_property
    def suits_a_forest(self) -> bool:
        """Whether the replies are decoded on a forest, if the runner reads forests."""
        return self._beams == 1 and can_decode(self.runner.model.config)

    def _parts_that_fit(self, numbers: list[int], requests: Sequence[Request]) -> list[list[int]]:
        if len(numbers) == 1 or self._fits([self._within_context(requests[number]) for number in numbers]):
            return [numbers]
        half = len(numbers) // 2
        return self._parts_that_fit(numbers[:half], requests) + self._parts_that_fit(numbers[half:], requests)

    def _fits(self, batch: Sequence[Request]) -> bool:
        prompts, rows = [each.prompt for each in batch], len(batch) * self._beams
        of_prompts = Sharing.of(prompts).cached_tokens if self._uses_forest else rows * max(map(len, prompts))
        tokens = of_prompts + rows * max(each.limit for each in batch)
        of_rows = rows * row_bytes(self.runner.model, self.sampling)
        has_room = tokens <= cache_room(self.runner.model.config, self.device, of_rows)
        return has_room and len(batch) <= (self.most_rows or len(batch))

    def _decode_on_a_forest(self, requests: Sequence[Request], on_token: OnToken | None) -> list[list[int]]:
        decoder, limits = ForestDecoder(self.runner, self.device), [each.limit for each in requests]
        logits = decoder.start([each.prompt for each in requests], self._read(requests, decoder), limits)
        with decoding_layers(self.runner, self.device, len(requests), max(limits)):
            replies = self._write(requests, decoder, logits, on_token)
        while self._on_any_rank(False):
            decoder.read([_NO_REQUEST.prompt])
        return replies

    def _write(
        self, requests: Sequence[Request], decoder: ForestDecoder, logits: Tensor, on_token: OnToken | None
    ) -> list[list[int]]:
        """Each step computes one token for each row in the batch. On a GPU, a reply may go on a little past its end."""
        sampler, limits = Sampler(self.sampling), [each.limit for each in requests]
        steps_per_wait = 1 if on_token or self.device.type == "cpu" else _STEPS_PER_WAIT
        replies: list[list[int]] = [[] for _ in requests]
        rows = list(range(len(requests)))
        unfinished, unread = set(rows), []
        for position in itertools.count():
            unread.append(tokens := sampler.choose(logits, [requests[row].seed for row in rows], position))
            if len(unread) == steps_per_wait or position + 1 == max(limits[row] for row in unfinished):
                for row, written in zip(rows, torch.stack(unread, 1).tolist(), strict=True):
                    replies[row] += written
                    if on_token:
                        on_token(*written)
                    if position + 1 >= limits[row] or not self._ends.isdisjoint(written):
                        unfinished.discard(row)
                if not unfinished:
                    break
                unread, kept = [], decoder.keep_rows([place for place, row in enumerate(rows) if row in unfinished])
                if len(kept) < len(rows):
                    places = to_device(torch.tensor(kept), self.device)
                    rows, tokens = [rows[place] for place in kept], tokens.index_select(0, places)
            self._on_any_rank(True)  # Tells the other ranks that this one goes on.
            logits = decoder.extend(tokens)
        return replies

    def _read(self, requests: Sequence[Request], decoder: ForestDecoder) -> list[ReadPrompt]:
        unread = [each.prompt for each in requests if not each.read]
        if unread:
            self._on_any_rank(True)
        read_now = iter(decoder.read(unread) if unread else ())
        return [each.read or next(read_now) for each in requests]

    def _search_beams(self, requests: Sequence[Request], on_token: OnToken | None) -> list[list[int]]:
        model, limit = self.runner.model, max(each.limit for each in requests)
        ids, mask = pad_prompts([each.prompt for each in requests], is_left=False)
        layers = decoding_layers(self.runner, self.device, len(requests) * self._beams, limit)
        with layers, _without_published_settings(model):
            return model.generate(
                input_ids=ids.to(self.device),
                attention_mask=mask.to(self.device),
                max_new_tokens=limit,
                use_cache=True,
                custom_generate=BeamSearch(self._beams, self._ends, limit),
                **self.decoding.settings,
            )

    def _decode_with_transformers(self, requests: Sequence[Request], on_token: OnToken | None) -> list[list[int]]:
        """A row that finishes early stays in the batch, so its reply goes on past its end."""
        is_causal = not self.runner.model.config.is_encoder_decoder
        ids, mask = pad_prompts([each.prompt for each in requests], is_left=is_causal)
        start = ids.shape[1] if is_causal else 1
        sampler, seeds = Sampler(self.sampling), [each.seed for each in requests]

        def leave_only_the_sample(so_far: Tensor, logits: Tensor) -> Tensor:
            tokens = sampler.choose(logits, seeds, so_far.shape[1] - start)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        stock_attention = self.runner.forest.stock_attention() if self.runner.forest else nullcontext()
        ids, vision = ids.to(self.device), self.runner.vision
        with_pixels = vision.stock_inputs(ids) if vision else nullcontext({"input_ids": ids})
        with stock_attention, with_pixels as inputs, _without_published_settings(self.runner.model):
            written = self.runner.model.generate(
                **inputs,
                attention_mask=mask.to(self.device),
                max_new_tokens=max(each.limit for each in requests),
                num_beams=self._beams,
                logits_processor=[leave_only_the_sample] if self.sampling.temperature else [],
                streamer=_Streamer(on_token) if on_token else None,
                synced_gpus=self._has_other_ranks,
                use_cache=True,
                **self.decoding.settings,
            )
        return written[:, start:].tolist()

    def _batch_key(self, request: Request) -> tuple[int, int, bool]:
        """transformers' `generate` gives a request the reply that it gets alone if its whole batch has the same key."""
        architecture, length = self.runner.model.config, len(request.prompt)
        if architecture.is_encoder_decoder:
            # Without beams, the reply under a lower limit is the start of that under a higher one.
            return request.limit if self._beams > 1 else 0, 0, False
        family, short = family_of(architecture), short_context(architecture) or 0
        # A convolution's bias shows through the padding, and Llama 4 scales its queries by their column.
        ignores_padding = family and not (family.convolution_layer or family.has_chunked_attention)
        # Under longrope, the first row that passes the short context changes the frequencies of all.
        can_pad = ignores_padding and not length <= short < length + request.limit
        return request.limit, 0 if can_pad else length, length > short

    def _within_context(self, request: Request) -> Request:
        context = context_length(self.runner.model.config)
        taken = 1 if self.runner.model.config.is_encoder_decoder else len(request.prompt)
        return replace(request, limit=min(request.limit, max(1, context - taken))) if context else request

    def _reply(self, request: Request, written: list[int]) -> Reply:
        ids = written[: request.limit]
        end = next((place for place, token in enumerate(ids) if token in self._ends), None)
        return Reply(ids, has_ended=False) if end is None else Reply(ids[: end + 1], has_ended=True)

    @property
    def _beams(self) -> int:
        return 1 if self.sampling.temperature else self.decoding.beams or 1

    @property
    def _uses_forest(self) -> bool:
        return self.runner.forest is not None and self.runner.decodes_on_forests and self.suits_a_forest

    @cached_property
    def _ends(self) -> set[int]:
        ends = self.decoding.settings.get("eos_token_id", self.runner.model.generation_config.eos_token_id)
        return set(ends) if isinstance(ends, list) else {ends}

    @property
    def _has_other_ranks(self) -> bool:
        return not self.is_alone and dist.is_initialized() and dist.get_world_size() > 1

    def _on_any_rank(self, is_true: bool) -> bool:
        if not self._has_other_ranks:
            return is_true
        flag = torch.full((), float(is_true), device=self.device)
        dist.all_reduce(flag)
        # A rank that knows the answer does not wait for it.
        return is_true or bool(flag)


def cache_room(architecture: Any, device: torch.device, of_rows: int = 0) -> int:
    return tokens_that_fit(architecture, free_bytes(device), of_rows)


class _Streamer(BaseStreamer):
    def __init__(self, on_token: OnToken) -> None:
        self._on_token, self._has_seen_prompt = on_token, False

    def put(self, ids: Tensor) -> None:
        if self._has_seen_prompt:
            self._on_token(int(ids))
        self._has_seen_prompt = True

    def end(self) -> None:
        pass


@contextmanager
def _without_published_settings(model: Any) -> Iterator[None]:
    """In this block the model generates by the caller's settings alone, and by its own special tokens.

    transformers takes whatever a call leaves open from the model's generation_config.json. Its penalties, banned
    repeats and least lengths would change what the model writes, and so every score.
    """
    settings = model.generation_config
    published = dict(vars(settings))
    kept = {name: published.get(name) for name in _SPECIAL_TOKENS}
    if model.config.is_encoder_decoder:
        # BART starts each output with a fixed token, and Marian's padding token has a logit that was never trained.
        kept["forced_bos_token_id"] = published.get("forced_bos_token_id")
        if published.get("bad_words_ids") == [[kept["pad_token_id"]]]:
            kept["bad_words_ids"] = published["bad_words_ids"]
    # The object is changed in place, because peft's wrappers and the model inside them all refer to it.
    vars(settings).clear()
    vars(settings).update(vars(GenerationConfig(**kept)))
    try:
        yield
    finally:
        vars(settings).clear()
        vars(settings).update(published)
