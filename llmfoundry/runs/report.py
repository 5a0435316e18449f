"""`llmfoundry report`: one HTML page with the curves of one run or several, and the examples of their loss spikes.

Several runs are also compared, as `eval` compares them. The page needs no network, and shows all data as text.
"""

import datetime
import html
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import plotly.graph_objects as go
import transformers
from numpy.lib.stride_tricks import sliding_window_view
from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

from llmfoundry.checkpoints.records import LEDGER, ROLLOUTS, SAMPLES, read_records
from llmfoundry.config import Config
from llmfoundry.data.images.image import PLACEHOLDER
from llmfoundry.data.images.places import ImageCell, from_base64
from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.data.readers.reader import parsed
from llmfoundry.distributed.world import planned_world
from llmfoundry.preflight.checks import make_plan
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.openers import opener_for
from llmfoundry.runs.evaluate import tables
from llmfoundry.runs.evaluate.compare import compare
from llmfoundry.runs.evaluate.history import Best, best_validation, differing, settings_of
from llmfoundry.runs.evaluate.models import Options
from llmfoundry.runs.run import Run, opened_run
from llmfoundry.storage.folders import write_whole
from llmfoundry.storage.location import Location, Url
from llmfoundry.training.callbacks.progress import trends
from llmfoundry.training.callbacks.utilization import mean_mfu
from llmfoundry.utils.exceptions import InputFileError, UserError
from llmfoundry.utils.secrets import redact, with_variables

MOST_SPIKES, MOST_EXAMPLES, MOST_CHARACTERS = 5, 64, 2000
_WINDOW, _LEAST_WINDOW = 20, 3
_DEVIATIONS, _LEAST_RISE = 5, 0.2
_THROUGHPUT = "Throughput (tokens a second)"
_FINISHED = "finished"
_ONE_WORD = re.compile(r'(?<=")[^" ]+(?=")')
_GONE = "(The data has changed since, or cannot be read.)"

Place = tuple[str, str, int]
"""A row's place: its file, the word "line" or "offset", and that number."""

Line = Mapping[str, Any]

_OF_STEPS: dict[str, Callable[[Line], float]] = {
    "Learning rate": lambda line: line["lr"],
    "Gradient norm": lambda line: line["grad_norm"],
    _THROUGHPUT: lambda line: line["tokens"] / line["seconds"],
    "Work skipped (% of tokens)": lambda line: 100 * (1 - line["computed_tokens"] / line["tokens"]),
}
_OF_OBJECTIVES = {
    "Rewards": ("reward_chosen", "reward_rejected"),
    "Reward margin": ("reward_margin",),
    "Reward accuracy": ("reward_accuracy",),
    "Parts of the distillation loss": ("kl_divergence", "cross_entropy"),
    "Divergence from the reference": ("kl",),
    "Share of clipped tokens": ("clip_ratio",),
    "Seconds of sampling and of rewards": ("sampling_seconds", "reward_seconds"),
}
_OF_SAMPLED_REPLIES = {
    "Reward": ("reward",),
    "Cut off, and equal rewards (%)": ("cut_off_share", "equal_rewards_share"),
    "Reply length (tokens)": ("completion_length",),
}
_GROUPS_AT_EACH_END = 3
_DEFINE_A_FIGURE = {"name", "reward_funcs", "reward_weights"}
_SAMPLES_SHOWN = 8
_ROWS_COMPARED = 500
_DASHES = "solid", "dash", "dot", "dashdot"


@dataclass(frozen=True)
class Spike:
    step: int
    loss: float
    usual: float
    count: int
    examples: list[tuple[str, str]]
    """The place of each of the step's first examples, and its text if that was asked for."""

    files: set[str]
    """The files whose text it shows."""


@dataclass(frozen=True)
class _Shown:
    name: str
    colour: str
    config: Config
    best: Best | None
    steps: list[Line]
    evaluations: list[Line]
    facts: dict[str, str]
    warnings: list[dict[str, Any]]
    spikes: list[Spike]
    samples: list[list[Line]]
    """For each row of `eval_samples`, its lines at some of the evaluations."""

    groups: list[Line]
    """The first and the last lines of rollouts.jsonl."""

    quoted_files: list[str]


def write_page(
    paths: Sequence[str | Path],
    out: Path | None,
    with_text: bool = False,
    scores: bool = True,
    trust_code: bool = False,
) -> Location:
    """Writes the HTML report, and returns its path. Without `out`, it goes in the first run's folder.

    It names the rows of each loss spike by file and line, and shows them only `with_text`. With
    `scores`, several finished runs are loaded and scored on the rows that they held out.
    """
    if out and out.exists() and (out.is_dir() or out.suffix.lower() not in (".html", ".htm")):
        raise InputFileError("It exists and is no HTML file, so it is not replaced. Choose another --out.").at(str(out))
    runs, settings, file = [], {}, None
    for number, name in enumerate(dict.fromkeys(map(str, paths))):
        with opened_run(name, trust_code) as run:
            runs.append(_read(run, name, qualitative.D3[number % len(qualitative.D3)], with_text))
            settings[name] = settings_of(run)
            file = file or out or run.location / "report.html"
    assert file
    charts = [_as_html(title, traces) for title, traces in _charts(runs) if traces]
    source = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True)
    environment.filters |= {"cut": partial(tables.cut, most=MOST_CHARACTERS), "said": _said}
    template = environment.from_string(source)
    comparison = ""
    if len(runs) > 1:
        differences = tables.settings_table(found) if (found := differing(settings)) else "The settings are the same."
        comparison = tables.as_html([*_ranking(runs, scores, trust_code), differences])
    facts = dict.fromkeys(name for run in runs for name, fact in run.facts.items() if fact)
    page = template.render(
        runs=runs, facts=facts, comparison=comparison, charts=charts, library=get_plotlyjs(), with_text=with_text
    )
    content = page.encode(errors="backslashreplace")
    try:
        if isinstance(file, Url):
            file.write_bytes(content)
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, content, [each for run in runs for each in run.quoted_files])
    except OSError as error:
        raise InputFileError(f"Cannot write the report: {error.strerror}.").at(str(file)) from None
    return file


def _ranking(runs: Sequence[_Shown], scores: bool, trust_code: bool) -> Iterator[tables.Block]:
    if not scores or any(run.facts["state"] != _FINISHED for run in runs):
        reason = "a run has not finished." if scores else "the models were not scored."
    else:
        transformers.logging.disable_progress_bar()
        try:
            options = Options(_ROWS_COMPARED, trust_code=trust_code)
            yield from tables.scores(*compare([run.name for run in runs], None, options, is_brief=True))
            return
        except UserError as error:
            reason = f"`llmfoundry eval` says: {redact(str(error))}"
    yield f"{_winner_in_the_logs(runs)} Whether a gap is noise is not known, because {reason}"


def _winner_in_the_logs(runs: Sequence[_Shown]) -> str:
    bests = {run.name: run.best for run in runs if run.best}
    measures = (each.config.objective.model_dump_json(include=_DEFINE_A_FIGURE) for each in runs)
    kinds = {run.best and (run.best.figure, run.best.examples, each) for run, each in zip(runs, measures, strict=True)}
    if len(kinds) > 1 or not bests:
        return "No winner is named, since the runs have no validation figure in common."
    figure = next(iter(bests.values())).figure
    name = (max if runs[0].config.is_greater_better(figure) else min)(bests, key=lambda each: bests[each].value)
    return f"The winner by the best validation {figure.replace('_', ' ')} is {name}, if the runs have the same rows."


def _read(run: Run, name: str, colour: str, with_text: bool) -> _Shown:
    steps: list[Line] = [line for line in run.metrics if "eval" not in line]
    evaluations: list[Line] = [line for line in run.metrics if "eval" in line]
    totals = {key: sum(line[key] for line in steps) for key in ("examples", "tokens", "computed_tokens", "seconds")}
    planned, config, best = run.report["plan"].get("steps"), run.config(), best_validation(run)
    has_loss = not config.objective.rewards
    facts = {
        "model": redact(config.model.pretrained_model_name_or_path),
        **trends(steps),
        "state": _FINISHED if run.is_finished else "not finished",
        "steps": f"{steps[-1]['step'] if steps else 0:,}" + (f" of {planned:,}" if planned else ""),
        "examples": f"{totals['examples']:,}",
        "tokens": f"{totals['tokens']:,}",
        "work skipped": f"{max(0, 1 - totals['computed_tokens'] / totals['tokens']):.0%}" if steps else "",
        "minutes": f"{totals['seconds'] / 60:,.1f}",
        "MFU": f"{mean_mfu(steps):.0%}" if any("mfu" in line for line in steps) else "",
        "last loss": f"{steps[-1]['loss']:.4f}" if steps and has_loss else "",
        "best validation figure": tables.describe_best(best, config.task.name) if best else "",
    }
    spikes, samples, groups = find_spikes(run, steps, with_text) if has_loss else [], _samples(run), _groups(run)
    records = (str(run.folder / name) for name, shown in ((SAMPLES, samples), (ROLLOUTS, groups)) if shown)
    sources = [*(file for each in spikes for file in each.files), *records]
    quoted = [str(Path(each).absolute()) for each in sources]
    return _Shown(
        name, colour, config, best, steps, evaluations, facts, run.report["warnings"], spikes, samples, groups, quoted
    )


def _samples(run: Run) -> list[list[Line]]:
    lines = read_records(run.folder / SAMPLES)
    steps = sorted({line["step"] for line in lines})
    # The first, the last, and evenly spaced ones between them.
    shown = {steps[round(n * (len(steps) - 1) / (_SAMPLES_SHOWN - 1))] for n in range(_SAMPLES_SHOWN) if steps}
    by_row: dict[tuple[Any, ...], list[Line]] = {}
    for line in (each for each in lines if each["step"] in shown):
        by_row.setdefault((line.get("part"), line["file"], line["line"]), []).append(line)
    return list(by_row.values())


def _groups(run: Run) -> list[Line]:
    lines: list[Line] = [*read_records(run.folder / ROLLOUTS)]
    return lines[:_GROUPS_AT_EACH_END] + lines[_GROUPS_AT_EACH_END:][-_GROUPS_AT_EACH_END:]


def _said(reply: Line) -> str:
    """Returns a whole rollout, with its calls of tools and their results."""
    earlier = (json.dumps(each, ensure_ascii=False) for each in reply.get("earlier", ()))
    return "\n".join(filter(None, (*earlier, reply.get("reasoning"), reply["prediction"])))


def _charts(runs: Sequence[_Shown]) -> Iterator[tuple[str, list[go.Scatter]]]:
    sampling = [run for run in runs if run.config.objective.samples_replies]
    for title, figures in _OF_SAMPLED_REPLIES.items():
        yield title, [trace for run in sampling for trace in _of_objective(run, figures)]
    scorers = dict.fromkeys(each.name for run in sampling for each in run.config.objective.rewards)
    for name in scorers if len(scorers) > 1 else ():
        yield f"Reward: {name.replace('_', ' ')}", [trace for run in sampling for trace in _of_objective(run, [name])]
    losses = [_trace(run, run.name, run.steps, lambda line: line["loss"]) for run in runs]
    for run in (each for each in runs if each.spikes):
        marks = _trace(run, "spike", [vars(each) for each in run.spikes], lambda line: line["loss"])
        losses.append(marks.update(mode="markers", marker={"symbol": "circle-open", "size": 12}, showlegend=False))
    yield "Loss", losses
    for title, figures in _OF_OBJECTIVES.items():
        yield title, [trace for run in runs for trace in _of_objective(run, figures)]
    names = dict.fromkeys(name for run in runs for line in run.evaluations for name in line)
    for name in (each for each in tables.shown_once(names) if each not in ("step", "eval", "examples")):
        yield f"Evaluation: {name.replace('_', ' ')}", [trace for run in runs for trace in _evaluation(run, name)]
    for title, value_of in _OF_STEPS.items():
        yield title, [_trace(run, run.name, run.steps, value_of) for run in runs]
    measured = ((run, [line for line in run.steps if "mfu" in line]) for run in runs)
    yield "MFU (%)", [_trace(run, run.name, lines, lambda line: 100 * line["mfu"]) for run, lines in measured if lines]


def _of_objective(run: _Shown, figures: Sequence[str]) -> Iterator[go.Scatter]:
    for figure, dash in zip(figures, _DASHES, strict=False):
        if lines := [line for line in run.steps if figure in line]:
            name = f"{run.name}: {figure.replace('_', ' ')}"
            yield _trace(run, name, lines, partial(_scaled, run, figure)).update(line_dash=dash)


def _evaluation(run: _Shown, name: str) -> Iterator[go.Scatter]:
    for number, label in enumerate(dict.fromkeys(line["eval"] for line in run.evaluations)):
        if lines := [line for line in run.evaluations if line["eval"] == label and name in line]:
            trace = _trace(run, f"{run.name}: {label}", lines, partial(_scaled, run, name))
            yield trace.update(mode="lines+markers", line_dash=_DASHES[number % len(_DASHES)])


def _scaled(run: _Shown, figure: str, line: Line) -> float:
    return tables.scale_of(figure, run.config.task.name) * line[figure]


def _trace(run: _Shown, name: str, lines: Sequence[Line], value_of: Callable[[Line], float]) -> go.Scatter:
    steps, mode = [line["step"] for line in lines], "lines" if len(lines) > 1 else "markers"
    # plotly takes some tags in a name for markup.
    return go.Scatter(
        x=steps, y=[*map(value_of, lines)], name=html.escape(name, quote=False), mode=mode, line_color=run.colour
    )


def _as_html(title: str, traces: list[go.Scatter]) -> tuple[str, str]:
    layout = {
        "template": "plotly_white",
        # The legend has up to a line for each curve, which must not take its room.
        "height": 240 + 20 * len(traces),
        "margin": {"l": 50, "r": 10, "t": 10, "b": 40},
        "showlegend": True,
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        "xaxis_title": {"text": "step", "standoff": 0},
        "yaxis_exponentformat": "SI" if title == _THROUGHPUT else "e",
    }
    # The toolbar would cover the curves. Dragging still zooms.
    return title, go.Figure(traces, layout).to_html(
        include_plotlyjs=False, full_html=False, config={"displayModeBar": False}
    )


def find_spikes(run: Run, steps: Sequence[Mapping[str, Any]], with_text: bool = False) -> list[Spike]:
    found = sorted(_outliers(steps), key=lambda pair: pair[1] - pair[0]["loss"])[:MOST_SPIKES]
    if not found:
        return []
    lines, config = {line["step"]: line for line, _ in found}, run.config()
    is_indexed = config.loader_kind == "indexed"
    replayed = _replayed(run, config, lines) if is_indexed else {}
    places = replayed or _from_ledger(run.folder, lines)
    # If indexed data has changed, the ledger's line numbers point to other rows, so their text is not shown.
    readable = replayed if is_indexed else places
    wanted = {place for each in readable.values() for place in each[:MOST_EXAMPLES]}
    texts = _texts(config, wanted) if with_text else {}
    missing = _GONE if with_text or not readable else ""
    spikes = []
    for line, usual in sorted(found, key=lambda pair: pair[0]["step"]):
        shown = places.get(line["step"], [])[:MOST_EXAMPLES]
        examples = [(redact("{}, {} {}".format(*each)), texts.get(each, missing)[:MOST_CHARACTERS]) for each in shown]
        files = {each[0] for each in shown if each in texts}
        spikes.append(Spike(line["step"], line["loss"], usual, line["examples"], examples, files))
    return spikes


def _outliers(steps: Sequence[Mapping[str, Any]]) -> Iterator[tuple[Mapping[str, Any], float]]:
    """Yields each spike with the median loss of the steps before it.

    A spike exceeds that median by a fifth, and by five times those steps' median absolute deviation.
    """
    if len(steps) <= _LEAST_WINDOW:
        return
    losses = np.array([line["loss"] for line in steps])
    before = sliding_window_view(np.append(np.full(_WINDOW, np.nan), losses), _WINDOW)[_LEAST_WINDOW:-1]
    usual = np.nanmedian(before, axis=1)
    rise = np.maximum(_DEVIATIONS * np.nanmedian(np.abs(before - usual[:, None]), axis=1), _LEAST_RISE * usual)
    for number in np.flatnonzero(losses[_LEAST_WINDOW:] > usual + rise).tolist():
        yield steps[number + _LEAST_WINDOW], float(usual[number])


def _from_ledger(folder: Path, steps: Collection[int]) -> dict[int, list[Place]]:
    places: dict[int, list[Place]] = {}
    for file in sorted(folder.glob(f"{LEDGER}/rank*.jsonl")):
        with file.open("rb") as stream:
            for entry in (json.loads(line) for line in stream if line.endswith(b"\n")):
                if entry["step"] in steps:
                    unit = "line" if "line" in entry else "offset"
                    places.setdefault(entry["step"], []).append((with_variables(entry["file"]), unit, entry[unit]))
    return places


def _replayed(run: Run, config: Config, lines: Mapping[int, Mapping[str, Any]]) -> dict[int, list[Place]]:
    """Returns the places of these steps' rows by replaying the indexed loader, if the data is unchanged."""
    places: dict[int, list[Place]] = {}
    # The steps do not depend on a teacher or a reference, which may be gone by now.
    config = config.with_changes(dict.fromkeys(config.objective.frozen_models))
    with suppress(UserError):
        plan = make_plan(config, planned_world(1), datetime.date.today(), Findings())
        assert isinstance(plan.data.loader, IndexedLoader)
        for step, line in lines.items() if run.has_its_data(plan) else ():
            batch = next(plan.data.loader.global_batches(step - 1))
            if sum(each.tokens for each in batch) == line["tokens"]:
                places[step] = [(each.file, "line", each.line or 0) for each in batch]
    return places


def _texts(config: Config, places: Collection[Place]) -> dict[Place, str]:
    """Returns the text of the row at each place, for those rows that can still be read."""
    texts = {}
    for place in (each for each in places if each[1] == "offset"):
        with suppress(OSError), Path(place[0]).open("rb") as stream:
            stream.seek(place[2])
            texts[place] = stream.readline(4 * MOST_CHARACTERS).decode(errors="replace")
    with suppress(UserError):
        names = {file for file, *_ in places}
        sources = opener_for(config).sources()
        for source in (each for each in sources if names.intersection(each.files)):
            for file, line, row in source.rows():
                if (place := (source.files[file], "line", line)) in places and isinstance(row, str | dict):
                    texts[place] = _without_images(parsed(row))
    return texts


def _without_images(row: object) -> str:
    """Returns a row as JSON, with a placeholder for each image that it holds itself."""

    def as_text(value: object) -> str:
        held = value.written if isinstance(value, ImageCell) else value
        return PLACEHOLDER if isinstance(held, bytes) else str(held)

    text = json.dumps(row, ensure_ascii=False, default=as_text)
    return _ONE_WORD.sub(lambda found: PLACEHOLDER if from_base64(found[0].replace("\\n", "")) else found[0], text)
