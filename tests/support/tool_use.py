"""Tools, and a tiny random model that often calls them, because each of its calls is one token."""

import asyncio
import json
from pathlib import Path

import torch
import transformers

from support.configs import changed
from support.models import make_model, make_tokenizer
from support.rl import grpo_config


def add(a: int, b: float = 1) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


async def fail():
    """Fails."""
    await asyncio.sleep(0)
    raise KeyError("gone")


def spoken_ids(completions, completion_ids):
    return [len(messages) + sum(ids) % 7 / 7 for messages, ids in zip(completions, completion_ids, strict=True)]


def written_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def make_calling_model(folder):
    """Its own chat template knows no tools."""
    tokenizer = make_tokenizer()
    calls = [written_call("add", a=2), written_call("fail")]
    tokenizer.add_tokens(calls)
    make_model(folder, tokenizer=tokenizer, max_position_embeddings=2048, tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        # The first dimension of the states acts as a bias of the head, and the second favours an end after a call.
        embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        calls, ends = map(tokenizer.convert_tokens_to_ids, (calls, ["<|im_end|>", "<eos>"]))
        embeddings[:, 0], embeddings[calls, 1], head[:, :2], head[[*calls, *ends]] = 20, 20, 0, 0
        head[calls, 0], head[ends, 0], head[ends, 1] = 2.2, 2, 0.6
    model.save_pretrained(folder)
    return str(folder)


def tool_config(base_config, folder, **objective):
    settings = {
        "reward_funcs": [f"{__name__}:spoken_ids"],
        "tools": [f"{__name__}:add", f"{__name__}:fail"],
        "max_turns": 3,
        "max_completion_length": 400,
    }
    changes = {
        "model.pretrained_model_name_or_path": make_calling_model(Path(folder) / "model"),
        "tokenizer.chat_template": "chatml",
        "max_duration": "1ep",
    }
    return changed(grpo_config(base_config, folder, **settings | objective), changes)
