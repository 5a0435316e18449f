"""Under a launcher: train each config of a JSON list with an empty cache, and note what each rank's tower computes.

In a run named `apart`, each rank is a node with a disk of its own. In `failing`, the second rank's tower fails.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import llmfoundry
from llmfoundry.models.vision import cache
from llmfoundry.utils.exceptions import InputFileError

rank = os.environ["RANK"]
for config in json.loads(Path(sys.argv[1]).read_text()):
    run, outcome = Path(config["save_folder"]), {}
    variables = {"LLMFOUNDRY_CACHE": f"{run}-cache"}
    if run.name == "apart":
        variables = {"LLMFOUNDRY_CACHE": f"{run}-cache-{rank}", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    fault = InputFileError("It has changed.") if (run.name, rank) == ("failing", "1") else cache.image_features
    with mock.patch.dict(os.environ, variables), mock.patch.object(cache, "image_features", side_effect=fault) as tower:
        try:
            llmfoundry.train(config)
        except InputFileError as error:
            outcome["error"] = str(error)
    Path(f"{run}-{rank}.json").write_text(json.dumps({"calls": tower.call_count, **outcome}))
