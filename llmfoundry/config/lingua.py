"""lingua's `data:` block, which stands in for a chunked `train_loader`."""

import os
from typing import Any, ClassVar, Literal

from pydantic import Field

from llmfoundry.config.section import Count, Name, Positive, Section, Seed


class LinguaData(Section):
    root_dir: Name
    sources: dict[Name, Positive] = Field(min_length=1)
    batch_size: Count = 2
    seq_len: Count = 2048
    n_views: Literal[2] = 2
    seed: Seed = 42
    add_bos: bool = True
    add_eos: bool = True

    NO_EFFECT: ClassVar = {
        "load_async": "data is always prepared ahead",
        "prefetch_size": "blocks of the files are shuffled, and the lines within each",
        "tokenizer": "the model's own is used, or the top-level tokenizer",
    }

    def as_settings(self, written: dict[str, Any]) -> dict[str, Any]:
        """The run's own keys that this block fills in."""
        dataset = {**self.model_dump(include={"root_dir", "sources", "add_bos", "add_eos"}), "shuffle_seed": self.seed}
        # Its batch is that of one rank.
        batch_size = self.batch_size * int(os.environ.get("WORLD_SIZE") or 1)
        return {
            "train_loader": {"name": "chunked", "dataset": dataset},
            "global_train_batch_size": written.get("global_train_batch_size") or batch_size,
            "max_seq_len": self.seq_len if "seq_len" in self.model_fields_set else written.get("max_seq_len"),
        }
