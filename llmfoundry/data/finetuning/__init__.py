"""Prompt/response and chat examples, and the indexed loader over them."""

from llmfoundry.utils.lazy import lazy_names

__getattr__ = lazy_names(__name__, build_finetuning_dataloader="dataloader", Seq2SeqFinetuningCollator="collator")
