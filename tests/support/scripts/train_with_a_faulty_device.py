"""Under a launcher: train each config of a JSON list in turn, while forest attention fails on the second rank."""

import json
import os
import sys
from pathlib import Path

import llmfoundry
from llmfoundry.models.attention.blocks import BlockAttention


def fail(*arguments):
    raise RuntimeError("no kernel image is available")


if os.environ["RANK"] == "1":
    BlockAttention.__call__ = fail

for config in json.loads(Path(sys.argv[1]).read_text()):
    llmfoundry.train(config)
