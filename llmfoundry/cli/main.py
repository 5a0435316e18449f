"""The `llmfoundry` command."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

import llmfoundry
from llmfoundry.utils.exceptions import BaseContextualError
from llmfoundry.utils.exits import report

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"llmfoundry {llmfoundry.__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=print_version, is_eager=True, help="Show the version.")]


@app.callback()
def main(version: Version = False) -> None:
    """Finetune language models from one YAML file."""


@app.command()
def train(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="The run's YAML file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's.")
    ] = None,
) -> None:
    """Check a run, then train it."""
    from llmfoundry.config import load_config

    with _exiting_on_failure():
        checked = load_config(config, overrides or ())

        from llmfoundry.training.job import run_job

        run_job(checked)


def train_script() -> None:
    """`llmfoundry train`, for a script that a launcher starts."""
    app(["train", *sys.argv[1:]], prog_name="llmfoundry")


@contextmanager
def _exiting_on_failure() -> Iterator[None]:
    try:
        yield
    except BaseContextualError as error:
        status = report(error)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            # An orderly exit would wait for collectives that other ranks have left.
            os._exit(status)
        raise typer.Exit(status) from None
