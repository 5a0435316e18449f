"""The `llmfoundry` command. Its subcommands that use a trained run are in `runs.py`."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer

from llmfoundry.checkpoints.stored_config import secret_warnings, stored_text
from llmfoundry.cli import runs
from llmfoundry.cli.process import Version, count_gpus, exiting_on_failure, importing_libraries
from llmfoundry.config import Config, load_config
from llmfoundry.config.front_ends.azureml import AzureJob
from llmfoundry.config.json_schema import json_schema_text
from llmfoundry.config.load import load_flags
from llmfoundry.config.origin import check_planned_gpus
from llmfoundry.config.schema.section import MOST_RANKS
from llmfoundry.starter.init import is_data, write_for_data, write_starter
from llmfoundry.storage.folders import CACHE_PARTS, cache_folder
from llmfoundry.storage.location import locate
from llmfoundry.utils.exceptions import ConfigError, InputFileError, UserError
from llmfoundry.utils.key_names import using_key_names
from llmfoundry.utils.reports import make_report, write_report
from llmfoundry.utils.terminal import show, start_logging

# These parts of the cache may hold the only copy of a run's rows, or of a checkpoint that could not be uploaded.
_ORIGINALS = "rows", "downloads", "stores"
# The user may have named a folder that had a rows/ or a tokens/ already. Our entries are named by hashes.
_OWN_ENTRY = re.compile(r"arrow-copies/.*|[\w-]+/(\.?[0-9a-f]{16,32}\b.*|tmp\w{8})")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="The run's YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's.")
]
JobArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="CONFIG [KEY=VALUE]...", help="The run's YAML file, and settings that replace its own."),
]
PrintConfig = Annotated[bool, typer.Option("--print-config", help="Print the run as YAML, and stop.")]

_TAKES_FLAGS: dict[str, Any] = {
    "context_settings": {"ignore_unknown_options": True},
    "epilog": "In place of CONFIG, the inputs of Azure ML's ft_nlp_common_validation work as flags, each with a value: "
    + ", ".join(f"--{name}" for name in AzureJob.model_fields),
}


@app.callback()
def main(version: Version = False) -> None:
    """Finetune language models from one YAML file."""


@app.command()
def init(
    path: Annotated[
        Path, typer.Argument(metavar="[DATA | FOLDER]", help="Your data file, or a folder for the example.")
    ] = Path(),
    objective: Annotated[
        Literal["sft", "dpo", "kto", "grpo"] | None,
        typer.Option(case_sensitive=False, help="Replies, pairs, rewards, or with DATA also rated replies."),
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="With DATA: the task, in place of a guess.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=NAME", help="With DATA: what a column is, as in label=topic. It may be repeated."),
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="With DATA: the names of numbered classes or tags, in order.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="With DATA: a hub name, or a folder.")] = None,
    encoding: runs.Encoding = None,
) -> None:
    """Write run.yaml for your data file, or an example with its own data."""
    start_logging(is_main=True)
    flags: dict[str, Any] = {"task": task, "column": column, "labels": labels, "model": model, "encoding": encoding}
    with exiting_on_failure():
        if is_data(path):
            with importing_libraries():
                file, text = write_for_data(path, objective=objective, **flags)
            show(text)
        elif given := [name for name, value in flags.items() if value] or ["objective kto"] * (objective == "kto"):
            raise ConfigError(f"--{given[0]}", "it goes with a data file. For the example, edit run.yaml.")
        else:
            file = write_starter(path, objective or "sft")
    config = shlex.quote(str(file))
    show(f"Wrote {config}. Next:\n  llmfoundry preview {config}\n  llmfoundry train {config}")


@app.command(**_TAKES_FLAGS)
def train(arguments: JobArguments = None, print_config: PrintConfig = False) -> None:
    """Check a run, then train it."""
    arguments = arguments or []
    with exiting_on_failure():
        config = _read_job(arguments)
        if print_config:
            _print(config)
        if (ranks := config.origin.launch.ranks_to_start(count_gpus)) > 1:
            from llmfoundry.cli.composer import Topology, torchrun

            raise typer.Exit(torchrun(["-m", "llmfoundry", "train", *arguments], Topology(ranks)))

        with importing_libraries():
            from llmfoundry.training.job import run_job

        run_job(config)


@app.command(**_TAKES_FLAGS)
def validate(
    arguments: JobArguments = None,
    validation_info: Annotated[
        Path | None,
        typer.Option(
            "--validation-info", "--validation_info", metavar="FILE", help="Write the report there, on failure too."
        ),
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=MOST_RANKS, help="Plan for this many; by default one per GPU.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(help="Plan for this many GPUs, which need not be here.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(metavar="GB", help="The memory of each of those GPUs.")] = None,
    scan: Annotated[bool, typer.Option("--scan", help="Read all of the chunks, not a sample.")] = False,
    print_config: PrintConfig = False,
) -> None:
    """Report every problem of a run, and its plan. No weights are opened."""
    with exiting_on_failure():
        failure: UserError | None
        try:
            if gpus and ranks:
                raise ConfigError("--gpus", "each GPU is a rank, so leave out --ranks.")
            check_planned_gpus(gpus, gpu_memory, "--gpus", "--gpu-memory")
            config = _read_job(arguments or ())
        except UserError as error:
            found, failure = make_report(error), error
        else:
            if print_config:
                _print(config)

            with importing_libraries():
                from llmfoundry.preflight import checks

            found, failure = checks.validate(config, gpus or ranks, scan, gpu_memory)
        if validation_info:
            write_report(found, validation_info)
        if failure:
            raise failure
        show("All checks passed.", "green")


@app.command()
def preview(
    config: ConfigFile,
    overrides: Overrides = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Of each training set: 5, or all with --json.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="A line of ids and labels per sequence.")] = False,
) -> None:
    """Show the first rows as they will be trained."""
    with exiting_on_failure():
        checked = load_config(config, overrides or ())

        with importing_libraries():
            from llmfoundry.preflight.preview import Preview, print_json, print_text

        with using_key_names(checked.origin.key_names):
            if as_json:
                print_json(Preview(checked), rows)
            else:
                print_text(Preview(checked), rows or 5)


@app.command()
def chunk(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders, globs or hub data sets.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The chunks go in DIR/NAME.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The source's name.")],
    nchunks: Annotated[int, typer.Option(min=1, max=100_000, help="Any number works on any number of ranks.")] = 32,
    seed: Annotated[int, typer.Option(help="The seed of the shuffle.")] = 42,
    validation: Annotated[int, typer.Option(metavar="ROWS", min=0, help="Set aside in NAME.val.jsonl.")] = 0,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Count them, and go on.")] = False,
    split: Annotated[str, typer.Option(help="The split of a hub data set.")] = "train",
    subset: Annotated[str | None, typer.Option(help="The subset of a hub data set.")] = None,
    encoding: runs.Encoding = None,
) -> None:
    """Shuffle rows into the files that the chunked loader reads."""
    from llmfoundry.data.chunked.writer import ChunkJob, write_chunks

    start_logging(is_main=True)
    with exiting_on_failure():
        job = ChunkJob(inputs, locate(out), name, nchunks, seed, validation, skip_bad_rows, split, subset, encoding)
        write_chunks(job)


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that can be made again.")] = False,
    clear_all: Annotated[bool, typer.Option("--clear-all", help="Remove rows/, downloads/ and stores/ too.")] = False,
) -> None:
    """Show where the cache is and what it holds, or clear it while nothing is training."""
    with exiting_on_failure():
        if clear or clear_all:
            _clear_cache(keeps_originals=not clear_all)
        typer.echo(_describe_cache())


@app.command()
def schema() -> None:
    """Print the JSON Schema of the YAML file, for editors."""
    typer.echo(json_schema_text(), nl=False)


app.add_typer(runs.commands)


def train_script() -> None:
    """`llmfoundry train`, for a script that a launcher starts."""
    app(["train", *sys.argv[1:]], prog_name="llmfoundry")


def _read_job(arguments: Sequence[str]) -> Config:
    """Reads the config from a YAML file or from Azure ML's flags. Either may be followed by overrides."""
    flags, others = _split(arguments)
    if not flags:
        if not others:
            raise ConfigError("", "Give a YAML file, or Azure ML's flags. --help lists them.")
        return load_config(others[0], others[1:])
    if files := [each for each in others if "=" not in each]:
        raise ConfigError(f"--{next(iter(flags))}", f"flags cannot go with {files[0]}. After a file, write key=value.")
    return load_flags(flags, others)


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    flags, others, left = {}, [], list(arguments)
    while left:
        if not (argument := left.pop(0)).startswith("--"):
            others.append(argument)
            continue
        name, equals, value = argument.removeprefix("--").partition("=")
        if not equals and (not left or left[0].startswith("--")):
            raise ConfigError(argument, "it needs a value, as in --apply_lora true.")
        if name in flags:
            raise ConfigError(f"--{name}", "it is given twice.")
        flags[name] = value if equals else left.pop(0)
    return flags, others


def _print(config: Config) -> NoReturn:
    """Prints the config as a run would store it, with its secrets hidden, but without that file's header."""
    idle = [f"No effect: {key}" for key in config.idle_keys]
    for message in (*config.origin.notes, *idle, *secret_warnings(config)):
        show(message, "yellow")
    typer.echo(stored_text(config, is_in_run_folder=False).partition("\n")[2].encode(), nl=False)
    raise typer.Exit


def _describe_cache() -> str:
    folder = cache_folder()
    sizes = {name: _bytes_in(folder / name) for name in CACHE_PARTS}
    lines = [f"{name + '/':15}{sizes[name] / 1e6:12,.2f} MB  {purpose}" for name, purpose in CACHE_PARTS.items()]
    if any(sizes[name] for name in _ORIGINALS):
        lines.append("--clear keeps rows/, downloads/ and stores/, which may be the only copies. --clear-all does not.")
    return "\n".join([str(folder.absolute()), *lines])


def _clear_cache(keeps_originals: bool) -> None:
    folder = cache_folder()
    try:
        for name in CACHE_PARTS.keys() - (_ORIGINALS if keeps_originals else ()):
            for entry in _entries_in(folder / name):
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
    except OSError as error:
        raise InputFileError(f"Cannot clear the cache: {error.strerror}.").at(str(folder)) from None


def _entries_in(part: Path) -> list[Path]:
    return [entry for entry in part.glob("*") if _OWN_ENTRY.fullmatch(f"{part.name}/{entry.name}")]


def _bytes_in(part: Path) -> int:
    found = (file for entry in _entries_in(part) for file in (entry, *entry.rglob("*")))
    return sum(file.stat().st_size for file in found if file.is_file())
