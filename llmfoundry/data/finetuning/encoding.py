"""From one row to its token sequences, with labels on the intended tokens."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from llmfoundry.config.data import DatasetConfig
from llmfoundry.data.finetuning.examples import Chat, Message, PromptResponse, parse_example, pick_keys
from llmfoundry.data.finetuning.template import ChatTemplate
from llmfoundry.data.steps import TokenSequence
from llmfoundry.utils.exceptions import ExampleTooLongError

# Enough of the text before a seam for the tokenizer to see that what follows is no new beginning.
_SEAM_CHARACTERS = 32

_SETTINGS = {
    "columns",
    "ignore_extra_keys",
    "apply_chat_template",
    "system_prompt",
    "target_prompts",
    "target_responses",
    "max_seq_len",
    "on_too_long",
}


class Shortfall(StrEnum):
    """Ways in which a valid row is not trained in full."""

    CUT = "cut to fit max_seq_len"
    TOO_LONG = "dropped as longer than max_seq_len"
    EMPTY = "dropped for an empty prompt or reply"
    UNLABELLED = "dropped because no reply is trained"


@dataclass(frozen=True)
class EncodedRow:
    sequences: list[TokenSequence]
    content_hash: int
    is_templated: bool
    shortfall: Shortfall | None = None


@dataclass(frozen=True)
class _Span:
    ids: list[int]
    labelled: bool
    is_reply: bool = False


def encode_pair(pair: PromptResponse, tokenizer: Any) -> tuple[Any, list[int]]:
    """Each side encoded alone, so that no token spans the seam. Only the prompt keeps a BOS."""
    prompt = tokenizer(pair.prompt, verbose=False)
    response = tokenizer(pair.response, verbose=False)["input_ids"]
    if prompt["input_ids"][:1] == response[:1] == [tokenizer.bos_token_id]:
        response = response[1:]
    return prompt, response


class RowEncoder:
    def __init__(self, tokenizer: Any, template: ChatTemplate, config: DatasetConfig) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._config = config

    def identity(self) -> list[Any]:
        """All that decides the tokens, beside the rows and the tokenizer."""
        return [self._config.model_dump(include=_SETTINGS), self._template.identity()]

    def __call__(self, row: object) -> EncodedRow:
        example = parse_example(pick_keys(row, self._config.columns, self._config.ignore_extra_keys))
        content = json.dumps(dataclasses.astuple(example), sort_keys=True, default=str)
        content_hash = int.from_bytes(hashlib.sha256(content.encode()).digest()[:7], "big")
        if isinstance(example, PromptResponse) and self._config.apply_chat_template:
            turn = [("user", example.prompt), ("assistant", example.response)]
            example = Chat([{"role": role, "content": text} for role, text in turn])
        drafts = self._chat_spans(example) if isinstance(example, Chat) else self._pair_spans(example)
        fitted = [self._fit(spans) for spans in drafts]
        sequences = [sequence for sequence, _ in fitted if sequence.labelled.any()]
        shortfall = None
        if any(lost_labels for _, lost_labels in fitted):
            shortfall = Shortfall.CUT if sequences else Shortfall.TOO_LONG
        elif not sequences:
            shortfall = Shortfall.UNLABELLED if drafts else Shortfall.EMPTY
        return EncodedRow(sequences, content_hash, isinstance(example, Chat), shortfall)

    def _pair_spans(self, pair: PromptResponse) -> list[list[_Span]]:
        if self._config.system_prompt:
            pair = PromptResponse(f"{self._config.system_prompt}\n\n{pair.prompt}", pair.response)
        encoded, response = encode_pair(pair, self._tokenizer)
        prompt = encoded["input_ids"]
        if not prompt or not pair.response.strip():
            return []
        if response[-1:] != [self._tokenizer.eos_token_id]:
            response = [*response, self._tokenizer.eos_token_id]
        return [[_Span(prompt, self._trains_prompt(prompt)), _Span(response, True, is_reply=True)]]

    def _chat_spans(self, chat: Chat) -> list[list[_Span]]:
        """One sequence for as long as each reply's context continues the text so far, and then a new one."""
        if self._config.system_prompt and chat.messages[0]["role"] != "system":
            system = {"role": "system", "content": self._config.system_prompt}
            chat = dataclasses.replace(chat, messages=[system, *chat.messages])
        replies = self._template.replies(chat)
        drafts: list[list[_Span]] = []
        history = after_turn = ""
        for reply in replies:
            is_target = self._config.target_responses == "all" or reply is replies[-1]
            trained = is_target and reply.message.get("weight") != 0
            if not reply.context or (trained and _is_empty(reply.message)):
                return []
            if drafts and reply.context.startswith(history):
                prompt = self._continue(history, reply.context[len(history) :])
            else:
                prompt = self._continue("", reply.context)
                # Prompt tokens that an earlier sequence holds are trained there, not again.
                seen = [token for span in drafts[-1] for token in span.ids] if drafts else []
                shared = len(os.path.commonprefix([seen, prompt]))
                drafts.append([_Span(prompt[:shared], False)])
                prompt = prompt[shared:]
            text, after_turn = self._template.split_at_end_of_turn(reply.text)
            drafts[-1].append(_Span(prompt, self._trains_prompt(prompt)))
            drafts[-1].append(_Span(self._continue(reply.context, text), trained, is_reply=True))
            history = reply.context + text
        drafts[-1].append(_Span(self._continue(history, after_turn), False))
        return drafts

    def _continue(self, before: str, text: str) -> list[int]:
        """`text` as it is tokenized after `before`, or alone if a token would span the seam."""
        anchor = before[-_SEAM_CHARACTERS:]
        alone, joined = self._tokenize(anchor, anchor + text)
        return joined[len(alone) :] if joined[: len(alone)] == alone else self._tokenize(text)[0]

    def _tokenize(self, *texts: str) -> list[list[int]]:
        return self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def _trains_prompt(self, prompt: list[int]) -> bool:
        rule = self._config.target_prompts
        return rule == "all" or (rule != "none" and len(prompt) >= int(rule.removeprefix("length>=")))

    def _fit(self, spans: list[_Span]) -> tuple[TokenSequence, bool]:
        """The sequence within `max_seq_len`, and whether labels were lost to that."""
        lengths = [len(span.ids) for span in spans]
        ids = np.array([token for span in spans for token in span.ids], np.int32)
        labelled = np.repeat([span.labelled for span in spans], lengths)
        labelled[0] = False
        keep = self._config.max_seq_len or len(ids)
        loses_labels = bool(labelled[keep:].any())
        if loses_labels and self._config.on_too_long == "stop":
            raise ExampleTooLongError(keep)
        if loses_labels and self._config.on_too_long == "drop":
            reply_ends = np.cumsum(lengths)[[span.is_reply for span in spans]]
            keep = int(reply_ends[reply_ends <= keep].max(initial=0))
        return TokenSequence(ids[:keep], labelled[:keep]), loses_labels


def _is_empty(message: Message) -> bool:
    return not (message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))
