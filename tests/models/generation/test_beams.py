"""Our beam search writes what transformers' does, and computes only the rows whose search goes on."""

import numpy as np
import pytest
import torch
import transformers
from support.tasks import make_pretrained

from llmfoundry.models.generation.generator import Decoding, Generator, Request
from llmfoundry.models.optimize import Optimizations, optimize_for_use
from llmfoundry.models.packing import ENCODER_DECODERS
from llmfoundry.models.runner import ModelRunner

CPU = torch.device("cpu")
CASES = [
    *((kind, beams, {}) for kind in ENCODER_DECODERS for beams in (1, 3)),
    ("mbart", 4, {"forced_bos_token_id": 7}),
    ("bart", 2, {"eos_token_id": [1, 5]}),
]


def _replies_and_rows(folder, beams, settings, is_fast):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).requires_grad_(False)
    optimize_for_use(runner := ModelRunner(model), Optimizations(CPU, unpads=is_fast))
    rows, noise = [], torch.Generator().manual_seed(0)
    head = model.get_output_embeddings()
    # An untrained model would repeat one token, whatever its source.
    mixing = torch.randn(head.in_features, head.out_features, generator=noise)
    head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])) or 3 * (inputs[0] @ mixing).sin())
    draw = np.random.default_rng(0).integers
    requests = [Request(draw(4, 20, length, np.int32), limit=32) for length in range(2, 10)]
    decoding = Decoding({"eos_token_id": 1, "decoder_start_token_id": 0} | settings, beams)
    return Generator(runner, decoding, CPU).generate(requests), sum(rows)


@pytest.mark.parametrize(("kind", "beams", "settings"), CASES, ids=str)
def test_the_replies_are_those_of_transformers(kind, beams, settings, tmp_path):
    folder = make_pretrained(tmp_path, kind)
    (ours, computed), (stock, of_all) = (_replies_and_rows(folder, beams, settings, each) for each in (True, False))
    assert ours == stock
    assert len({len(each.ids) for each in ours}) > 1
    assert computed < of_all
