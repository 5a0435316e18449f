"""The run folder: locks it, checks that a new run may replace what it holds, and prepares it for training.

A run whose folder is in an object store works in a folder on each node's own disk, and has an `Uploader`.
"""

import json
import re
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from llmfoundry.checkpoints.format import STATE, own_files
from llmfoundry.checkpoints.records import LEDGER, LEDGER_FILE, METRICS, PREDICTIONS, ROLLOUTS, SAMPLES, rewind_records
from llmfoundry.checkpoints.reference_scores import REFERENCE_SCORES
from llmfoundry.checkpoints.store import CHECKPOINTS, DAMAGED_CHECKPOINTS, Checkpoint, Checkpoints
from llmfoundry.checkpoints.stored_config import (
    CONFIG,
    check_run_folder_version,
    note_own_run,
    stored_text,
    was_written_by_a_run,
)
from llmfoundry.checkpoints.upload import ModelUploads, Uploader, has_model, move_model, remove_model
from llmfoundry.config import Config
from llmfoundry.config.user_code import code_in
from llmfoundry.data.translation.vocabulary import VOCABULARY_FILE
from llmfoundry.distributed.world import World
from llmfoundry.models.identity import files_digest
from llmfoundry.models.save import model_files
from llmfoundry.storage.folders import discard, is_listed, private_staging, remove_leftovers, write_whole
from llmfoundry.storage.location import Location, Url, is_url, locate, reason_of
from llmfoundry.storage.locks import LockedError, locked
from llmfoundry.tasks.task import RUN_INFO, Task
from llmfoundry.utils.exceptions import RunFolderError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.reports import Report
from llmfoundry.utils.secrets import redact
from llmfoundry.utils.terminal import log

FINAL, REPORT = "final", f"{RUN_INFO}/validation.json"
_PREVIOUS_FINAL, _HANGS, _KEPT_START = "previous-final", "hangs", "starting-checkpoint"
_FINAL_RECORD = f"{RUN_INFO}/final.json"
# A model's settings and its chat template are the user's to edit, so they get no checksum.
_CHECKED_FILE = re.compile(rf".*\.safetensors|{VOCABULARY_FILE}")
# The files that a fresh start removes, apart from the checkpoints.
RECORD = re.compile(
    "|".join(map(re.escape, (METRICS, PREDICTIONS, SAMPLES, ROLLOUTS)))
    + rf"|{LEDGER}/{LEDGER_FILE}|{RUN_INFO}/((validation|final|start|mlflow|tensorboard|wandb)\.json|{VOCABULARY_FILE})"
)
# By default, NFS remembers for up to 60 seconds that a file does not exist.
_SECONDS_TO_APPEAR = 70
_POLL_SECONDS = 0.5


class RunFolder:
    def __init__(self, config: Config, world: World) -> None:
        """`config.save_folder` must already be resolved."""
        assert config.save_folder
        self.location = locate(config.save_folder)
        self.path = self.location.local_folder if isinstance(self.location, Url) else self.location
        """The folder on this node in which the run writes. On a disk, that is `location` itself."""

        self.final, self.config_file = self.path / FINAL, self.location / CONFIG
        self.info, self.reference_scores = self.path / RUN_INFO, self.path / REFERENCE_SCORES
        self._config, self._world = config, world
        self._uploader = None
        if isinstance(self.location, Url):
            self._uploader = Uploader(self.location, config, world.for_saving(), self._records_to_upload)
        keep, folder = config.save_num_checkpoints_to_keep, self.location / CHECKPOINTS
        self.checkpoints = Checkpoints(folder, keep, config.keep_best, world.for_saving(), self._uploader)
        self.model_uploads = ModelUploads()
        check_run_folder_version(self.location)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Locks the folder against other runs, and checks that all ranks see it. The lock ends with the process."""
        with ExitStack() as stack:
            with self._world.together(), self._explaining_failure():
                if self._world.is_main:
                    self._lock(stack)
            if isinstance(self.location, Url):
                self._open_store(self.location)
            else:
                self._check_shared()
            yield

    def check_replaceable(self) -> None:
        """Raises if starting afresh would destroy something."""
        config, present = self._config, self._entries_of_a_run()
        if present and not (CONFIG in present and was_written_by_a_run(self.location)):
            raise self._error(f"It has a {present[0]} that no run wrote. Choose another {user_key('save_folder')}.")
        died_before_saving = config.autoresume and not self._is_finished()
        if present and not (config.save_overwrite or died_before_saving):
            resume = "" if config.autoresume else "autoresume: true to continue it, "
            raise self._error(
                f"It already holds a run. Set {resume}save_overwrite: true to replace it, "
                f"or another {user_key('save_folder')}."
            )
        for path in config.input_paths if present else ():
            place = _resolved(path)
            if (path == config.start_path and place == _resolved(self.location)) or any(
                place.startswith(_resolved(self.location / name)) for name in present
            ):
                raise self._error(
                    f"Replacing its run would delete {path}, which this run reads. "
                    f"Choose another {user_key('save_folder')}."
                )

    def begin(self, checkpoint: Checkpoint | None, task: Task, digests: Mapping[str, str], report: Report) -> None:
        """Prepares the folder for training. It is called once the weights have loaded, and nothing changes before."""
        world, uploader = self._world, self._uploader
        if uploader:
            with world.together():
                uploader.clear_disk(keep=self.reference_scores)
        with world.together():
            try:
                if world.is_main:
                    self._clear_past(checkpoint)
                    self._store_start(task, digests, report)
            except OSError as error:
                raise self._error(f"Cannot write in it: {error.strerror}.") from None
        if uploader:
            with world.together(), self._explaining_failure():
                if world.is_main:
                    uploader.upload_start()
            with world.together(), self._explaining_failure():
                uploader.download_own_ledger()

    @contextmanager
    def writing_final(self, step: int) -> Iterator[None]:
        """Records the step whose weights the block writes to `final/`, and afterwards the checksums of the model."""
        self._record_final(step, ())
        yield
        self._record_final(step, (self.final, self.info))

    def before_final(self) -> str:
        """Raises if the run has lost its folder on a disk. Returns what to advise if `final/` cannot be written."""
        self.checkpoints.check_lock()
        return self.checkpoints.how_to_continue()

    def wait_for_uploads(self) -> None:
        """Waits until what the run has saved is in its object stores, if it has any. All ranks call this together."""
        self.checkpoints.finish_uploads()
        with self._world.together():
            if failure := self.model_uploads.upload(self._config.dist_timeout):
                for target, folder in self.model_uploads.waiting.items():
                    log.warning(f"Cannot upload {target}: {failure}. It is kept in {folder}.")

    def finish(self) -> None:
        """Uploads what is left, and then removes the earlier model, now that `final/` is whole."""
        self.checkpoints.finish_uploads()
        with self._world.together():
            self._upload_results()
        self.checkpoints.retry_pruning()
        try:
            if self._world.is_main:
                self._remove_previous_final()
        except OSError as error:
            log.warning(f"Cannot remove {self.location / _PREVIOUS_FINAL}: {error.strerror}.")
        self.wait_for_uploads()
        if self._uploader:
            shutil.rmtree(self.path, ignore_errors=True)

    def keep_stacks(self, step: int, stacks: Mapping[int, str]) -> str:
        """Writes each rank's stack during a hang, and returns the folder."""
        folder = self.path / _HANGS / f"step-{step}"
        folder.mkdir(parents=True, exist_ok=True)
        for rank, stack in stacks.items():
            (folder / f"rank{rank}.txt").write_text(stack, errors="backslashreplace")
        if self._uploader:
            with suppress(OSError):
                self._uploader.upload(folder / f"rank{rank}.txt" for rank in stacks)
                return str(self.location / _HANGS / folder.name)
        return str(folder)

    def _record_final(self, step: int, folders: Iterable[Path]) -> None:
        checked = (file for each in folders for file in model_files(each) if _CHECKED_FILE.fullmatch(file.name))
        with self._world.together():
            try:
                if self._world.is_main:
                    checksums = {file.relative_to(self.path).as_posix(): files_digest([file]) for file in checked}
                    record = {"step": step, "checksums": checksums}
                    write_whole(self.path / _FINAL_RECORD, json.dumps(record, indent=2).encode())
            except OSError as error:
                raise self._error(f"Cannot write in it: {error.strerror}. {self.before_final()}") from None

    def _entries_of_a_run(self) -> list[str]:
        """Returns the relative paths of what a fresh start would remove or replace."""
        with self._explaining_failure():
            whole = [name for name in (CONFIG, FINAL, _PREVIOUS_FINAL) if (self.location / name).exists()]
            records = _records_in(self.location)
        return [*whole, *records, *(f"{CHECKPOINTS}/step-{step}" for step in self.checkpoints.steps())]

    def _records_to_upload(self) -> list[Path]:
        return [*(self.path / name for name in _records_in(self.path)), *self.reference_scores.glob("*.bin")]

    def _upload_results(self) -> None:
        try:
            if self._uploader:
                self._uploader.upload_results(self.final)
        except OSError as error:
            raise self._error(f"Cannot upload the results: {reason_of(error)}. They are kept in {self.path}.") from None

    def _is_finished(self) -> bool:
        with self._explaining_failure():
            return is_finished(self.location)

    def _clear_past(self, checkpoint: Checkpoint | None) -> None:
        """Removes what was written after `checkpoint`. Without one, only the earlier run's model is kept."""
        self.path.mkdir(parents=True, exist_ok=True)
        remove_leftovers(self.path, f"{FINAL}|{_PREVIOUS_FINAL}", model_files)
        step = checkpoint.state.clock.steps if checkpoint else 0
        is_over = checkpoint is not None and checkpoint.state.is_over(self._config)
        has_final = self._is_finished()
        if has_final and not is_over:
            self._set_final_aside()
        self.checkpoints.remove_after(step)
        if is_over and not has_final:
            # The run was stopped after its last save, and no other save will follow.
            self.checkpoints.prune()
        if checkpoint:
            if isinstance(self.location, Url):
                self.location.download_folder(self.path, RECORD.fullmatch)
            rewind_records(self.path, step, self._config.test_label if is_over else None)
            return
        Checkpoints(self.location / DAMAGED_CHECKPOINTS).remove_after(0)
        for name in _records_in(self.location):
            (self.location / name).unlink()
        for name in (DAMAGED_CHECKPOINTS, CHECKPOINTS, LEDGER):
            with suppress(OSError):
                (self.path / name).rmdir()

    def _set_final_aside(self) -> None:
        """`final/` says that the run has finished, so the earlier model waits elsewhere until a new one is whole."""
        if isinstance(self.location, Url):
            move_model(self.location / FINAL, self.location / _PREVIOUS_FINAL)
        else:
            self._remove_previous_final()
            self.final.rename(self.path / _PREVIOUS_FINAL)

    def _remove_previous_final(self) -> None:
        """The user's own files in it move to `final/`. In an object store, they have never left it."""
        if isinstance(self.location, Url):
            remove_model(self.location / _PREVIOUS_FINAL)
        else:
            discard(self.path / _PREVIOUS_FINAL, model_files, heir=self.final)

    def _store_start(self, task: Task, digests: Mapping[str, str], report: Report) -> None:
        start = task.config.starting_checkpoint
        is_reference = "reference" in digests and not task.config.objective.frozen_models
        self._keep_start(start if is_reference or task.config.objective.improves_on_its_start else None)
        write_whole(self.path / CONFIG, text := stored_text(task.config).encode())
        if code_in(task.config) or b"trust_remote_code: true" in text:
            note_own_run(self.location, text, str(Path.cwd()))
        self.info.mkdir(exist_ok=True)
        # The config's relative paths are resolved against this directory.
        stored = {**report, "working_directory": str(Path.cwd()), "digests": digests}
        if start:
            stored["starting_checkpoint"] = redact(start)
        write_whole(self.path / REPORT, json.dumps(stored, indent=2).encode())
        task.store_info(self.info)

    def _keep_start(self, checkpoint: str | None) -> None:
        """Links the run's reference, or the base of `eval`, since the run that wrote it may go on and remove it."""
        source, target = locate(checkpoint) if checkpoint else None, self.path / _KEPT_START
        if any(_resolved(path) == _resolved(target) for path in (checkpoint, self._config.load_path) if path):
            return
        remove_leftovers(self.path, _KEPT_START, own_files)
        discard(target, own_files)
        if isinstance(source, Path) and isinstance(self.location, Path):
            # A link cannot lead to another file system, and a copy may be as large as the run's own checkpoints.
            with suppress(OSError), private_staging(target, lambda: None) as staging:
                for file in own_files(source):
                    (staging / file.name).hardlink_to(file)
                staging.rename(target)

    def _lock(self, stack: ExitStack) -> None:
        try:
            check = stack.enter_context(locked(self.location / ".lock"))
        except LockedError:
            raise self._error(
                f"Another run is using it. Wait for that one, or choose another {user_key('save_folder')}."
            ) from None
        # Only the store can say who has its lease, and an outage must not keep a checkpoint from the disk.
        (self._uploader or self.checkpoints).check_lock = partial(self._check_lock, check)

    def _check_lock(self, check: Callable[[], None]) -> None:
        try:
            check()
        except LockedError:
            raise self._error("This run's lease on it has expired, and another run has taken it over.") from None

    def _open_store(self, store: Url) -> None:
        """Tries each rank's credentials. The main rank then fetches and uploads what the checks will need."""
        assert self._uploader
        with self._world.together(), self._explaining_failure():
            if not self._world.is_main:
                store.check_writable()
                return
            (store / REFERENCE_SCORES).download_folder(self.reference_scores)
            if self._config.autoresume and self._uploader.is_from_last_start():
                for checkpoint in self.checkpoints.left_behind():
                    self._uploader.upload_left_behind(checkpoint)

    def _check_shared(self) -> None:
        world = self._world
        if world.size == 1:
            return
        marker = self.path / world.from_main(f".visible-{uuid.uuid4().hex}")
        if world.is_main:
            marker.touch()
        world.barrier()
        with world.together():
            is_visible = _appears(marker, min(_SECONDS_TO_APPEAR, self._config.dist_timeout))
        blind = sorted(set(filter(None, world.gather(None if is_visible else socket.gethostname()))))
        if world.is_main:
            marker.unlink()
        if blind:
            raise self._error(
                f"Ranks on {', '.join(blind)} cannot see it. {user_key('save_folder')} must be on shared storage."
            )

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._error(f"Cannot use it as {user_key('save_folder')}: {error.strerror}.") from None

    def _error(self, message: str) -> Exception:
        return RunFolderError(message).at(str(self.location))


def final_step(folder: Location) -> int | None:
    """Returns the step whose weights a run's `final/` holds, or None if the run has no record of that."""
    return _final_record(folder).get("step")


def check_final(model: Path) -> None:
    """Raises if `model` is a run's `final/` or a folder in it, and does not match the checksums that the run stored."""
    model = model.resolve()
    for folder in (each.parent for each in (model, model.parent) if each.name == FINAL):
        for name, checksum in _final_record(folder).get("checksums", {}).items():
            if _has_changed(file := folder / name, checksum):
                raise RunFolderError(
                    "It is damaged, or was changed after its run wrote it. Train that run again with autoresume: true "
                    f"to write it anew from its checkpoint. To use it as it is, remove the run's {_FINAL_RECORD}."
                ).at(str(file))


def kept_start(folder: Location) -> str | None:
    """Returns a run's own link to the checkpoint that it started from, if it has one."""
    kept = folder / _KEPT_START
    return str(kept.resolve()) if isinstance(kept, Path) and (kept / STATE).exists() else None


def is_finished(folder: Location) -> bool:
    final = folder / FINAL
    return has_model(final) if isinstance(final, Url) else bool(model_files(final))


def _records_in(folder: Location) -> list[str]:
    """Returns the relative paths of a run's records."""
    if isinstance(folder, Url):
        return list(filter(RECORD.fullmatch, folder.sizes()))
    found = (file for part in (".", LEDGER, RUN_INFO) for file in (folder / part).glob("*"))
    return list(filter(RECORD.fullmatch, (file.relative_to(folder).as_posix() for file in found)))


def _has_changed(file: Path, checksum: str) -> bool:
    # A file that is missing or cannot be read is reported by whatever needs it.
    with suppress(OSError):
        return files_digest([file]) != checksum
    return False


def _final_record(folder: Location) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads((folder / _FINAL_RECORD).read_bytes())
    return {}


def _resolved(path: str | Location) -> str:
    """Returns a text that starts with that of each folder which `path` is in."""
    return f"{str(path).rstrip('/') if is_url(path) else locate(path).resolve()}/"


def _appears(file: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_listed(file):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
