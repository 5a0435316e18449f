"""The commands that use a trained run: eval, generate, predict, translate, export and report."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from llmfoundry.cli.process import exiting_on_failure, importing_libraries
from llmfoundry.storage.location import locate
from llmfoundry.utils.exceptions import ConfigError, InputFileError
from llmfoundry.utils.terminal import log, printable, show, start_logging

if TYPE_CHECKING:
    from llmfoundry.data.images.image import Image
    from llmfoundry.data.rows.examples import Chat
    from llmfoundry.runs.generate import TextGenerator
    from llmfoundry.runs.pretrained import Model
    from llmfoundry.runs.run import Run


commands = typer.Typer()

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's save_folder, or one of its checkpoints.")]
ModelPath = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a folder with a model or an adapter, or a name on the hub.")
]
MaxNewTokens = Annotated[
    int | None, typer.Option(min=1, help="The most tokens in an output; by default it follows the data.")
]
BatchSize = Annotated[int, typer.Option(min=1, help="Rows at a time.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="The file's encoding; by default UTF-8.")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="A workbook's sheet; by default the one that fits.")]
ImageFolder = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="Where the file's images are; by default beside it.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the code of a model, or of another's run.")]


@commands.command("eval")
def evaluate(
    paths: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Runs, checkpoints, exports, adapters or names on the hub.")
    ],
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", resolve_path=True, help="In place of the held-out rows.")
    ] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    image_folder: ImageFolder = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="KEY=NAME", help="The file's name for a key, as in response=answer.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="SCORER", help="Score by this too. The first decides the winner.")
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="A random sample of each data set, always the same.")] = None,
    examples: Annotated[int, typer.Option(min=0, help="How many errors to show.")] = 3,
    max_new_tokens: MaxNewTokens = None,
    as_json: Annotated[bool, typer.Option("--json", help="A line for each data set, with all its rows.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Compare a run with its base, or several models, on rows that they have not trained."""
    with _using_libraries():
        from llmfoundry.checkpoints.records import strict_json
        from llmfoundry.runs.evaluate import tables
        from llmfoundry.runs.evaluate.compare import compare
        from llmfoundry.runs.evaluate.models import Options
        from llmfoundry.runs.user_files import user_file

        columns = _columns_in(column, "response=answer")
        options = Options(rows, max_new_tokens, metric or (), columns, trust_code)
        found = compare(paths, user_file(data, encoding, sheet, image_folder), options)
        if as_json:
            print(*(strict_json(each.as_json()) for each in found), sep="\n")
        else:
            tables.print_blocks(tables.blocks_of(found, examples))


@commands.command()
def generate(
    context: typer.Context,
    path: ModelPath,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Ask about this image. May be repeated.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file", metavar="FILE", resolve_path=True, help="Answer its rows, or the lines of a .txt, in JSON lines."
        ),
    ] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    image_folder: ImageFolder = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", resolve_path=True, help="Offer these tools, a list in JSON.")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    n: Annotated[int, typer.Option("--n", min=1, help="So many samples for each prompt, in JSON lines.")] = 1,
    temperature: Annotated[
        float, typer.Option(min=0, help="0 takes the likeliest token. With --n or --top-p, the default is 1.")
    ] = 0.0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens that have this probability.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**62, help="The seed of the sampling.")] = 0,
    batch_size: BatchSize = 16,
    trust_code: TrustCode = False,
) -> None:
    """Answer a prompt or a file, formatted as in training. With neither, chat."""
    with _using_libraries():
        from llmfoundry.runs.user_files import read_images, user_file

        images, asked = read_images(image), user_file(file, encoding, sheet, image_folder)
    with _using_a_model(path, trust_code) as model:
        from llmfoundry.data.readers.reader import UNDECODED
        from llmfoundry.data.rows.prompt_template import write_prompt
        from llmfoundry.runs.generate import GenerationOptions, TextGenerator, check_writes_text
        from llmfoundry.runs.user_files import asking_about, read_requests, read_tools

        check_writes_text(config := model.config())
        if file and prompt is not None:
            raise ConfigError("--file", "give either that or --prompt.")
        if prompt is not None and not prompt.strip():
            raise ConfigError(
                "--prompt", 'it is empty. For the image alone, give "<image>".' if images else "it is empty."
            )
        if prompt and UNDECODED.search(prompt):
            raise ConfigError("--prompt", "it is not UTF-8 text.")
        if n > 1 and not (file or prompt):
            raise ConfigError("--n", "a chat goes on from one reply. Give --prompt or --file.")
        if config.first_dataset.preprocessing_fn and not (file and file.suffix.lower() != ".txt"):
            log.warning("Training rows went through preprocessing_fn, and these prompts do not. Write them as it did.")
        requests = read_requests(asked, config) if asked else []
        if file and not requests:
            raise ConfigError("--file", f"{file} holds no prompt.")
        requests = [(1, write_prompt(config.first_dataset, prompt))] if prompt else requests
        requests = [(line, asking_about(each, images)) for line, each in requests]
        given = None if getattr(context.get_parameter_source("temperature"), "name", None) == "DEFAULT" else temperature
        options = GenerationOptions(max_new_tokens, None, given, seed, top_p, n, read_tools(tools))
        generator = TextGenerator(model, options, [each for _, each in requests] or [asking_about("-", images)])
        if file or n > 1:
            for (line, _), samples in zip(requests, generator.generate_all(requests, batch_size, file), strict=True):
                for number, reply in enumerate(samples, start=1):
                    place = ({"line": line} if file else {}) | ({"sample": number} if n > 1 else {})
                    _put_json({**place, "reply": reply, **getattr(reply, "__dict__", {})})
        elif prompt:
            _answer(generator, requests[0][1])
        else:
            _chat(generator, images)


@commands.command()
def predict(
    path: ModelPath,
    file: Annotated[
        Path | None,
        typer.Option("--file", metavar="FILE", resolve_path=True, help="Label its rows, or the lines of a .txt."),
    ] = None,
    text: Annotated[str | None, typer.Option("--text", metavar="TEXT", help="Label this.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=NAME", help="Read an input from this column, as in text=review. May be repeated."),
    ] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    batch_size: BatchSize = 64,
    trust_code: TrustCode = False,
) -> None:
    """Label rows with a classifier, a tagger or an answerer, in JSON lines."""
    with _using_a_model(path, trust_code) as model:
        from llmfoundry.runs.predict import GivenRows, predict, rows_of_file
        from llmfoundry.runs.user_files import user_file

        if (file is None) == (text is None):
            raise ConfigError("--file", "give either that or --text.")
        columns, asked = _columns_in(column, "text=review"), user_file(file, encoding, sheet)
        rows = rows_of_file(asked, model.config(), columns) if asked else GivenRows("--text", lambda: [(1, text)])
        for row in predict(model, rows, columns, batch_size):
            _put_json(row)


@commands.command()
def translate(
    path: RunPath,
    src: Annotated[Path, typer.Option(metavar="FILE", resolve_path=True, help="A sentence on each line.")],
    ref: Annotated[Path | None, typer.Option(metavar="FILE", resolve_path=True, help="Score against this.")] = None,
    encoding: Encoding = None,
    beam_size: Annotated[int, typer.Option(min=1, help="1 is greedy.")] = 5,
    batch_size: BatchSize = 32,
    max_new_tokens: MaxNewTokens = None,
    trust_code: TrustCode = False,
) -> None:
    """Translate a file, line by line. Scores go to standard error."""
    with _using(path, trust_code) as run:
        from llmfoundry.data.readers.text import read_text_lines
        from llmfoundry.runs.generate import GenerationOptions, TextGenerator
        from llmfoundry.tasks.metrics import bleu_and_chrf

        count = sum(1 for _ in read_text_lines(str(src), encoding))
        references = list(read_text_lines(str(ref), encoding)) if ref else []
        if ref and (len(references) != count or not count):
            raise InputFileError(f"It has {len(references):,} lines, and {src} has {count:,}.").at(str(ref))
        generator, kept = TextGenerator(run, GenerationOptions(max_new_tokens, beam_size)), []
        for (text,) in generator.generate_all(enumerate(read_text_lines(str(src), encoding), start=1), batch_size, src):
            _put(" ".join(text.splitlines()) + "\n")
            if ref:
                kept.append(text)
        if ref:
            scores = bleu_and_chrf(kept, references, generator.task.config.task.target_lang)
            show(f"BLEU {scores['bleu']:.2f}  chrF {scores['chrf']:.2f}")


@commands.command()
def export(
    path: RunPath,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    kind: Annotated[
        Literal["merged", "gguf", "mlflow", "ctranslate2"],
        typer.Option("--format", help="What is written: a merged model for transformers, or another tool's format."),
    ] = "merged",
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "int8"] | None,
        typer.Option("--dtype", "--quantization", help="By default the narrowest that keeps the training."),
    ] = None,
    quantize: Annotated[
        Literal["f32", "f16", "bf16", "q8_0", "q4_k_m"] | None,
        typer.Option(case_sensitive=False, help="The type of a GGUF's weights; by default as for --dtype."),
    ] = None,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to the hub too.")] = None,
    public: Annotated[bool, typer.Option("--public", help="By default a new repository is private.")] = False,
    original_base: Annotated[
        bool, typer.Option("--original-base", help="After a run in 4 or 8 bits, merge into the unquantized weights.")
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write the model for other tools."""
    with exiting_on_failure():
        folder = locate(out).resolve()
    with _using(path, trust_code) as run:
        from llmfoundry.runs.export import formats

        formats.export(run, folder, formats.ExportOptions(kind, dtype, quantize, push, public, original_base))
    _put(f"{folder}\n")


@commands.command()
def report(
    paths: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Several are drawn over each other, and compared.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", resolve_path=True, help="By default report.html in the first run.")
    ] = None,
    text: Annotated[bool, typer.Option("--text", help="Show the rows of each spike, not only file and line.")] = False,
    scores: Annotated[bool, typer.Option(help="Load several runs, to tell whether their gap is noise.")] = True,
    trust_code: TrustCode = False,
) -> None:
    """Write an HTML page of charts, warnings and loss spikes."""
    start_logging(is_main=True)
    with exiting_on_failure():
        with importing_libraries():
            from llmfoundry.runs.report import write_page

        _put(f"{write_page(paths, out, text, scores, trust_code)}\n")


@contextmanager
def _using(path: str, trust_code: bool = False) -> Iterator["Run"]:
    with _using_libraries():
        from llmfoundry.runs.run import opened_run

        with opened_run(path, trust_code) as run:
            yield run


@contextmanager
def _using_a_model(path: str, trust_code: bool) -> Iterator["Model"]:
    with _using_libraries():
        from llmfoundry.runs.pretrained import opened_model

        with opened_model(path, trust_code) as model:
            yield model


@contextmanager
def _using_libraries() -> Iterator[None]:
    start_logging(is_main=True)
    with importing_libraries():
        import transformers

        import llmfoundry.runs.run  # noqa: F401 - it imports the others

    transformers.logging.disable_progress_bar()
    with exiting_on_failure():
        yield


def _answer(generator: "TextGenerator", prompt: "Chat | str") -> dict[str, Any]:
    """Prints a reply and returns it as a message. Tool calls can be parsed only once the reply is whole."""
    from llmfoundry.runs.generate import ReplyToTools

    reply = generator.stream(prompt, (lambda _: None) if generator.tools else _put)
    if not isinstance(reply, ReplyToTools):
        _put("\n")
        return {"role": "assistant", "content": reply}
    if reply.reasoning:
        show(reply.reasoning)
    if reply.content or not reply.tool_calls:
        _put(f"{reply.content}\n")
    for call in reply.tool_calls:
        _put_json(call)
    calls = [{"type": "function", "id": f"call{n:05}", "function": call} for n, call in enumerate(reply.tool_calls)]
    parts = {"reasoning_content": reply.reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": reply.content} | {key: part for key, part in parts.items() if part}


def _chat(generator: "TextGenerator", images: list["Image"]) -> None:
    """The images go with the first message of each chat."""
    from llmfoundry.data.rows.examples import Chat
    from llmfoundry.data.rows.prompt_template import write_prompt
    from llmfoundry.runs.user_files import asking_about

    remembers, messages, calls = generator.task.is_templated or generator.tools or images, list[Any](), list[Any]()
    new_chat = "An empty line starts a new chat. " if remembers else ""
    show(f"Type a message and Enter. {new_chat}Ctrl-D ends.")
    for typed in sys.stdin.buffer:
        try:
            line = typed.decode().strip()
        except UnicodeDecodeError:
            log.warning("That line is not UTF-8 text, and is left out.")
            continue
        if not line:
            messages, calls = [], []
            continue
        if calls:
            call, *calls = calls
            result = {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": line}
            messages.append(result)
        else:
            line = write_prompt(generator.task.config.first_dataset, line)
            asked = asking_about(Chat([{"role": "user", "content": line}]), [] if messages else images)
            messages += asked.messages
        if not calls:
            messages.append(_answer(generator, Chat(messages) if remembers else line))
            calls = messages[-1].get("tool_calls", [])
        if calls:
            show(f"Type the result of {calls[0]['function']['name']}.")


def _columns_in(flags: list[str] | None, example: str) -> dict[str, str]:
    if odd := [each for each in flags or () if "=" not in each]:
        raise ConfigError("--column", f"found {odd[0]!r}. Write KEY=NAME, as in {example}.")
    return dict(each.split("=", 1) for each in flags or ())


def _put_json(value: object) -> None:
    """A person reads any script as it is, and a program gets ASCII, which no encoding can garble."""
    _put(json.dumps(value, ensure_ascii=not sys.stdout.isatty(), default=str) + "\n")


def _put(text: str) -> None:
    """Writes to standard output in UTF-8, whatever the locale."""
    typer.echo((printable(text) if sys.stdout.isatty() else text).encode(errors="backslashreplace"), nl=False)
