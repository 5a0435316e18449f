"""Encodes one row into token sequences, and labels the tokens that are to be trained."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.steps import Tokens, TokenSequence, as_tokens
from llmfoundry.data.chat.images import ImageEncoder
from llmfoundry.data.chat.repairs import Repairs, Templated, opening_of
from llmfoundry.data.chat.template import ChatTemplate, RenderedReply
from llmfoundry.data.chat.tokenization import ChatTokenizer, adds_bos, encode_texts
from llmfoundry.data.digests import content_hash
from llmfoundry.data.encoder import EncodedRow, Shortfall
from llmfoundry.data.images.image import Image, images_of
from llmfoundry.data.rows.examples import (
    Chat,
    Message,
    ParsedExample,
    PromptResponse,
    Segments,
    Text,
    Tokenized,
    as_chat,
    is_trained_reply,
)
from llmfoundry.data.rows.formats import parse_row, read_row
from llmfoundry.data.rows.unused_keys import UnseenImages
from llmfoundry.utils.exceptions import ExampleTooLongError, InvalidCellError, InvalidConversationError

_SETTINGS = set(FormatConfig.model_fields) - {"on_bad_rows"}


class _Span(NamedTuple):
    ids: list[int]
    labelled: bool
    is_reply: bool = False


class RowEncoder:
    def __init__(
        self, tokenizer: Any, template: ChatTemplate, config: FormatConfig, images: ImageEncoder | None = None
    ) -> None:
        self._tokenizer, self.template, self.config, self._images = tokenizer, template, config, images
        self._chat_tokenizer = ChatTokenizer(tokenizer, template.renderer.text)
        self.repairs = Repairs(tokenizer, template, config)
        self._markers = self.repairs.markers
        self._eos: int = tokenizer.eos_token_id
        self._vocabulary_size = len(tokenizer)
        self._appends_eos = tokenizer("a")["input_ids"][-1:] == [self._eos]
        self._prepends_bos = adds_bos(tokenizer)
        self._unknown_tokens = UnknownTokens(tokenizer, config)

    def identity(self) -> list[Any]:
        config = self.config
        checks = [config.refuses_bookkeeping_keys, config.is_evaluated]
        return [config.model_dump(include=_SETTINGS), self.template.renderer.identity(), checks]

    def parse(self, row: object) -> ParsedExample:
        return parse_row(row, self.config)

    def __call__(self, row: object) -> EncodedRow:
        return self.encode(*read_row(row, self.config))

    def encode(
        self, written: ParsedExample, left_out_keys: list[str], alternatives: Sequence[PromptResponse | Chat] = ()
    ) -> EncodedRow:
        """Encodes an example. `alternatives` are all the replies of its row, if that is a preference."""
        if type(written) is PromptResponse and self.config.apply_chat_template:
            written = as_chat(written)
        example, shortfalls = self._repaired(written, alternatives)
        if isinstance(example, Segments):
            written = example = self._tokenized(example)
        if isinstance(example, Chat):
            drafts = self._chat_spans(example, shortfalls)
            left_out_keys += self._keys_unread_by_template(example)
        elif isinstance(example, Tokenized):
            drafts = self._given_spans(example)
        else:
            drafts = self._plain_spans(example)
        images = images_of(example) if isinstance(example, Chat) else []
        if not (images or _is_document(example)):
            _refuse_unseen_images(left_out_keys)
        fitted = [self._fit(spans, images) for spans in drafts]
        sequences = [sequence for sequence, _ in fitted if sequence.labelled.any()]
        cut_ids = next((cut for _, cut in fitted if cut), [])
        limit = self.config.max_seq_len or 0
        is_document = bool(drafts) and _is_document(example) and limit > 1
        windows = self._windows(drafts[0], limit) if is_document else []
        if windows:
            sequences, cut_ids = windows, []
        if cut_ids:
            shortfalls.add(Shortfall.CUT)
        if Shortfall.CUT in shortfalls and self.config.on_too_long == "stop":
            raise ExampleTooLongError(limit, self._image_encoder.about_cost(images)[1] if images else "")
        if not sequences:
            dropped = Shortfall.UNLABELLED if drafts else Shortfall.EMPTY
            shortfalls = {Shortfall.TOO_LONG if Shortfall.CUT in shortfalls else dropped}
        elif max(len(each.ids) for each in sequences) < (self.config.min_seq_len or 0):
            sequences, shortfalls = [], {Shortfall.TOO_SHORT}
        if not isinstance(example, Tokenized):
            shortfalls.update(self._unknown_tokens.check(example, sequences))
        has_turns = not isinstance(example, Chat) and self._markers.is_templated(opening_of(example))
        return EncodedRow(
            sequences,
            content_hash(written),
            is_templated=isinstance(example, Chat) or (has_turns and bool(self.config.apply_chat_template)),
            is_untemplated_pair=type(example) is PromptResponse and not has_turns,
            shortfalls=shortfalls,
            cut_ids=cut_ids,
            is_document=bool(windows),
            is_split=bool(windows),
            lost_tokens=len(cut_ids) if is_document else 0,
            left_out_keys=left_out_keys,
            example=self._without_system_prompt(example),
            images=images,
        )

    def prompt(self, request: Chat | str) -> list[int]:
        """Returns the tokens that training puts before a reply to this chat, or to this text without the template."""
        if isinstance(request, str):
            return self._plain_sides(PromptResponse(request, ""))[0]
        images, text = images_of(request), request.messages[0]["content"]
        if len(request.messages) == 1 and not images and self._markers.is_templated(text):
            return self._chat_tokenizer.encode(self._markers.completed(text)[0])
        chat = self._with_system_prompt(self.repairs.with_bare_messages(request))
        template, tokenizer = self._writers_of(chat)
        ids = tokenizer.encode(template.renderer.render(chat, [*map(template.renderer.adapted, chat.messages)], True))
        for image in images:
            self._image_encoder.album.add(image)
        return ids

    @property
    def _image_encoder(self) -> ImageEncoder:
        if not self._images:
            raise InvalidConversationError("The row has an image, and only llmfoundry's indexed loader takes those.")
        return self._images

    def _writers_of(self, chat: Chat) -> tuple[ChatTemplate, ChatTokenizer | ImageEncoder]:
        if any("images" in message for message in chat.messages):
            return self._image_encoder.template, self._image_encoder
        return self.template, self._chat_tokenizer

    def _repaired(
        self, written: ParsedExample, alternatives: Sequence[PromptResponse | Chat]
    ) -> tuple[ParsedExample, set[Shortfall]]:
        """Returns the example to train, and what was repaired in it. Under `verbatim`, the repairs are only noted."""
        if isinstance(written, Chat) and self.repairs.is_plainly_whole(written):
            return written, set()
        repairs: dict[Shortfall, Callable[[ParsedExample], ParsedExample]] = {
            Shortfall.END_NOT_TRAINED: self.repairs.with_ends_trained,
            Shortfall.PROMPT_COPIED: partial(self.repairs.without_copied_prompt, alternatives=alternatives),
            Shortfall.MARKERS_IN_MESSAGE: self.repairs.with_markers_once,
        }
        example, found = written, set[Shortfall]()
        try:
            for shortfall, repair in repairs.items():
                if (repaired := repair(example)) is not example:
                    example, found = repaired, {*found, shortfall}
        except InvalidConversationError:
            if not self.config.verbatim:
                raise
            return written, {Shortfall.VERBATIM}
        if self.config.verbatim and found:
            return written, {Shortfall.VERBATIM}
        return example, {*found, Shortfall.FOREIGN_MARKERS} if self._markers.is_foreign(opening_of(example)) else found

    def _keys_unread_by_template(self, chat: Chat) -> list[str]:
        renderer = self.template.renderer
        unread = [f"{key!r} in 'chat_template_kwargs'" for key in chat.template_kwargs if str(key) not in renderer.text]
        # The name on a tool's result only repeats that of its call.
        has_names = any(each.get("name") and each["role"] != "tool" for each in chat.messages)
        if has_names and not renderer.writes_names:
            unread.append("'name' in a message")
        return unread

    def _tokenized(self, segments: Segments) -> Tokenized:
        """Tokenizes each segment by itself, so that no token spans two."""
        pieces = encode_texts(self._tokenizer, segments.texts)
        flags = [
            is_trained or self.config.trains_prompt_of(len(piece))
            for piece, is_trained in zip(pieces, segments.is_trained, strict=True)
            for _ in piece
        ]
        return Tokenized([token for piece in pieces for token in piece], flags)

    def _given_spans(self, example: Tokenized) -> list[list[_Span]]:
        """Splits a pretokenized row into spans. Each run of trained tokens counts as a reply."""
        if unknown := [token for token in example.ids if not 0 <= token < self._vocabulary_size]:
            rule = f"must be ids of this tokenizer, which has {self._vocabulary_size:,}. Tokenize with the model's own"
            raise InvalidCellError("'input_ids'", rule, str(unknown[0]))
        runs = groupby(zip(example.ids, example.is_trained, strict=True), key=lambda pair: pair[1])
        spans = [_Span([token for token, _ in run], is_trained, is_reply=is_trained) for is_trained, run in runs]
        return [spans] if spans else []

    def _plain_spans(self, example: PromptResponse | Text) -> list[list[_Span]]:
        if isinstance(example, Text):
            ids = self._with_one_bos(self._tokenizer(example.text, verbose=False)["input_ids"])
            return [[_Span(self._with_an_end(example.text, ids), True, is_reply=True)]] if example.text.strip() else []
        prompt, response = self._plain_sides(example)
        if not prompt or not example.response.strip():
            return []
        reply = _Span(self._with_an_end(example.response, response), True, is_reply=True)
        return [[_Span(prompt, self.config.trains_prompt_of(len(prompt))), reply]]

    def _plain_sides(self, pair: PromptResponse) -> tuple[list[int], list[int]]:
        if isinstance(pair, Templated):
            tokenizer = self._chat_tokenizer
            return tokenizer.encode(pair.prompt), tokenizer.encode_after(pair.prompt, pair.response)
        if (system := self.config.system_prompt) and not self._is_whole(pair.prompt, system):
            pair = PromptResponse(f"{system}\n\n{pair.prompt}", pair.response)
        encoded, response = encode_pair(pair, self._tokenizer)
        # T5's tokenizer appends EOS to every text, but a prompt must not end in one.
        return self._with_one_bos(encoded["input_ids"][:-1] if self._appends_eos else encoded["input_ids"]), response

    def _is_whole(self, prompt: str, system: str) -> bool:
        """Whether the system prompt must not be put before a plain prompt, which has it already or is templated."""
        return not self.config.verbatim and (prompt.startswith(f"{system}\n") or self._markers.is_templated(prompt))

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        """Removes a doubled BOS, which the tokenizer makes of a text that already starts with one."""
        return ids[1:] if self._prepends_bos and ids[1:2] == ids[:1] else ids

    def _with_system_prompt(self, chat: Chat) -> Chat:
        if not self.config.system_prompt or chat.messages[0]["role"] == "system":
            return chat
        system = {"role": "system", "content": self.config.system_prompt}
        return dataclasses.replace(chat, messages=[system, *chat.messages])

    def _without_system_prompt(self, example: ParsedExample) -> ParsedExample:
        """A row that spells out `system_prompt` asks the same as one that leaves it to the config."""
        system = self.config.system_prompt
        if system and isinstance(example, Chat) and example.messages[0] == {"role": "system", "content": system}:
            return dataclasses.replace(example, messages=example.messages[1:])
        return example

    def _with_an_end(self, text: str, ids: list[int]) -> list[int]:
        own = self.repairs.up_to_its_end(text, ids[:-1] if self._appends_eos else ids)
        return own or (ids if ids[-1:] == [self._eos] else [*ids, self._eos])

    def _chat_spans(self, chat: Chat, shortfalls: set[Shortfall]) -> list[list[_Span]]:
        """Returns a chat's sequences as spans. A new sequence starts wherever the template rewrites earlier text."""
        chat = self._with_system_prompt(chat)
        targets = self._target_replies(chat.messages, shortfalls)
        if any(_is_empty(chat.messages[index]) for index in targets) or _has_no_request(chat.messages):
            return []
        template, tokenizer = self._writers_of(chat)
        encode_after, history, after_turn, length = tokenizer.encode_after, "", "", 0
        drafts: list[list[_Span]] = []
        for rendered in template.replies(chat):
            if not rendered.context:
                return []
            is_trained = rendered.index in targets
            reply = self._checked(rendered, is_trained, shortfalls)
            if drafts and reply.context.startswith(history):
                prompt = encode_after(history, reply.context[len(history) :])
            else:
                prompt = tokenizer.encode(reply.context)
                # Prompt tokens that an earlier sequence holds are trained there, not again.
                seen = [token for span in drafts[-1] for token in span.ids] if drafts else []
                length = len(os.path.commonprefix([seen, prompt]))
                drafts.append([_Span(prompt[:length], False)])
                prompt = prompt[length:]
            text, after_turn = template.split_at_end_of_turn(reply.text)
            ids = encode_after(reply.context, text)
            drafts[-1] += (
                _Span(prompt, self.config.trains_prompt_of(len(prompt))),
                _Span(ids, is_trained, is_reply=True),
            )
            history, length = reply.context + text, length + len(prompt) + len(ids)
            # Templates drop thinking only at a user's turn, so no later context can be shorter than this one.
            is_past_the_end = length - len(ids) > (self.config.max_seq_len or length)
            if is_past_the_end and chat.messages[reply.index - 1]["role"] == "user":
                if max(targets, default=0) > reply.index:
                    shortfalls.add(Shortfall.CUT)
                return drafts
        drafts[-1].append(_Span(encode_after(history, after_turn), False))
        return drafts

    def _checked(self, reply: RenderedReply, is_trained: bool, shortfalls: set[Shortfall]) -> RenderedReply:
        """Refuses or notes what the template has left out, and closes the reasoning that it has left open."""
        if reply.lost_from_prompt or (is_trained and reply.lost_from_reply):
            role = reply.lost_from_prompt
            lost = f"a message from {role!r}" if role else f"the {reply.lost_from_reply} of a reply"
            advice = "Set tokenizer.chat_template to one that writes it, such as chatml"
            _refuse_lost_text(self.config, f"The chat template leaves out {lost}. {advice}")
            shortfalls.add(Shortfall.LEFT_OUT)
        if not is_trained or (closed := reply.with_reasoning_closed()) is reply:
            return reply
        shortfalls.add(Shortfall.VERBATIM if self.config.verbatim else Shortfall.OPEN_TAG)
        return reply if self.config.verbatim else closed

    def _target_replies(self, messages: list[Message], shortfalls: set[Shortfall]) -> set[int]:
        wanted = {index for index, message in enumerate(messages) if is_trained_reply(message)}
        targets = wanted if self.config.target_responses == "all" else wanted & {len(messages) - 1}
        if targets != wanted:
            shortfalls.add(Shortfall.EARLIER_REPLIES)
        return targets

    def _windows(self, document: list[_Span], limit: int) -> list[TokenSequence]:
        """Returns the windows of a document that is to be split, and otherwise none."""
        length = min(limit, self.config.window_len or limit)
        if self.config.on_too_long not in (None, "split") or sum(len(span.ids) for span in document) <= length:
            return []
        return windows_of(np.array([token for span in document for token in span.ids], np.int32), length)

    def _fit(self, spans: list[_Span], images: Sequence[Image]) -> tuple[TokenSequence, list[int]]:
        """Returns the sequence cut to `max_seq_len`, and the ids that were cut off if any of them is labelled.

        An image is never labelled, and is kept whole or not at all.
        """
        ids, labels = [], bytearray()
        for span in spans:
            ids += span.ids
            labels += bytes([span.labelled]) * len(span.ids)
        labelled = np.frombuffer(bytearray(1) + labels[1:], np.bool_)
        places = [place for place, _ in self._image_encoder.places(ids, images)] if images else []
        for place in places:
            labelled[place] = False
        keep = self.config.max_seq_len or len(ids)
        loses_labels = labelled[keep:].any()
        if loses_labels and self.config.on_too_long != "truncate":
            reply_ends = np.cumsum([len(span.ids) for span in spans])[[span.is_reply for span in spans]]
            keep = int(reply_ends[reply_ends <= keep].max(initial=0))
        for place in reversed(places):
            keep = place.start if place.start < keep < place.stop else keep
        kept = as_tokens(ids[:keep]) if images else np.array(ids[:keep], np.int32)
        return TokenSequence(kept, labelled[:keep]), ids[keep:] if loses_labels else []


class UnknownTokens:
    """Finds the text that a tokenizer has no tokens for. It is noted, and refused if little else is left of a reply."""

    def __init__(self, tokenizer: Any, config: FormatConfig) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._token, self._id = tokenizer.unk_token, tokenizer.unk_token_id
        if self._id in (tokenizer.eos_token_id, tokenizer.bos_token_id):
            self._id = None

    def check(self, example: object, sequences: list[TokenSequence]) -> list[Shortfall]:
        # Some corpora, such as WikiText, spell the token out.
        if self._id is None or not any(self._id in each.ids for each in sequences) or self._token in repr(example):
            return []
        # Labelled tokens are text that the model learns to write, unless they have targets of their own.
        replies = (each.ids[each.labelled] for each in sequences if not len(each.targets))
        if any(map(self._is_lost, replies)):
            reason = f"The tokenizer turns most of the reply into {self._token}, which the model would learn to write"
            _refuse_lost_text(self._config, f"{reason}. Choose a model that knows its characters")
        return [Shortfall.UNKNOWN_TOKENS]

    def _is_lost(self, reply: Tokens) -> bool:
        # One unknown token may stand for a whole run of characters, so it is weighed against the letters that remain.
        letters = sum(map(str.isalnum, self._tokenizer.decode(reply, skip_special_tokens=True)))
        return reply.tolist().count(self._id) >= max(1, letters)


def encode_pair(pair: PromptResponse, tokenizer: Any) -> tuple[Any, list[int]]:
    """Tokenizes the prompt and the response separately, so that no token spans both. Only the prompt keeps a BOS."""
    prompt = tokenizer(pair.prompt, verbose=False)
    response = tokenizer(pair.response, verbose=False)["input_ids"]
    if prompt["input_ids"][:1] == response[:1] == [tokenizer.bos_token_id]:
        response = response[1:]
    return prompt, response


def windows_of(ids: Tokens, length: int) -> list[TokenSequence]:
    """Cuts a document into windows that overlap by one token, so that every token is predicted exactly once."""
    labelled = np.arange(min(len(ids), length)) > 0
    windows = (ids[start : start + length] for start in range(0, len(ids) - 1, length - 1))
    return [TokenSequence(each, labelled[: len(each)]) for each in windows]


def _refuse_lost_text(config: FormatConfig, message: str) -> None:
    if config.on_lost_text != "train":
        raise InvalidConversationError(f"{message}, or set dataset.on_lost_text: train to train the row without it.")


def _refuse_unseen_images(left_out_keys: list[str]) -> None:
    for key in left_out_keys:
        if isinstance(key, UnseenImages):
            raise InvalidConversationError(key.refusal)


def _is_document(example: ParsedExample) -> bool:
    return isinstance(example, Text) or (isinstance(example, Tokenized) and all(example.is_trained[1:]))


def _is_empty(message: Message) -> bool:
    return not (message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


def _has_no_request(messages: list[Message]) -> bool:
    """Whether all messages of the user and the tools are empty, as when a row's prompt cell is blank."""
    others = [message for message in messages if message["role"] not in ("assistant", "system")]
    return bool(others) and all(map(_is_empty, others))
