"""Answers prompts or translates with a model, as text: one prompt as a stream, or many in batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmfoundry.config import Config
from llmfoundry.data.batch.steps import as_tokens
from llmfoundry.data.images.image import images_of
from llmfoundry.data.rows.examples import Chat
from llmfoundry.data.translation.corpus import MOST_POSITIONS
from llmfoundry.distributed.world import planned_world
from llmfoundry.engines.choice import choose_optimizations
from llmfoundry.engines.device_check import fall_back_on_faults
from llmfoundry.models.capabilities import Capabilities, capabilities_of, why_untested
from llmfoundry.models.generation.generator import Generator, OnToken, Reply, Request, Sampling
from llmfoundry.models.hub import context_length
from llmfoundry.models.optimize import optimize_for_use
from llmfoundry.runs.pretrained import Model, computing_in, load_for_use
from llmfoundry.tasks import TASKS
from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.tasks.task import GenerativeTask
from llmfoundry.utils.exceptions import ConfigError, UserError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.seeds import derive_seed
from llmfoundry.utils.terminal import counting, log
from llmfoundry.utils.words import counted

# So many batches of prompts are sorted together, and their replies are then given in order.
_BATCHES_SORTED = 32


@dataclass(frozen=True)
class GenerationOptions:
    max_new_tokens: int | None = None
    beams: int | None = None
    temperature: float | None = None
    seed: int = 0
    top_p: float = 1.0
    samples: int = 1
    tools: list[dict[str, Any]] | None = None
    """For the prompts that bring none of their own. By default they are those of the run's `objective.tools`."""

    def __post_init__(self) -> None:
        if not 0 < self.top_p <= 1:
            raise ConfigError("--top-p", f"expected more than 0 and at most 1; found {self.top_p}.")
        if self.samples > 1 and self.temperature == 0:
            raise ConfigError("--n", f"all replies would be the same. Leave out {user_key('--temperature')}.")

    @property
    def sampling(self) -> Sampling:
        """Asking for several replies, or for a nucleus, is asking for samples."""
        usual = 1.0 if self.samples > 1 or self.top_p < 1 else 0.0
        return Sampling(usual if self.temperature is None else self.temperature, self.top_p)


class ReplyToTools(str):
    """The whole text of a reply to a prompt that offered tools, with its parts. A broken call stays in `content`."""

    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]


@dataclass(frozen=True)
class _Request(Request):
    tools: list[dict[str, Any]] | None = None


def check_writes_text(config: Config) -> None:
    if not issubclass(TASKS[config.task.name], GenerativeTask):
        raise ConfigError("", f"A model for {config.task.name} writes no text. Use {user_key('`llmfoundry predict`')}.")


class TextGenerator:
    def __init__(self, model: Model, options: GenerationOptions, prompts: Iterable[Chat | str] = ()) -> None:
        """If any of `prompts` has an image, a model that cannot read one is refused before its weights load."""
        config, world = model.config(), planned_world(1)
        check_writes_text(config)
        # Of a causal model's fast path only the forest serves decoding, and finding out what else it has takes time.
        task = model.tuned_task(config.with_changes({"fast_path": False}) if config.task.is_causal else config)
        assert isinstance(task, GenerativeTask)
        self.task, self._options, self.tools = task, options, options.tools or task.tools
        if self.tools:
            self._check_tools(self._with_tools("-"), "--tools")
        if with_an_image := next(filter(images_of, prompts), None):
            task.prompt(with_an_image)
        module, self._precision = load_for_use(model, task, world.device)
        # Only frozen weights are packed for decoding.
        module.requires_grad_(False)
        decoding = replace(module.decoding, beams=options.beams or config.task.num_beams)
        self.generator = Generator(module, decoding, world.device, options.sampling, is_alone=True)
        if len({each.device for each in module.parameters()}) > 1:
            # The hooks that move a spread model's inputs are in its layers' own forwards.
            task.set_capabilities(Capabilities())
        elif config.fast_path:
            self._allow_a_forest()
        fall_back_on_faults(task, world, self._precision, generates=True)
        # Decoding prepares an encoder-decoder's linear layers by itself.
        chosen = replace(choose_optimizations(task, world, self._precision), fuses_packed_layers=False)
        # transformers' cache takes new memory for each token, so keeping what it frees would only grow the process.
        optimize_for_use(module, replace(chosen, keeps_freed_memory=chosen.keeps_freed_memory and chosen.reads_forests))
        self._limit = options.max_new_tokens or model.longest_reply
        self._times_asked = Counter[int]()
        self._cut_replies = 0

    def stream(self, prompt: Chat | str, show: Callable[[str], object]) -> str:
        """Generates one reply and returns it. `show` is called with each new piece of it."""
        stream, requests = _TextStream(self.task.text_of, show), self._requests(prompt, "The prompt")
        (reply,) = self._generate(requests, stream.add) if requests else [""]
        stream.show_up_to(reply)
        self._warn_of_cut_replies()
        return reply

    def generate_all(
        self, prompts: Iterable[tuple[int, Chat | str]], batch_size: int, file: Path | None = None
    ) -> Iterator[list[str]]:
        """Yields the samples for each (line, prompt), in the same order. A blank prompt gets blank replies."""
        # All are checked before any is answered.
        requests = [self._requests(prompt, f"{file}:{line}" if file else f"Prompt {line}") for line, prompt in prompts]
        count, samples = _BATCHES_SORTED * batch_size, self._options.samples
        with counting("Writing", "rows", len(requests)) as advance:
            for part in (requests[start : start + count] for start in range(0, len(requests), count)):
                asked = [each for each in part if each]
                replies: dict[int, list[str]] = {}
                # The samples of a prompt share a batch, in which a forest reads it once.
                for numbers in self.generator.batches([each[0] for each in asked], max(1, batch_size // samples)):
                    texts = iter(self._generate([request for number in numbers for request in asked[number]]))
                    replies |= {number: [next(texts) for _ in range(samples)] for number in numbers}
                    advance(len(numbers))
                in_order = (replies[number] for number in range(len(asked)))
                yield from (next(in_order) if each else [""] * samples for each in part)
        self._warn_of_cut_replies()

    def _allow_a_forest(self) -> None:
        """Gives the task the fast path after all, if its replies can be decoded on a forest."""
        task, spec = self.task, replace(self.task.config.model_spec, fast_path=True)
        if not self.generator.suits_a_forest or why_untested(spec, task.architecture):
            return
        if (capabilities := capabilities_of(spec, task.architecture)).packs:
            task.capabilities = capabilities

    def _requests(self, prompt: Chat | str, name: str) -> list[_Request]:
        """A sample follows from the seed and its own prompt, and is another one each time that the prompt comes."""
        if isinstance(prompt, str) and not prompt.strip():
            return []
        prompt = self._with_tools(prompt)
        if tools := prompt.tools if isinstance(prompt, Chat) else None:
            self._check_tools(prompt, name)
        if not (ids := self._readable(self.task.prompt(prompt), name)):
            return []
        request = _Request(as_tokens(ids), self._limit, self._options.seed, tools=tools)
        if not self.generator.sampling.temperature:
            return [request]
        of_prompt = derive_seed(request.seed, *ids)
        first = self._times_asked[of_prompt] + 1
        self._times_asked[of_prompt] += self._options.samples
        return [replace(request, seed=derive_seed(of_prompt, first + each)) for each in range(self._options.samples)]

    def _with_tools(self, prompt: Chat | str) -> Chat | str:
        if not (tools := self.tools):
            return prompt
        chat = prompt if isinstance(prompt, Chat) else Chat([{"role": "user", "content": prompt}])
        return chat if chat.tools else replace(chat, tools=tools)

    def _check_tools(self, chat: Chat | str, name: str) -> None:
        task, advice = self.task, "Train it on chats with tools, under tokenizer.chat_template: chatml."
        if not (task.template and (task.is_templated or task.has_own_template) and isinstance(chat, Chat)):
            raise ConfigError(name, f"this model has no chat template to write tools with. {advice}")
        if task.template.leaves_out_tools(chat):
            raise ConfigError(name, f"this model's chat template leaves out the tools. {advice}")

    def _readable(self, ids: list[int], name: str) -> list[int]:
        """Raises if the model cannot read the whole prompt. Only a document to summarize is cut, as in training."""
        context, task = context_length(self.task.architecture), self.task.config.task
        if task.is_causal and not context:
            return ids
        # A decoder needs room for a reply of at least one token.
        room = context - 1 if task.is_causal and context else context or MOST_POSITIONS
        if len(ids) <= room:
            return ids
        if task.name != "summarization":
            raise UserError(f"{name} has {len(ids):,} tokens, and the model can read {room:,}. Shorten or split it.")
        log.warning(f"{name} has {len(ids):,} tokens, and only the first {room:,} are read.")
        return [*ids[: room - 1], ids[-1]]

    def _generate(self, requests: Sequence[_Request], on_token: OnToken | None = None) -> list[str]:
        with computing_in(self._precision, self.generator.device):
            replies = self.generator.generate(requests, on_token)
        self._cut_replies += sum(not each.has_ended for each in replies)
        return [*map(self._text_of, requests, replies)]

    def _text_of(self, request: _Request, reply: Reply) -> str:
        if not (request.tools and isinstance(self.task, CausalLMTask)):
            return self.task.text_of(reply.ids)
        text = ReplyToTools(self.task.text_of(reply.ids))
        parts = self.task.parse_reply(request.prompt.tolist(), reply.ids, request.tools)
        text.content, text.reasoning, text.tool_calls = parts.content, parts.reasoning, [*map(dict, parts.calls)]
        return text

    def _warn_of_cut_replies(self) -> None:
        if self._cut_replies and not self._options.max_new_tokens:
            limits = f"{user_key('--max-new-tokens')} ({self._limit:,}) or the end of the model's context"
            log.warning(f"{counted(self._cut_replies, 'output')} stopped unfinished, at {limits}.")
        self._cut_replies = 0


class _TextStream:
    def __init__(self, text_of: Callable[[list[int]], str], show: Callable[[str], object]) -> None:
        self._text_of, self._show, self._shown = text_of, show, 0
        self._ids: list[int] = []

    def add(self, token: int) -> None:
        self._ids.append(token)
        # A character of several bytes is shown only once it is complete.
        self.show_up_to(self._text_of(self._ids).rstrip("\ufffd"))

    def show_up_to(self, text: str) -> None:
        if len(text) > self._shown:
            self._show(text[self._shown :])
            self._shown = len(text)
