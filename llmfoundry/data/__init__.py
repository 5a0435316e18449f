"""Files to rows, rows to token sequences, sequences to steps and micro-batches. Knows no model."""

from llmfoundry.utils.lazy import lazy_names

__getattr__ = lazy_names(
    __name__, build_finetuning_dataloader="finetuning.dataloader", Seq2SeqFinetuningCollator="finetuning.collator"
)
