"""Generates replies or translations with a run's model: one as a stream, or many in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from transformers.generation import BaseStreamer

from llmfoundry.config import Config
from llmfoundry.data.finetuning.examples import Chat
from llmfoundry.data.padded import pad_prompts
from llmfoundry.data.pairs.encoding import MOST_POSITIONS
from llmfoundry.data.parallel import batched
from llmfoundry.distributed.world import planned_world
from llmfoundry.engines.precision import COMPUTE_DTYPES, choose_precision
from llmfoundry.models.attention import without_cudnn_attention
from llmfoundry.models.decoding import without_published_settings
from llmfoundry.models.fast_path import capabilities_of
from llmfoundry.models.forest_decoding import ForestDecoder, can_decode, replies_of
from llmfoundry.models.hub import context_length
from llmfoundry.models.loading import fetch_hub_kernels
from llmfoundry.models.spreading import move_or_spread
from llmfoundry.objectives.supervised import Supervised
from llmfoundry.runs.opening import Run
from llmfoundry.tasks.causal_modules import ForestCausalLM
from llmfoundry.tasks.task import GenerativeTask
from llmfoundry.utils.allocator import keep_freed_memory, limit_cached_kernels
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.terminal import counting, log

_BATCHES_SORTED = 32
# A batch whose prompts are longer than this has fewer rows. On a forest, only the cache is padded.
_TOKENS_PER_ROW, _TOKENS_PER_ROW_OF_A_FOREST = 512, 1024
# Below this temperature, the logits overflow.
_LEAST_TEMPERATURE = 1e-20


@dataclass(frozen=True)
class GenerationOptions:
    max_new_tokens: int | None = None
    beams: int | None = None
    temperature: float = 0.0
    seed: int = 0


class TextGenerator:
    def __init__(self, run: Run, options: GenerationOptions) -> None:
        config, self._device = run.config(), planned_world(1).device
        # On a CPU, generating token by token is no faster in 16 bits.
        precision = "fp32" if self._device.type == "cpu" else choose_precision(config.precision, self._device)
        task, module = run.load(config, COMPUTE_DTYPES[precision], self._device)
        if not isinstance(task, GenerativeTask):
            raise ConfigError(
                "task", f"a model for {config.task.name} writes no text. Load final/ in a transformers pipeline."
            )
        self.task, self._model = task, move_or_spread(module.model, self._device)
        if config.model.use_kernels:
            fetch_hub_kernels(self._model)
        self._is_causal, self._context = config.task.is_causal, context_length(task.architecture)
        temperature = max(options.temperature, _LEAST_TEMPERATURE)
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if options.temperature else {}
        self._settings = {
            **task.generation_settings(self._model),
            "max_new_tokens": options.max_new_tokens or config.task.max_new_tokens,
            "num_beams": options.beams or config.task.num_beams,
            "do_sample": bool(sampling),
            "use_cache": True,
            **sampling,
        }
        if self._is_causal:
            self._settings["pad_token_id"] = self._settings["eos_token_id"][0]
        self._autocast = partial(torch.autocast, self._device.type, COMPUTE_DTYPES[precision], precision != "fp32")
        is_greedy = not sampling and self._settings["num_beams"] == 1
        self._forest = self._forest_decoder(config, COMPUTE_DTYPES[precision]) if is_greedy else None
        torch.manual_seed(options.seed)

    def _forest_decoder(self, config: Config, dtype: torch.dtype) -> ForestDecoder | None:
        """Puts the model on the fast path, if its type can generate there and it is all on one device."""
        architecture, devices = self.task.architecture, {each.device for each in self._model.parameters()}
        is_able = (
            self._is_causal and can_decode(architecture) and capabilities_of(config.model_spec, architecture).packs
        )
        if not is_able or len(devices) > 1:
            return None
        limit_cached_kernels()
        if self._device.type == "cpu":
            keep_freed_memory()
        module = ForestCausalLM(self._model, Supervised())
        module.fuse()
        if not config.model.use_kernels:
            module.fuse_layers()
        module.choose_attention(self._device, dtype, may_compile=False)
        return module.forest_decoder(self._device)

    def stream(self, request: Chat | str, show: Callable[[str], object]) -> str:
        """Generates one reply and returns it. `show` is called with each new piece of it."""
        streamer, prompt = _Streamer(self.task.text_of, show), self._prompt(request, "The prompt")
        # Beam search cannot stream, since the best beam is known only at the end.
        (reply,) = self._generate([prompt], streamer if self._settings["num_beams"] == 1 else None) if prompt else [""]
        streamer.show_up_to(reply)
        return reply

    def generate_all(self, requests: Iterable[tuple[int, Chat | str]], batch_size: int) -> Iterator[str]:
        """Yields a reply to each (line, request), in the same order. A blank request gets a blank reply."""
        with counting("Writing", "rows") as advance:
            for window in batched(requests, _BATCHES_SORTED * batch_size, 1, lambda _: 0):
                prompts, replies = [self._prompt(each, f"Line {line}") for line, each in window], [""] * len(window)
                for batch in self._batches(prompts, batch_size):
                    for each, reply in zip(batch, self._generate([prompts[each] for each in batch]), strict=True):
                        replies[each] = reply
                    advance(len(batch))
                yield from replies

    def _batches(self, prompts: Sequence[list[int]], size: int) -> Iterator[list[int]]:
        """Yields the numbers of the prompts in each batch: those that start alike for a forest, else of like length."""
        numbers, batch = (each for each in range(len(prompts)) if prompts[each]), list[int]()
        most_tokens = size * (_TOKENS_PER_ROW_OF_A_FOREST if self._forest else _TOKENS_PER_ROW)
        for number in sorted(numbers, key=lambda each: prompts[each] if self._forest else [-len(prompts[each])]):
            longest = max(len(prompts[each]) for each in (*batch, number))
            if batch and (len(batch) == size or (len(batch) + 1) * longest > most_tokens):
                yield batch
                batch = []
            batch.append(number)
        yield from [batch] if batch else []

    def _prompt(self, request: Chat | str, name: str) -> list[int]:
        if isinstance(request, str) and not request.strip():
            return []
        ids, room = self.task.prompt(request), self._context or MOST_POSITIONS
        if self._is_causal:
            room = (
                self._context - min(self._settings["max_new_tokens"], self._context // 2) if self._context else len(ids)
            )
        if len(ids) > room:
            part = "last" if self._is_causal else "first"
            log.warning(f"{name} has {len(ids):,} tokens, and only the {part} {room:,} are read.")
        return ids[-room:] if self._is_causal else ids[:room]

    def _generate(self, prompts: Sequence[list[int]], streamer: "_Streamer | None" = None) -> list[str]:
        rows, settings = [*map(np.array, prompts)], dict(self._settings)
        starts, wanted = [len(each) if self._is_causal else 1 for each in rows], settings["max_new_tokens"]
        most = [min(wanted, self._context - start) if self._context else wanted for start in starts]
        if self._forest:
            with without_cudnn_attention(), torch.no_grad(), self._autocast():
                steps = self._forest.steps(rows, most, settings["eos_token_id"])
                return [*map(self.task.text_of, replies_of(map(streamer.put_step, steps) if streamer else steps))]
        ids, mask = (each.to(self._device) for each in pad_prompts(rows, self._is_causal))
        start, settings["max_new_tokens"] = max(starts), min(most)
        with without_cudnn_attention(), without_published_settings(self._model):
            written = self._model.generate(input_ids=ids, attention_mask=mask, streamer=streamer, **settings)
        return [self.task.text_of(each) for each in written[:, start:].tolist()]


class _Streamer(BaseStreamer):
    def __init__(self, text_of: Callable[[list[int]], str], show: Callable[[str], object]) -> None:
        self._text_of, self._show, self._shown = text_of, show, 0
        self._ids: list[int] | None = None

    def put(self, ids: torch.Tensor) -> None:
        # The first call has the prompt.
        self._add([] if self._ids is None else ids.tolist())

    def put_step(self, written: dict[int, int]) -> dict[int, int]:
        self._add(list(written.values()))
        return written

    def _add(self, ids: list[int]) -> None:
        self._ids = (self._ids or []) + ids
        # A character of several bytes is shown only once it is complete.
        self.show_up_to(self._text_of(self._ids).rstrip("\ufffd"))

    def end(self) -> None:
        pass

    def show_up_to(self, text: str) -> None:
        if len(text) > self._shown:
            self._show(text[self._shown :])
            self._shown = len(text)
