"""Tokenizes rendered chats, paying once for text that recurs: a system prompt, or the earlier turns of a chat."""

import re
from typing import Any

# Enough of the text before a seam for the tokenizer to see that what follows is no new beginning.
_SEAM_CHARACTERS = 32
_REMEMBERED_CHARACTERS = 2**20


def encode_texts(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Without special tokens around them. The backend alone skips the offsets and masks that nobody here reads."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        if backend.truncation or backend.padding:
            # Left over from the tokenizer's file, or from someone's last call.
            backend.no_truncation()
            backend.no_padding()
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []


class ChatTokenizer:
    """A tokenizer never merges across an added token. So text is cut before those, and each piece is remembered."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        markers = "|".join(map(re.escape, _boundaries(tokenizer, template))) or "(?!)"
        self._before_markers = re.compile(f"(?=(?:{markers}))")
        self._known: dict[str, list[int]] = {}
        self._known_characters = 0

    def encode(self, text: str) -> list[int]:
        if self._known_characters > _REMEMBERED_CHARACTERS:
            self._known, self._known_characters = {}, 0
        pieces = self._before_markers.split(text)
        if new := [piece for piece in pieces if piece not in self._known]:
            self._known.update(zip(new, encode_texts(self._tokenizer, new), strict=True))
            self._known_characters += sum(map(len, new))
        ids = []
        for piece in pieces:
            ids += self._known[piece]
        return ids

    def encode_after(self, before: str, text: str) -> list[int]:
        """`text` as it is tokenized after `before`, or alone if a token would span the seam."""
        anchor = self._before_markers.split(before[-_SEAM_CHARACTERS:])[-1]
        alone, joined = self.encode(anchor), self.encode(anchor + text)
        return joined[len(alone) :] if joined[: len(alone)] == alone else self.encode(text)


def _boundaries(tokenizer: Any, template: str) -> list[str]:
    """The template's added tokens that match wherever they stand, and leave the text before them alone."""
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.split_special_tokens:
        return []
    added = list(tokenizer.added_tokens_decoder.values())
    return [
        token.content
        for token in added
        if (token.content in template or token.content == tokenizer.eos_token)
        and token.content.strip() == token.content
        and not (token.lstrip or token.normalized or token.single_word)
        and not any(token.content in other.content[1:] for other in added)
    ]
