"""The `composer` command of this checkout, which need not be installed."""

import os
import sys

from llmfoundry.cli.composer import app

try:
    app(prog_name="composer")
except SystemExit as end:
    # Unloading torch takes longer than the launch. The ranks, whose threads could disturb an exit, end as usual.
    sys.stdout.flush()
    os._exit(end.code or 0)
