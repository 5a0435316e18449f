"""Under a launcher: train each config of a JSON list in turn."""

import gc
import json
import sys
from pathlib import Path

import llmfoundry
from llmfoundry.models.fused import head

# Ranks then call the head different numbers of times, as they do on real data.
head.LABELS_PER_SLICE["cpu"] = 7

for config in json.loads(Path(sys.argv[1]).read_text()):
    llmfoundry.train(config)
    # The engines collect garbage several times in a run, and would search all that the earlier runs have left.
    gc.collect()
    gc.freeze()
