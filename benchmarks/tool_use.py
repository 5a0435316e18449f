"""Teaches a model to answer questions about a shop's items, whose facts only its tools know.

A short supervised run shows only the form of a call, for it answers each question with a tool that is drawn at random.
GRPO then has to find the tool that answers it.

python -m benchmarks.tool_use
"""

import json
import random
from collections.abc import Iterable, Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from transformers.utils import get_json_schema

import llmfoundry
from benchmarks.learning import learn, print_learning, share
from benchmarks.measuring import MODEL, print_table

_TRAINED = (
    "lamp", "chair", "table", "kettle", "mirror", "pillow", "basket", "clock", "bottle", "hammer", "blanket", "candle",
    "towel", "ladder", "bucket", "brush", "shelf", "plate", "spoon", "rug", "vase", "fan", "rope", "tent",
)  # fmt: skip
_HELD_OUT = "sofa", "drill", "jacket", "helmet", "wallet", "camera", "guitar", "bench"
_TEST = "held-out.jsonl"
_QUESTIONS = {
    "price": ("What does the {} cost?", "How much do I pay for the {}?"),
    "stock": ("How many of the {} are left?", "How many units of the {} do we have?"),
    "aisle": ("Where do I find the {}?", "Where is the {} kept?"),
}


def price(item: str) -> int:
    """Gives the price.

    Args:
        item: Its name.
    """
    return _fact("price", item)


def stock(item: str) -> int:
    """Gives the stock.

    Args:
        item: Its name.
    """
    return _fact("stock", item)


def aisle(item: str) -> int:
    """Gives the aisle.

    Args:
        item: Its name.
    """
    return _fact("aisle", item)


_TOOLS = price, stock, aisle
_NEW_ADAPTER = {"pretrained_model_name_or_path": MODEL, "peft_config": {"r": 16}}
_COMMON: dict[str, Any] = {
    "tokenizer": {"chat_template": "chatml"},
    "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
    "save_num_checkpoints_to_keep": 0,
}


def main(
    seed: Annotated[int, typer.Option(help="Decides the adapter's start, the rows' order and the samples.")] = 1,
) -> None:
    with TemporaryDirectory() as folder, chdir(folder):
        config = _grpo_config(_warm_up(seed))
        _write(_TEST, _questions(_HELD_OUT))
        result = learn(_write("run.yaml", [config]), seed, _TEST)
        print_learning("Questions that need a tool, after the warm-up and after GRPO", "reward", [result])
        without_tools = {"model": _model(f"runs/seed-{seed}/final"), "objective": config["objective"] | {"tools": []}}
        others = {
            "before the warm-up": _are_right(config | {"model": _NEW_ADAPTER}),
            "after GRPO, without tools": _are_right(config | without_tools),
        }
    print_table("The same questions", ("model", "right (%)"), [(name, share(each)) for name, each in others.items()])


def _fact(kind: str, item: str) -> int:
    """Nothing about an item, and no fact of another, tells this number."""
    if item not in (*_TRAINED, *_HELD_OUT):
        raise ValueError("no such item")
    return random.Random(f"{kind} {item}").randrange(100, 1000)


def _warm_up(seed: int) -> str:
    tools = [*map(get_json_schema, _TOOLS)]
    draw = random.Random(seed).choice
    rows = [
        {"messages": _chat(question, item, draw([*_QUESTIONS])), "tools": tools}
        for question, item, _ in _asked(_TRAINED)
    ]
    config = {
        **_COMMON,
        "model": _NEW_ADAPTER,
        "train_loader": {"dataset": {"path": _write("calls.jsonl", rows), "target_responses": "all"}},
        "optimizer": {"lr": 1e-3},
        "global_train_batch_size": 4,
        "max_duration": "8ba",
    }
    return f"{llmfoundry.train(config | {'seed': seed, 'save_folder': 'runs/warm-up'}).folder}/final"


def _chat(question: str, item: str, kind: str) -> list[dict[str, Any]]:
    call, fact = {"type": "function", "function": {"name": kind, "arguments": {"item": item}}}, str(_fact(kind, item))
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": fact},
        {"role": "assistant", "content": fact},
    ]


def _grpo_config(adapter: str) -> dict[str, Any]:
    objective = {
        "name": "grpo",
        "reward_funcs": ["number_match"],
        "tools": [f"{__file__}:{each.__name__}" for each in _TOOLS],
        "num_generations": 4,
        "max_turns": 2,
        "max_completion_length": 72,
    }
    return {
        **_COMMON,
        "model": _model(adapter),
        "objective": objective,
        "train_loader": {"dataset": {"path": _write("questions.jsonl", _questions(_TRAINED))}},
        "optimizer": {"lr": 1e-4},
        "global_train_batch_size": 12,
        "max_duration": "20ba",
    }


def _model(adapter: str) -> dict[str, str]:
    return {"pretrained_model_name_or_path": MODEL, "pretrained_lora_id_or_path": adapter}


def _asked(items: Sequence[str]) -> list[tuple[str, str, str]]:
    """Returns each question with its item, and the tool that answers it."""
    return [(each.format(item), item, kind) for item in items for kind in _QUESTIONS for each in _QUESTIONS[kind]]


def _questions(items: Sequence[str]) -> list[dict[str, str]]:
    return [{"prompt": question, "response": str(_fact(kind, item))} for question, item, kind in _asked(items)]


def _are_right(config: dict[str, Any]) -> list[bool]:
    """Scores a model on the held-out questions, by a run of one step that changes nothing."""
    idle = {"optimizer": {"lr": 1e-12}, "max_duration": "1ba", "global_train_batch_size": 1}
    tested = {"test_loader": {"dataset": {"path": _TEST}}, "objective": config["objective"] | {"num_generations": 2}}
    run = llmfoundry.train(config | idle | tested | {"save_folder": "runs/idle", "save_overwrite": True})
    lines = (Path(run.folder) / "predictions.jsonl").read_text().splitlines()
    return [bool(json.loads(line)["scores"]["reward"]) for line in lines]


def _write(name: str, rows: Iterable[Mapping[str, Any]]) -> str:
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


if __name__ == "__main__":
    typer.run(main)
