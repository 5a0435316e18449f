"""Lets the model speak until it answers: each time that it calls tools, their results are appended to what it wrote."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from llmfoundry.data.chat.calls import Call
from llmfoundry.data.chat.replies import ParsedReply
from llmfoundry.data.chat.tool_results import ResultWriter
from llmfoundry.data.rows.examples import Chat, Message
from llmfoundry.models.generation.generator import Reply, Request
from llmfoundry.models.generation.sampler import Sampling
from llmfoundry.objectives.objective import Language, Policy
from llmfoundry.objectives.rl.tools import TOO_LONG, Result, Toolbox
from llmfoundry.utils.seeds import derive_seed


class Conversation:
    """All that follows one prompt. The limit of its first request is for the whole of it, results included."""

    reply: ParsedReply
    """The model's last one."""

    def __init__(self, chat: Chat, first: Request, language: Language) -> None:
        """The last message of `chat` is the row's reference, and no part of the prompt."""
        self._chat, self._first, self._language = chat, first, language
        self.ids: list[int] = []
        self.is_sampled: list[bool] = []
        self.sampler_log_probs: list[float] = []
        self.has_ended, self.failed_calls = False, 0
        self.earlier: list[Message] = []
        """The replies before the last, and the results of their calls."""

    @property
    def request(self) -> Request:
        """The request for the model's next reply, which has noise of its own."""
        first = self._first
        if not self.ids:
            return first
        prompt = np.concatenate([first.prompt, self.ids], dtype=np.int64)
        return Request(prompt, self._room, derive_seed(first.seed, "turn", len(self.earlier)))

    @property
    def calls(self) -> list[Call]:
        """Those of the last reply, unless it was cut off."""
        return self.reply.calls if self.has_ended else []

    def add_reply(self, reply: Reply) -> None:
        self.reply = self._language.parse_reply(self.request.prompt.tolist(), reply.ids, self._chat.tools)
        self.has_ended = reply.has_ended
        self.sampler_log_probs += reply.log_probs or ()
        self._extend(reply.ids, is_sampled=True)

    def add_results(self, results: list[Result], writer: ResultWriter) -> None:
        """Until the model has room to go on, the longest result gives way to an error. Failing that, it is cut off."""
        while True:
            named = zip(self.calls, results, strict=True)
            messages = ({"role": "tool", "name": call["name"], "content": each.text} for call, each in named)
            earlier = [*self.earlier, self.reply.message, *messages]
            ids = writer.ids_after(replace(self._chat, messages=[*self._chat.messages[:-1], *earlier]), self.ids[-1])
            if len(ids) < self._room:
                break
            longest = max(results, key=lambda each: len(each.text))
            if len(longest.text) <= len(TOO_LONG.text):
                self.has_ended = False
                return
            results[results.index(longest)] = TOO_LONG
        self.earlier = earlier
        self.failed_calls += sum(each.has_failed for each in results)
        self._extend(ids, is_sampled=False)

    @property
    def _room(self) -> int:
        return self._first.limit - len(self.ids)

    def _extend(self, ids: list[int], is_sampled: bool) -> None:
        self.ids += ids
        self.is_sampled += [is_sampled] * len(ids)


def converse(
    conversations: Sequence[Conversation], policy: Policy, sampling: Sampling, toolbox: Toolbox, max_turns: int
) -> None:
    """All ranks call this together, and generate for as many turns as any of them has a conversation going."""
    speaking = conversations
    for turn in range(1, max_turns + 1):
        for each, reply in zip(speaking, policy.generate([each.request for each in speaking], sampling), strict=True):
            each.add_reply(reply)
        if turn == max_turns or not toolbox.schemas:
            return
        speaking = _with_results([each for each in speaking if each.calls], policy, toolbox)
        if not policy.world.max([len(speaking)])[0]:
            return


def _with_results(calling: list[Conversation], policy: Policy, toolbox: Toolbox) -> list[Conversation]:
    """Runs the calls, and returns the conversations that go on."""
    world, own = policy.world, toolbox.run([call for each in calling for call in each.calls])
    # Slow tools may keep one rank for longer than a collective would wait.
    if not world.max_patiently([len(own)])[0]:
        return []
    results = iter(policy.agreed(world.gather(own))[world.rank])
    writer = ResultWriter(policy.language.tokenizer, policy.language.template)
    with world.together():
        for each in calling:
            each.add_results([*islice(results, len(each.calls))], writer)
    return [each for each in calling if each.has_ended]
