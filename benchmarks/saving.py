"""Measures how long a checkpoint stalls a full finetuning run.

    python -m benchmarks.saving [MODEL] [--saves 3] [--folder DIR]

The stall is the time from the end of a step that saves to the start of the next step. Each step waits until the last
checkpoint is whole, as it would be in a run that saves every few minutes. This uses only the public API, so with
another version of llmfoundry first on PYTHONPATH it measures that one.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import llmfoundry


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    saves: int = 3,
    folder: Path | None = None,
) -> None:
    stalls, writes, step_ended = [], [], [0.0]
    with tempfile.TemporaryDirectory(dir=folder) as root:

        def note(line: dict[str, Any]) -> None:
            if (saved := line["step"] - 1) > 0:
                stalls.append(time.perf_counter() - line["seconds"] - step_ended[0])
                while not (checkpoint := Path(root, f"run/checkpoints/step-{saved}")).exists():
                    time.sleep(0.01)
                writes.append(sum(file.stat().st_size for file in checkpoint.iterdir()))
                # This leaves time for the removal of the checkpoint before.
                time.sleep(2)
            step_ended[0] = time.perf_counter()

        (rows := Path(root, "rows.jsonl")).write_text(json.dumps({"prompt": "Say hello.", "response": "Hello."}))
        config = {
            "model": {"pretrained_model_name_or_path": model},
            "train_loader": {"dataset": {"path": str(rows)}},
            "global_train_batch_size": 1,
            "max_duration": f"{saves + 1}ba",
            "precision": "fp32",
            "save_folder": f"{root}/run",
            "save_interval": "1ba",
            "save_num_checkpoints_to_keep": 1,
        }
        llmfoundry.train(config, callback=note)
    each = ", ".join(f"{stall:.2f}" for stall in stalls)
    print(f"A checkpoint of {writes[0] / 1e9:.2f} GB stalls training for {statistics.median(stalls):.2f} s ({each}).")


if __name__ == "__main__":
    typer.run(main)
