"""Runs that sample from a vLLM server, and the checks before them. `make test-vllm` runs these against the real one."""

import itertools
import json
import re
import shlex
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.commands import ROOT, finish, free_port, invoke, start_composer
from support.configs import ENGINES, LORA, changed, write_config
from support.models import make_model
from support.rl import PROMPTS, grpo_config
from support.runs import assert_each_example_once_per_epoch, steps_of
from support.tool_use import tool_config
from support.vllm_server import REAL, Front, StandIn, error, needs_the_stand_in, running_vllm, steps_of_adapter

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.utils.exceptions import ConfigError, SamplerError

# The real server computes in bf16.
ROUNDING = 0.05 if REAL else 1e-4
LIMITS = {"objective.temperature": 0.6, "objective.top_p": 0.7, "objective.top_k": 40}
NOT_AHEAD = {"objective.sampler.sample_ahead": False}
IMPATIENT = {"objective.sampler.retry_seconds": 0}
# vLLM has no kernel for narrower heads.
SHAPE = {"hidden_size": 64, "intermediate_size": 96}


@pytest.fixture(scope="module")
def in_process(base_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    model = {"pretrained_model_name_or_path": make_model(folder / "tiny", **SHAPE), "peft_config": LORA}
    config = grpo_config(base_config, folder, reward_funcs="support.rl:even_ids", max_completion_length=8)
    return changed(config, {"model": model, "optimizer.lr": 1e-2, "save_folder": str(folder / "run")})


@pytest.fixture(scope="module")
def vllm(in_process):
    with running_vllm(in_process) as answer:
        yield answer


@pytest.fixture
def server(vllm):
    with Front(vllm) as front:
        yield front


@pytest.fixture
def config(in_process, server, tmp_path):
    return changed(in_process, {"objective.sampler.url": server.url, "save_folder": str(tmp_path / "run")})


def train(config, changes=()):
    return llmfoundry.train(changed(config, dict(changes))).folder


def refusal(config, changes=()):
    """Returns the one error that `validate` reports."""
    (found,) = llmfoundry.validate(changed(config, dict(changes)))["errors"]
    return found["message"]


def column(run, name):
    return [line[name] for line in steps_of(run)]


def assert_same_curve(run, twin):
    """The loss is left out, for it is 0 but for rounding."""
    for name in ("tokens", "reward", "grad_norm"):
        assert column(run, name) == pytest.approx(column(twin, name), rel=1e-3), name


def going_away(server, steps):
    """The server ends each connection from the moment that it is asked to sample with the adapter of that step."""
    is_away = threading.Event()

    def answer(route, body):
        if route == "completions" and steps_of_adapter(body) >= steps:
            is_away.set()
        return None if is_away.is_set() else server.vllm(route, body)

    server.answer = answer


def test_the_next_batch_is_sampled_while_this_one_trains(config, server):
    asked, most_loaded = threading.Semaphore(0), []

    def answer(route, body):
        if route == "completions" and steps_of_adapter(body) >= 0:
            most_loaded.append(len(server.adapters()))
            asked.release()
        return server.vllm(route, body)

    class WaitingForTheSecondBatch(llmfoundry.Callback):
        def on_step_end(self, run):
            assert run.step > 1 or all(asked.acquire(timeout=60) for _ in range(12))

    server.answer = answer
    run = llmfoundry.train(config, callbacks=[WaitingForTheSecondBatch()]).folder
    assert column(run, "sampler_lag") == [0, 1, 1, 1, 1, 1]
    first, *stale = column(run, "sampler_gap")
    assert first < ROUNDING < min(stale)
    assert_each_example_once_per_epoch(run, PROMPTS, steps_per_epoch=3, epochs=2)
    assert most_loaded == [1] * (2 * PROMPTS * 3)
    assert not [*server.adapters(), *run.glob("sampler-*"), *run.glob("trial-*")]
    assert "vllm" not in sys.modules


def test_a_batch_with_several_updates_is_followed_by_one_that_is_one_step_stale(config):
    run = train(config, {"objective.num_iterations": 2, "max_duration": "1ep"})
    assert column(run, "sampler_lag") == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("fast_path", [True, False])
def test_temperature_and_top_p_do_not_distort_the_importance_weights(config, fast_path):
    run = train(config, LIMITS | NOT_AHEAD | {"fast_path": fast_path, "max_duration": "1ep"})
    assert column(run, "sampler_lag") == [0] * 3
    assert max(column(run, "sampler_gap")) < ROUNDING


@needs_the_stand_in
def test_the_same_replies_give_the_curve_of_the_process(config, tmp_path):
    twin = train(config, LIMITS | {"objective.sampler": None, "save_folder": str(tmp_path / "twin")})
    assert_same_curve(train(config, LIMITS | NOT_AHEAD), twin)


@needs_the_stand_in
def test_tool_turns_are_those_of_the_process(base_config, tmp_path):
    config = changed(tool_config(base_config, tmp_path), {"model.peft_config": LORA, "max_duration": "2ba"})
    twin = train(config, {"save_folder": str(tmp_path / "twin")})
    with Front(StandIn(config["model"]["pretrained_model_name_or_path"], context=2048)) as server:
        run = train(config, {"objective.sampler.url": server.url, "save_folder": str(tmp_path / "run")} | NOT_AHEAD)
    assert sum(route == "completions" for route, _ in server.requests) > 1 + 4 * 3
    assert max(column(run, "sampler_gap")) < ROUNDING
    assert_same_curve(run, twin)


def test_a_student_samples_from_the_server(config, server):
    teacher, sampler = config["model"]["pretrained_model_name_or_path"], {"url": server.url}
    distill = {"name": "distill", "on_policy": True, "teacher": teacher, "max_completion_length": 8, "sampler": sampler}
    run = train(config, {"objective": distill, "max_duration": "1ep"})
    assert column(run, "sampler_lag") == [0, 1, 1]


@pytest.mark.parametrize("changes", [{"precision": "amp_bf16"}, {"model.load_in_4bit": True}], ids=["bf16", "qlora"])
def test_rounding_and_a_quantized_base_raise_no_alarm(config, changes):
    new = {"model.peft_config.init_lora_weights": True, "optimizer.lr": 1e-4}
    assert len(steps_of(train(config, new | changes))) == 6


def test_a_sampler_with_old_weights_is_noticed(config, server):
    first = []

    def answer(route, body):
        if steps_of_adapter(body) < 0:
            return server.vllm(route, body)
        if route == "completions":
            return server.vllm(route, body | {"model": first[0]})
        first.append(body["lora_name"])
        return server.vllm(route, body) if len(first) == 1 else (200, "Success")

    server.answer = answer
    with pytest.raises(SamplerError, match=r"(?s)samples with older weights.*Step 2 is saved"):
        train(config, {"objective.num_generations": 6})


def test_another_model_is_noticed_by_its_name_or_else_by_its_log_probabilities(config, tmp_path):
    served = config["model"]["pretrained_model_name_or_path"]
    other = {"model.pretrained_model_name_or_path": make_model(tmp_path / "other", **SHAPE, initializer_range=0.2)}
    assert re.search(r"(?s)has \S+tiny, and not \S+other.*sampler\.model.*vllm serve \S+other", refusal(config, other))
    with pytest.raises(SamplerError, match="seems to have another model"):
        train(config, other | {"objective.sampler.model": served})


@needs_the_stand_in
def test_raw_log_probabilities_are_noticed_where_they_matter(config, server):
    raw = StandIn(config["model"]["pretrained_model_name_or_path"], is_processed=False)
    server.answer = raw
    assert llmfoundry.validate(config)["status"] == "passed"
    assert "--logprobs-mode processed_logprobs" in refusal(config, LIMITS)
    # As if the server had been restarted without the flag.
    server.answer = lambda route, body: (raw if steps_of_adapter(body) >= 0 else server.vllm)(route, body)
    with pytest.raises(SamplerError, match="leaves the temperature and top-p out"):
        train(config, LIMITS)


def test_a_restarted_server_gets_the_adapter_again(config, server):
    once = threading.Lock()

    def answer(route, body):
        if route == "completions" and steps_of_adapter(body) == 1 and once.acquire(blocking=False):
            return server.forget_adapters()
        return server.vllm(route, body)

    server.answer = answer
    assert len(steps_of(train(config, {"max_duration": "1ep"}))) == 3
    assert sum(route == "load_lora_adapter" and steps_of_adapter(body) == 1 for route, body in server.requests) > 1


def test_a_run_whose_server_goes_away_saves_and_resumes_with_another_or_none(config, server, tmp_path):
    going_away(server, steps=1)
    stopped = invoke("train", write_config(tmp_path / "run.json", changed(config, IMPATIENT)), status=2).stderr
    assert re.search(r"(?s)does not answer.*vllm serve.*Step 2 is saved", stopped)
    _, *resume = shlex.split(re.search(r"llmfoundry train .*", stopped)[0])
    with Front(server.vllm) as other:
        going_away(other, steps=3)
        assert "Step 4 is saved" in invoke(*resume, f"objective.sampler.url={other.url}", status=2).stderr
    invoke(*resume, "objective.sampler.url=null")
    assert_each_example_once_per_epoch(config["save_folder"], PROMPTS, steps_per_epoch=3, epochs=2)


def test_a_signal_ends_the_wait_for_a_server(config, server):
    def answer(route, body):
        if route == "load_lora_adapter" and steps_of_adapter(body) == 1:
            return signal.raise_signal(signal.SIGUSR1)
        return server.vllm(route, body)

    server.answer = answer
    with pytest.raises(SamplerError, match="Step 1 is saved") as raised:
        train(config, {"objective.sampler.retry_seconds": 60})
    assert "within 60 seconds" not in str(raised.value)
    assert sum(route == "load_lora_adapter" and steps_of_adapter(body) == 1 for route, body in server.requests) < 5


def test_sending_weights_cannot_hang(config, server):
    has_stopped = threading.Event()

    def answer(route, body):
        if route == "load_lora_adapter" and steps_of_adapter(body) == 1:
            return has_stopped.wait() and None
        return server.vllm(route, body)

    server.answer = answer
    try:
        with pytest.raises(SamplerError, match=r"(?s)timed out.*Step 1 is saved"):
            train(config, IMPATIENT | {"objective.sampler.timeout": 20 if REAL else 5})
    finally:
        has_stopped.set()


def test_the_adapters_of_a_killed_attempt_are_removed(config, server, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("llmfoundry.training.server_policy.ServerPolicy._discard_adapters", lambda self: None)
        run = train(config, {"max_duration": "1ba"})
    assert len(server.adapters()) == len([*run.glob("sampler-*/*")]) == 1
    left = [*run.glob("sampler-*/*")]
    train(config, {"max_duration": "2ba", "autoresume": True})
    assert not server.adapters()
    assert [*run.glob("sampler-*/*")] == left

    # The next attempt lasts longer than a reply may take.
    clock = itertools.count(step=1000)
    monkeypatch.setattr("llmfoundry.training.server_policy.time", SimpleNamespace(monotonic=lambda: next(clock)))
    train(config, {"max_duration": "3ba", "autoresume": True})
    assert not [*run.glob("sampler-*")]


@pytest.mark.parametrize("steps", [-1, 1], ids=["trial", "run"])
@pytest.mark.parametrize("outcome", [None, error(504, "Gateway Timeout")], ids=["dropped", "proxy"])
def test_a_request_without_an_answer_keeps_its_files(config, server, steps, outcome):
    def answer(route, body):
        return outcome if route == "completions" and steps_of_adapter(body) == steps else server.vllm(route, body)

    server.answer = answer
    with pytest.raises(SamplerError):
        train(config, IMPATIENT)
    *earlier, last = [Path(body["lora_path"]) for route, body in server.requests if route == "load_lora_adapter"]
    assert (last / "adapter_model.safetensors").exists()
    assert not [*server.adapters(), *filter(Path.exists, earlier)]


def test_a_run_that_stops_while_it_samples_ahead_keeps_the_files(config, server):
    has_stopped = threading.Event()

    def answer(route, body):
        if route == "completions" and steps_of_adapter(body) == 1:
            return has_stopped.wait() and None
        return server.vllm(route, body)

    class Failing(llmfoundry.Callback):
        def on_step_end(self, run):
            assert run.step < 2, "enough"

    server.answer = answer
    try:
        with pytest.raises(Exception, match="enough"):
            llmfoundry.train(config, callbacks=[Failing()])
    finally:
        has_stopped.set()
    assert len([*Path(config["save_folder"]).glob("sampler-*/*-step-1/*.safetensors")]) == 1


def test_a_crowded_server_that_resets_connections_costs_no_files(config, server, monkeypatch):
    accept, once = server.verify_request, threading.Lock()

    def reset_one(connection, address):
        is_sampling = server.requests and steps_of_adapter(server.requests[-1][1]) == 0
        if is_sampling and once.acquire(blocking=False):
            connection.recv(1)
            connection.close()
            return False
        return accept(connection, address)

    monkeypatch.setattr(server, "verify_request", reset_one)
    assert not [*train(config, {"max_duration": "1ba"}).glob("sampler-*")]
    assert once.locked()


def test_a_server_needs_only_three_routes_and_no_proxy_is_asked(config, server, monkeypatch):
    server.answer = lambda route, body: error(404, "Not Found") if route == "models" else server.vllm(route, body)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    assert len(steps_of(train(config, {"objective.sampler.url": f"{server.url}/v1/", "max_duration": "1ba"}))) == 1


def test_the_key_is_not_stored_and_a_stored_run_needs_no_server(config, server, monkeypatch, tmp_path):
    server.key = key = "k3y-of-the-s3rver"
    assert "needs its API key in VLLM_API_KEY" in refusal(config)
    monkeypatch.setenv("VLLM_API_KEY", key)
    monkeypatch.setenv("SERVER", server.url)
    server.answer = lambda route, body: error(400, f"{key} is not welcome")
    assert "*** is not welcome" in refusal(config)

    server.answer = server.vllm
    changes = {"objective.sampler.url": "${oc.env:SERVER}", "max_duration": "1ba", "train_loader.dataset.holdout": 0.2}
    run = train(config, changes)
    assert not [each for each in run.rglob("*") if each.is_file() and key.encode() in each.read_bytes()]
    server.requests.clear()
    invoke("eval", run)
    monkeypatch.delenv("SERVER")
    invoke("generate", run, "--prompt", "Hello", "--max-new-tokens", 2)
    invoke("export", run, "--out", tmp_path / "exported")
    assert not server.requests


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("model.peft_config", None, "only an adapter"),
        ("model.peft_config.use_dora", True, "DoRA"),
        ("model.peft_config.modules_to_save", ["norm"], "layers trained whole"),
        ("model.peft_config.trainable_token_indices", [2], "<|im_start|>"),
        ("model.peft_config.r", 513, "no rank above 512"),
        ("objective.temperature", 3, "0.01 to 2"),
    ],
)
def test_what_no_server_can_do_is_refused_by_its_key(config, server, key, value, reason):
    message = refusal(config, {key: value})
    assert all(each in message for each in (f"{key}:", reason, "remove objective.sampler"))
    assert not server.requests


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"model.peft_config.r": 20}, "rank 20 is greater.*--max-lora-rank 32"),
        ({"objective.max_completion_length": 470}, "has a context of.*--max-model-len 512 "),
    ],
)
def test_a_server_that_is_too_small_is_refused_with_the_command_for_another(config, server, changes, pattern):
    if not REAL:
        server.answer = StandIn(config["model"]["pretrained_model_name_or_path"], context=100)
    assert re.search(f"(?s){pattern}", refusal(config, changes))


def test_a_server_that_cannot_load_adapters_is_refused(config, server, tmp_path):
    def without_the_route(route, body):
        return (404, {"detail": "Not Found"}) if "adapter" in route else server.vllm(route, body)

    def in_a_container(route, body):
        path = body.get("lora_path", "")
        return server.vllm(route, body | ({"lora_path": f"{path}/unseen"} if path and "mounted" not in path else {}))

    server.answer = without_the_route
    assert re.search(r"(?s)does not load adapters.*VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", refusal(config))
    server.answer = in_a_container
    assert re.search(r"cannot see the adapter.*objective\.sampler\.adapter_folder", refusal(config))
    (mounted := tmp_path / "mounted").mkdir()
    train(config, {"objective.sampler.adapter_folder": str(mounted), "max_duration": "1ba"})
    assert not [*mounted.iterdir()]


def test_answers_of_another_kind_are_refused(config, server):
    server.answer = lambda route, body: (200, {"choices": [{}]}) if "prompt" in body else server.vllm(route, body)
    assert "does not answer as vLLM does" in refusal(config)


def test_no_weights_load_without_a_server(config, monkeypatch):
    monkeypatch.delattr("llmfoundry.training.job._train")
    with pytest.raises(SamplerError, match=r"(?s)does not answer.*vllm serve \S+tiny --enable-lora"):
        train(config, {"objective.sampler.url": f"http://127.0.0.1:{free_port()}"})


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://127.0.0.1:port", "http://me:s3cret-word@127.0.0.1:8000"])
def test_a_bad_address_is_refused(config, url):
    with pytest.raises(ConfigError, match=r"objective\.sampler\.url") as raised:
        load_config(changed(config, {"objective.sampler.url": url}))
    assert "s3cret" not in str(raised.value)


@pytest.mark.launches
def test_ranks_agree_with_one_process_and_stop_together(config, server, tmp_path):
    config = changed(config, LIMITS | {"max_duration": "1ep"})
    layouts = {name: ENGINES[name] for name in ("ddp", "fsdp", "zero3")} | {"split": {"context_parallel_size": 2}}
    jobs = [changed(config, {**each, "save_folder": str(tmp_path / name)}) for name, each in layouts.items()]
    with Front(server.vllm) as failing:
        going_away(failing, steps=1)
        lost = ENGINES["fsdp"] | {"objective.sampler.url": failing.url, "save_folder": str(tmp_path / "lost")}
        (file := tmp_path / "jobs.json").write_text(json.dumps([*jobs, changed(config, IMPATIENT | lost)]))
        done = finish(start_composer("-n", 2, ROOT / "tests/support/scripts/train_each.py", file))
    assert "Step 2 is saved" in done.stderr, done.stderr[-5000:]
    assert Path(tmp_path, "lost/checkpoints/step-2").exists()

    alone = train(config)
    for run in (tmp_path / name for name in layouts):
        assert column(run, "sampler_gap")[0] < ROUNDING
        if not REAL:
            assert_same_curve(run, alone)
