"""llm-foundry's functions that start a run from Python, at its import paths."""

from llmfoundry.command_utils.train import train, train_from_yaml

__all__ = ["train", "train_from_yaml"]
