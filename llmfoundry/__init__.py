"""Finetune language models from one YAML file. Training is exact, fails early, and is fast by skipping work."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from llmfoundry.utils.process_state import restoring_the_process
from llmfoundry.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from os import PathLike
    from pathlib import Path
    from typing import Literal

    from llmfoundry.config import Config, ConfigSource
    from llmfoundry.config.callback import Callback
    from llmfoundry.objectives.objective import Objective
    from llmfoundry.objectives.pairs import PairObjective
    from llmfoundry.training.job import TrainResult
    from llmfoundry.utils.reports import Report

    StrPath = str | PathLike[str]
    Row = Mapping[str, Any]
    RowsOrSplits = Iterable[Row] | Mapping[str, Iterable[Row]]

__all__ = [
    "Callback",
    "Objective",
    "PairObjective",
    "evaluate",
    "export",
    "generate",
    "predict",
    "preview",
    "report",
    "train",
    "validate",
]
_CLASSES = {
    "Callback": "llmfoundry.config.callback",
    "Objective": "llmfoundry.objectives.objective",
    "PairObjective": "llmfoundry.objectives.pairs",
}


def __getattr__(name: str) -> Any:
    """Imports a public class when it is first asked for, so that importing this package stays quick."""
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_CLASSES[name]), name)


class _Default(float):
    """A default that can be told apart from the same number, given on purpose."""


_GREEDY_UNLESS_SAMPLING = _Default(0)


def train(
    config: ConfigSource,
    *,
    data: RowsOrSplits | None = None,
    eval_data: RowsOrSplits | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    callbacks: Sequence[Callback | type[Callback]] = (),
) -> TrainResult:
    """Train the run that `config` describes. `config` is the path of a YAML file, or a mapping.

    `data`, a list of rows, a pandas table or a `datasets.Dataset`, takes the place of `train_loader.dataset.path`.
    `eval_data` does the same for `eval_loader`. A `DatasetDict` gives all its splits.
    `callback` is called on the main rank with each line of metrics.jsonl, as a dict, and `callbacks` on every rank.

    Returns the run's `folder` and its last `metrics`. Whatever the user can fix is raised as a
    `llmfoundry.utils.exceptions.UserError`. Under a launcher, every rank makes this call.
    """
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be one function, not a {type(callback).__name__}.")
    checked = _load(config, data, eval_data)
    with restoring_the_process():
        from llmfoundry.config.callback import check_given_callbacks
        from llmfoundry.training.job import run_job

        return run_job(checked, callback, check_given_callbacks(callbacks))


def validate(
    config: ConfigSource,
    *,
    data: RowsOrSplits | None = None,
    eval_data: RowsOrSplits | None = None,
    gpus: int | None = None,
    gpu_memory: float | None = None,
) -> Report:
    """Run the checks that `train` starts with, without loading any weights.

    Returns the report as a dict of `status` ("passed" or "failed"), `errors`, `warnings` and `plan`. With `gpus`
    and `gpu_memory` in GB, the plan is for that many GPUs of that size, which need not be on this machine.
    """
    from llmfoundry.config.origin import check_planned_gpus
    from llmfoundry.utils.exceptions import UserError
    from llmfoundry.utils.reports import make_report

    try:
        check_planned_gpus(gpus, gpu_memory, "gpus", "gpu_memory")
        checked = _load(config, data, eval_data)
    except UserError as error:
        return make_report(error)
    with restoring_the_process():
        from llmfoundry.preflight import checks

        return checks.validate(checked, gpus, gpu_memory=gpu_memory)[0]


def preview(
    config: ConfigSource,
    *,
    data: RowsOrSplits | None = None,
    eval_data: RowsOrSplits | None = None,
    rows: int | None = 5,
) -> list[dict[str, Any]]:
    """Show the first `rows` rows of each training data set as they will be trained, or all of them with None.

    Returns what `preview --json` prints: for each sequence its `file`, `line`, `input_ids` and `labels`.
    """
    checked = _load(config, data, eval_data)
    with restoring_the_process():
        from llmfoundry.runs import api

        return api.preview(checked, rows)


@restoring_the_process()
def evaluate(
    run: StrPath | TrainResult | Iterable[StrPath | TrainResult],
    *,
    data: StrPath | Iterable[Row] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    image_folder: StrPath | None = None,
    columns: Mapping[str, str] | None = None,
    metrics: Sequence[str | Callable[..., Any]] = (),
    rows: int | None = None,
    examples: int = 3,
    max_new_tokens: int | None = None,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """Compare a run with its base, or a list of runs, exports, adapters and names on the hub with each other.

    They are scored on the runs' held-out rows, or on `data`: a file, or rows as for `train`. `metrics` adds scorers.
    Returns what `eval --json` prints, a dict for each data set. Jupyter shows the figures and `examples` of the errors.
    """
    from llmfoundry.runs import api
    from llmfoundry.runs.evaluate.models import Options

    scorers = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
    return api.evaluate(
        run, data, encoding, sheet, image_folder, examples, Options(rows, max_new_tokens, scorers, columns, trust_code)
    )


@restoring_the_process()
def generate(
    run: StrPath | TrainResult,
    prompts: str | Iterable[str] | Iterable[Sequence[Row]] | Iterable[Row] | None = None,
    *,
    image: Any = None,
    images: Iterable[Any] | None = None,
    file: StrPath | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    image_folder: StrPath | None = None,
    tools: StrPath | Sequence[Row | Callable[..., object]] | None = None,
    max_new_tokens: int | None = None,
    n: int = 1,
    temperature: float = _GREEDY_UNLESS_SAMPLING,
    top_p: float = 1.0,
    seed: int = 0,
    batch_size: int = 16,
    trust_code: bool = False,
) -> list[Any]:
    """Answer `prompts`, or those in `file`, formatted as in training. Returns a reply for each, in the same order.

    `run` may also be a folder with a model or an adapter, or a name on the hub. The prompts are texts, lists of
    messages, or rows like the training data's, which need no reply. Each call loads the model, so give all at once.

    `image` is a path or a Pillow image, or a list of them, that every prompt asks about. `images` has one such entry
    for each prompt. They stand at each `<image>` in a prompt, or else before it.

    With `n` above 1, each prompt gets a list of samples. `temperature` is then 1 by default, as it is with `top_p`, and
    otherwise 0. `tools` is a JSON file, or a list of schemas or documented functions. A reply to a prompt with tools is
    a text that also has `tool_calls`, `content` and `reasoning`.
    """
    from llmfoundry.runs import api

    given = None if isinstance(temperature, _Default) else temperature
    options = {"max_new_tokens": max_new_tokens, "temperature": given, "seed": seed, "top_p": top_p, "samples": n}
    return api.generate(
        run, prompts, image, images, file, encoding, sheet, image_folder, tools, options, batch_size, trust_code
    )


@restoring_the_process()
def predict(
    run: StrPath | TrainResult,
    rows: str | Row | Iterable[str] | Iterable[Sequence[str]] | Iterable[Row] | None = None,
    *,
    file: StrPath | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    batch_size: int = 64,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """Label `rows`, or those in `file`, with a classifier, a tagger or an answerer. They need no labels.

    `run` may also be a model's folder, or a name on the hub. The rows are texts, lists of words for a tagger, mappings,
    a pandas table or a `datasets.Dataset`. `columns` says where an input is, as in `{"text": "review"}`.

    Returns what the command prints: each row, in order, with its `prediction` and `probability`.
    """
    from llmfoundry.runs import api

    return api.predict(run, rows, file, columns or {}, encoding, sheet, batch_size, trust_code)


@restoring_the_process()
def export(
    run: StrPath | TrainResult,
    *,
    out: StrPath,
    format: Literal["merged", "gguf", "mlflow", "ctranslate2"] = "merged",
    dtype: Literal["float32", "bfloat16", "float16", "int8"] | None = None,
    quantize: Literal["f32", "f16", "bf16", "q8_0", "q4_k_m"] | None = None,
    push: str | None = None,
    public: bool = False,
    original_base: bool = False,
    trust_code: bool = False,
) -> Path | str:
    """Write the model for other tools into the new or empty folder `out`, and return that folder.

    With `push`, which is OWNER/NAME, it is uploaded to the hub too: to a private repository, unless `public`.

    By default the type is the narrowest that keeps 95% of the training. After a run in 4 or 8 bits, `original_base`
    merges into the unquantized weights in place of those that were trained on.
    """
    from llmfoundry.runs import api
    from llmfoundry.runs.export.formats import ExportOptions

    return api.export(run, out, ExportOptions(format, dtype, quantize, push, public, original_base), trust_code)


@restoring_the_process()
def report(
    runs: StrPath | TrainResult | Iterable[StrPath | TrainResult],
    *,
    out: StrPath | None = None,
    text: bool = False,
    scores: bool = True,
    trust_code: bool = False,
) -> Path | str:
    """Write an HTML page about one run or several, and return its path: by default report.html in the first run.

    It names the rows of each loss spike by file and line. With `text`, it shows them too. With `scores`, several
    finished runs are loaded and scored, which tells whether the gap between them is noise.
    """
    from llmfoundry.runs import api

    return api.report(runs, out, text, scores, trust_code)


def _load(config: ConfigSource, data: Any, eval_data: Any) -> Config:
    from llmfoundry.config import load_config

    if data is None and eval_data is None:
        return load_config(config)

    from llmfoundry.data.readers.in_memory import as_overrides

    return load_config(config, as_overrides(data, eval_data))
