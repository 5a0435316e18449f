"""Where a run starts: afresh, at its own newest checkpoint, or at the one that `load_path` names.

A checkpoint stores the settings that it was made with, and a run that starts from it compares them with its own.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from llmfoundry.checkpoints import upgrade
from llmfoundry.checkpoints.run_folder import REPORT, final_step, is_finished
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.checkpoints.store import (
    CHECKPOINTS,
    VALIDATION_DIGEST,
    VALIDATION_EXAMPLES,
    VALIDATION_LABEL,
    Checkpoint,
    Checkpoints,
    find_checkpoint,
)
from llmfoundry.config import Config
from llmfoundry.config.resume import OnResume, defaults_of_newer_keys, effect_of_changing, flatten, is_under
from llmfoundry.config.user_code import code_in
from llmfoundry.data.indexed.loader import ExampleSet
from llmfoundry.models.identity import ARCHITECTURE, TOWER, WEIGHTS
from llmfoundry.models.towers import is_in_a_tower
from llmfoundry.scoring.classifier import classifier_named
from llmfoundry.storage.location import Location, locate
from llmfoundry.utils.exceptions import CheckpointError, ConfigError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.secrets import redact_settings, with_variables

_REFERENCE, _TOKENS, _IMAGES, _CHUNK, _CODE = "reference", "tokens", "images", "chunk ", "code of "
_DIGESTS = {
    WEIGHTS: "the base model's weights (its folder, or its revision on the hub)",
    ARCHITECTURE: "the settings in the base model's config.json",
    TOWER: "the weights of the frozen vision tower (the adapter in model.pretrained_lora_id_or_path)",
    _REFERENCE: "the weights or settings of the teacher or the reference (the named model, or the run's own start)",
    _TOKENS: "the training data's tokens (its rows, the tokenizer, the chat template or the dataset's settings)",
    _IMAGES: "the training data's images (a file's content, which of them the rows name, or the processor's settings)",
}
_OF_THE_BASE = WEIGHTS, ARCHITECTURE, TOWER
# With other values of these, an adapter's weights are scaled in another way.
_ADAPTER_SCALE = tuple(f"model.peft_config.{name}" for name in ("lora_alpha", "alpha_pattern", "use_rslora"))
_SEAL = re.compile(r"(?P<shown>.*\$\{oc\.env:.*) #(?P<hash>[0-9a-f]{10})", re.DOTALL)


@dataclass
class Start:
    checkpoint: Checkpoint | None = None
    is_own: bool = False
    """Whether the checkpoint is in this run's folder. The run's metrics and ledger then continue from it."""

    takes_weights_only: bool = False

    @classmethod
    def find(cls, config: Config, checkpoints: Checkpoints, warnings: list[str]) -> Self:
        if config.autoresume and (newest := checkpoints.newest(warnings)):
            return cls(_as_compared(newest, config), is_own=True)
        if not config.load_path:
            return cls()
        checkpoint = _checkpoint_at(config.load_path, config)
        if config.load_weights_only:
            checkpoint = _checkpoint_of_final(locate(config.load_path), checkpoint)
        checkpoint = _as_compared(checkpoint, config)
        step = checkpoint.state.clock.steps
        is_own = not config.load_weights_only and checkpoint.folder.resolve() == checkpoints.path(step).resolve()
        if is_own and step < checkpoints.steps()[-1] and not config.save_overwrite:
            reason = (
                f"going back to step {step} deletes this run's later checkpoints. Set save_overwrite: true for that."
            )
            raise ConfigError("load_path", reason)
        return cls(checkpoint, is_own, config.load_weights_only)

    @property
    def continued(self) -> Checkpoint | None:
        return None if self.takes_weights_only else self.checkpoint

    @property
    def state(self) -> TrainState:
        if not self.continued:
            return TrainState()
        # The best checkpoint of another run is not in this run's folder, so its loss is forgotten.
        state = self.continued.state
        return state if self.is_own else replace(state, best_eval_loss=None, evaluations_since_best=0)

    def going_back_if_damaged(self, config: Config, checkpoints: Checkpoints) -> AbstractContextManager[None]:
        """Returns a block that ends quietly if `autoresume` chose a damaged checkpoint, which `find` then skips."""
        if not (config.autoresume and self.is_own):
            return nullcontext()
        return checkpoints.passing_over_damage(self.state.clock.steps)

    def stored_budget(self, device: str) -> int | None:
        """Returns the checkpoint's token budget for a micro-batch, if it was written on the same kind of device.

        A resumed run keeps that budget because dropout masks depend on how the micro-batches are cut.
        """
        if not self.continued or self.continued.settings.get("device", device) != device:
            return None
        return self.continued.state.microbatch_tokens

    def check_resume(self, config: Config, now: Mapping[str, Any], restarting_keys: Sequence[str]) -> list[str]:
        """Raises if a run with the settings `now` cannot continue from the checkpoint, and returns warnings."""
        assert self.checkpoint
        warnings = []
        if not self.is_own and (moved := _from_the_top(self.checkpoint, now, restarting_keys)):
            self.checkpoint = moved
            warnings.append("The pairs or their batches differ from the checkpoint's, so they are read from the top.")
        warnings += check_settings(self.checkpoint, config, now)
        if not self.is_own and self.state.is_over(config):
            reason = f"the run at {user_key('load_path')} has reached it already, at step {self.state.clock.steps}."
            raise ConfigError(
                "max_duration", f"{reason} Raise it, or count anew with {user_key('load_weights_only: true')}."
            )
        return warnings

    def revise_best(self, config: Config, now: Mapping[str, Any], checkpoints: Checkpoints) -> list[str]:
        """Corrects the loss that a resumed run has to beat, and returns a warning if that has changed."""
        if not (self.checkpoint and self.is_own and (known := self.state.best_eval_loss) is not None):
            return []
        then, name = self.checkpoint.settings, config.judged_by
        is_greater_better = config.is_greater_better(name)
        as_then = config.with_changes({key: then.get(key) for key in ("best_metric", "greater_is_better")})
        has_other_judge = (as_then.judged_by, as_then.is_greater_better(name)) != (name, is_greater_better)
        # A scorer that was mended after it cut an evaluation short is taken to measure what it did before.
        if not self.state.unevaluated:
            judges = (now.get(_CODE + each.key) for each in config.metrics if each.is_users and each.name == name)
            has_other_judge |= any(digest not in then.values() for digest in judges)
        if has_other_judge or then.get(VALIDATION_DIGEST) != now.get(VALIDATION_DIGEST):
            first = self.state.clock.steps + 1
            state = replace(self.state, best_eval_loss=None, evaluations_since_best=0, first_comparable_step=first)
            self.checkpoint = replace(self.checkpoint, state=state)
            return [
                f"{'best_metric' if has_other_judge else 'The validation set'} differs from the checkpoint's, so its "
                f"figures are not compared with earlier ones. The best checkpoint is chosen anew from step {first}."
            ]
        if not config.keep_best:
            return []
        lowest = best.state.eval_loss if (best := checkpoints.best()) else None
        if lowest is not None and lowest <= known:
            return []
        self.checkpoint = replace(self.checkpoint, state=replace(self.state, best_eval_loss=lowest))
        extreme, known = ("highest", -known) if is_greater_better else ("lowest", known)
        return [
            f"The weights with the {extreme} validation {name} so far, {known:.4f}, are in no checkpoint. "
            "keep_best chooses among the checkpoints that are left and the later steps."
        ]


def settings_of(config: Config, precision: str, device: str, digests: Mapping[str, str]) -> dict[str, Any]:
    """Returns what a checkpoint stores of its run: the flat config, and the digests of its models and data."""
    settings = {**config.model_dump(mode="json", exclude={"metadata"}), "precision": precision, "device": device}
    of_code = {}
    for key, code in code_in(config).items():
        # The checks of its key report code that cannot be loaded. A built-in name is none.
        with suppress(ConfigError):
            of_code[_CODE + key] = code.digest()
    of_code |= {_CODE + code.key: classifier_named(code).digest for code in config.classifiers}
    return {**dict(flatten(settings)), **digests, **of_code}


def describe_validation_set(sets_by_label: Mapping[str, ExampleSet]) -> dict[str, Any]:
    """Returns the label, size and digest of the first validation set, which a checkpoint stores among its settings."""
    for label, examples in sets_by_label.items():
        return {VALIDATION_LABEL: label, VALIDATION_EXAMPLES: len(examples), VALIDATION_DIGEST: examples.digest()}
    return {}


def sealed(settings: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Returns the run's flat settings, whose secrets are hidden already, as a checkpoint stores them.

    A value from the environment is stored as its reference and a short hash, so a resume still notices a change.
    """
    shown = config.origin.redacted(settings)
    return {
        key: f"{shown[key]} #{_hash(value)}" if shown[key] != value and "${oc.env:" in str(shown[key]) else value
        for key, value in settings.items()
    }


def check_settings(checkpoint: Checkpoint, config: Config, now: Mapping[str, Any]) -> list[str]:
    """Raises for changes that would break the run, and returns warnings for those that only alter its loss curve.

    `now` holds the settings of the run that is about to resume, and `config` is that run's config.
    """
    then = checkpoint.settings | dict(defaults_of_newer_keys(config, checkpoint.settings))
    changed = [key for key in {**then, **now} if then.get(key) != now.get(key)]
    if f"{_CODE}objective.name" in then.keys() & now.keys():
        # The user's class may have moved. It is compared by its code.
        changed = [key for key in changed if key != "objective.name"]
    if config.objective.rewards and _REFERENCE not in then.keys() & now.keys():
        # `beta` was 0 or is 0 now. The reference is the run's own start, which a resume takes anew.
        changed = [key for key in changed if key != _REFERENCE]
    if TOWER not in then:
        changed = [key for key in changed if key != TOWER]
    shown = sealed(now, config)

    def describe(effect: OnResume, under: str | None = None) -> list[str]:
        return [
            f"{user_key(key)} was {then.get(key)!r} and is now {shown.get(key)!r}"
            for key in changed
            # hf_kwargs may hold an access token.
            if effect_of_changing(type(config), key) is effect
            and (not under or is_under(key, under))
            and ".hf_kwargs." not in key
        ]

    refused = describe(OnResume.FIXED)
    refused += [f"{_DIGESTS[key]} have changed" for key in (*_OF_THE_BASE, _REFERENCE) if key in changed]
    if _TOKENS in changed:
        what = _DIGESTS[_IMAGES if _IMAGES in changed else _TOKENS]
        refused.append(f"{what} have changed in {config.train_loader.dataset.source}")
        refused += describe(OnResume.DIGESTED, under="train_loader.dataset")
    for key in (key for key in changed if key.startswith(_CHUNK)):
        refused.append(f"{key} {'is new' if key not in then else 'is gone' if key not in now else 'has changed'}")
    if refused:
        advice = f"Undo that, or start a new run in another {user_key('save_folder')}."
        if not any(key in _OF_THE_BASE or _decides_the_tensors(key) for key in changed):
            start = f"{user_key('load_path')}: {checkpoint.folder} and {user_key('load_weights_only: true')}"
            advice += f" It starts from these weights with {start}."
        if _TOKENS in changed and any(each.on_bad_rows == "skip" for each in config.datasets.values()):
            advice += f" If rows that the run skipped can now be read, remove them to resume. Its {REPORT} names them."
        raise CheckpointError(f"Cannot resume exactly: {'; '.join(refused)}. {advice}").at(str(checkpoint.folder))
    warnings = [f"{change}, so the curve differs from here on." for change in describe(OnResume.BENDS_CURVE)]
    for key in (key for key in changed if key.startswith(_CODE)):
        if (key in then and key in now) or key.startswith(f"{_CODE}objective"):
            setting = key.removeprefix(_CODE)
            named = f", {code.name}," if (code := code_in(config).get(setting)) else ""
            kind = "model" if code and code.model else "code"
            warnings.append(f"The {kind} of {user_key(setting)}{named} has changed since the checkpoint.")
    return warnings


def check_shapes(checkpoint: Checkpoint, trained_shapes: Mapping[str, tuple[int, ...]]) -> None:
    if misfits := sorted(checkpoint.weight_shapes().items() ^ trained_shapes.items()):
        reason = f"It trains other weights than this run, such as {misfits[0][0]}. Use the same model and peft_config."
        if any(is_in_a_tower(name) for name, _ in misfits):
            reason += f" For another {user_key('model.train_vision')}, export that run and train the result."
        raise CheckpointError(reason).at(str(checkpoint.folder))


def check_same_model(checkpoint: Checkpoint, now: Mapping[str, Any], is_partial: bool) -> None:
    """Raises unless the checkpoint's weights fit the model of a new run that has the settings `now`.

    `is_partial` says that some of the model is frozen, and so is not in the checkpoint.
    """
    then = checkpoint.settings
    # A tower that was set aside does not count among a model's weights, but the run has learned to read its features.
    is_partial |= _IMAGES in then and not then.get("model.train_vision")
    is_drawn = is_partial and then.get("model.pretrained") is False
    for key in {**then, **now}:
        is_forgotten = is_under(key, "model.config_overrides") and key not in now
        must_stay = is_under(key, "translator.shape") or key.startswith(_ADAPTER_SCALE) or (is_drawn and key == "seed")
        if is_forgotten or (must_stay and then.get(key) != now.get(key)):
            reason = f"Its {user_key(key)} is {then.get(key)}, not {now.get(key, 'unset')}. Set the same here."
            raise CheckpointError(reason).at(str(checkpoint.folder))
    for key in _OF_THE_BASE if is_partial else ():
        if key in then and then[key] != now.get(key):
            reason = f"It holds only what was trained, and {_DIGESTS[key]} have changed. Put those back."
            raise CheckpointError(reason).at(str(checkpoint.folder))


def differences(config: Config, of_ranks: Sequence[Mapping[str, Any]]) -> str:
    """Lists the settings that affect the result and differ between ranks. Paths may differ from node to node."""

    def decides_the_result(key: str) -> bool:
        is_digest = key in _DIGESTS or key.startswith(_CHUNK)
        return is_digest or effect_of_changing(type(config), key) in (OnResume.FIXED, OnResume.BENDS_CURVE)

    keys = sorted(filter(decides_the_result, {key for settings in of_ranks for key in settings}))
    differing = (key for key in keys if any(each.get(key) != of_ranks[0].get(key) for each in of_ranks))
    return ", ".join(_DIGESTS.get(key, user_key(key)) for key in differing)


def _as_compared(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    return upgrade.of_checkpoint(replace(checkpoint, settings=_unsealed(checkpoint.settings, config)), config)


def _checkpoint_of_final(folder: Location, newest: Checkpoint) -> Checkpoint:
    """The weights of a finished run are those of its final/, which under `keep_best` need not be the newest."""
    if not (newest.settings.get("keep_best") and is_finished(folder)):
        return newest
    checkpoints = Checkpoints(folder / CHECKPOINTS)
    if not (step := final_step(folder)):
        return checkpoints.best() or newest
    if step not in checkpoints.steps():
        reason = f"its final/ holds step {step}, whose checkpoint is gone. Name final/ as the model or the adapter."
        raise ConfigError("load_path", reason)
    return Checkpoint.open_and_check(checkpoints.path(step))


def _checkpoint_at(path: str, config: Config) -> Checkpoint:
    if checkpoint := find_checkpoint(locate(path)):
        return checkpoint
    if not config.origin.takes_our_keys:
        raise ConfigError("load_path", f"{path} is no run folder, checkpoint or folder of weights.")
    if path.endswith((".pt", ".distcp", ".symlink")):
        raise ConfigError(
            "load_path",
            "Composer's checkpoints are pickles, and are not read. Convert it to a Hugging "
            "Face model, and name that in model.pretrained_model_name_or_path.",
        )
    raise ConfigError(
        "load_path",
        f"{path} is neither a checkpoint nor a run folder that has one. A model goes in "
        "model.pretrained_model_name_or_path, and an adapter in model.pretrained_lora_id_or_path.",
    )


def _unsealed(stored: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Returns a checkpoint's settings, with each sealed value that `config` or the environment still has."""
    seals = {key: seal for key, value in stored.items() if isinstance(value, str) and (seal := _SEAL.fullmatch(value))}
    values = [value for _, value in flatten(redact_settings(config.model_dump(mode="json")))]
    by_hash = {_hash(value): value for value in (*values, *(with_variables(each["shown"]) for each in seals.values()))}
    return {**stored, **{key: by_hash.get(seal["hash"], seal[0]) for key, seal in seals.items()}}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


def _from_the_top(checkpoint: Checkpoint, now: Mapping[str, Any], keys: Sequence[str]) -> Checkpoint | None:
    """Returns the checkpoint with its data position reset if a setting under `keys` gives other batches, or None."""

    def decides_the_batches(key: str) -> bool:
        is_listed = any(is_under(key, each) for each in keys)
        return is_listed and (key == _TOKENS or effect_of_changing(Config, key) is OnResume.FIXED)

    batches = {key: now.get(key) for key in {**checkpoint.settings, **now} if decides_the_batches(key)}
    if batches.items() <= checkpoint.settings.items():
        return None
    state = replace(checkpoint.state, loaders=[{"steps": checkpoint.state.clock.steps}])
    return replace(checkpoint, state=state, settings=checkpoint.settings | batches)


def _decides_the_tensors(key: str) -> bool:
    roots = "model.peft_config", "model.config_overrides", "optimizer.disable_grad", "task.name", "translator.shape"
    return key == "model.train_vision" or any(is_under(key, root) for root in roots)
