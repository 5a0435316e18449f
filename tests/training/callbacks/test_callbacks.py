"""The interface, through callbacks of the tests' own."""

import os
import signal

import pytest
import torch
import transformers
from support import ROOT
from support.commands import finish, invoke, start_composer
from support.configs import changed, write_config
from support.runs import assert_same_curve, evaluations_of, read_state, steps_of

import llmfoundry
from llmfoundry import Callback
from llmfoundry.utils.exceptions import ConfigError, TrainingInterruptedError, UserCodeError


class Hooks(Callback):
    def __init__(self, **hooks):
        vars(self).update(hooks)


class Counting(Callback):
    def __init__(self, by):
        self.count, self._by = 0, by

    def on_step_end(self, run):
        self.count += self._by

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def _noting(name, calls):
    hooks = "on_start", "on_step_end", "on_evaluation", "on_save", "on_end"
    return Hooks(**{hook: lambda run, *_, hook=hook: calls.append((name, hook, run.step)) for hook in hooks})


def _train(config, *callbacks, listen=None):
    return llmfoundry.train(config, callback=listen, callbacks=callbacks)


def _evaluated(config, chats):
    return changed(config, {"eval_loader.dataset.path": chats, "eval_interval": "3ba", "save_interval": "3ba"})


def test_a_logged_figure_that_is_no_number_is_written_as_null(config, chats):
    logging = Hooks(
        on_step_end=lambda run: run.log(ratio=float("nan")), on_evaluation=lambda run, _: run.log(ratio=float("inf"))
    )
    result = _train(_evaluated(config, chats) | {"max_duration": "1ba"}, logging)

    assert [line["ratio"] for line in (*steps_of(result), *evaluations_of(result))] == [None, None]
    assert llmfoundry.report(result).exists()


def test_hooks_come_in_order_and_what_they_log_is_written(config, chats):
    calls, lines = [], []
    logging = Hooks(
        on_step_end=lambda run: run.log(double=2 * run.metrics["loss"], weight=run.model.lm_head.weight[0, 0].detach()),
        on_evaluation=lambda run, figures: run.log(half=figures["loss"] / 2),
    )
    config = _evaluated(config, chats) | {"max_duration": "4ba", "eval_first": True}
    result = _train(config, _noting("first", calls), _noting("second", calls), logging, listen=lines.append)

    expected = [("on_start", 0), ("on_evaluation", 0), ("on_step_end", 1), ("on_step_end", 2)]
    expected += [(hook, step) for step in (3, 4) for hook in ("on_step_end", "on_evaluation", "on_save")]
    in_order = [(name, *call) for call in expected for name in ("first", "second")]
    assert calls == [*in_order, ("second", "on_end", 4), ("first", "on_end", 4)]

    steps, evaluations = steps_of(result.folder), evaluations_of(result.folder)
    assert [line["double"] for line in steps] == [2 * line["loss"] for line in steps]
    assert steps[1]["weight"] != steps[2]["weight"]
    assert [line["half"] for line in evaluations] == [line["loss"] / 2 for line in evaluations]
    assert (result.metrics["double"], result.metrics["eval/half"]) == (steps[-1]["double"], evaluations[-1]["half"])
    assert [line for line in lines if "eval" not in line] == steps


def test_a_stopped_run_has_its_model_and_goes_on_with_each_callbacks_state(config, tmp_path, capsys):
    copies = {"hf_checkpointer": {"save_folder": str(tmp_path), "save_interval": "100ba"}}
    config |= {"autoresume": True, "callbacks": copies}
    run = _train(config, Counting(1), Counting(10), Hooks(on_step_end=lambda run: run.step == 2 and run.stop())).folder
    assert "a callback has ended the run at step 2" in capsys.readouterr().err
    assert read_state(run, 2)["callbacks"] == {"Counting": {"count": 2}, "Counting 2": {"count": 20}}
    assert all((each / "model.safetensors").exists() for each in (run / "final", tmp_path / "huggingface/ba2"))

    ones, tens, new = Counting(1), Counting(10), Counting(100)
    _train(config, Hooks(), ones, tens, new)
    assert (ones.count, tens.count, new.count) == (6, 60, 400)


@pytest.mark.parametrize(
    ("hooks", "error", "words", "step"),
    [
        ({"on_step_end": lambda run: os.kill(os.getpid(), signal.SIGTERM)}, TrainingInterruptedError, None, 1),
        ({"on_step_end": lambda run: run.log(loss=0)}, UserCodeError, "the run's own 'loss'", 1),
        ({"on_start": lambda run: run.log(early=0)}, UserCodeError, "Call it in on_step_end", 0),
        ({"state_dict": lambda: {"seen": {1}}}, UserCodeError, "callbacks.1: Hooks must return JSON", 0),
        ({"on_end": lambda run: 1 / 0}, UserCodeError, "ZeroDivisionError", 2),
    ],
)
def test_whatever_ends_a_run_the_other_callbacks_end_too(config, hooks, error, words, step):
    ends = []
    other = Hooks(on_end=lambda run: ends.append((run.step, run.error)))
    with pytest.raises(error, match=words) as raised:
        _train(config | {"max_duration": "2ba"}, other, Hooks(**hooks))
    assert ends == [(step, raised.value)]


@pytest.mark.parametrize("own_interval", [None, "2ba"])
def test_a_step_that_on_save_makes_the_last_is_evaluated_and_saved(config, chats, tmp_path, own_interval):
    copies = {"hf_checkpointer": {"save_folder": str(tmp_path), "save_interval": "100ba"}}
    config = _evaluated(config, chats) | {"callbacks": copies, "keep_best": True, "eval_interval": "100ba"}
    steps = []
    stopping = Hooks(on_save=lambda run: (steps.append(run.step), run.stop()), save_interval=own_interval)
    run = _train(config | {"save_interval": "100ba" if own_interval else "2ba"}, stopping).folder
    (evaluation,) = evaluations_of(run)
    assert (steps, len(steps_of(run)), evaluation["step"]) == ([2], 2, 2)
    assert read_state(run, 2)["eval_loss"] == evaluation["loss"]
    assert (tmp_path / "huggingface/ba2/model.safetensors").exists()


@pytest.mark.parametrize(("hook", "step"), [("on_step_end", 3), ("on_evaluation", 3), ("on_step_end", 6)])
def test_an_error_saves_its_step_and_the_mended_run_loses_nothing(config, chats, tmp_path, capsys, hook, step):
    code = "from llmfoundry import Callback\nclass Mine(Callback):\n    def {}(self, run, *_):\n        {}\n"
    (tmp_path / "mine.py").write_text(code.format(hook, f"1 / (run.step - {step})"))
    config = _evaluated(config, chats) | {"save_interval": "100ba", "keep_best": True}
    file = write_config(tmp_path / "run.yaml", config | {"callbacks": {"custom": ["mine.py:Mine"]}})
    with pytest.raises(UserCodeError, match=r"callbacks.custom.0: Mine raised ZeroDivision.*mine.py:4: 1 /") as raised:
        llmfoundry.train(file)
    assert f"Step {step} is saved" in str(raised.value)

    (tmp_path / "mine.py").write_text(code.format(hook, "pass"))
    resumed = invoke(*str(raised.value).splitlines()[-1].split()[1:])
    assert "The code of callbacks.custom.0, Mine, has changed" in resumed.stderr
    assert_same_curve(config["save_folder"], _train(config | {"save_folder": str(tmp_path / "unbroken")}).folder)
    assert read_state(config["save_folder"], 6)["eval_loss"] == evaluations_of(config["save_folder"])[-1]["loss"]


@pytest.mark.parametrize("key", ["token_loss", "scorer"])
def test_an_error_in_a_loss_or_a_scorer_saves_the_last_whole_step(config, chats, tmp_path, key):
    is_broken = []

    def token_loss(log_probs):
        return -log_probs / (1 / (not is_broken))

    def scorer(completions):
        return [1 / (not is_broken)] * len(completions)

    own = {"objective": {"token_loss": token_loss}} if key == "token_loss" else {"metrics": [scorer]}
    config = _evaluated(config, chats) | own | {"task": {"max_new_tokens": 1}, "max_duration": "3ba"}
    with pytest.raises(
        UserCodeError, match=f"(?s){key} raised ZeroDivisionError.*Step {2 + (key == 'scorer')} is saved"
    ):
        _train(config, Hooks(on_step_end=lambda run: run.step == 2 and is_broken.append(True)))
    is_broken.clear()
    resumed = _train(config | {"autoresume": True}).folder
    assert_same_curve(resumed, _train(config | {"save_folder": str(tmp_path / "unbroken")}).folder)


@pytest.mark.parametrize("is_evaluation", [False, True])
def test_an_error_of_the_listening_function_saves_its_step_and_is_raised_as_itself(config, chats, is_evaluation):
    config, own = _evaluated(config, chats) | {"save_interval": "100ba", "max_duration": "4ba"}, LookupError("mine")
    steps = []

    def listen(line):
        if line["step"] == 3 and ("eval" in line) == is_evaluation:
            raise own

    with pytest.raises(LookupError, match="Step 3 is saved") as raised:
        _train(config, listen=listen)
    assert raised.value is own
    run = _train(config | {"autoresume": True}, Hooks(on_step_end=lambda run: steps.append(run.step))).folder
    assert (steps, [line["step"] for line in evaluations_of(run)]) == ([4], [3, 4])


def test_a_token_loss_that_turns_nan_is_named_and_makes_no_update(config, tmp_path):
    offsets = []
    config |= {"objective": {"token_loss": lambda log_probs: sum(offsets) - log_probs}, "max_duration": "3ba"}
    with pytest.raises(UserCodeError, match=r"(?s)objective.token_loss: lambda gave the loss nan.*Step 2 is saved"):
        _train(config, listen=lambda line: line["step"] == 2 and offsets.append(float("nan")))
    offsets.clear()
    resumed = _train(config | {"autoresume": True}).folder
    assert_same_curve(resumed, _train(config | {"save_folder": str(tmp_path / "unbroken")}).folder)


@pytest.mark.parametrize("is_changed", [False, True])
def test_the_figures_of_a_changed_scorer_are_not_compared_with_its_earlier_ones(config, chats, capsys, is_changed):
    calls, factor = [], 100

    def falling(completions, trainer_state):
        calls.append(completions)
        return [factor / (1 + trainer_state.global_step)] * len(completions)

    config = _evaluated(config, chats) | {"metrics": [falling], "best_metric": "falling", "keep_best": True}
    config |= {"task": {"max_new_tokens": 1}, "eval_interval": "1ba", "autoresume": True}
    _train(config | {"max_duration": "1ba"})
    factor = 10 if is_changed else 100
    assert _train(config | {"max_duration": "2ba"}).metrics["eval/falling"] == pytest.approx(
        10 / 3 if is_changed else 50
    )
    assert ("falling, has changed" in capsys.readouterr().err) == is_changed


def test_a_hook_may_run_the_model_and_leave_it_in_eval_mode(config, tmp_path):
    ids, logits = torch.tensor([[5, 6, 7]]), []

    @torch.no_grad()
    def probe(run):
        logits.append(run.model.eval()(ids).logits)
        run.model.generate(ids, max_new_tokens=2)

    # A model in eval mode would get the cross-entropy in place of this loss.
    config |= {"objective": {"token_loss": lambda log_probs: -2 * log_probs}, "max_duration": "2ba"}
    run = _train(config, Hooks(on_step_end=probe)).folder
    assert_same_curve(run, _train(config | {"save_folder": str(tmp_path / "plain")}).folder, rel=0)
    torch.testing.assert_close(logits[-1], transformers.AutoModelForCausalLM.from_pretrained(run / "final")(ids).logits)


class Misspelt(Callback):
    def on_step_ends(self, run): ...
    def load_statedict(self, state): ...
    def on_evaluation(self, run): ...


@pytest.mark.parametrize(
    ("callback", "words"),
    [
        (Misspelt, r"(?s)3 problems.*nearest hook is load_state_dict.*must take \(self, run, figures\).*on_step_end\."),
        (Counting, "made without arguments"),
        (Hooks(save_interval="often"), "must be an interval"),
        (print, "must be a subclass of llmfoundry.Callback"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_anything_is_loaded(config, callback, words):
    with pytest.raises(ConfigError, match=words):
        _train(config, callback)
    assert llmfoundry.validate(config | {"callbacks": {"custom": [callback]}})["status"] == "failed"


@pytest.mark.launches
def test_one_rank_of_two_stops_both_and_its_failure_ends_both(base_config, chats, tmp_path):
    file = write_config(tmp_path / "run.yaml", _evaluated(base_config, chats))
    done = finish(start_composer("-n", 2, ROOT / "tests/support/scripts/with_callbacks.py", file), timeout=300)
    for run in (tmp_path / hook for hook in ("on_step_end", "on_evaluation", "on_save")):
        assert (len(steps_of(run)), read_state(run, 3)["clock"]["steps"]) == (3, 3), done.stderr
        assert (run / "final/model.safetensors").exists()

    assert (done.returncode, "the real cause" in done.stderr) == (1, True), done.stderr
    assert not (tmp_path / "failed/final").exists()
    assert read_state(tmp_path / "failed", 3)["unevaluated"] == ["eval"]
    for rank in range(2):
        assert (tmp_path / f"ends{rank}.txt").read_text().splitlines() == [*["3 NoneType"] * 3, "3 UserCodeError"]
