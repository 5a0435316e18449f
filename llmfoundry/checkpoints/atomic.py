"""Lets several ranks write one folder, which appears atomically."""

import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from llmfoundry.distributed.world import World
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import CheckpointError, UserError


@dataclass(frozen=True)
class FolderWriter:
    target: Path
    world: World
    advice: str
    """What to tell the user if it cannot be written."""

    @property
    def staging(self) -> Path:
        return files.staging_path(self.target)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block that has no collectives. If a write in it fails on any rank, all ranks raise."""
        with self.world.together(), self.explaining_failure():
            yield

    def explaining_failure(self) -> AbstractContextManager[None]:
        return explaining_write_failure(self.target, self.advice)


@contextmanager
def explaining_write_failure(target: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write it: {error}. {advice}").at(str(target)) from None


@contextmanager
def write_folder(target: Path, world: World, own_entries: files.OwnEntries, advice: str) -> Iterator[FolderWriter]:
    """Of a folder that is at `target` already, only the `own_entries` are deleted."""
    writer = FolderWriter(target, world, advice)
    try:
        with writer.together():
            if world.is_main:
                files.remove_leftovers(target.parent, re.escape(target.name), own_entries)
                files.make_staging(target)
        yield writer
        with writer.together():
            if world.is_main:
                files.publish(writer.staging, target, own_entries)
    except UserError:
        if world.is_main:
            shutil.rmtree(writer.staging, ignore_errors=True)
        raise
