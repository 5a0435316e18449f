"""The `--version` option of both `llmfoundry` and `composer`."""

from typing import Annotated

import typer

from llmfoundry.utils.version import __version__


def print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"llmfoundry {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=print_version, is_eager=True, help="Show the version.")]
