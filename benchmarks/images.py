"""Whole runs on images beside TRL, with LoRA on the text model and a frozen tower. Our caches start empty.

python -m benchmarks.images
"""

import importlib
import os
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any
from unittest import mock

import torch
import transformers
import typer

from benchmarks import made_up
from benchmarks.contenders import Job, ours, train_in_trl, trl_model
from benchmarks.gpu import SHAPES, for_trl
from benchmarks.measuring import LIBRARIES, MODEL, VISION_MODEL, Figures, Runs, Table

# The questions for each image, and the epochs.
_WORKLOADS = {"one epoch": (1, 1), "three epochs": (1, 3), "four questions, three epochs": (4, 3)}
# Importing them is not timed.
_TRAINERS = "llmfoundry.training.job", "trl.trainer.sft_trainer"
# The text models have the shapes of benchmarks/gpu.py. The larger tower has that of SigLIP 400M.
_TOWERS = {
    "1b": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16},
    "tiny": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1},
}
_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}:{% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else ' ' + part['text'] }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def main(
    images: Annotated[int | None, typer.Option(help="By default 8, or 512 on a GPU.")] = None,
    tiles: Annotated[bool, typer.Option(help="Splits each image into 13 tiles, as by default.")] = False,
    runs: Runs = 1,
    shape: Annotated[str | None, typer.Option(help="A random model in place of SmolVLM: 1b or tiny.")] = None,
    tokenizer: Annotated[str, typer.Option(help="A folder with SmolLM2's, for a random model.")] = MODEL,
) -> None:
    on_gpu = torch.cuda.is_available()
    is_large = on_gpu and shape != "tiny"
    images = images or (512 if is_large else 2 if shape == "tiny" else 8)
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpu else "cpu"
    # A process whose imports may have started CUDA cannot be forked.
    LIBRARIES[:] = [] if on_gpu else [*LIBRARIES, *_TRAINERS]
    sizes: tuple[int, ...] = (16, 64) if is_large else (2,) if shape == "tiny" else (1, 4, 8)
    with tempfile.TemporaryDirectory() as scratch:
        model = random_model(Path(scratch, "model"), shape, tokenizer) if shape else VISION_MODEL
        name, size = shape or VISION_MODEL, "13 tiles" if tiles else "one tile"
        table = Table(f"{name}, {images} images of {size}, from the loading of the model to the last step", runs)
        for workload, (questions, epochs) in list(_WORKLOADS.items())[-1 if shape == "tiny" else 0 :]:
            file = made_up.write_images(Path(scratch, f"{questions}.jsonl"), images, questions)
            batch_size = min(64 if is_large else 8, images * questions)
            job = Job(
                file,
                steps=epochs * images * questions // batch_size,
                batch_size=batch_size,
                model=model,
                on_gpu=on_gpu,
                precision="auto",
                settings={"processor": {"kwargs": {"do_image_splitting": tiles}}},
            )
            theirs, possible = for_trl(job, shape or ""), sorted({min(each, batch_size) for each in sizes})
            peers = {f"TRL, {each} at a time": partial(_trl, theirs, each) for each in possible}
            _, best = table.race(workload, partial(_ours, job), peers, tolerance=0.02 if job.is_bf16 else 1e-3)
            # The later workloads have rows of the same lengths, and so the same best size.
            sizes = (best["size"],)


def _ours(job: Job) -> Figures:
    importlib.import_module(_TRAINERS[0])
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, LLMFOUNDRY_CACHE=cache):
        figures = ours(job)
    return figures | {"seconds": figures["ended"][-1]}


def _trl(job: Job, size: int) -> Figures:
    importlib.import_module(_TRAINERS[1])
    started = perf_counter()
    model = trl_model(job)
    processor = transformers.AutoProcessor.from_pretrained(job.model, **job.settings["processor"]["kwargs"])
    # TRL would also train the line break after the token that ends the reply.
    without_last_break = "<end_of_utterance>{{ '' if loop.last and message['role'] == 'assistant' else '\n' }}"
    processor.chat_template = processor.chat_template.replace("<end_of_utterance>\n", without_last_break)
    options = {"gradient_checkpointing": False, "max_length": None, "completion_only_loss": True}
    steps = {"per_device_train_batch_size": size, "gradient_accumulation_steps": job.batch_size // size}
    # On a GPU, workers prepare the images while it computes.
    workers = {"dataloader_num_workers": 8, "dataloader_persistent_workers": True} if job.on_gpu else {}
    figures = train_in_trl(job, model, processor, options | steps | workers)
    return figures | {"seconds": perf_counter() - started, "size": size}


def random_model(folder: Path, shape: str, tokenizer_name: str) -> str:
    """Writes an Idefics3 with its processor, for a machine without a network."""
    markers = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.add_special_tokens({"additional_special_tokens": markers + tiles, "eos_token": "<end_of_utterance>"})
    side, text = 64 if shape == "tiny" else 512, SHAPES[shape] | {"max_position_embeddings": 8192}
    config = transformers.Idefics3Config(
        vision_config={**_TOWERS[shape], "image_size": side, "patch_size": 16},
        text_config=text | {"vocab_size": max(len(tokenizer), text["vocab_size"])},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=4,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    sizes: dict[str, Any] = {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    transformers.Idefics3Processor(images, tokenizer, (side // 64) ** 2, _TEMPLATE).save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    typer.run(main)
