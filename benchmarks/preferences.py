"""DPO beside TRL: the same steps from the same weights, with the reference's cost counted on both sides."""

import datetime
import json
import tempfile
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import made_up
from benchmarks.contenders import Job, race_trl
from benchmarks.measuring import Figures, Runs, Table, measure


def main(
    file: Annotated[Path | None, typer.Argument(help="Has prompt, chosen and rejected. Else they are made up.")] = None,
    runs: Runs = 3,
    precision: str = "auto",
) -> None:
    table = Table(f"A step of DPO on 8 pairs from {file or 'made-up texts'}", runs)
    with tempfile.TemporaryDirectory() as scratch:
        file = file or made_up.write_once(Path(scratch, "pairs.jsonl"), _made_up_pairs, count=256)
        job = Job(file, steps=2, batch_size=8, warm_up_steps=0, objective="dpo", precision=precision)
        pairs = file.read_bytes().splitlines()
        for name, keep_together in (("shuffled", False), ("keep_together", True)):
            lines, in_order = measure(_lines_trained, job, keep_together)["lines"], Path(scratch, f"{name}.jsonl")
            in_order.write_text("".join(json.dumps(_as_messages(pairs[line - 1])) + "\n" for line in lines))
            # A pair is two long rows already, and TRL is slower with more of them.
            race_trl(table, name, replace(job, file=in_order), sizes=[1])


def _lines_trained(job: Job, keep_together: bool) -> Figures:
    """Returns the order in which our loader takes the pairs, so that TRL can be given the same."""
    from llmfoundry.config import load_config
    from llmfoundry.distributed.world import World
    from llmfoundry.preflight.checks import make_plan
    from llmfoundry.preflight.findings import Findings

    dataset = {"path": str(job.file), "keep_together": keep_together}
    config = load_config(job.config() | {"train_loader": {"dataset": dataset}})
    steps = make_plan(config, World(), datetime.date.today(), Findings()).data.loader.steps([])
    return {"lines": [example.line for step in islice(steps, job.steps) for example in step.examples]}


def _as_messages(line: bytes) -> dict[str, Any]:
    row, roles = json.loads(line), {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}


def _made_up_pairs(writer: made_up.Writer) -> Any:
    """Every four share a long prompt."""
    while True:
        prompt = writer.text(1500, 2500)
        for _ in range(4):
            yield {"prompt": prompt, "chosen": writer.text(200, 400), "rejected": writer.text(200, 400)}


if __name__ == "__main__":
    typer.run(main)
