"""A processor's settings as a model's folder holds them, with the run's `processor.kwargs` and the pixel limit."""

import inspect
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import transformers
from huggingface_hub.dataclasses import validate_typed_dict
from huggingface_hub.errors import StrictDataclassError
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import hub

from llmfoundry.config.schema.model import ModelConfig
from llmfoundry.data.chat.served_template import for_training
from llmfoundry.models.hub import reporting_unavailable
from llmfoundry.models.lora.stored import merged_model_around
from llmfoundry.models.towers import has_towers
from llmfoundry.utils.exceptions import ConfigError, UserError
from llmfoundry.utils.terminal import log
from llmfoundry.utils.words import nearest_name

KEY = "processor.kwargs"
LONGEST_EDGE = 1024
"""By default, a model that takes images at their own size gets this edge at most, or the area of this square."""

_WHOLE, _IMAGE, _VIDEO = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_TOKENIZER = "tokenizer_config.json"
_NESTED, _CLASS = "image_processor", "processor_class"
# A run writes this beside its limit, so that a run which goes on from it does not apply the default.
_IS_CHOSEN = "is_pixel_limit_chosen"
# Qwen's `size` holds areas, which also have these names.
_AREAS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_NO_SETTINGS = {"self", "kwargs", "chat_template", "return_tensors", "return_row_col_info"}
# The tower's weights are made for these, so they may be given only where the model's files have none.
_OF_THE_TOWER = {
    *("patch_size", "temporal_patch_size", "merge_size", "spatial_merge_size", "pooling_kernel_size", "crop_size"),
    *("image_seq_length", "num_additional_image_tokens", "vision_feature_select_strategy", "do_resize", "do_pad"),
}

Settings = dict[str, Any]


@dataclass(frozen=True)
class ProcessorFiles:
    whole: Settings
    """The settings of the processor around the image processor, among them those for video and sound."""

    image: Settings
    video: Settings
    tokenizer: Settings
    chat_template: Any
    per_call: Settings = field(default_factory=dict)
    """Some processors ignore an image setting unless each call repeats it, or the tokenizer's settings have it."""

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        """A file that is missing counts as empty."""
        name, revision = _source(model)
        with reporting_unavailable(name):
            whole, _ = transformers.ProcessorMixin.get_processor_dict(name, revision=revision)
            image, video, tokenizer = (_read(_found(name, revision, file)) for file in (_IMAGE, _VIDEO, _TOKENIZER))
        template = whole.pop("chat_template", None) or tokenizer.get("chat_template")
        if name != model.pretrained_model_name_or_path:
            # An adapter that was trained on text may have a template that knows no images.
            template = cls.of(model.with_changes({"pretrained_lora_id_or_path": None})).chat_template
        if named := whole.get(_CLASS) or image.get(_CLASS) or tokenizer.get(_CLASS):
            whole[_CLASS] = named
        return cls(whole, whole.get(_NESTED) or image, video, tokenizer, template)

    def without_custom_code(self, model_type: str) -> Self:
        """Names transformers' own class in place of an author's, such as a subclass without the part for video."""
        whole, image = ({key: each[key] for key in each if key != "auto_map"} for each in (self.whole, self.image))
        if not hasattr(transformers, whole.get(_CLASS) or ""):
            whole[_CLASS] = PROCESSOR_MAPPING_NAMES.get(model_type, "")
        return replace(self, whole=whole, image=image)

    def limit_of(self, side: int | None, image_kind: Any) -> Settings:
        """Returns `processor.image_size` as the processor's own settings. Some give every image the same tokens."""
        if side and image_kind.__name__.startswith("Qwen2VL"):
            least = _areas(self.image, {}, image_kind.size)["min_pixels"]
            return {"size": {"shortest_edge": min(least, side**2), "longest_edge": side**2}}
        has_longest_edge = image_kind.__name__.startswith(("Idefics3", "SmolVLM", "Pixtral"))
        return {"size": {"longest_edge": side}} if side and has_longest_edge else {}

    def changed(self, kwargs: Mapping[str, Any], kind: Any, image_kind: Any, architecture: Any) -> Self:
        """Returns the settings of a run that gives these `kwargs` to a processor of these two classes."""
        of_whole, of_image = _check(kwargs, kind, image_kind)
        self._check_fit(kwargs, image_kind)
        image = self.image | {key: value for key, value in kwargs.items() if key in of_image}
        if image_kind.__name__.startswith("Qwen2VL"):
            image |= _areas(self.image, kwargs, image_kind.size)
        elif image_kind.__name__.startswith("Pixtral") and "size" not in kwargs and not image.get(_IS_CHOSEN):
            edge = max((image.get("size") or image_kind.size).values())
            image |= {"size": {"longest_edge": LONGEST_EDGE}} if edge > LONGEST_EDGE else {}
        implied = {key: value for key, value in _implied(architecture).items() if key in of_whole and value}
        whole = implied | self.whole | {key: value for key, value in kwargs.items() if key in of_whole}
        if architecture.model_type in ("idefics3", "smolvlm"):
            edge = (image.get("max_image_size") or image_kind.max_image_size)["longest_edge"]
            whole["image_seq_len"] = _tokens_of_tile(edge, architecture, kwargs)
        repeated = of_image & {*call_defaults(kind), *self.tokenizer}
        per_call = {key: value for key, value in (self.tokenizer | dict(kwargs)).items() if key in repeated}
        return replace(self, whole=whole, image=image | per_call | {_IS_CHOSEN: True}, per_call=per_call)

    def save(self, folder: Path) -> None:
        """The tokenizer must be saved first. Its template is the processor's too, since no other is written."""
        named = {_CLASS: self.whole[_CLASS]}
        whole = self.whole | ({_NESTED: self.image} if _NESTED in self.whole else {})
        tokenizer = _read(folder / _TOKENIZER) | self.per_call
        files = {_WHOLE: whole, _IMAGE: self.image | named, _VIDEO: self.video, _TOKENIZER: tokenizer}
        for name, settings in files.items():
            if settings:
                text = json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False)
                (folder / name).write_text(text + "\n", encoding="utf-8")

    def _check_fit(self, kwargs: Mapping[str, Any], image_kind: Any) -> None:
        fixed = _OF_THE_TOWER | ({"size"} if image_kind.__name__.startswith(("Gemma3", "Siglip")) else set())
        # A processor that cuts tiles gives each the right size in any case.
        fixed -= {"do_resize"} if hasattr(image_kind, "max_image_size") else set()
        for key in sorted(fixed & set(kwargs)):
            own = (self.image | self.whole).get(key, getattr(image_kind, key, None))
            if own is not None and own != kwargs[key]:
                raise ConfigError(f"{KEY}.{key}", f"the model's tower is made for {json.dumps(own)}. Remove this key.")


def copy_processor_files(model: ModelConfig, architecture: Any, folder: Path) -> None:
    """A run that has never used the processor passes its files on as they are, if the model has towers."""
    if not (has_towers(architecture) and architecture.sub_configs):
        return
    name, revision = _source(model)
    found = {file: source for file in (_WHOLE, _IMAGE, _VIDEO) if (source := _found(name, revision, file))}
    for file, source in found.items():
        shutil.copyfile(source, folder / file)
    if not found:
        log.warning(f"No processor settings were found in {name}, so none are saved.")


def has_vision_tower(architecture: Any) -> bool:
    return has_towers(architecture) and getattr(architecture, "vision_config", True) is not None


def template_for_images(model: ModelConfig, architecture: Any) -> str | None:
    """Returns the template that `AutoProcessor` has for a model with a vision tower. Its tokenizer may have another."""
    with suppress(UserError):
        template = for_training(ProcessorFiles.of(model).chat_template) if has_vision_tower(architecture) else None
        # `tokenizer.chat_template` would take any other text for the name of a file.
        return template if isinstance(template, str) and "{" in template else None
    return None


def own_settings(kind: Any) -> set[str]:
    """Returns the names of a processor class's arguments, apart from its parts."""
    return set(inspect.signature(kind.__init__).parameters) - {*kind.get_attributes(), *_NO_SETTINGS}


def call_defaults(kind: Any) -> Settings:
    """Returns the image settings that a processor class passes in each call, whatever its image processor has."""
    older = getattr(kind.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
    return {**getattr(kind, "images_kwargs", {}), **older}


def _check(kwargs: Mapping[str, Any], kind: Any, image_kind: Any) -> tuple[set[str], set[str]]:
    """Returns the names that have an effect on images: the processor's own, and those of its image processor."""
    # Each image processor accepts all the common settings, but heeds only those that it names.
    heeded = {*inspect.signature(image_kind._preprocess).parameters, "do_convert_rgb"}
    common = transformers.ImagesKwargs.__annotations__
    of_image = {key for key in image_kind.valid_kwargs.__annotations__ if key in heeded or key not in common}
    of_image -= _NO_SETTINGS
    of_whole = {key for key in own_settings(kind) if not key.startswith(("audio", "video"))}
    for key, value in kwargs.items():
        if key not in (known := of_whole | of_image):
            near = nearest_name(key, known)
            advice = f"Did you mean {near}?" if near else f"It has {', '.join(sorted(known))}."
            raise ConfigError(f"{KEY}.{key}", f"this model's processor has no such setting. {advice}")
        try:
            validate_typed_dict(image_kind.valid_kwargs, {key: value} if key in of_image else {})
        except StrictDataclassError as error:
            reason = " ".join(str(error.__cause__ or error).split()).rstrip(".")
            raise ConfigError(f"{KEY}.{key}", f"the processor cannot take {value!r}. {reason}.") from None
    return of_whole, of_image


def _implied(architecture: Any) -> Settings:
    """Returns what the model's config says of its processor. A folder may have only the image processor's settings."""
    tower = getattr(architecture, "vision_config", None)
    return {
        "patch_size": getattr(tower, "patch_size", None),
        # CLIP puts a class token before the patches.
        "num_additional_image_tokens": int(getattr(tower, "model_type", None) == "clip_vision_model"),
        "image_seq_length": getattr(architecture, "mm_tokens_per_image", None),
        **{key: getattr(architecture, key, None) for key in ("spatial_merge_size", "vision_feature_select_strategy")},
    }


def _tokens_of_tile(edge: int, architecture: Any, kwargs: Mapping[str, Any]) -> int:
    """Idefics3's tower takes tiles of any size, but its processor has to be told how many tokens one gives."""
    side = architecture.vision_config.patch_size * architecture.scale_factor
    if edge % side:
        raise ConfigError(f"{KEY}.max_image_size", f"its longest_edge must be a multiple of {side}.")
    if kwargs.get("image_seq_len", tokens := (edge // side) ** 2) != tokens:
        raise ConfigError(f"{KEY}.image_seq_len", f"a tile of {edge} pixels gives {tokens} tokens. Remove this key.")
    return tokens


def _areas(stored: Mapping[str, Any], kwargs: Mapping[str, Any], usual: Mapping[str, int]) -> Settings:
    """Returns Qwen's limits under both their names. Left to transformers, a stored `max_pixels` would beat `size`."""

    def named_in(settings: Mapping[str, Any]) -> Settings:
        size = settings.get("size") or {}
        if not isinstance(size, Mapping) or set(size) - {*_AREAS, *_AREAS.values()}:
            raise ConfigError(f"{KEY}.size", "this model keeps an image's shape. Limit its area with max_pixels.")
        given = {**size, **{name: settings[name] for name in _AREAS if settings.get(name) is not None}}
        return {_AREAS.get(name, name): area for name, area in given.items()}

    own, chosen = {**usual, **named_in(stored)}, named_in(kwargs)
    if not stored.get(_IS_CHOSEN):
        own["longest_edge"] = min(own["longest_edge"], max(LONGEST_EDGE**2, (own | chosen)["shortest_edge"]))
    size = own | chosen
    return {"size": size, **{name: size[edge] for name, edge in _AREAS.items()}}


def _source(model: ModelConfig) -> tuple[str, str | None]:
    """Returns where the files are, with the revision: in the adapter that is trained further, or else in the model."""
    if adapter := model.pretrained_lora_id_or_path:
        adapter = merged_model_around(adapter) or adapter
        if any(_found(adapter, None, file) for file in (_WHOLE, _IMAGE)):
            return adapter, None
    return model.pretrained_model_name_or_path, model.revision


def _found(name: str, revision: str | None, file: str) -> Path | None:
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = hub.cached_file(name, file, revision=revision, **quietly)
    return Path(found) if found else None


def _read(file: Path | None) -> Settings:
    return json.loads(file.read_text(encoding="utf-8")) if file else {}
