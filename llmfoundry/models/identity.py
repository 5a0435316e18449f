"""The identity of a base model: digests of its weights and of its architecture, which survive a move or a copy.

An adapter keeps a record of its base and of the `config_overrides`, since peft records only a name.
"""

import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
import xxhash
from transformers.utils import hub

from llmfoundry.config.schema.model import ModelConfig
from llmfoundry.models.hub import load_architecture, reporting_unavailable
from llmfoundry.models.lora.stored import ADAPTER_WEIGHTS, shapes_in_adapter
from llmfoundry.models.towers import is_in_a_tower
from llmfoundry.storage import folders
from llmfoundry.storage.locks import LockedError, locked
from llmfoundry.utils.exceptions import ConfigError, UserError
from llmfoundry.utils.key_names import user_key

WEIGHTS, ARCHITECTURE, TOWER = "weights", "architecture", "tower"

_FILES_AT_ONCE = 8
# A smaller file is read in less time than a lock on a network file system takes.
_WORTH_REMEMBERING = 2**24
# Within one tick of a file system's clock, a file can change again and keep its times.
_SETTLED_NANOSECONDS = 2 * 10**9
_WITHOUT_EFFECT = {"_commit_hash", "_name_or_path", "transformers_version", "use_cache"}

BASE_RECORD = "base_model.json"


def base_digests(model: ModelConfig) -> dict[str, str]:
    """Returns the digests of a pinned model. On the hub, its revision stands for its weights."""
    name = model.pretrained_model_name_or_path
    with reporting_unavailable(name):
        written, _ = transformers.PreTrainedConfig.get_config_dict(model.config_path or name, revision=model.revision)
        if model.pretrained and Path(name).is_dir():
            weights = files_digest(weight_files(Path(name), model.use_safetensors))
        else:
            weights = str(model.revision if model.pretrained else "random")
    architecture = json.dumps({key: written[key] for key in written.keys() - _WITHOUT_EFFECT}, sort_keys=True)
    return {WEIGHTS: weights, ARCHITECTURE: xxhash.xxh3_128_hexdigest(architecture.encode())}


def adapts_tower(model: ModelConfig) -> bool:
    """Whether the adapter that is trained further has weights in a tower or a projector."""
    adapter = model.pretrained_lora_id_or_path
    return bool(adapter and any(map(is_in_a_tower, shapes_in_adapter(adapter))))


def tower_digests(model: ModelConfig) -> dict[str, str]:
    """Returns the digest of an adapter whose tower stays frozen. No checkpoint holds that part of it."""
    if model.train_vision is True or not adapts_tower(model):
        return {}
    return {TOWER: files_digest([adapter_file(str(model.pretrained_lora_id_or_path))])}


def adapter_file(name: str) -> Path:
    with reporting_unavailable(name):
        return Path(hub.cached_file(name, ADAPTER_WEIGHTS))


def files_digest(paths: Iterable[Path]) -> str:
    """Returns a digest of every byte of the files. A large file is read once, and again only if it is touched."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return xxhash.xxh3_128_hexdigest(" ".join(pool.map(_remembered_digest, paths)).encode())


def weight_files(folder: Path, use_safetensors: bool) -> list[Path]:
    whole = folder / ("model.safetensors" if use_safetensors else "pytorch_model.bin")
    if whole.exists():
        return [whole]
    index = json.loads(whole.with_name(f"{whole.name}.index.json").read_bytes())
    return [folder / name for name in sorted(set(index["weight_map"].values()))]


def _remembered_digest(file: Path) -> str:
    status = file.stat()
    if status.st_size < _WORTH_REMEMBERING or time.time_ns() - status.st_ctime_ns < _SETTLED_NANOSECONDS:
        return folders.checksum(file)
    # A tool can put back the time of the last change to a file's content, but not `st_ctime`.
    stamp = repr((file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    note = folders.cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(stamp.encode())
    # One rank reads the file while the others wait. Without a cache that can be written, each does.
    with suppress(OSError, LockedError), locked(note.with_suffix(".lock"), waits=True):
        if not note.exists():
            folders.write_whole(note, folders.checksum(file).encode())
        return note.read_text()
    return folders.checksum(file)


def save_base_record(model: ModelConfig, architecture: Any, folder: Path) -> None:
    record = {"config_overrides": model.config_overrides, "base": _described(model, architecture)}
    (folder / BASE_RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def with_overrides_of_adapter(model: ModelConfig) -> ModelConfig:
    """Adds the `config_overrides` under which the adapter that is trained further was made. The run's own ones win."""
    if not (name := model.pretrained_lora_id_or_path):
        return model
    return model.with_changes({"config_overrides": _record(name).get("config_overrides", {}) | model.config_overrides})


def check_same_base(model: ModelConfig, architecture: Any) -> None:
    """Raises if the adapter that is trained further is known to have been made for another model."""
    name = str(model.pretrained_lora_id_or_path)
    then = _record(name).get("base") or _described_by_peft(model)
    now = _described(model, architecture) if then else {}
    if key := next((key for key in now if then.get(key, now[key]) != now[key]), None):
        difference = "other weights" if key == WEIGHTS else f"the {key} {then[key]}, and this one has {now[key]}"
        way_out = " To use it all the same, set model.allow_other_base: true."
        raise other_base(name, f"its base has {difference}", way_out)


def other_base(name: str, evidence: str, advice: str = "") -> ConfigError:
    fix = f"Name its own base in {user_key('model.pretrained_model_name_or_path')}.{advice}"
    return ConfigError("model.pretrained_lora_id_or_path", f"{name} was made for another model: {evidence}. {fix}")


def _record(name: str) -> dict[str, Any]:
    with reporting_unavailable(name):
        file = hub.cached_file(name, BASE_RECORD, _raise_exceptions_for_missing_entries=False)
        return dict(json.loads(Path(file).read_bytes())) if file else {}


def _described(model: ModelConfig, architecture: Any) -> dict[str, Any]:
    """A model on the hub goes by its name without the owner's, which a mirror changes. A folder goes by its weights."""
    text, name = architecture.get_text_config(), Path(model.pretrained_model_name_or_path)
    shape = {key: getattr(text, key, None) for key in ("model_type", "num_hidden_layers", "hidden_size")}
    if not name.is_dir():
        return shape | {"name": name.name.lower()}
    # A run whose base has been deleted meanwhile must still save its adapter.
    with suppress(UserError):
        shape[WEIGHTS] = base_digests(model)[WEIGHTS]
    return shape


def _described_by_peft(model: ModelConfig) -> dict[str, Any]:
    """Describes the base that an adapter without our record names, if that is a folder which is still there."""
    with suppress(UserError), reporting_unavailable(name := str(model.pretrained_lora_id_or_path)):
        folder = json.loads(Path(hub.cached_file(name, "adapter_config.json")).read_bytes())["base_model_name_or_path"]
        if folder and Path(folder).is_dir():
            base = model.with_changes({"pretrained_model_name_or_path": folder})
            return _described(base, load_architecture(base))
    return {}
