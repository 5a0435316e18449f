"""The peak memory of a whole run at 1,000 and at 10,000 images, with a tiny model. Each starts with an empty cache.

python -m benchmarks.many_images
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import typer

from benchmarks import made_up
from benchmarks.images import random_model
from benchmarks.measuring import MODEL, Figures, measure, peak_resident_bytes, print_table, processor, timed

_COLUMNS = "rows", "images", "their files (MB)", "their features (MB)", "peak (MB)", "with workers", "seconds"
# Noise of this size takes 12 kB in a file, so that 10,000 images would show if they were kept.
_SIZE = 64, 64


def main(
    most: Annotated[int, typer.Option(help="The larger number. The smaller is a tenth of it.")] = 10_000,
    only: Annotated[str, typer.Option(help="JSONL or parquet.")] = "",
) -> None:
    with TemporaryDirectory() as scratch:
        title = f"{most:,} examples on a tiny Idefics3, on {processor()}. Worker processes tokenize the rows before it."
        print_table(title, _COLUMNS, _rows(Path(scratch), most, only))


def _rows(folder: Path, most: int, only: str) -> Iterator[list[object]]:
    model = measure(_write_model, folder / "model")["model"]
    lines = made_up.write_images(folder / "all.jsonl", most, questions=1, size=_SIZE).read_text().splitlines()
    for kind, write in {"paths in JSONL": _with_paths, "bytes in parquet": _with_bytes}.items():
        for count in (most // 10, most) if only in kind else ():
            found = measure(_train, model, write(lines[:count], folder), most)
            stored = sum(Path(json.loads(line)["images"][0]).stat().st_size for line in lines[:count])
            sizes = stored / 1e6, found["features"] / 1e6, found["own_peak"] / 1e6, 1e3 * found["peak_gb"]
            yield [kind, f"{count:,}", *map(round, sizes), round(found["seconds"])]


def _write_model(folder: Path) -> Figures:
    return {"model": random_model(folder, "tiny", MODEL)}


def _with_paths(lines: list[str], folder: Path) -> Path:
    (file := folder / "rows.jsonl").write_text("\n".join(lines))
    return file


def _with_bytes(lines: list[str], folder: Path) -> Path:
    """`datasets` also writes images in groups of 100 rows."""
    rows = [row | {"images": [{"bytes": Path(*row["images"]).read_bytes()}]} for row in map(json.loads, lines)]
    pq.write_table(pa.Table.from_pylist(rows), file := folder / "rows.parquet", row_group_size=100)
    return file


def _train(model: str, file: Path, examples: int) -> Figures:
    import llmfoundry

    with TemporaryDirectory() as folder, mock.patch.dict(os.environ, LLMFOUNDRY_CACHE=folder):
        config = {
            "model": {"pretrained_model_name_or_path": model, "peft_config": {}},
            "processor": {"kwargs": {"do_image_splitting": False, "size": {"longest_edge": max(_SIZE)}}},
            "train_loader": {"dataset": {"path": str(file)}},
            "global_train_batch_size": 100,
            # Both runs have as many steps, since the libraries' own caches grow with those at first.
            "max_duration": f"{examples}sp",
            "save_folder": f"{folder}/run",
        }
        seconds = timed(lambda: llmfoundry.train(config))
        features = [each.stat().st_size for each in Path(folder, "features").rglob("*") if each.is_file()]
    return {"seconds": seconds, "features": sum(features), "own_peak": peak_resident_bytes()}


if __name__ == "__main__":
    typer.run(main)
