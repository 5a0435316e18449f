"""Writes the images of a chat as tokens: the template puts a placeholder for each, which the processor expands.

In the rendered text, a tag with the image's token and size stands for the placeholder. So two renderings of a chat
agree only as far as their images do, and a placeholder that the user's text spells is never taken for an image.
"""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from llmfoundry.config.schema.model import TokenizerConfig
from llmfoundry.data.batch.steps import Tokens
from llmfoundry.data.chat.template import ChatTemplate, Renderer, default_template
from llmfoundry.data.chat.tokenization import ChatTokenizer
from llmfoundry.data.images.album import Album
from llmfoundry.data.images.image import Image, as_parts
from llmfoundry.data.rows.examples import Chat, Message
from llmfoundry.utils.exceptions import ChatTemplateError, ConfigError, InvalidConversationError

Size = tuple[int, int]

_BLANK_TAG = "\ufdd0llmfoundryimage\ufdd1"
_TAG = re.compile("\ufdd0llmfoundryimage(-\\d+) (\\d+) (\\d+)\ufdd1")
_PROBE_PARTS = [{"type": "text", "text": "probe1text"}, {"type": "image"}, {"type": "text", "text": "probe2text"}]
_EXPANSIONS_REMEMBERED = 256
_WRITES_IMAGES = "Set tokenizer.chat_template to one that writes it, such as chatml."
# This goes before a template that takes only strings. IMAGE is replaced by the text of an image.
_JOINING_PARTS = (
    "{% set joined = namespace(messages=[]) %}{% for message in messages %}"
    "{% if message['content'] and message['content'] is not string %}"
    "{% set text %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else IMAGE }}{% endfor %}{% endset %}"
    "{% set joined.messages = joined.messages + [dict(message, content=text)] %}"
    "{% else %}{% set joined.messages = joined.messages + [message] %}{% endif %}"
    "{% endfor %}{% set messages = joined.messages %}"
)


class Processor(Protocol):
    """What this needs of the model's processor, which `models/vision/processor.py` describes."""

    placeholder: str
    marked_placeholder: str
    token_id: int
    chat_template: Any
    advice: str

    def expansion(self, size: Size) -> str: ...

    def identity(self) -> list[Any]: ...


class _Expansion(NamedTuple):
    """An image's text, its number of tokens, and which of those the features replace."""

    text: str
    length: int
    replaced: Sequence[int]


class ImageEncoder:
    """The chat template and the tokenizer of chats that have images. Only the first of those loads the processor."""

    def __init__(self, load: Callable[[], Processor], tokenizer: Any, settings: TokenizerConfig, album: Album) -> None:
        self._load, self._tokenizer, self._settings, self.album = load, tokenizer, settings, album

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned loads the processor again, unless there are no images."""
        names = "_tokenizer", "_settings", *(["_load"] if "processor" in vars(self) else [])
        return {name: getattr(self, name) for name in names}

    @cached_property
    def processor(self) -> Processor:
        return self._load()

    @cached_property
    def template(self) -> ChatTemplate:
        return self._tagging(self.taught(self._tokenizer.chat_template or default_template(self._tokenizer)))

    def identity(self) -> list[Any]:
        """Returns what decides the tokens of an image. Raises if the model or the template can take none."""
        return [self.processor.identity(), self.template.renderer.text]

    def taught(self, source: Any) -> Any:
        """Returns a template that takes images. One that knows none learns to write them as the model's own does."""
        if isinstance(source, Mapping):
            return {name: self.taught(each) for name, each in source.items()}
        if _BLANK_TAG in self._probe(source):
            return source
        frame = self._probe(self.processor.chat_template).partition("probe1text")[2].partition("probe2text")[0]
        written = (
            frame.replace(_BLANK_TAG, self.processor.placeholder)
            if _BLANK_TAG in frame
            else self.processor.marked_placeholder
        )
        taught = _JOINING_PARTS.replace("IMAGE", json.dumps(written, ensure_ascii=False)) + source
        if _BLANK_TAG not in self._probe(taught):
            raise ConfigError("tokenizer.chat_template", f"the template leaves out an image. {_WRITES_IMAGES}")
        return taught

    def encode(self, text: str) -> list[int]:
        return self.encode_after("", text)

    def encode_after(self, before: str, text: str) -> list[int]:
        """Returns the ids of a text that `template` has rendered. It is expanded first, as the processor does it."""
        ids: list[int] = []
        for piece in self._within_a_placeholder.split(text):
            tags = [(int(token), self._expansion((int(x), int(y)))) for token, x, y in _TAG.findall(piece)]
            expanded = _TAG.sub(lambda tag: self._expansion((int(tag[2]), int(tag[3]))).text, piece)
            own = np.array(self._chat_tokenizer.encode_after("" if ids else before, expanded), np.int64)
            tokens = [token for token, expansion in tags for _ in expansion.replaced]
            if len(tokens) != np.count_nonzero(is_replaced := own == self.processor.token_id):
                raise InvalidConversationError("The tokenizer reads some of the row's text as an image. Remove that.")
            own[is_replaced] = tokens
            ids += own.tolist()
        return ids

    def cost(self, image: Image) -> int:
        """Returns the tokens that an image takes, with the markers around and within it."""
        return self._expansion(image.size).length

    def about_cost(self, images: Iterable[Image]) -> tuple[int, str]:
        """Returns the tokens that the images of a row take, and what to say if that row is too long."""
        cost = sum(map(self.cost, images))
        return cost, f"Images take up to {cost:,} tokens of such a row. For fewer, set {self.processor.advice}."

    def places(self, ids: Sequence[int] | Tokens, images: Iterable[Image]) -> Iterator[tuple[slice, Image]]:
        """Yields each image in `ids` with its place, markers included. Two places may share a token of white space."""
        by_token, positions, done = {image.token: image for image in images}, np.flatnonzero(np.less(ids, 0)), 0
        while done < len(positions):
            image = by_token[int(ids[first := int(positions[done])])]
            expansion = self._expansion(image.size)
            done += len(expansion.replaced)
            stop = int(positions[done - 1]) + expansion.length - expansion.replaced[-1]
            yield slice(max(0, first - expansion.replaced[0]), stop), image

    @cached_property
    def _expansion(self) -> Callable[[Size], _Expansion]:
        @lru_cache(_EXPANSIONS_REMEMBERED)
        def measured(text: str) -> _Expansion:
            ids = np.array(self._chat_tokenizer.encode(text))
            return _Expansion(text, len(ids), np.flatnonzero(ids == self.processor.token_id).tolist())

        return lambda size: measured(self.processor.expansion(size))

    @cached_property
    def _chat_tokenizer(self) -> ChatTokenizer:
        return ChatTokenizer(self._tokenizer, self.template.renderer.text)

    @cached_property
    def _within_a_placeholder(self) -> re.Pattern[str]:
        """Text that is tokenized in two pieces from here has only ordinary tokens."""
        texts = {self.processor.placeholder, self._tokenizer.convert_ids_to_tokens(self.processor.token_id)}
        return re.compile("|".join(f"(?<={re.escape(each[0])})(?={re.escape(each[1:])})" for each in texts))

    def _tagging(self, source: Any) -> ChatTemplate:
        """Returns a template that writes a tag wherever `source` itself writes the placeholder."""
        placeholder, tokenizer = self.processor.placeholder, copy.copy(self._tokenizer)
        if isinstance(source, Mapping):
            tokenizer.chat_template = {name: each.replace(placeholder, _BLANK_TAG) for name, each in source.items()}
        else:
            tokenizer.chat_template = source.replace(placeholder, _BLANK_TAG)
        variables = {name: _BLANK_TAG for name, token in tokenizer.special_tokens_map.items() if token == placeholder}
        switches, date = {**self._settings.chat_template_kwargs, **variables}, self._settings.chat_template_date
        return _TaggingTemplate(tokenizer, None, switches, date)

    def _probe(self, source: Any) -> str:
        """Renders an image between two texts. The result is empty if the template fails."""
        messages = [{"role": "user", "content": _PROBE_PARTS}]
        with suppress(ChatTemplateError):
            return Renderer.render(self._tagging(source).renderer, Chat(messages), messages) if source else ""
        return ""


class _TaggingRenderer(Renderer):
    def adapted(self, message: Message) -> Message:
        adapted = super().adapted(message)
        return {**adapted, "content": as_parts(message)} if "images" in message else adapted

    def render(self, chat: Chat, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        images = [image for message in messages for image in message.get("images", ())]
        bare = [{key: value for key, value in message.items() if key != "images"} for message in messages]
        first, *others = super().render(chat, bare, add_generation_prompt).split(_BLANK_TAG)
        if len(others) != len(images):
            fault = "leaves out" if len(others) < len(images) else "repeats"
            raise InvalidConversationError(f"The chat template {fault} an image of the row. {_WRITES_IMAGES}")
        tags = (f"{_BLANK_TAG[:-1]}{each.token} {each.size[0]} {each.size[1]}{_BLANK_TAG[-1]}" for each in images)
        return first + "".join(tag + text for tag, text in zip(tags, others, strict=True))


class _TaggingTemplate(ChatTemplate):
    RENDERER = _TaggingRenderer
