"""The script for launchers: `composer train.py CONFIG [key=value ...]`, or the same under torchrun."""

from llmfoundry.cli.main import train_script

if __name__ == "__main__":
    train_script()
