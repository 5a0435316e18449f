"""Front ends, which turn the settings of other tools into our config. Nothing outside `config/` names one."""

from collections.abc import Collection
from typing import Any

from llmfoundry.config.front_ends.axolotl import Axolotl
from llmfoundry.config.front_ends.azureml import AzureML
from llmfoundry.config.front_ends.eole import Eole
from llmfoundry.config.front_ends.front_end import FrontEnd
from llmfoundry.config.front_ends.lingua import Lingua

FOR_FILES: tuple[FrontEnd, ...] = (Axolotl(), Eole(), Lingua())
"""The first front end that recognizes a file converts it. A file that none recognizes is in our own format."""

FOR_FLAGS: FrontEnd = AzureML()


def front_end_for(keys: Collection[Any]) -> FrontEnd | None:
    return next((each for each in FOR_FILES if each.recognizes(keys)), None)


def upgrade_stored_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's flat settings in today's keys."""
    for front_end in FOR_FILES:
        stored = front_end.upgrade_stored_settings(stored)
    return stored
