"""A reply to score, and the forms of its prompt: for a function, for a classifier, and for the run's records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

import PIL.Image

from llmfoundry.data.chat.replies import ParsedReply
from llmfoundry.data.images.image import IMAGE_MARK, Image, as_parts, shown
from llmfoundry.data.rows.examples import Message
from llmfoundry.data.rows.images import listed_images
from llmfoundry.utils.secrets import redact


class LazyImage(PIL.Image.Image):
    """It is decoded when its pixels are first read. Most scorers take every column, and look at no image."""

    _unread: Image | None = None

    def __init__(self, image: Image) -> None:
        super().__init__()
        self._mode, self._size, self._unread = "RGB", image.size, image
        self.filename = image.source if isinstance(image.source, str) else ""

    def load(self) -> Any:
        if self._unread:
            self.im, self._unread = self._unread.open().im, None
        return super().load()

    def __deepcopy__(self, memo: object) -> PIL.Image.Image:
        return LazyImage(self._unread) if self._unread else self.copy()


@dataclass(frozen=True)
class Completion:
    """A reply to score, and what a scorer may ask about its row."""

    prompt: str | list[Message]
    """If this is a chat, scorers get the reply as messages too. Other tasks give their own input, such as words."""

    reply: ParsedReply
    reference: ParsedReply | None
    ids: Sequence[int] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    file: str | None = None
    line: int | None = None
    earlier: Sequence[Message] = ()
    """What came between the prompt and the reply: the model's calls of tools, and their results."""

    chat: list[Message] | None = None
    """A text prompt as a chat, if the model has read it as one. A classifier then does so too."""

    image_columns: Sequence[str] = ()

    @property
    def images(self) -> list[Image]:
        messages = self.prompt if isinstance(self.prompt, list) else ()
        return [image for each in messages if isinstance(each, dict) for image in each.get("images", ())]

    def asked(self) -> dict[str, Any]:
        """Returns a text or a chat as JSON, under the keys that predictions.jsonl has. Images are only named."""
        if isinstance(self.prompt, str):
            return {"prompt": self.prompt}
        messages = [_with_content(each, shown(each)) for each in self.prompt]
        return {
            "prompt": messages[-1]["content"],
            **({"images": [redact(each.name) for each in self.images]} if self.images else {}),
            **({"messages": messages} if messages[1:] else {}),
        }

    def for_a_classifier(self) -> Self:
        if isinstance(prompt := self.chat or self.prompt, str):
            return self
        return replace(self, prompt=[_with_content(each, each["content"].replace(IMAGE_MARK, "")) for each in prompt])

    def for_a_function(self, as_pillow: Callable[[Image], PIL.Image.Image]) -> Self:
        """As in TRL, each message of a chat with images is a list of parts, and the images are Pillow's."""
        if isinstance(self.prompt, str) or not (images := [*map(as_pillow, self.images)]):
            return self
        unplaced = iter(images)

        def parts_of(message: Message) -> list[dict[str, Any]]:
            return [each | {"image": next(unplaced)} if each["type"] == "image" else each for each in as_parts(message)]

        cells, unowned = dict[str, Any](), iter(images)
        for name in self.image_columns:
            if own := [*islice(unowned, len(listed_images(self.columns[name])))]:
                cells[name] = own if own[1:] or name == "images" or isinstance(self.columns[name], list) else own[0]
        prompt = [_with_content(each, parts_of(each)) for each in self.prompt]
        return replace(self, prompt=prompt, columns={**self.columns, **cells})


def _with_content(message: Message, content: object) -> Message:
    return {key: value for key, value in message.items() if key != "images"} | {"content": content}
