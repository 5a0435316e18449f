"""Under a launcher: train each config of a JSON list in turn."""

import json
import sys
from pathlib import Path

import llmfoundry

for config in json.loads(Path(sys.argv[1]).read_text()):
    llmfoundry.train(config)
