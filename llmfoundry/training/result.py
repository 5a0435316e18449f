from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    """The run folder. The model is in its `final/`."""

    metrics: dict[str, float]
    """The last step's line of metrics.jsonl, and each data set's last evaluation under keys such as `holdout/loss`."""
