from dataclasses import dataclass
from pathlib import Path

from llmfoundry.utils.notebook import html_table


@dataclass(frozen=True)
class TrainResult:
    folder: Path | str
    """The run folder, or its URL as text. The model is in its `final/`."""

    metrics: dict[str, float]
    """The last step's line of metrics.jsonl, and each data set's last evaluation under keys such as `holdout/loss`."""

    def __fspath__(self) -> str:
        """The result can be given wherever the run's folder is asked for."""
        return str(self.folder)

    def _repr_html_(self) -> str:
        return html_table(["run", str(self.folder)], ([name, f"{value:,.6g}"] for name, value in self.metrics.items()))
