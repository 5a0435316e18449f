"""Text to measure with: made-up words, as unevenly frequent as real ones, and no two rows alike."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_WORDS = 30_000
_STREAM_WORDS = 2**22
_SYLLABLES = "the an re in on at er st or al en is to ar ed ing it ou le de co ma se ti pro"


class Writer:
    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        syllables = _SYLLABLES.split()
        words = np.array(
            ["".join(self.random.choice(syllables, 1 + int(np.log10(rank + 1) / 1.5))) for rank in range(_WORDS)]
        )
        frequencies = 1 / np.arange(1, _WORDS + 1)
        self._stream = " ".join(self.random.choice(words, _STREAM_WORDS, p=frequencies / frequencies.sum()))

    def text(self, fewest_characters: int, most: int) -> str:
        start, length = self.random.integers([0, fewest_characters], [len(self._stream) - most, most])
        return self._stream[start : start + length].strip() + "."


def documents(writer: Writer, fewest_characters: int = 200, most: int = 8000) -> Iterator[dict[str, Any]]:
    while True:
        yield {"text": writer.text(fewest_characters, most)}


def chats(
    writer: Writer, system: int = 0, request: int = 200, reply: int = 400, exchanges: int = 3
) -> Iterator[dict[str, Any]]:
    """Yields made-up chats. Each argument is a maximum: of the characters in a message, or of the exchanges."""
    opening = [{"role": "system", "content": writer.text(system - 1, system)}] if system else []
    while True:
        turns = [("user", request), ("assistant", reply)] * writer.random.integers(1, exchanges + 1)
        yield {"messages": opening + [{"role": role, "content": writer.text(most // 10, most)} for role, most in turns]}


WORKLOADS = {
    "orders": partial(chats, request=60, reply=100),
    "math": partial(chats, request=400, reply=600, exchanges=1),
    "intents": partial(chats, system=1700, request=100, reply=30, exchanges=1),
}


TASKS = (
    "text-classification", "multi-label-classification", "token-classification", "question-answering", "translation",
    "summarization",
)  # fmt: skip


def rows_for(kind: str, chats: Path) -> Iterator[dict[str, Any]]:
    """Yields endless rows for an objective or a task. They have the chats' texts, and arbitrary labels."""
    for number, line in enumerate(cycle(chats.read_bytes().splitlines())):
        *prompt, reply = messages = json.loads(line)["messages"]
        prompt[0]["content"] += f" ({number})"
        request, whole = prompt[0]["content"], " ".join(each["content"] for each in messages)
        words, label = request.split(), "abc"[number % 3]
        pair = {"prompt": prompt, "chosen": [reply], "rejected": [reply | {"content": prompt[-1]["content"]}]}
        answers = {"text": [reply["content"]], "answer_start": [whole.rindex(reply["content"])]}
        yield {
            "sft": {"messages": messages},
            "distill": {"messages": messages},
            **dict.fromkeys(("dpo", "simpo", "orpo"), pair),
            "kto": {"prompt": prompt, "completion": [reply], "label": number % 2 == 0},
            "grpo": {"prompt": prompt},
            "documents": {"text": whole},
            "text-classification": {"text": request, "label": label},
            "multi-label-classification": {"text": request, "labels": [label, "d"][: 1 + number % 2]},
            "token-classification": {"tokens": words, "tags": ["B-a" if len(word) > 5 else "O" for word in words]},
            "question-answering": {"question": request, "context": whole, "answers": answers},
            "translation": {"en": request, "de": reply["content"]},
            "summarization": {"document": whole, "summary": reply["content"]},
        }[kind]


def write_images(file: Path, count: int, questions: int, size: tuple[int, int] = (640, 480), seed: int = 0) -> Path:
    """Writes images of coloured clouds beside `file`, and in it short questions about each, one after another."""
    writer = Writer(seed)
    with file.open("w") as rows:
        for number in range(count):
            image = file.with_name(f"{number}.png")
            noise = Image.fromarray(writer.random.integers(256, size=(64, 64, 3), dtype=np.uint8))
            noise.resize(size).save(image, compress_level=1)
            for _ in range(questions):
                prompt = [{"role": "user", "content": writer.text(20, 50)}]
                completion = [{"role": "assistant", "content": writer.text(5, 30)}]
                print(json.dumps({"images": [str(image)], "prompt": prompt, "completion": completion}), file=rows)
    return file


def workload(name: str, data: Path | None, scratch: Path) -> Path:
    """Returns the workload's file in `data`. Without `data`, it writes made-up chats of the same shape."""
    return data / f"{name}.jsonl" if data else write_once(scratch / f"{name}.jsonl", WORKLOADS[name], count=512)


def last_rows(file: Path, count: int, scratch: Path) -> Path:
    """Returns a file of the same name with only the last rows."""
    short = scratch / f"last-{count}" / file.name
    short.parent.mkdir(exist_ok=True)
    short.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[-count:]))
    return short


def write_once(file: Path, rows: Callable[[Writer], Iterator[dict[str, Any]]], count: int = 0, size: int = 0) -> Path:
    """Writes at least `count` rows and `size` bytes to `file`, unless the file exists already."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.with_suffix(".partial").open("wb") as stream:
            for written, row in enumerate(rows(Writer())):
                if written >= count and stream.tell() >= size:
                    break
                stream.write(json.dumps(row).encode() + b"\n")
        file.with_suffix(".partial").rename(file)
    return file
