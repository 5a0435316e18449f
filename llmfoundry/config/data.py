"""The `train_loader` and `eval_loader` sections."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from llmfoundry.config.section import AnyCase, Count, Name, Section, Seed, Share

_NO_MDS = "MDS streams are not read; give jsonl files in dataset.path"
_NO_WORKERS = "tokens are read from a memory-mapped cache, without workers"


def _prompt_rule(rule: str) -> str:
    if not re.fullmatch(r"none|all|length>=\d+", rule):
        raise ValueError(f"expected none, all or length>=N, not {rule!r}")
    return rule


class DatasetConfig(Section):
    """Keys that are None by default are filled in by the loader's name, or from the top level."""

    path: Name | None = None
    hf_name: Name | None = None
    split: Name | None = None
    hf_kwargs: dict[str, Any] = Field(default_factory=dict)
    columns: dict[Literal["prompt", "response", "completion", "messages", "tools"], Name] | None = None
    ignore_extra_keys: bool = False
    apply_chat_template: bool | None = None
    system_prompt: Name | None = None
    target_prompts: Annotated[str, AnyCase, AfterValidator(_prompt_rule)] = "none"
    target_responses: Annotated[Literal["last", "all"], AnyCase] | None = None
    max_seq_len: Count | None = None
    on_too_long: Annotated[Literal["drop", "truncate", "stop"], AnyCase] | None = None
    on_bad_rows: Annotated[Literal["stop", "skip"], AnyCase] = "stop"
    holdout: Share = 0.0
    shuffle: bool = True
    shuffle_seed: Seed | None = None
    decoder_only_format: Literal[True] = True

    NO_EFFECT: ClassVar = {
        "allow_pad_trimming": "nothing is padded to max_seq_len",
        "pad_to_longest": "nothing is padded to max_seq_len",
        "packing_ratio": "the fast path packs every micro-batch, and batch sizes count examples",
        "max_leftover_bins_to_keep": "packing leaves nothing over",
        "bos_token_id": "the tokenizer's own is used",
        "eos_token_id": "the tokenizer's own is used",
    }
    REFUSED: ClassVar = {
        "preprocessing_fn": "pick and rename keys with dataset.columns, or convert the file first",
        "safe_load": "no code in a data set is ever run",
        "remote": _NO_MDS,
        "local": _NO_MDS,
        "streams": _NO_MDS,
    }

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.path is None) == (self.hf_name is None):
            raise ValueError("set exactly one of path and hf_name")
        if self.path and (self.split or self.hf_kwargs):
            raise ValueError("split and hf_kwargs go with hf_name, not with path")
        if self.hf_name and not self.split:
            self.split = "train"
        return self

    @property
    def source(self) -> str:
        return str(self.path or self.hf_kwargs.get("data_files") or self.hf_name)


class LoaderConfig(Section):
    name: Literal["examples", "finetuning"] = "examples"
    dataset: DatasetConfig
    drop_last: bool = False

    NO_EFFECT: ClassVar = dict.fromkeys(
        ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor", "timeout"), _NO_WORKERS
    )

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        dataset, as_llm_foundry = self.dataset, self.name == "finetuning"
        dataset.target_responses = dataset.target_responses or ("last" if as_llm_foundry else "all")
        dataset.on_too_long = dataset.on_too_long or ("truncate" if as_llm_foundry else "drop")
        if as_llm_foundry:
            dataset.apply_chat_template = bool(dataset.apply_chat_template)
            dataset.shuffle_seed = dataset.shuffle_seed or 0
        return self


class EvalLoaderConfig(LoaderConfig):
    label: Name = "eval"
