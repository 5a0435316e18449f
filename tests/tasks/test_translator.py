"""Training from an eole YAML, and using what it gives."""

import shutil
from itertools import pairwise

import ctranslate2
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor
from support import ROOT
from support.commands import invoke, run_command, train_on_ranks
from support.configs import ENGINES, changed, write_config
from support.runs import assert_same_curve, evaluations_of, steps_of, stored_tensors
from support.translators import TRAINS, lines_of, make_recipe, write_corpus

import llmfoundry
from llmfoundry.data.translation.vocabulary import Vocabularies
from llmfoundry.models.translator import Translator, _dropout
from llmfoundry.utils.exceptions import CheckpointError

DROPOUT = {"training.dropout": [0.3, 0.1], "training.attention_dropout": [0.1, 0.2], "training.dropout_steps": [0, 4]}
# An untrained model writes to the limit, which takes longer than the rest of its run.
TRANSLATING = {"valid_metrics": ["BLEU"]}
SHARED = {
    "share_vocab": True,
    "model.share_embeddings": True,
    "model.share_decoder_embeddings": True,
    "model.add_qkvbias": True,
    "model.add_ffnbias": True,
    "model.mlp_activation_fn": "gelu",
}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return make_recipe(tmp_path_factory.mktemp("recipe"))


@pytest.fixture(scope="module")
def reference(recipe):
    return llmfoundry.train(recipe).folder


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        invoke("train", ROOT / "yamls/eole/tiny.yaml", "training.valid_steps=400")
    return folder / "runs/tiny"


def _in(folder, recipe, changes=()):
    return changed(recipe, {"training.model_path": str(folder), **dict(changes)})


def _weights(run):
    return load_file(run / "final/model.safetensors")


def _greedy_by_ctranslate2(folder, lines, source="src", target="tgt"):
    source, target = (SentencePieceProcessor(str(folder / f"{side}.spm.model")) for side in (source, target))
    results = ctranslate2.Translator(str(folder)).translate_batch(source.encode(lines, out_type=str), beam_size=1)
    return [target.decode(each.hypotheses[0]) for each in results]


def test_the_sliced_head_agrees_with_whole_logits(recipe, reference, tmp_path):
    assert_same_curve(llmfoundry.train(_in(tmp_path, recipe, {"fast_path": False})).folder, reference)


def test_the_rate_is_noams_and_the_divisor_is_eoles(recipe, reference, tmp_path):
    assert [line["lr"] for line in steps_of(reference)] == pytest.approx(
        [0.2 * 26**-0.5 * min(step**-0.5, step / 8) for step in range(1, 7)]
    )
    by_pairs = steps_of(llmfoundry.train(_in(tmp_path, recipe, {"training.normalization": "sents"})).folder)[0]
    pieces = by_pairs["labelled_tokens"] - by_pairs["examples"]
    assert by_pairs["grad_norm"] * by_pairs["examples"] == pytest.approx(
        steps_of(reference)[0]["grad_norm"] * pieces, rel=1e-4
    )


def test_the_average_is_eoles_and_is_what_final_holds(recipe, tmp_path):
    run = llmfoundry.train(_in(tmp_path, recipe, {"training.save_checkpoint_steps": 1})).folder
    stored = [stored_tensors(run, step) for step in range(1, 7)]
    assert torch.equal(stored[0]["average/generator.bias"], stored[0]["weight/generator.bias"])
    for step, (before, after) in enumerate(pairwise(stored), start=2):
        expected = before["average/generator.bias"].lerp(after["weight/generator.bias"], 9 / (step + 10))
        torch.testing.assert_close(after["average/generator.bias"], expected)
    assert torch.equal(_weights(run)["generator.bias"], stored[-1]["average/generator.bias"])


def test_dropout_has_its_rate_and_keeps_the_mean():
    module = torch.nn.Module()
    module.config = transformers.PreTrainedConfig(dropout=0.3)
    torch.manual_seed(0)
    values = _dropout(torch.ones(333, 1001), module)
    assert ((values == 0).float().mean().item(), values.mean().item()) == pytest.approx((0.3, 1), abs=0.005)
    assert _dropout(torch.ones(9), module.eval()).sum() == 9


def test_a_resumed_run_has_the_unbroken_curve_with_dropout_and_averaging(recipe, reference, tmp_path):
    whole = llmfoundry.train(_in(tmp_path / "whole", recipe, DROPOUT)).folder
    assert steps_of(whole)[0]["loss"] != steps_of(reference)[0]["loss"]

    def fail(line):
        if line["step"] == 5:
            raise MemoryError

    with pytest.raises(MemoryError):
        llmfoundry.train(_in(tmp_path / "broken", recipe, DROPOUT), callback=fail)
    invoke("train", tmp_path / "broken/config.yaml", "training.batch_size=200", "autoresume=true", status=2)
    invoke("train", tmp_path / "broken/config.yaml", f"training.train_from={tmp_path}/broken")
    assert_same_curve(tmp_path / "broken", whole, rel=0)
    torch.testing.assert_close(_weights(tmp_path / "broken"), _weights(whole), rtol=0, atol=0)


@pytest.mark.launches
def test_every_engine_on_two_ranks_has_the_curve_of_one(recipe, tmp_path):
    # Each generated token is a round of collectives, so few and short pairs are translated, and only once.
    few = write_corpus(tmp_path, "valid", ["The bus", "ferry", "Monday"], ["Der Bus", "Bus", "Montag"])
    recipe = changed(recipe, {"data.valid": few, "training.train_steps": 3, **TRANSLATING})
    reference = llmfoundry.train(_in(tmp_path / "one", recipe)).folder
    on_two = {"training.world_size": 2, "training.accum_count": [1]}
    train_on_ranks(2, [_in(tmp_path / name, recipe, on_two | engine) for name, engine in ENGINES.items()], tmp_path)
    for name in ENGINES:
        assert_same_curve(tmp_path / name, reference, rel=1e-3)
        assert evaluations_of(tmp_path / name)[-1]["chrf"] == pytest.approx(
            evaluations_of(reference)[-1]["chrf"], abs=0.5
        )
        torch.testing.assert_close(_weights(tmp_path / name), _weights(reference), atol=2e-3, rtol=0)


@pytest.mark.launches
def test_world_size_starts_that_many_ranks(recipe, reference, tmp_path):
    on_two = _in(tmp_path / "run", recipe, {"training.world_size": 2, "training.accum_count": [1]})
    done = run_command("train", write_config(tmp_path / "recipe.yaml", on_two))
    assert "DDP on 2 ranks" in done.stderr
    assert_same_curve(tmp_path / "run", reference, rel=1e-3)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_half_precision_stays_near(recipe, reference, tmp_path, dtype):
    run = llmfoundry.train(_in(tmp_path, recipe, {"training.compute_dtype": dtype, **TRANSLATING})).folder
    assert_same_curve(run, reference, rel=0.1)


@pytest.mark.parametrize("start", ["final", "checkpoints/step-6"])
def test_train_from_can_take_the_weights_alone(recipe, reference, tmp_path, start):
    changes = {"train_from": str(reference / start), "reset_optim": "all", "learning_rate": 1e-20, "train_steps": 1}
    run = llmfoundry.train(
        _in(tmp_path, recipe, {"training": recipe["training"] | changes | {"model_path": str(tmp_path)}})
    ).folder
    assert evaluations_of(run)[-1]["loss"] == pytest.approx(evaluations_of(reference)[-1]["loss"], rel=1e-6)
    assert "heads is 2, not 13" in invoke("validate", run / "config.yaml", "model.heads=13", status=2).stderr


def test_train_from_goes_on_with_other_pairs_but_not_another_model(recipe, reference, tmp_path):
    more = {"training.train_from": str(reference), "training.train_steps": 8, "data.train": recipe["data"]["valid"]}
    assert [line["step"] for line in steps_of(llmfoundry.train(_in(tmp_path / "a", recipe, more)).folder)] == [7, 8]
    with pytest.raises(CheckpointError, match="transformer_ff was 37"):
        llmfoundry.train(_in(tmp_path / "b", recipe, more | {"model.transformer_ff": 40}))


def test_a_tiny_corpus_is_learned_and_scored_as_text(learned):
    assert evaluations_of(learned)[-1]["bleu"] > 95
    done = invoke("translate", learned, "--src", TRAINS / "valid.en", "--ref", TRAINS / "valid.de")
    assert sum(map(str.__eq__, done.stdout.splitlines(), lines_of(TRAINS / "valid.de"))) >= 28
    assert float(done.stderr.split()[1]) > 95


def test_translation_has_a_line_for_each_line(learned, tmp_path):
    sources, targets = lines_of(TRAINS / "train.en"), lines_of(TRAINS / "train.de")
    (tmp_path / "text").write_text("\n".join([sources[0], "", "The bus " * 400, " ", sources[1]]), encoding="utf-8")
    for path in (learned, learned / "checkpoints/step-400"):
        found = invoke("translate", path, "--src", tmp_path / "text", "--batch-size", 2).stdout.split("\n")
        assert [*found[:2], bool(found[2]), *found[3:]] == [targets[0], "", True, "", targets[1], ""]
    said = invoke("translate", learned, "--src", tmp_path / "text", "--ref", TRAINS / "valid.de", status=2).stderr
    assert "has 30 lines" in said


def test_the_cache_gives_the_logits_of_a_whole_forward_in_stock_transformers(learned, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(learned / "final", trust_remote_code=True)
    ids = torch.tensor(Vocabularies.load(learned / "final").source.encode(lines_of(TRAINS / "valid.en")[:1]))
    written = model.generate(ids, output_logits=True, return_dict_in_generate=True)
    whole = Translator.from_pretrained(learned / "final")(ids, decoder_input_ids=written.sequences[:, :-1]).logits
    torch.testing.assert_close(torch.stack(written.logits, 1), whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [[], ["--quantization", "int8"]])
def test_ctranslate2_translates_as_we_do(learned, tmp_path, options):
    said = invoke("export", learned, "--format", "ctranslate2", "--out", tmp_path, *options).stderr
    assert ("the export keeps" in said, "warning" in said) == (True, False)
    names = {"model.bin", "config.json", "source_vocabulary.json", "target_vocabulary.json"}
    assert names < {path.name for path in tmp_path.iterdir()}
    ours = invoke("translate", learned, "--src", TRAINS / "valid.en", "--beam-size", 1).stdout.splitlines()
    assert _greedy_by_ctranslate2(tmp_path, lines_of(TRAINS / "valid.en")) == ours


def test_shared_tables_and_biases_survive_saving_and_export(tmp_path):
    run = llmfoundry.train(changed(make_recipe(tmp_path), SHARED)).folder
    shutil.rmtree(run / "checkpoints")
    model = Translator.from_pretrained(run / "final")
    assert model.generator.weight is model.encoder.embeddings.weight is model.decoder.embeddings.weight
    invoke("export", run, "--format", "ctranslate2", "--out", tmp_path / "out")
    assert {"joint.spm.model", "shared_vocabulary.json"} < {path.name for path in (tmp_path / "out").iterdir()}

    vocabulary = Vocabularies.load(run / "final").source
    source, target = vocabulary.encode(["The train", "Der Zug"])
    pieces = ([[vocabulary.tokens[each] for each in side]] for side in (source, target))
    (theirs,) = ctranslate2.Translator(str(tmp_path / "out")).score_batch(*pieces)
    ours = model(torch.tensor([source]), decoder_input_ids=torch.tensor([[2, *target]])).logits[0].log_softmax(-1)
    assert theirs.log_probs == pytest.approx(ours[range(len(ours)), [*target, 3]].tolist(), abs=1e-4)
