"""The model that `init` proposes for a task, and the settings with which that model learns from so many rows."""

import math
from dataclasses import dataclass, replace

from llmfoundry.config.schema.task import TEXT_GENERATION, TEXT_TO_TEXT
from llmfoundry.starter.reading import ANSWERING, ENTITIES, MULTI_LABEL, SINGLE_LABEL, SUMMARIZATION, TRANSLATION

T5_LANGUAGES = {"en", "de", "fr", "ro"}

_STEPS_PER_EPOCH, _MOST_EPOCHS = 8, 20


@dataclass(frozen=True)
class Preset:
    model: str
    lr: float | None
    """None leaves the default, which suits a large model."""

    context: int | None = 512
    largest_batch: int = 16
    epochs: int = 3
    rows_for_one_epoch: int = 50_000
    fewest_steps: int = 200
    """However few the rows are, the model needs about this many steps."""

    def schedule(self, rows: int) -> tuple[int, int]:
        """Returns the batch size, which is a power of two, and the number of epochs."""
        batch_size = min(self.largest_batch, 2 ** max(1, (rows // _STEPS_PER_EPOCH).bit_length() - 1), rows)
        epochs = math.ceil(self.fewest_steps / math.ceil(rows / batch_size))
        return batch_size, min(_MOST_EPOCHS, max(epochs, 1 if rows >= self.rows_for_one_epoch else self.epochs))


_CHAT = Preset("HuggingFaceTB/SmolLM2-135M-Instruct", 1e-3, 8192, 32, 2, rows_for_one_epoch=10_000, fewest_steps=60)
_ENCODER = Preset("distilbert/distilbert-base-uncased", 1e-4)
_T5 = Preset("google-t5/t5-small", 3e-4, rows_for_one_epoch=20_000)
_FOR_ENGLISH = {
    TEXT_GENERATION: _CHAT,
    SINGLE_LABEL: _ENCODER,
    # Most labels are absent from most rows, so at first the model only learns to predict none.
    MULTI_LABEL: replace(_ENCODER, lr=2e-4, fewest_steps=1000),
    ENTITIES: _ENCODER,
    # A model that answers questions already needs far fewer rows than one with a new head.
    ANSWERING: Preset("distilbert/distilbert-base-cased-distilled-squad", 3e-5, epochs=2, fewest_steps=60),
    **dict.fromkeys((SUMMARIZATION, TRANSLATION, TEXT_TO_TEXT), _T5),
}
_MULTILINGUAL_CHAT = replace(_CHAT, model="Qwen/Qwen2.5-0.5B-Instruct", lr=5e-4, context=32_768)
VISION = replace(_CHAT, model="HuggingFaceTB/SmolVLM-256M-Instruct", largest_batch=16)
_MULTILINGUAL_VISION = replace(VISION, model="Qwen/Qwen3-VL-2B-Instruct", lr=2e-4, context=32_768)
_MULTILINGUAL_ENCODER = "distilbert/distilbert-base-multilingual-cased"


def preset_for(task: str, objective: str, is_english: bool, has_images: bool, model: str | None) -> Preset:
    """`model` is the user's choice. Its size is not known, so it gets a careful learning rate."""
    preset = _FOR_ENGLISH[task]
    if has_images:
        preset = VISION if is_english else _MULTILINGUAL_VISION
    elif not is_english and preset is _CHAT:
        preset = _MULTILINGUAL_CHAT
    elif not is_english and preset is not _T5:
        preset = replace(_ENCODER if task == ANSWERING else preset, model=_MULTILINGUAL_ENCODER)
    if objective == "grpo":
        # Each prompt stands for a whole group of replies.
        preset = replace(preset, lr=2e-4, largest_batch=4, epochs=1)
    elif objective != "sft":
        preset = replace(preset, lr=1e-4)
    if model in (None, preset.model):
        return preset
    lr = None if task == TEXT_GENERATION else 1e-4 if preset is _T5 else 5e-5
    return replace(preset, model=model, lr=lr, context=None)


def writes_with_t5(task: str) -> bool:
    return _FOR_ENGLISH[task] is _T5
