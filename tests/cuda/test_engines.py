"""Each engine, with a rank for each card, has the curve of one process on the CPU."""

import shutil
from dataclasses import dataclass

import pytest
from cuda_support import (
    CONSTANT_RATE,
    TOLERANCES,
    TUNINGS,
    assert_near,
    device_type,
    has_precision,
    need,
    need_precision,
    need_tuning,
    on_the_cpu,
    plan_of,
    train,
)
from launching import finished, launch, rank_count, shared_folder
from support.configs import ENGINES, changed
from support.runs import assert_each_example_once_per_epoch, assert_stock_libraries_agree, steps_of
from task_configs import need_task

from llmfoundry.utils.compat import can_shard_integers
from llmfoundry.utils.extras import is_installed

ZERO, ON_HOST = "deepspeed_config.zero_optimization", {"device": "cpu"}
OFFLOADING = {
    "fsdp-offload": {"fsdp_config": {"cpu_offload": True}},
    "zero2-offload": {ZERO: {"stage": 2, "offload_optimizer": ON_HOST}},
    "zero3-offload": {ZERO: {"stage": 3, "offload_optimizer": ON_HOST, "offload_param": ON_HOST}},
}
NAMES = {"ddp": "DDP", "fsdp": "FSDP2", "zero2": "DeepSpeed ZeRO-2", "zero3": "DeepSpeed ZeRO-3"}


@dataclass(frozen=True)
class Case:
    engine: str
    kind: str  # a tuning, or a key of `configs`
    precision: str = "fp32"

    def __str__(self):
        return f"{self.engine}-{self.kind}-{self.precision}"

    @property
    def job(self):
        """The cases of a job share a launch."""
        if self.engine == "ddp" and rank_count() == 1:
            return "one-card"
        # A machine with a GPU may lack DeepSpeed.
        return "deepspeed" if self.engine.startswith("zero") and not is_installed("deepspeed") else "ranks"

    @property
    def can_run_here(self):
        if (self.engine, self.kind) == ("fsdp", "qlora"):
            return can_shard_integers()
        return self.kind != "split" or rank_count() % 2 == 0


CURVES = [
    *(Case(engine, "checkpointed") for engine in ENGINES),
    *(Case(engine, "full", "amp_bf16") for engine in ("fsdp", "zero2", "zero3")),
    *(Case(engine, "lora", "amp_fp16") for engine in ("ddp", "fsdp", "zero3")),
    *(Case(engine, "full") for engine in OFFLOADING),
    Case("fsdp-offload", "lora", "amp_bf16"),
    Case("ddp", "qlora"),
    Case("ddp", "replayed"),
    Case("fsdp", "qlora", "amp_bf16"),
    *(Case(engine, "offloaded") for engine in ("fsdp", "zero3")),
    *(Case("fsdp", optimizer) for optimizer in ("muon", "adamw_8bit")),
    Case("fsdp", "split", "amp_bf16"),
]
# These take no branch that the others leave out, so they are worth their time only with CUDA's own kernels.
REPEATS = [
    Case("ddp", "full", "amp_bf16"),
    Case("zero2", "lora", "amp_fp16"),
    Case("zero3-offload", "lora", "amp_bf16"),
    Case("ddp", "split", "amp_bf16"),
]


@pytest.fixture(scope="module")
def configs(causal, task_configs):
    """Of one process in fp32."""
    full = {**causal, **CONSTANT_RATE, "max_duration": "1ep"}
    others = dict.fromkeys(("checkpointed", "offloaded", "replayed", "split"), full)
    others |= {name: changed(full, {"optimizer.name": name}) for name in ("muon", "adamw_8bit")}
    others["relay"] = {**full, "eval_loader": None, "autoresume": True}
    tuned = {name: changed(full, changes) for name, changes in TUNINGS.items()}
    return {**tuned, **others, "classifier": task_configs["text-classification"]}


@pytest.fixture(scope="module")
def launched(configs, request, tmp_path_factory):
    """Gives the folder of a case, after training all the selected cases of its job."""
    own = (item for item in request.session.items if item.module is request.module)
    is_real = request.config.getoption("device") == "cuda"
    selected = [item.callspec.params["case"] for item in own if is_real or not item.get_closest_marker("real_gpu")]
    with on_the_cpu():
        first_step = train(configs["relay"], tmp_path_factory.mktemp("relay"), {"max_duration": "1ba"})
    changes = {
        "checkpointed": {"activation_checkpointing": True, "device_train_microbatch_size": 1},
        "offloaded": {"activation_offloading": True},
        "replayed": {"cuda_graphs": True, "device_train_microbatch_size": 1},
        "split": {"context_parallel_size": 2},
        "relay": {"max_duration": "2ba", "load_path": str(first_step / "checkpoints/step-1")},
    }

    def config_of(case):
        settings = {**(ENGINES | OFFLOADING)[case.engine], "precision": case.precision, **changes.get(case.kind, {})}
        return changed(configs[case.kind], settings)

    def folder_of(case):
        if case.engine.startswith("zero"):
            need("deepspeed")
        if case.kind == "adamw_8bit":
            need("bitsandbytes")
        if not case.can_run_here:
            pytest.skip("Splitting needs an even number of cards, and sharding 4-bit weights needs torch 2.13.")
        need_tuning(case.kind)
        need_precision(case.precision)
        cases = [
            each for each in selected if each.job == case.job and has_precision(each.precision) and each.can_run_here
        ]
        folder = shared_folder(tmp_path_factory, f"job-{case.job}")
        launch({str(each): config_of(each) for each in cases}, folder, on_one_card=case.job == "one-card")
        plan = plan_of(run := finished(folder / str(case)))
        assert (plan["engine"], plan["device"]) == (NAMES[case.engine.removesuffix("-offload")], device_type())
        assert plan["ranks"] == (2 if case.job == "one-card" else rank_count())
        return run

    return folder_of


@pytest.mark.parametrize(
    "case", [*CURVES, *(pytest.param(each, marks=pytest.mark.real_gpu) for each in REPEATS)], ids=str
)
def test_a_causal_model(launched, configs, reference, chats, case):
    run = launched(case)
    assert_near(run, reference(configs[case.kind]), case.precision)
    assert_each_example_once_per_epoch(run, examples=11, steps_per_epoch=3, epochs=1)
    if case.kind != "qlora":
        assert_stock_libraries_agree(run, chats, rel=TOLERANCES[case.precision][0])


@pytest.mark.parametrize("case", [Case(engine, "classifier") for engine in ("ddp", "fsdp", "zero3")], ids=str)
def test_a_classifier(launched, configs, reference, case):
    need_task("text-classification")
    assert_near(launched(case), reference(configs["classifier"]))


@pytest.mark.parametrize("case", [Case(engine, "relay") for engine in ENGINES], ids=str)
def test_it_takes_the_second_step_of_a_run_on_the_cpu(launched, configs, reference, case, tmp_path):
    run = shutil.copytree(launched(case), tmp_path / "run")
    with on_the_cpu():
        train(configs["relay"], run)
    ours, theirs = steps_of(run), steps_of(reference(configs["relay"]))[1:]
    for key in ("step", "loss", "grad_norm"):
        assert [line[key] for line in ours] == pytest.approx([line[key] for line in theirs], rel=TOLERANCES["fp32"][1])
