"""Lets several ranks write one folder, which appears atomically."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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

    @property
    def staging(self) -> Path:
        return files.staging_path(self.target)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block that has no collectives. If a write in it fails on any rank, all ranks raise."""
        with self.world.together(), self.explaining_failure():
            yield

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            advice = "Earlier checkpoints are kept; once that is fixed, continue with autoresume: true."
            raise CheckpointError(f"Cannot write it: {error}. {advice}").at(str(self.target)) from None


@contextmanager
def write_folder(target: Path, world: World) -> Iterator[FolderWriter]:
    writer = FolderWriter(target, world)
    try:
        with writer.together():
            if world.is_main:
                files.make_staging(target)
        yield writer
        with writer.together():
            if world.is_main:
                files.publish(target)
    except UserError:
        if world.is_main:
            shutil.rmtree(writer.staging, ignore_errors=True)
        raise
