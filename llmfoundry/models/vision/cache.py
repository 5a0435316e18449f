"""The features that a frozen tower gives for each image, kept on the disk for later steps and later runs.

A folder is named by a hash of all that decides features, apart from the image. It has a file for each image, with a
checksum. One that is missing or damaged is computed when it is needed, and gives the same bits, since an image always
runs alone. So no file needs a lock, and any may be removed at any time.
"""

import json
import os
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import safetensors.torch
import torch
import transformers
import xxhash
from accelerate.utils.memory import clear_device_cache
from numpy.typing import NDArray
from torch import Tensor

from llmfoundry.data.batch.labels import to_device
from llmfoundry.data.batch.steps import Example
from llmfoundry.data.workers import map_in_threads
from llmfoundry.models.fused.matmul import prefers_onednn
from llmfoundry.models.identity import base_digests, tower_digests
from llmfoundry.models.load import load_tower
from llmfoundry.models.towers import vision_parts
from llmfoundry.models.vision.features import (
    ImageFeatures,
    ImageTask,
    image_features,
    pixels_of,
    speed_up_tower,
    token_count,
)
from llmfoundry.storage import folders
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.version import __version__

_DIGEST_LENGTH = 32
_OWN_NAME = "[0-9a-f]" * _DIGEST_LENGTH
_HEADER_BYTES = 200
_MOST_BYTES_READ_AHEAD = 2**30
# A finetuned model's config differs from its base's in these, and its tower does not.
_WITHOUT_EFFECT = re.compile("_.*|.*token_id|dtype|architectures|use_cache|vocab_size|transformers_version")
_is_rehearsing = ContextVar("is_rehearsing", default=False)


class FeatureCache:
    """It has a tower of its own, which it loads only if an image has to be computed."""

    def __init__(self, task: ImageTask, dtype: torch.dtype, device: torch.device, kept: NDArray[np.int64]) -> None:
        """Only the images with the tokens `kept` are written to the disk."""
        self._task, self._dtype, self._device, self._kept = task, dtype, device, kept
        self._tower: Any = None
        self._read_ahead: deque[dict[int, ImageFeatures]] = deque(maxlen=2)
        self.write_error: OSError | None = None
        self._source = _source_of_tower(task)
        self.folder = self._find_folder()

    def features(self, tokens: Sequence[int]) -> list[ImageFeatures]:
        return [self._features_of(token) for token in tokens]

    def read_ahead(self, examples: Iterable[Example]) -> None:
        """Reads the next step's features, from another thread than the one that trains."""
        found, size = {}, 0
        ids = (sequence.ids for example in examples for sequence in example.sequences)
        for token in dict.fromkeys(token for each in ids for token in np.unique(each[each < 0]).tolist()):
            if size < _MOST_BYTES_READ_AHEAD and (features := self._read(token)):
                found[token], size = features, size + features.states.nbytes
        self._read_ahead.append(found)

    def fill(self, tokens: Iterable[int], advance: Callable[[], object]) -> int:
        """Computes the images that have no intact file, and returns how many. Threads do all but run the tower."""

        def stored_or_pixels(token: int) -> tuple[int, ImageFeatures | dict[str, Tensor]]:
            return token, self._read(token) or pixels_of(self._task, [token])

        computed = 0
        with ThreadPoolExecutor(1) as writer:
            writing = writer.submit(lambda: None)
            for token, pixels in map_in_threads(stored_or_pixels, tokens):
                if self.write_error:
                    break
                if not isinstance(pixels, ImageFeatures):
                    features, computed = image_features(self.tower(), pixels), computed + 1
                    writing.result()
                    writing = writer.submit(self._write, token, features)
                advance()
        writing.result()
        return computed

    def make_room(self, sizes: NDArray[np.int64], capacity: int) -> None:
        """Removes the files that were used longest ago, until all fit in `capacity` with the kept ones of `sizes`."""
        for token, size in zip(self._kept, sizes, strict=True):
            try:
                os.utime(self._file(token))
            except OSError:
                capacity -= size
        files: NDArray[np.int64] = np.fromiter(((each.st_mtime_ns, each.st_size) for _, each in _files()), "2i8")
        times, held = files[np.argsort(-files[:, 0])].T
        if len(too_old := times[held.cumsum() > capacity]):
            for file, status in _files():
                if status.st_mtime_ns <= too_old[0]:
                    with suppress(OSError):
                        Path(file).unlink()

    def tower(self) -> Any:
        if self._tower is None:
            if _source_of_tower(self._task) != self._source:
                reason = (
                    "Its weights, or its adapter's, have changed during the run, which needs its vision tower again."
                )
                name = self._task.config.model.pretrained_model_name_or_path
                raise UserError(f"{reason} Put them back, and resume.").at(name)
            self._tower = load_tower(self._task.config.model_spec, self._task.architecture, self._dtype, self._device)
            speed_up_tower(self._tower)
        return self._tower

    def release_tower(self) -> None:
        if self._tower is not None:
            # Its modules refer to each other, and the collector would take as long as an image does.
            self._tower.to("meta")
            self._tower = None
            clear_device_cache()

    def _find_folder(self) -> Path:
        """Any model with the same tower shares it. A note of the weights' digest spares the next run their loading."""
        task = self._task
        device = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else self._device.type
        versions = __version__, torch.__version__, transformers.__version__, PIL.__version__
        arithmetic = [_effective(task.architecture.to_dict()), self._dtype, device, prefers_onednn(), versions]
        note = folders.cache_folder() / "digests" / _digest(self._source, arithmetic)
        if not (weights := _read_checked(note)):
            weights = _weights_digest(self.tower()).encode()
            with suppress(OSError):
                _write_checked(note, weights)
        return cache_root() / _digest(weights, arithmetic, task.processor.identity())

    def _features_of(self, token: int) -> ImageFeatures:
        ahead = (each[token] for each in tuple(self._read_ahead) if token in each)
        if features := next(ahead, None) or self._read(token):
            return replace(features, states=to_device(features.states, self._device))
        if _is_rehearsing.get() and self._tower is None:
            (levels, width), count = _levels_and_width(self._task), token_count(self._task, token)
            return ImageFeatures(torch.zeros(levels, count, width, dtype=self._dtype, device=self._device))
        features = image_features(self.tower(), pixels_of(self._task, [token]))
        if token in self._kept and not self.write_error:
            self._write(token, features)
        return features

    def _file(self, token: int) -> Path:
        return self.folder / f"{-token:016x}"

    def _read(self, token: int) -> ImageFeatures | None:
        if not (content := _read_checked(self._file(token))):
            return None
        tensors = safetensors.torch.load(content)
        return ImageFeatures(tensors["states"], tuple(tensors["grid"].tolist()) or None)

    def _write(self, token: int, features: ImageFeatures) -> None:
        tensors = {"states": features.states.cpu(), "grid": torch.tensor(features.grid or (), dtype=torch.int64)}
        try:
            _write_checked(self._file(token), safetensors.torch.save(tensors))
        except OSError as error:
            self.write_error = error


@contextmanager
def rehearsing() -> Iterator[None]:
    """For a dry run, whose images the run may never reach. Zeros stand in for those that would load a tower."""
    before = _is_rehearsing.set(True)
    try:
        yield
    finally:
        _is_rehearsing.reset(before)


def cache_root() -> Path:
    return folders.cache_folder() / "features"


def held_bytes() -> int:
    return sum(status.st_size for _, status in _files())


def file_sizes(task: ImageTask, tokens: NDArray[np.int64], dtype: torch.dtype) -> NDArray[np.int64]:
    """Returns the most bytes that each image's file can have."""
    levels, width = _levels_and_width(task)
    counts = np.fromiter((token_count(task, token) for token in tokens), np.int64)
    return _HEADER_BYTES + counts * levels * width * dtype.itemsize


def _source_of_tower(task: ImageTask) -> str:
    """Returns a digest of all that the tower's weights are loaded or drawn from."""
    model = task.config.model
    of_adapter = (digests := tower_digests(model)) and [digests, model.peft_config]
    # Random weights also depend on how many were drawn before them.
    drawn = model.pretrained or [task.config.seed, task.architecture.get_text_config().vocab_size]
    return _digest(model.pretrained_model_name_or_path, base_digests(model), of_adapter, drawn)


def _levels_and_width(task: ImageTask) -> tuple[int, int]:
    deeper = getattr(task.architecture.vision_config, "deepstack_visual_indexes", ())
    return 1 + len(deeper), task.architecture.get_text_config().hidden_size


def _files() -> Iterator[tuple[str, os.stat_result]]:
    """Yields the files of all towers, with any that a kill has left half written. Other runs may remove some."""
    for folder in cache_root().glob(_OWN_NAME):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    yield entry.path, entry.stat()


def _read_checked(file: Path) -> bytes | None:
    with suppress(OSError), file.open("rb", buffering=0) as stream:
        checksum, content = stream.read(_DIGEST_LENGTH), stream.read()
        return content if checksum == _checksum(file, content) else None
    return None


def _write_checked(file: Path, content: bytes) -> None:
    """It is not flushed to the disk, since the checksum tells what a power cut has lost."""
    staging = file.with_name(f".{file.name}.{uuid.uuid4().hex[:8]}.partial")
    file.parent.mkdir(0o700, exist_ok=True)
    try:
        staging.touch(0o600)
        staging.write_bytes(_checksum(file, content) + content)
        staging.replace(file)
    finally:
        staging.unlink(missing_ok=True)


def _checksum(file: Path, content: bytes) -> bytes:
    """Covers the file's name too, so that another image's or another tower's does not pass for it."""
    seed = xxhash.xxh3_64_intdigest(f"{file.parent.name}/{file.name}".encode())
    return xxhash.xxh3_128_hexdigest(content, seed).encode()


def _digest(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def _weights_digest(model: Any) -> str:
    parts = vision_parts(model)
    tensors = {
        name: xxhash.xxh3_128_hexdigest(each.cpu().flatten().view(torch.uint8).numpy())
        for name, each in parts.state_dict().items()
    }
    return _digest(tensors, [each.scaling for each in parts.modules() if hasattr(each, "lora_A")])


def _effective(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _effective(value) for key, value in settings.items() if not _WITHOUT_EFFECT.fullmatch(str(key))}
