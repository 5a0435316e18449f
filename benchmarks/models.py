"""LoRA on random hybrids and a random mixture of experts of about 150M parameters, beside TRL."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

from benchmarks import made_up
from benchmarks.contenders import Job, race_trl
from benchmarks.measuring import MODEL, Runs, Table

_COMMON = {"vocab_size": 49152, "hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4}
SHAPES: dict[str, dict[str, Any]] = {
    "lfm2": {
        "num_hidden_layers": 12,
        "layer_types": ["conv", "conv", "full_attention"] * 4,
        "intermediate_size": 3072,
        "block_auto_adjust_ff_dim": False,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 12,
        "intermediate_size": 2688,
        "head_dim": 64,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 6,
    },
    "qwen3_moe": {"num_hidden_layers": 8, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 384},
}
# A row of intents is long enough by itself, and TRL takes about 40% longer with four at a time.
_TRL_SIZES = {"math": (1, 4), "intents": (1,)}


def main(
    data: Annotated[Path | None, typer.Argument(help="Has math.jsonl and intents.jsonl.")] = None,
    only: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(SHAPES)}. By default, Qwen's.")] = None,
    trl_size: Annotated[list[int] | None, typer.Option(help="TRL's micro-batch sizes. The best one counts.")] = None,
    precision: str = "auto",
    batch_size: int = 16,
    runs: Runs = 3,
) -> None:
    table = Table(f"A supervised step of {batch_size} rows from {data or 'made-up chats'}", runs)
    for model_type in only or ("qwen3_5_text", "qwen3_moe"):
        with tempfile.TemporaryDirectory() as scratch:
            count = _save_random_model(model_type, folder := f"{scratch}/model")
            for name, sizes in _TRL_SIZES.items():
                file = made_up.last_rows(made_up.workload(name, data, Path(scratch)), batch_size, Path(scratch))
                job = Job(file, steps=1, batch_size=batch_size, model=folder, warm_up_steps=0, precision=precision)
                title = f"{model_type}, {count / 1e6:.0f}M, {name}, {'bf16' if job.is_bf16 else 'fp32'}"
                race_trl(table, title, job, trl_size or sizes)


def _save_random_model(model_type: str, folder: str) -> int:
    config = transformers.AutoConfig.for_model(model_type, **_COMMON, **SHAPES[model_type], tie_word_embeddings=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return model.num_parameters()


if __name__ == "__main__":
    typer.run(main)
