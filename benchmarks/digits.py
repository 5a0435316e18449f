"""Teaches SmolVLM to read scikit-learn's handwritten digits, and scores it beside its base on held-out images.

python -m benchmarks.digits
"""

import json
import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import typer
from PIL import Image
from sklearn.datasets import load_digits

import llmfoundry
from benchmarks.learning import print_learning
from benchmarks.measuring import VISION_MODEL

_QUESTION = "Which digit is this? Answer with the digit alone."
_WORDS = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"
_NUMBER = re.compile(rf"\d|\b({'|'.join(_WORDS)})\b")
_MOST_TOKENS = 24


def main(
    trained: Annotated[int, typer.Option(help="How many images are trained.")] = 200,
    held_out: Annotated[int, typer.Option(help="How many others are scored.")] = 120,
    epochs: int = 3,
    seed: int = 1,
) -> None:
    with TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), _write_images(Path(scratch), trained + held_out)
        (folder / "train.jsonl").write_text("".join(rows[:trained]))
        (folder / "held-out.jsonl").write_text("".join(rows[trained:]))
        config = {
            "model": {"pretrained_model_name_or_path": VISION_MODEL, "peft_config": {}},
            "processor": {"kwargs": {"do_image_splitting": False}},
            "train_loader": {"dataset": {"path": str(folder / "train.jsonl")}},
            "global_train_batch_size": 8,
            "max_duration": f"{epochs}ep",
            "seed": seed,
            "save_folder": str(folder / "run"),
        }
        started = time.process_time()
        run = llmfoundry.train(config)
        found = {"seed": seed, "steps": run.metrics["step"], "seconds": time.process_time() - started}
        found |= llmfoundry.evaluate(
            run, data=folder / "held-out.jsonl", metrics=["exact_match", first_number], max_new_tokens=_MOST_TOKENS
        )[0]
    print_learning("Replies that are the right digit and no more", "exact_match", [found], VISION_MODEL)
    print_learning("Replies whose first digit or number word is right", "first_number", [found], VISION_MODEL)


def first_number(completions: list[list[dict[str, str]]], references: list[str]) -> list[float]:
    """Reads a reply leniently, so that the base loses nothing by its wording."""
    found = (_NUMBER.search(message["content"].lower()) for (message,) in completions)
    digits = (each and str(_WORDS.index(each[0]) if each[0] in _WORDS else each[0]) for each in found)
    return [float(digit == right.strip()) for digit, right in zip(digits, references, strict=True)]


def _write_images(folder: Path, count: int) -> list[str]:
    """Returns a line of JSON for each. They have 8 x 8 pixels of 17 shades, and are drawn dark on white."""
    digits, lines = load_digits(), []
    for number in np.random.default_rng(0).permutation(len(digits.images))[:count]:
        image = Image.fromarray((255 - digits.images[number] * 255 / 16).astype(np.uint8))
        image.resize((128, 128), Image.Resampling.BICUBIC).save(folder / f"{number}.png")
        turns = {"user": _QUESTION, "assistant": str(digits.target[number])}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        lines.append(json.dumps({"image": f"{number}.png", "messages": messages}) + "\n")
    return lines


if __name__ == "__main__":
    typer.run(main)
