"""Compares each engine's peak memory with the plan, in full finetuning on CPU ranks. Loading and saving count too.

python -m benchmarks.sharding [--shape narrow] [--only FSDP2] [--ranks 2]
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import transformers
import typer

import llmfoundry
from benchmarks import made_up
from benchmarks.measuring import MODEL, peak_resident_bytes, print_table, processor

ENGINES: dict[str, dict[str, Any]] = {
    "DDP": {},
    "FSDP2": {"fsdp_config": {}},
    "ZeRO-2": {"deepspeed_config": {"zero_optimization": {"stage": 2}}},
    "ZeRO-3": {"deepspeed_config": {"zero_optimization": {"stage": 3}}},
}
SHAPES = {
    "wide": {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12},
    "narrow": {"num_hidden_layers": 20, "hidden_size": 256, "intermediate_size": 8192, "num_attention_heads": 4},
}


def write_model(folder: Path, shape: str) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    architecture = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **SHAPES[shape])
    transformers.LlamaForCausalLM(architecture).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def train_one_rank(config: dict[str, Any]) -> None:
    folder = Path(llmfoundry.train(config).folder)
    (folder / f"peak-{os.environ['RANK']}").write_text(str(peak_resident_bytes()))


def measure_engine(config: dict[str, Any], ranks: int) -> list[Any]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    subprocess.run([*launcher, "-m", "benchmarks.sharding", "--rank-of", json.dumps(config)], check=True)
    folder = Path(config["save_folder"])
    peaks = [int((folder / f"peak-{rank}").read_text()) / 1e9 for rank in range(ranks)]
    plan = json.loads((folder / "run-info/validation.json").read_text())["plan"]
    loss = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
    return [", ".join(f"{peak:.2f}" for peak in peaks), plan["memory_bytes"] / 1e9, f"{loss:.6f}"]


def main(
    shape: Annotated[str, typer.Option(help="wide, narrow, or the name of a model.")] = "wide",
    only: list[str] | None = None,
    ranks: int = 2,
    rank_of: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    if rank_of:
        train_one_rank(json.loads(rank_of))
        return
    with tempfile.TemporaryDirectory() as scratch:
        chats = islice(made_up.WORKLOADS["orders"](made_up.Writer()), 4 * ranks)
        (rows := Path(scratch, "rows.jsonl")).write_text("\n".join(map(json.dumps, chats)))
        model = write_model(Path(scratch, "model"), shape) if shape in SHAPES else shape
        config = {
            "model": {"pretrained_model_name_or_path": model},
            "train_loader": {"dataset": {"path": str(rows)}},
            "global_train_batch_size": 2 * ranks,
            "precision": "fp32",
        }
        lines = [
            [name, *measure_engine({**config, **ENGINES[name], "save_folder": f"{scratch}/{name}"}, ranks)]
            for name in only or ENGINES
        ]
    header = ["engine", "peak of each rank (GB)", "the plan", "loss of step 2"]
    print_table(f"{shape}, on {processor()}", header, lines)


if __name__ == "__main__":
    typer.run(main)
