"""llm-foundry's MDS streams. The streaming library's own writer wrote those in `mds/`."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT
from support.commands import invoke, previewed
from support.data import write_jsonl
from support.runs import assert_same_curve, ledger_of

import llmfoundry
from llmfoundry.config.schema.data import SourceConfig
from llmfoundry.data.readers.sources import open_source

MDS = ROOT / "tests/data/readers/mds"


def _with_dataset(config, **dataset):
    return config | {"train_loader": {"name": "finetuning", "dataset": dataset}, "max_duration": "1ep"}


def test_a_stream_in_a_store_trains_as_its_rows_do_and_its_run_is_extended(config, bucket, tmp_path, capsys):
    bucket.reset_to({f"text/train/{file.name}": file.read_bytes() for file in MDS.glob("text/train/*")})
    rows = [{"prompt": f"the cat {n}", "response": f"sat ü {n}"} for n in range(9)]
    plain = _with_dataset(config, path=write_jsonl(tmp_path / "rows.jsonl", rows))
    stream = _with_dataset(config, remote=f"{bucket.root}/text", local="cache", split="train", predownload=8)
    run = llmfoundry.train(stream).folder
    said = capsys.readouterr().err
    assert ("dataset.local (" in said, "dataset.predownload (" in said) == (True, True)
    assert_same_curve(run, llmfoundry.train(plain | {"save_folder": str(tmp_path / "plain")}).folder, rel=0)
    assert "Resuming" in invoke("train", run / "config.yaml", "autoresume=true", "max_duration=2ep").stderr


@pytest.mark.parametrize(
    ("dataset", "labels"),
    [
        ({"local": f"{MDS}/turns/train"}, [-100, -100, -100, -100, -100, 9, 10]),
        ({"local": f"{MDS}/turns/train", "target_responses": "all"}, [-100, -100, 7, 0, -100, 9, 10]),
        ({"local": f"{MDS}/turns/train", "target_prompts": "length>=2"}, [-100, 6, -100, -100, -100, 9, 10]),
        ({"local": f"{MDS}/bytes"}, [-100, -100, 7, 0]),
    ],
)
def test_tokenized_turns_are_trained_as_in_llm_foundry(config, tmp_path, dataset, labels):
    first = previewed(_with_dataset(config, **dataset), tmp_path)[0]
    assert (first["input_ids"], first["labels"]) == ([5, 6, 7, 0, 8, 9, 10][: len(labels)], labels)


def test_each_encoding_is_decoded():
    ((_, _, row),) = open_source(SourceConfig(local=f"{MDS}/encodings"), ()).rows()
    arrays = {"c": [*range(-150, 150)], "d": [1, 2], "e": [[1, 2], [3, -4]], "h": [[1.5]]}
    assert row == {"a": -3, "b": 0.5, "f": 12, "g": 200, **arrays}


@pytest.mark.parametrize(
    ("weights", "counts"), [(({"proportion": 1}, {"proportion": 3}), [3, 9]), (({"choose": 4}, {"repeat": 2}), [4, 6])]
)
def test_streams_are_mixed_by_their_weights(config, weights, counts):
    streams = {name: {"local": f"{MDS}/{name}", **each} for name, each in zip(["text", "turns"], weights, strict=True)}
    run = llmfoundry.train(_with_dataset(config, streams=streams, split="train")).folder
    assert Counter(line["part"] for line in ledger_of(run)) == dict(enumerate(counts))
    assert "Resuming" in invoke("validate", run / "config.yaml", "autoresume=true").stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("index.json", b'["json"]', b'["pkl"]', "is a pickle"),
        ("index.json", b'["json"]', b'["pil"]', "not text, numbers"),
        ("index.json", b'"shard.', b'"../shard.', "outside the folder"),
        ("shard.00000.mds", b"[9, 11]", b"[9, 13]", "does not match the xxh3_64 hash"),
        ("shard.00000.mds", b"[9, 11]", b"[9]", "its index says"),
    ],
)
def test_an_unsafe_or_damaged_stream_is_refused(config, tmp_path, file, old, new, words):
    folder = Path(shutil.copytree(MDS / "turns/train", tmp_path / "stream"))
    (folder / file).write_bytes((folder / file).read_bytes().replace(old, new))
    (error,) = llmfoundry.validate(_with_dataset(config, local=str(folder)))["errors"]
    assert (error["file"], words in error["message"]) == (str(folder / file), True)
