"""Runs with tools: which tokens are trained, what rewards get, the limits, and the same curve everywhere."""

import itertools
import json
import shutil
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from support.commands import train_on_ranks
from support.configs import ENGINES, LORA, changed
from support.models import make_model, make_tokenizer
from support.runs import assert_same_curve, evaluations_of, steps_of
from support.tool_use import add, fail, tool_config, written_call
from transformers.utils import get_json_schema

import llmfoundry
from llmfoundry.config.schema.sampling import SamplingKeys
from llmfoundry.config.user_code import UserCode
from llmfoundry.data.chat.named_templates import TEMPLATES
from llmfoundry.data.chat.replies import ParsedReply, ReplyParser
from llmfoundry.data.chat.template import ChatTemplate
from llmfoundry.data.rows.examples import Chat, exchange
from llmfoundry.distributed.world import World
from llmfoundry.models.generation.generator import Reply, Request
from llmfoundry.objectives.rl.rollouts import SamplingObjective
from llmfoundry.objectives.rl.tools import TOO_LONG, Toolbox
from llmfoundry.objectives.rl.turns import Conversation, converse
from llmfoundry.scoring.completion import Completion
from llmfoundry.scoring.scorer import Scorer
from llmfoundry.utils.exceptions import ConfigError

CHATML = TEMPLATES["chatml"].source


@pytest.fixture(scope="module")
def settings(base_config, tmp_path_factory):
    return tool_config(base_config, tmp_path_factory.mktemp("tools"))


def _train(config, folder, **changes):
    return llmfoundry.train(changed(config, {**changes, "save_folder": str(folder)})).folder


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return _train(settings, tmp_path_factory.mktemp("run"))


def repeat(count: int):
    """Repeats.

    Args:
        count: How often.
    """
    return "x" * count


def _conversation(*texts, limit=500, max_turns=8):
    """The model writes these replies a character at a time, which is not how the tokenizer would."""
    tokenizer, replies, seeds = make_tokenizer(CHATML), iter(texts), set()
    template, end = ChatTemplate(tokenizer), tokenizer.convert_tokens_to_ids("<|im_end|>")
    parser, toolbox = ReplyParser(tokenizer, template), Toolbox(SamplingKeys(tools=[UserCode.of(repeat)]))

    def generate(requests, sampling):
        (request,) = requests
        assert request.seed not in seeds
        seeds.add(request.seed)
        ids = [*itertools.chain(*map(tokenizer.encode, next(replies))), end]
        return [Reply(ids[: request.limit], len(ids) <= request.limit)]

    language = SimpleNamespace(
        tokenizer=tokenizer, template=template, parse_reply=lambda *ids: parser.parse(*ids[:2], [end], ids[2])
    )
    policy = SimpleNamespace(world=World(), language=language, generate=generate, agreed=lambda value: value)
    conversation = Conversation(Chat(exchange("Well?", ""), toolbox.schemas), Request(np.ones(3, int), limit), language)
    converse([conversation], policy, None, toolbox, max_turns)
    assert len(conversation.ids) <= limit
    return conversation


def test_the_sampled_ids_stay_as_they_are():
    texts = written_call("repeat", count=2), "the cat"
    conversation = _conversation(*texts)
    assert sum(conversation.is_sampled) == sum(len(each) + 1 for each in texts)
    assert conversation.earlier[1] == {"role": "tool", "name": "repeat", "content": "xx"}
    assert (conversation.reply.content, conversation.has_ended) == ("the cat", True)


def test_built_in_scorers_compare_the_answer_with_an_answer_and_the_first_call_with_a_call():
    conversation = _conversation(written_call("repeat", count=2), "It is 2.")
    answer = Completion([], conversation.reply, ParsedReply("2", "2"), earlier=conversation.earlier)
    call = replace(answer, reference=ParsedReply("", "", calls=[{"name": "repeat", "arguments": {"count": 2}}]))
    assert Scorer(UserCode("number_match"))([answer]) == [1]
    assert Scorer(UserCode("tool_call_match"))([answer, call]) == [None, 1]


def test_the_limits_hold():
    short, long = written_call("repeat", count=1), written_call("repeat", count=900)
    assert len(_conversation(short, short, short, max_turns=2).earlier) == 2

    conversation = _conversation(f"{long}\n{short}", "a")
    assert [each["content"] for each in conversation.earlier[1:]] == [TOO_LONG.text, "x"]
    assert (conversation.failed_calls, conversation.has_ended) == (1, True)

    without_room = _conversation(short, limit=len(short) + 10)
    assert (without_room.earlier, without_room.has_ended, all(without_room.is_sampled)) == ([], False, True)
    assert not _conversation(short, "a" * 500).has_ended


def test_only_the_models_tokens_are_trained_and_the_rest_is_the_templates(settings, tmp_path, monkeypatch):
    rollouts, given, sample = [], [], SamplingObjective.sample

    def noting(self, step, policy):
        groups = sample(self, step, policy)
        rollouts.extend(self.rollouts)
        return groups

    def reward(completions):
        given[:] = completions
        return [*map(len, completions)]

    monkeypatch.setattr(SamplingObjective, "sample", noting)
    changes = {"objective.reward_funcs": [reward], "objective.num_generations": 8, "max_duration": "1ba"}
    folder = _train(settings, tmp_path, **changes)
    (line,), tokenizer = steps_of(folder), transformers.AutoTokenizer.from_pretrained(folder / "final")
    assert line["labelled_tokens"] == sum(each.length for each in rollouts)
    assert line["tool_calls"] == sum(each["role"] == "tool" for messages in given for each in messages) / 16 > 0.5
    assert 0 < line["tool_failure_share"] < 1

    for rollout, messages in zip(rollouts, given, strict=True):
        ids, labelled = rollout.sequence.ids, rollout.sequence.labelled
        starts = np.flatnonzero(labelled[1:] & ~labelled[:-1]) + 1
        turns = [number for number, each in enumerate(messages) if each["role"] == "assistant"]
        for start, turn in zip(starts, turns, strict=True):
            chat = [*rollout.completion.prompt, *messages[:turn]]
            served = tokenizer.apply_chat_template(chat, [add, fail], add_generation_prompt=True, tokenize=False)
            own = np.flatnonzero(labelled[:start])
            untrained = tokenizer.decode(ids[own[-1] + 1 if turn else 0 : start])
            assert served.endswith(f"</tool_call><|im_end|>{untrained}") if turn else served == untrained


def test_the_stock_path_and_a_resume_have_the_same_curve(settings, run, tmp_path):
    _train(settings, tmp_path, fast_path=False, max_duration="1ba")
    assert_same_curve(_train(settings, tmp_path, fast_path=False, autoresume=True), run)


def test_a_stored_run_is_prompted_as_it_was_trained_and_runs_its_tools_only_if_asked(settings, tmp_path):
    config = changed(settings, {"train_loader.dataset.holdout": 0.4, "model.peft_config": LORA, "max_duration": "1ba"})
    folder = _train(config, tmp_path / "run")
    # As if it had come from someone else.
    moved = shutil.copytree(folder, tmp_path / "moved")
    with pytest.raises(ConfigError, match="--trust-code"):
        llmfoundry.evaluate(moved)
    (found,) = llmfoundry.evaluate(moved, trust_code=True)
    details = [row["details"]["tuned"] for row in found["rows"]]
    assert all(each["earlier"][1]["role"] == "tool" for each in details)
    assert evaluations_of(folder)[-1]["reward"] == pytest.approx(fmean(each["scores"]["reward"] for each in details))

    export = llmfoundry.export(moved, out=tmp_path / "export")
    assert json.loads((export / "tools.json").read_text()) == [*map(get_json_schema, (add, fail))]
    first = [each["function"] for each in details[0]["earlier"][0]["tool_calls"]]
    for model in (moved, export):
        assert llmfoundry.generate(model, found["rows"][0]["prompt"])[0].tool_calls == first


def undocumented(a: int): ...


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokenizer.chat_template": None}, "leaves out the tools.*Set tokenizer.chat_template: chatml"),
        ({"tokenizer.chat_template": CHATML.replace("message['tool_calls'] or ", "")}, "leaves out the model's calls"),
        (
            {
                "tokenizer.chat_template": CHATML.replace(
                    "arguments if arguments is string else arguments | tojson", "1"
                )
            },
            "cannot be read back",
        ),
        ({"tokenizer.chat_template": CHATML.replace("response>\\n' + content", "'")}, "leaves out a tool's result"),
        ({"objective.tools": [undocumented, lambda *a: 0]}, "(?s)2 problems.*no docstring.*takes a otherwise"),
        ({"objective.tools": [add, add]}, "another tool is named add"),
    ],
)
def test_tools_that_cannot_work_are_refused_before_the_weights_load(settings, tmp_path, changes, words):
    with pytest.raises(ConfigError, match=words):
        _train(settings, tmp_path, **changes)


@pytest.mark.launches
def test_two_ranks_have_the_curve_of_one_process(settings, run, tmp_path):
    """In the last step one rank has no prompt, and in others its conversations end before those of the other."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"]["pretrained_model_name_or_path"])
    teacher = make_model(tmp_path / "teacher", tokenizer=tokenizer, max_position_embeddings=2048, hidden_size=32)
    keys = {key: settings["objective"][key] for key in ("tools", "max_turns", "max_completion_length")}
    distill = settings | {"objective": {"name": "distill", "on_policy": True, "teacher": teacher, **keys}}
    cases = [(settings, "fsdp", run), *((distill, each, tmp_path / "alone") for each in ("ddp", "fsdp", "zero3"))]
    _train(distill, tmp_path / "alone")
    jobs = [each | ENGINES[engine] | {"save_folder": tmp_path / str(n)} for n, (each, engine, _) in enumerate(cases)]
    train_on_ranks(2, jobs, tmp_path)
    for job, (*_, alone) in zip(jobs, cases, strict=True):
        assert_same_curve(job["save_folder"], alone)
