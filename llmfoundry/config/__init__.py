"""One typed schema for a run, and the reader that turns YAML into it."""

from llmfoundry.config.reading import ConfigSource, load_config
from llmfoundry.config.run import Config

__all__ = ["Config", "ConfigSource", "load_config"]
