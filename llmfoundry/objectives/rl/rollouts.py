"""Turns a step's prompts into rollouts: the replies that the model samples, with their tokens as it sampled them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.sampling import SamplingKeys
from llmfoundry.data.batch.steps import Example, Step, TokenSequence
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.chat.replies import ParsedReply
from llmfoundry.data.encoder import Encoder
from llmfoundry.data.indexed.store import SourceRow
from llmfoundry.data.rows.examples import Chat, as_chat
from llmfoundry.data.rows.images import image_columns
from llmfoundry.models.generation.generator import Request
from llmfoundry.models.generation.sampler import Sampling
from llmfoundry.objectives.objective import Language, Objective, Policy
from llmfoundry.objectives.rl.prompts import Prompt, PromptEncoder, read_prompt
from llmfoundry.objectives.rl.tools import Toolbox
from llmfoundry.objectives.rl.turns import Conversation, converse
from llmfoundry.scoring.built_in import Score
from llmfoundry.scoring.completion import Completion
from llmfoundry.utils.seeds import derive_seed


@dataclass(frozen=True)
class Rollout:
    """One sampled reply to a prompt."""

    example: Example
    """The prompt, as the step has it."""

    sequence: TokenSequence
    """The prompt and all that follows it. The labelled tokens are the model's own."""

    has_ended: bool
    completion: Completion
    sampler_log_probs: NDArray[np.float32] | None = None
    """One for each labelled token, if another copy of the model has sampled them."""

    failed_calls: int = 0

    scores: Mapping[str, Score] = field(default_factory=dict)
    """Each reward function's score, and their weighted sum as `reward`."""

    advantage: float | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """What the reward functions have given to `log_extra`."""

    @property
    def length(self) -> int:
        return int(self.sequence.labelled.sum())

    @property
    def calls(self) -> int:
        """How many of its calls have got a result."""
        return sum(each["role"] == "tool" for each in self.completion.earlier)

    def record(self) -> dict[str, Any]:
        """Returns the rollout as JSON, with the keys that predictions.jsonl has."""
        reply, reference = self.completion.reply, self.completion.reference
        return {
            **self.completion.asked(),
            **({"earlier": [*self.completion.earlier]} if self.completion.earlier else {}),
            **({"reasoning": reply.reasoning} if reply.reasoning else {}),
            "prediction": reply.shown,
            "reference": reference.shown if reference else "",
            "is_cut_off": not self.has_ended,
            **({"scores": dict(self.scores)} if self.scores else {}),
            **({"extra": dict(self.extra)} if self.extra else {}),
        }


class SamplingObjective(Objective):
    """The base class of the objectives that train on rollouts. An evaluation takes one greedy reply to each prompt."""

    settings: Any
    replaces_examples = True

    rollouts: Sequence[Rollout] = ()
    """Those of this rank that were sampled for the step that was prepared last."""

    _figures: Mapping[str, float] = {}

    @property
    def allows_dropout(self) -> bool:
        return False

    @cached_property
    def toolbox(self) -> Toolbox:
        """This loads the user's code, which exporting a run or generating with it never does."""
        return Toolbox(self.settings)

    def parse(self, row: object, dataset: FormatConfig) -> Prompt:
        return read_prompt(row, dataset)[0]

    def encoder(self, supervised: RowEncoder) -> Encoder:
        return PromptEncoder(supervised, self.settings.max_completion_length, self.toolbox.schemas or None)

    def planned(self, example: Example) -> list[Example]:
        """Each reply is as long as it may get, and has no token in common with another."""
        (prompt,) = example.sequences
        room = self.settings.max_completion_length
        length = max(1, min(room, (self.max_seq_len or len(prompt.ids) + room) - len(prompt.ids)))
        replies = ([number % 2**7] * length for number in range(self.settings.num_generations))
        return as_examples(example, [continued(prompt, reply) for reply in replies])

    def sample(self, step: Step, policy: Policy) -> list[list[Rollout]]:
        """Returns a group of rollouts for each of this rank's prompts. All ranks call this together."""
        started = time.perf_counter()
        groups = policy.sampled(step, self.roll_out)
        self.rollouts = [each for group in groups for each in group]
        own = [(each.length, not each.has_ended, each.calls, each.failed_calls) for each in self.rollouts]
        of_all = (each for of_rank in policy.world.gather(own) for each in of_rank)
        lengths, are_cut_off, calls, failures = zip(*of_all, strict=True)
        of_tools = {"tool_calls": fmean(calls), "tool_failure_share": sum(failures) / (sum(calls) or 1)}
        seconds = time.perf_counter() - started
        self._figures = {
            "completion_length": fmean(lengths),
            "cut_off_share": fmean(are_cut_off),
            **(of_tools if self.settings.tools else {}),
            "sampling_seconds": seconds,
        }
        return groups

    def roll_out(self, step: Step, policy: Policy) -> list[list[Rollout]]:
        """This changes no state, so it may run ahead in a thread."""
        assert step.source_of
        settings: SamplingKeys = self.settings
        with policy.world.together():
            rows = [*map(step.source_of, step.examples)]
        count = settings.num_generations if policy.is_training else 1
        limits = map(self._limit, step.examples, rows)
        groups = [
            [
                Conversation(as_chat(row.example), Request(example.sequences[0].ids, limit, seed), policy.language)
                for seed in (derive_seed(policy.seed, place, number) for number in range(count))
            ]
            for example, row, place, limit in zip(step.examples, rows, places_in(step), limits, strict=True)
        ]
        sampling = Sampling(settings.temperature, settings.top_p, settings.top_k, settings.min_p)
        sampling = sampling if policy.is_training else Sampling()
        converse([each for group in groups for each in group], policy, sampling, self.toolbox, settings.max_turns)
        return [
            [rollout_of(example, row, each, policy.language) for each in group]
            for example, row, group in zip(step.examples, rows, groups, strict=True)
        ]

    def step_figures(self) -> Mapping[str, float]:
        return self._figures

    def sequence_names(self, sequences: Sequence[TokenSequence]) -> list[str]:
        return ["prompt, whose sampled replies are trained"]

    def _limit(self, example: Example, row: SourceRow) -> int:
        room = self.settings.max_completion_length
        return min(room, row.dataset.max_seq_len - example.tokens) if row.dataset.max_seq_len else room


def places_in(step: Step) -> list[int]:
    """Returns where each of this rank's examples is in the global batch, which does not depend on the ranks."""
    places = {id(each): place for place, each in enumerate(step.global_batch)}
    return [places[id(each)] for each in step.examples]


def continued(prompt: TokenSequence, reply: Sequence[int]) -> TokenSequence:
    ids = np.concatenate([prompt.ids, reply], dtype=np.int64)
    return TokenSequence(ids, np.arange(len(ids)) >= len(prompt.ids), weight=prompt.weight)


def as_examples(prompt: Example, sequences: Sequence[TokenSequence]) -> list[Example]:
    """Returns an example for each reply. The clock and the ledger count only the first, and so count prompts."""
    return [
        replace(prompt, sequences=(each,), is_continuation=prompt.is_continuation or number > 0)
        for number, each in enumerate(sequences)
    ]


def rollout_of(example: Example, row: SourceRow, conversation: Conversation, language: Language) -> Rollout:
    (prompt,), chat = example.sequences, as_chat(row.example)
    history = [{key: each[key] for key in each if key != "weight"} for each in chat.messages[:-1]]
    completion = Completion(
        history if isinstance(row.example, Chat) else row.example.prompt,
        conversation.reply,
        reference_of(chat, language),
        conversation.ids,
        row.columns,
        example.file,
        example.line,
        conversation.earlier,
        chat=history if row.dataset.apply_chat_template else None,
        image_columns=image_columns(row.columns, row.dataset),
    )
    sequence = continued(prompt, conversation.ids)
    sequence.labelled[len(prompt.ids) :] = conversation.is_sampled
    log_probs = np.array(conversation.sampler_log_probs, np.float32) if conversation.sampler_log_probs else None
    return Rollout(example, sequence, conversation.has_ended, completion, log_probs, conversation.failed_calls)


def reference_of(chat: Chat, language: Language) -> ParsedReply | None:
    """Its text is read as a reply is, since it may spell out reasoning or calls."""
    message, tokenizer = chat.messages[-1], language.tokenizer
    ids = tokenizer.encode(message["content"], add_special_tokens=False, verbose=False)
    reference = language.parse_reply([], [*ids, tokenizer.eos_token_id], chat.tools)
    reference = replace(
        reference, calls=[each["function"] for each in message.get("tool_calls", ())] or reference.calls
    )
    return reference if reference.shown.strip() else None
