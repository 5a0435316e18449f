"""Every engine, at every world size, has the curve of one process. Each world size is launched once."""

import pytest
from support import (
    LORA,
    assert_each_example_once_per_epoch,
    assert_same_curve,
    assert_stock_libraries_agree,
    changed,
    make_chats,
    train_on_ranks,
    write_jsonl,
)

import llmfoundry

ENGINES = {"ddp": {}}
RUNS = {
    "full": {},
    "lora": {"model.peft_config": LORA},
}


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    """Fewer rows than three ranks."""
    return write_jsonl(tmp_path_factory.mktemp("data") / "eval.jsonl", make_chats(2, seed=1))


@pytest.fixture(scope="module")
def configs(base_config, held_out):
    return {name: changed(base_config, {"eval_loader.dataset.path": held_out, **run}) for name, run in RUNS.items()}


@pytest.fixture(scope="module")
def references(configs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    return {
        name: llmfoundry.train({**each, "save_folder": str(folder / name)}).folder for name, each in configs.items()
    }


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def launched(request, configs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    jobs = [
        changed(config, {**settings, "save_folder": folder / engine / name})
        for engine, settings in ENGINES.items()
        for name, config in configs.items()
    ]
    train_on_ranks(request.param, jobs, folder)
    return folder


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("engine", ENGINES)
def test_the_result_is_that_of_one_process(launched, references, held_out, engine, run):
    folder = launched / engine / run
    assert_same_curve(folder, references[run])
    assert_each_example_once_per_epoch(folder, examples=11, steps_per_epoch=3, epochs=2)
    assert_stock_libraries_agree(folder, held_out)
