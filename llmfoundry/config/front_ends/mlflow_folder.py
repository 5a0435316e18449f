"""Where an MLflow model folder keeps its Hugging Face files."""

from pathlib import Path
from typing import Any

import yaml

from llmfoundry.utils.exceptions import ModelUnavailableError

# The folders of the weights, the config and the tokenizer, for each MLflow flavor.
_PLACES = {
    "transformers": ("model", "model", "components/tokenizer"),
    **dict.fromkeys(("hftransformersv2", "hftransformers"), ("data/model", "data/config", "data/tokenizer")),
}


def model_settings(name: str) -> dict[str, Any]:
    """Returns the `model` and `tokenizer` sections for an MLflow folder, a plain folder, or a name on the hub."""
    folder = Path(name).expanduser()
    if not (folder / "MLmodel").is_file():
        return {"model": {"pretrained_model_name_or_path": name}}
    try:
        flavours = list(yaml.safe_load((folder / "MLmodel").read_bytes())["flavors"])
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise ModelUnavailableError(name, f"its MLmodel file has no flavors that can be read ({error!r}).") from None
    flavour = next((each for each in _PLACES if each in flavours), None)
    if not flavour:
        raise ModelUnavailableError(name, f"its flavors are {flavours}, and none is one of {', '.join(_PLACES)}.")
    weights, config, tokenizer = (folder / place for place in _PLACES[flavour])
    if not weights.is_dir():
        raise ModelUnavailableError(name, f"the {flavour} flavor keeps its weights in {weights}, which is missing.")
    own_config = str(config) if config != weights and config.is_dir() else None
    return {
        "model": {"pretrained_model_name_or_path": str(weights), "config_path": own_config},
        "tokenizer": {"name": str(tokenizer) if tokenizer.is_dir() else None},
    }
