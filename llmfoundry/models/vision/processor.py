"""Turns an image into the text that stands for it in a prompt, and into the pixels that the tower reads.

transformers' own classes do both, always with Pillow, so that the pixels are the same on every machine. Their parts
for video and sound are left out, since those need torchvision.
"""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers
from torch import Tensor
from transformers.image_processing_backends import PilBackend
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from llmfoundry.config.schema.model import ModelConfig, ProcessorConfig
from llmfoundry.data.chat.served_template import for_training
from llmfoundry.models.vision.processor_files import KEY, ProcessorFiles, call_defaults, has_vision_tower, own_settings
from llmfoundry.utils.exceptions import ConfigError, UserError

Size = tuple[int, int]
"""Width and height."""

_MODEL = "model.pretrained_model_name_or_path"
_SIZES_REMEMBERED = 4096
_TRIAL_SIZE = (97, 23)
_NAMED_TOKENS = ("image_token", "boi_token", "eoi_token", "vision_start_token", "vision_end_token")
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
# The image processors that are tested to give the right sizes without pixels, and the setting that saves tokens.
_TESTED = {
    "Idefics3": "do_image_splitting: false",
    "SmolVLM": "do_image_splitting: false",
    "Qwen2VL": "max_pixels: 262144",
    "Gemma3": "do_pan_and_scan: false",
    "Gemma4": "max_soft_tokens: 70",
    "Pixtral": "size.longest_edge: 512",
}


class Processor:
    placeholder: str
    """The text that the chat template writes for an image, and that `expansion` replaces."""

    token_id: int
    """The token whose embeddings the tower's features replace."""

    marked_placeholder: str
    """The placeholder between any markers that the template must write, for a model that has no template."""

    chat_template: Any
    """The model's own template for chats with images, or a dict of templates, or None."""

    advice: str
    """The setting that makes an image take fewer tokens, for messages."""

    def __init__(self, files: ProcessorFiles, kind: Any, image_kind: Any, tokenizer: Any, architecture: Any) -> None:
        self._files, self.token_id = files, architecture.image_token_id
        self._token = tokenizer.convert_ids_to_tokens(self.token_id)
        tokenizer = _for_processor(tokenizer, architecture, files)
        self._stock = _assembled(kind, _with_planes(image_kind), files, tokenizer)
        self.placeholder = self._stock.image_token
        start, end = (getattr(tokenizer, f"vision_{each}_token", "") for each in ("start", "end"))
        self.marked_placeholder = start + self.placeholder + end
        self.chat_template = for_training(files.chat_template)
        self._per_call = {**call_defaults(kind), **files.per_call, "return_tensors": "pt"}
        cheaper = _TESTED.get(image_kind.__name__.removesuffix("ImageProcessorPil"))
        self.advice = f"{KEY}.{cheaper}" if cheaper else KEY
        self._measuring = cheaper and _assembled(kind, _without_pixels(image_kind), files, tokenizer)
        self._expansions = functools.lru_cache(_SIZES_REMEMBERED)(self._expand)
        self._types_name: str | None = None

    def expansion(self, size: Size) -> str:
        """Returns the text of an image of this size: its tokens and their markers. A bad size is a `UserError`."""
        return self._expansions(*size)

    def token_count(self, size: Size) -> int:
        """Returns how many of the expansion's tokens the features replace."""
        return self.expansion(size).count(self._token)

    def inputs(self, images: Sequence[PIL.Image.Image]) -> dict[str, Tensor]:
        """Returns `pixel_values` and the like for these images, in the order of their tokens in a batch."""
        found, _ = self._stock._process_images(list(images), **self._per_call)
        unused = {"rows", "cols", *self._stock.unused_input_names}
        return {name: torch.as_tensor(value) for name, value in found.items() if name not in unused}

    def token_types(self, ids: Tensor) -> dict[str, Tensor]:
        """Returns what else the stock forward needs to find the images. Their ids may be negative or `token_id`."""
        return {self._types_name: ((ids == self.token_id) | (ids < 0)).long()} if self._types_name else {}

    def identity(self) -> list[Any]:
        """Returns all that decides an image's text and pixels, as JSON data."""
        own = {key: getattr(self._stock, key, None) for key in sorted(own_settings(type(self._stock)))}
        pixels = self._stock.image_processor.to_json_string()
        return [type(self._stock).__name__, self.token_id, own, pixels, dict(sorted(self._per_call.items()))]

    def save(self, folder: Path) -> None:
        """The tokenizer must be saved first."""
        self._files.save(folder)

    def try_out(self) -> None:
        """Raises unless a trial image gets from us just what it gets from the whole processor of transformers."""
        image, tokenizer = PIL.Image.new("RGB", _TRIAL_SIZE), self._stock.tokenizer
        # An unknown word could share its id with a token for video that the tokenizer lacks.
        word = tokenizer.eos_token or "a"
        text = {"text": [word + self.placeholder + word], "add_special_tokens": False, "return_tensors": "pt"}
        theirs = dict(self._stock(images=[image], **text))
        ids = theirs.pop("input_ids")
        types = {name: theirs.pop(name) for name in _TOKEN_TYPES if name in theirs}
        self._types_name = next((name for name, each in types.items() if each.any()), None)
        if not 0 < self.token_count(_TRIAL_SIZE) == (ids == self.token_id).sum():
            raise ValueError(f"its text for an image lacks the model's image token, whose id is {self.token_id}")
        ours = tokenizer.encode(word + self.expansion(_TRIAL_SIZE) + word, add_special_tokens=False)
        has_same_types = all(types[name].equal(each) for name, each in self.token_types(ids).items())
        if ours != ids[0].tolist() or not has_same_types or "cross_attention_mask" in theirs:
            raise ValueError("it changes a prompt in other places than its images")

    def _expand(self, width: int, height: int) -> str:
        try:
            if self._measuring:
                unchanged = {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_tensors": None}
                found = self._measuring._process_images([np.empty((0, height, width))], **self._per_call | unchanged)
            else:
                found = self._stock._process_images([PIL.Image.new("RGB", (width, height))], **self._per_call)
        except (ValueError, ZeroDivisionError) as error:
            reason = f"The model's processor cannot take an image of {width} x {height} pixels: {_told(error)}."
            raise UserError(f"{reason} Crop or pad it.") from None
        return found[1][0]


def load_processor(model: ModelConfig, settings: ProcessorConfig, architecture: Any, tokenizer: Any) -> Processor:
    """Returns the processor of a pinned model, around the run's tokenizer, or says why the model can take no images."""
    model_type, changed_key = architecture.model_type, KEY if settings.kwargs else "processor.image_size"
    if not has_vision_tower(architecture):
        advice = "For images, choose a model that has one, such as HuggingFaceTB/SmolVLM-256M-Instruct."
        key = changed_key if settings.changes_images else _MODEL
        raise ConfigError(key, f"transformers knows no vision tower in this {model_type} model. {advice}")
    files = ProcessorFiles.of(model).without_custom_code(model_type)
    if not files.image:
        raise ConfigError(_MODEL, "it has no preprocessor_config.json, which says how its tower reads images. Add it.")

    try:
        kind, image_kind = _classes(files, model_type)
        if getattr(architecture, "image_token_id", None) is None:
            raise ValueError("its config names no image token")
        kwargs = files.limit_of(settings.image_size, image_kind) | settings.kwargs
        files = files.changed(kwargs, kind, image_kind, architecture)
        processor = Processor(files, kind, image_kind, tokenizer, architecture)
        processor.try_out()
    except ConfigError:
        raise
    except Exception as error:
        # The settings are to blame if it works without them.
        if settings.changes_images and load_processor(model, ProcessorConfig(), architecture, tokenizer):
            raise ConfigError(changed_key, f"the processor fails: {_told(error)}.") from None
        reason = f"images cannot be used with this {model_type} model's processor: {_told(error)}."
        raise ConfigError(
            _MODEL, f"{reason} Upgrade transformers, or choose a type that docs/images.md lists."
        ) from None
    return processor


class _Pixtral(transformers.ProcessorMixin):
    """Stands in for `PixtralProcessor`, which cannot be imported without torchvision."""

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
    ) -> None:
        self.patch_size, self.spatial_merge_size = patch_size, spatial_merge_size
        self.image_token, self.image_break_token, self.image_end_token = image_token, image_break_token, image_end_token
        self.image_token_id = tokenizer.convert_tokens_to_ids(image_token)
        image_processor.patch_size = patch_size * spatial_merge_size
        super().__init__(image_processor, tokenizer)

    def replace_image_token(self, image_inputs: Any, image_idx: int, **kwargs: Any) -> str:
        rows, columns = (
            int(side) // self.image_processor.patch_size for side in image_inputs["image_sizes"][image_idx]
        )
        return self.image_break_token.join([self.image_token * columns] * rows) + self.image_end_token


def _classes(files: ProcessorFiles, model_type: str) -> tuple[Any, Any]:
    """Returns the classes of the processor and of its image processor. They are transformers' own, never remote."""
    name = files.whole["processor_class"]
    # SmolVLM's own class needs a package for videos, and treats images as Idefics3's does.
    name = "Idefics3Processor" if name == "SmolVLMProcessor" else name
    kind: Any = _Pixtral if name == "PixtralProcessor" else getattr(transformers, name, None)
    stored = files.image.get("image_processor_type", "").removesuffix("Fast").removesuffix("Pil")
    names = f"{stored}Pil", IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type, {}).get("pil") or ""
    image_kind = next(filter(None, (getattr(transformers, each, None) for each in names)), None)
    if not all(each and not getattr(each, "is_dummy", False) for each in (kind, image_kind)):
        raise ValueError(f"transformers {transformers.__version__} has none for it that works with Pillow")
    if kind.replace_image_token is transformers.ProcessorMixin.replace_image_token:
        raise ValueError("it cannot tell the text of one image")
    return kind, image_kind


def _for_processor(tokenizer: Any, architecture: Any, files: ProcessorFiles) -> Any:
    """Returns a copy that has names for the model's image tokens, and to which no processor can add tokens."""
    tokenizer = copy.copy(tokenizer)
    for name in _NAMED_TOKENS:
        token_id = getattr(architecture, f"{name}_id", None)
        if token_id in tokenizer.added_tokens_decoder and not hasattr(tokenizer, name):
            vars(tokenizer).update({name: tokenizer.convert_ids_to_tokens(token_id), f"{name}_id": token_id})
    vars(tokenizer)["add_special_tokens"] = vars(tokenizer)["add_tokens"] = lambda *tokens, **options: 0
    tokenizer.init_kwargs = tokenizer.init_kwargs | files.per_call
    return tokenizer


def _assembled(kind: Any, image_kind: Any, files: ProcessorFiles, tokenizer: Any) -> Any:
    parts = {"image_processor": image_kind.from_dict(copy.deepcopy(files.image)), "tokenizer": tokenizer}
    settings = {key: value for key, value in files.whole.items() if key in own_settings(kind)}
    # These would miss the parts and the tokens for video and sound.
    checks = "check_argument_for_proper_class", "validate_inputs"
    lenient = type(kind.__name__, (kind,), dict.fromkeys(checks, lambda *arguments, **options: None))
    return lenient(**dict.fromkeys(kind.get_attributes()) | parts, **settings)


def _with_planes(image_kind: Any) -> Any:
    """Lays each colour out by itself while the pixels are still bytes. The same arithmetic then runs much faster."""

    def rescale(self: Any, image: np.ndarray, *arguments: Any, **kwargs: Any) -> np.ndarray:
        return image_kind.rescale(self, np.ascontiguousarray(image), *arguments, **kwargs)

    return type(image_kind.__name__, (image_kind,), {"rescale": rescale})


class _Shapes(PilBackend):
    """Works on images without colour channels, so that only the sizes are computed."""

    def process_image(self, image: np.ndarray, **kwargs: Any) -> np.ndarray:
        return image

    def resize(self, image: np.ndarray, size: Any, *arguments: Any, **kwargs: Any) -> np.ndarray:
        if not (size.height and size.width):
            raise ValueError("a side would have no pixels")
        return np.empty((0, size.height, size.width))


def _without_pixels(image_kind: Any) -> Any:
    def resized_for_gemma4(self: Any, image: np.ndarray, resample: Any, **limits: int) -> np.ndarray:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        return np.empty((0, *get_aspect_ratio_preserving_size(*image.shape[1:], **limits)))

    return type(image_kind.__name__, (image_kind, _Shapes), {"aspect_ratio_preserving_resize": resized_for_gemma4})


def _told(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")
