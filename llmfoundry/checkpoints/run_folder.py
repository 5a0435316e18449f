"""The run folder: locks it, checks that a new run may replace what it holds, and prepares it for training."""

import json
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from llmfoundry.checkpoints.records import LEDGER, METRICS, PREDICTIONS, SAMPLES, rewind_records
from llmfoundry.checkpoints.reference_scores import REFERENCE_SCORES
from llmfoundry.checkpoints.store import CHECKPOINTS, DAMAGED_CHECKPOINTS, Checkpoint, Checkpoints
from llmfoundry.checkpoints.stored_config import CONFIG, check_run_folder_version, stored_config, was_written_by_a_run
from llmfoundry.config import Config
from llmfoundry.distributed.world import World
from llmfoundry.models.hub import weights_identity
from llmfoundry.tasks.task import RUN_INFO, Task
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import RunFolderError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.reports import Report

FINAL, REPORT = "final", f"{RUN_INFO}/validation.json"
_PREVIOUS_FINAL = "previous-final"
_REMOVED_AT_A_FRESH_START = (CHECKPOINTS, DAMAGED_CHECKPOINTS, METRICS, PREDICTIONS, SAMPLES, LEDGER, RUN_INFO)
_ENTRIES = (*_REMOVED_AT_A_FRESH_START, FINAL, _PREVIOUS_FINAL, CONFIG)


class RunFolder:
    def __init__(self, config: Config, world: World) -> None:
        """`config.save_folder` must already be resolved."""
        assert config.save_folder
        self.path = Path(config.save_folder).expanduser()
        self.final, self.config_file = self.path / FINAL, self.path / CONFIG
        self.previous_final, self.info = self.path / _PREVIOUS_FINAL, self.path / RUN_INFO
        self.reference_scores = self.path / REFERENCE_SCORES
        self.checkpoints = Checkpoints(
            self.path / CHECKPOINTS, config.save_num_checkpoints_to_keep, config.keep_best, world
        )
        self._config, self._world = config, world
        check_run_folder_version(self.path)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Locks the folder against other runs, and checks that all ranks see it. The lock ends with the process."""
        with ExitStack() as stack:
            with self._world.together():
                if self._world.is_main:
                    self._lock(stack)
            self._check_shared()
            yield

    def check_replaceable(self) -> None:
        """Raises if starting afresh would destroy something."""
        config = self._config
        present = [name for name in _ENTRIES if (self.path / name).exists()]
        if CONFIG in present and not was_written_by_a_run(self.path):
            raise self._error(f"It has a {CONFIG} that no run wrote. Choose another {user_key('save_folder')}.")
        died_before_saving = config.autoresume and FINAL not in present and CONFIG in present
        if present and not (config.save_overwrite or died_before_saving):
            resume = "" if config.autoresume else "autoresume: true to continue it, "
            raise self._error(
                f"It already holds a run. Set {resume}save_overwrite: true to replace it, "
                f"or another {user_key('save_folder')}."
            )
        for path in config.input_paths if present else ():
            place, own = Path(path).resolve(), self.path.resolve()
            if (path == config.start_path and place == own) or any(
                place.is_relative_to(own / name) for name in present
            ):
                raise self._error(
                    f"Replacing its run would delete {path}, which this run reads. "
                    f"Choose another {user_key('save_folder')}."
                )

    def begin(self, checkpoint: Checkpoint | None, task: Task, digests: Mapping[str, str], report: Report) -> None:
        """Prepares the folder for training. It is called once the weights have loaded, and nothing changes before."""
        with self._world.together():
            try:
                if self._world.is_main:
                    self._clear_past(checkpoint)
                    files.write_whole(self.config_file, stored_config(task.config)[0].encode())
                    self.info.mkdir(exist_ok=True)
                    digests = {"weights": weights_identity(task.config.model), **digests}
                    # The config's relative paths are resolved against this directory.
                    stored = {**report, "working_directory": str(Path.cwd()), "digests": digests}
                    files.write_whole(self.path / REPORT, json.dumps(stored, indent=2).encode())
                    task.store_info(self.info)
            except OSError as error:
                raise self._error(f"Cannot write in it: {error.strerror}.") from None

    def _clear_past(self, checkpoint: Checkpoint | None) -> None:
        """Removes what was written after `checkpoint`. Without one, only the earlier run's model is kept."""
        files.remove_leftovers(self.path)
        is_over = checkpoint is not None and checkpoint.state.is_over(self._config)
        if checkpoint:
            self.checkpoints.remove_after(checkpoint.state.clock.steps)
            rewind_records(self.path, checkpoint.state.clock.steps, self._config.test_label if is_over else None)
        else:
            for name in _REMOVED_AT_A_FRESH_START:
                files.remove(self.path / name)
        # `final/` says that the run has finished. The earlier model waits under another name until a new one is whole.
        if self.final.exists() and not is_over:
            files.remove(self.previous_final)
            self.final.rename(self.previous_final)

    def _lock(self, stack: ExitStack) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout:
            raise self._error(
                f"Another run is using it. Wait for that one, or choose another {user_key('save_folder')}."
            ) from None
        except OSError as error:
            raise self._error(f"Cannot use it as {user_key('save_folder')}: {error.strerror}.") from None

    def _check_shared(self) -> None:
        world = self._world
        if world.size == 1:
            return
        marker = self.path / world.from_main(f".visible-{uuid.uuid4().hex}")
        if world.is_main:
            marker.touch()
        world.barrier()
        blind = sorted(set(filter(None, world.gather(None if marker.exists() else socket.gethostname()))))
        if world.is_main:
            marker.unlink()
        if blind:
            raise self._error(
                f"Ranks on {', '.join(blind)} cannot see it. {user_key('save_folder')} must be on shared storage."
            )

    def _error(self, message: str) -> Exception:
        return RunFolderError(message).at(str(self.path))
