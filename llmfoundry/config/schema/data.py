"""The `train_loader`, `eval_loader` and `test_loader` sections."""

import codecs
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator, model_validator

from llmfoundry.config.resume import Digested, Fixed, Free
from llmfoundry.config.schema.section import AnyCase, Count, Name, Positive, Section, Seed, Share, refusing
from llmfoundry.config.user_code import UserCode

HOLDOUT_LABEL, TEST_LABEL = "holdout", "test"

MOST_REPEATS = 10_000
_NO_TEXT_LOADER = "it pretrains on packed tokens; use the chunked loader, or name: finetuning for MDS streams"
_STREAMING_KEYS = (
    "cache_limit", "download_retry", "download_timeout", "keep_zip", "num_canonical_nodes", "partition_algo",
    "predownload", "sampling_granularity", "shuffle_algo", "shuffle_block_size",
)  # fmt: skip
_NO_STREAMING = {
    **dict.fromkeys(_STREAMING_KEYS, "an MDS stream is read once into the token cache, and shuffled as a whole"),
    "allow_unsafe_types": "a pickle is never loaded",
    "batching_method": "each batch is drawn from all streams",
    "sampling_method": "a stream's subsets always change from epoch to epoch",
    "validate_hash": "a shard's hash is always checked",
}
_NO_WORKERS = "tokens are prepared ahead, without workers"
_PROMPT_VARIABLES = "prompt", "input", "system"

ExampleKey = Literal[
    "prompt", "response", "completion", "messages", "conversations", "instruction", "input", "output", "system",
    "text", "tools", "text_pair", "label", "labels", "tokens", "tags", "question", "context", "answers", "document",
    "summary", "source", "target", "history", "input_ids", "attention_mask", "chosen", "rejected", "segments",
    "choices", "choice_index", "choice_number", "reasoning", "image", "images",
]  # fmt: skip
MessageKey = Literal["role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "weight"]
RowCount = Annotated[int, Field(gt=0, strict=True)]


def _prompt_rule(rule: str) -> str:
    if not re.fullmatch(r"none|all|length>=\d{1,9}", rule):
        raise ValueError(f"expected none, all or length>=N, not {rule!r}")
    return rule


def _prompt_template(source: str) -> str:
    compile_prompt_template(source)
    return source


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is no encoding. Write one such as utf-8, cp1252 or shift_jis") from None
    return codecs.lookup(name).name


class FormatConfig(Section):
    """These keys say how a row becomes tokens. A part takes those that it leaves out from its `dataset`."""

    columns: Digested[dict[ExampleKey, Name | Annotated[list[Name], Field(min_length=1)]] | None] = None
    """Picks and renames the keys of a row, as in `{prompt: question, response: answer}`. A dot leads into a cell, as in
    `answers.0`, and a list makes one value of several columns."""

    message_keys: Digested[dict[MessageKey, Name] | None] = None
    """The row's own names for the keys of a message, as in `{role: author, content: body}`."""

    roles: Digested[dict[Name, Literal["system", "user", "assistant", "tool", "drop"]] | None] = None
    """The role of each of the row's speakers, as in `{customer: user}`. `drop` removes that speaker's messages."""

    prompt_template: Digested[Annotated[Name, AfterValidator(_prompt_template)] | None] = None
    """Jinja text that writes each prompt from the row's `prompt`, `input` and `system`."""

    ignore_extra_keys: Digested[bool] = False
    """Leaves out the unknown keys for which a row would otherwise be refused."""

    ignore_keys: Digested[list[Name] | None] = None
    """The keys of a row that are left out, whatever they hold. `"*"` turns off the checks of every key that is left
    out."""

    scored_columns: Digested[list[Name] | None] = None
    """The columns that scorers read, which count as used. Those that a scorer takes by name are added by themselves."""

    weight_column: Digested[Name | None] = None
    """The column that holds each row's weight. A row of weight 2 trains as two copies of it would, and one of weight 0
    is dropped. Evaluation counts every row once."""

    image_folder: Digested[Name | None] = None
    """The folder or URL at which the relative paths of images start. An image may also be beside its data file, as
    it is by default, but not in both places. Evaluation data does not inherit it."""

    fetch_images: Digested[bool] = False
    """Downloads the images that rows name by a URL. Without this, such a row is a bad row."""

    verbatim: Fixed[bool | None] = None
    """`true` trains each row as it stands. By default, text that would stand twice, such as a second EOS, is
    removed."""

    apply_chat_template: Digested[bool | None] = None
    """Formats a prompt and response as one turn of a chat, which is the default if the tokenizer has a template.
    Otherwise they are encoded separately, as written, and EOS is added."""

    system_prompt: Digested[Name | None] = None
    """Added to the rows that have none."""

    target_prompts: Digested[Annotated[str, AnyCase, AfterValidator(_prompt_rule)]] = "none"
    """Which prompts are trained too: `none`, `all`, or with `length>=N` those of at least N tokens."""

    target_responses: Digested[Annotated[Literal["last", "all"], AnyCase] | None] = None
    """Which replies of a chat are trained. By default all are."""

    max_seq_len: Digested[Count | None] = None
    """The longest sequence of this data set, in tokens. By default it is the run's."""

    min_seq_len: Digested[Count | None] = None
    """A row with fewer tokens is dropped and counted."""

    window_len: Digested[Annotated[Count, Field(ge=2)] | None] = None
    """The length of the windows into which a long document is cut. By default it is `max_seq_len`, but at most 8,192 if
    that is not set."""

    on_too_long: Digested[Annotated[Literal["drop", "truncate", "split", "stop"], AnyCase] | None] = None
    """What happens to a row over `max_seq_len`. By default it is treated as under `split`, but the run stops if over 5%
    of the rows would be dropped or lose a reply."""

    on_bad_rows: Digested[Annotated[Literal["stop", "skip"], AnyCase]] = "stop"
    """A row with an error stops the run. `skip` leaves such rows out, and counts and lists them."""

    on_lost_text: Digested[Annotated[Literal["stop", "train"], AnyCase] | None] = None
    """With `train`, a row is trained although the template or the tokenizer loses a part of it. By default it is a bad
    row."""

    _refuses_bookkeeping_keys: bool = PrivateAttr(False)
    _is_evaluated: bool = PrivateAttr(False)

    @property
    def refuses_bookkeeping_keys(self) -> bool:
        """Whether a key such as `id` makes a row bad, as it does for llm-foundry's `finetuning` loader."""
        return self._refuses_bookkeeping_keys

    @property
    def is_evaluated(self) -> bool:
        """Whether the rows are for evaluation, so that they may be marked as test rows."""
        return self._is_evaluated

    @property
    def keys_outside_the_example(self) -> list[str]:
        """The keys of a row that are neither read into its example nor reported as left out."""
        return [*(self.ignore_keys or ()), *filter(None, [self.weight_column])]

    def as_evaluated(self) -> Self:
        copy = self.model_copy()
        copy._is_evaluated = True
        return copy

    def trains_prompt_of(self, tokens: int) -> bool:
        rule = self.target_prompts
        return rule == "all" or (rule != "none" and tokens >= int(rule.removeprefix("length>=")))


class PreprocessingSetup(Section):
    settings: dict[str, Any] = Field(default_factory=dict)
    """What `preprocessing_fn` is called with, as an object. Any other attribute of it is `None`."""

    tokenizer: Name | None = None
    """The tokenizer that the returned function gets, if it takes `tokenizer`."""


class SourceConfig(FormatConfig):
    """These keys say where the rows come from, and how they are read. With `parts`, they go in each part."""

    path: Digested[Name | Annotated[list[Name], Field(min_length=1)] | None] = None
    """Files, folders, globs or URLs. A relative path is looked up in the working directory, and then in the folder of
    the config file."""

    hf_name: Digested[Name | None] = None
    """In place of `path`, the name that `datasets.load_dataset` gets. A URL is a folder with a file for each split."""

    remote: Digested[Name | None] = None
    """In place of `path`, the folder or URL of a stream in MosaicML's MDS format."""

    local: Digested[Name | None] = None
    """The same as `remote`. Beside `remote` it has no effect."""

    token_encoding_type: Digested[Literal["int16", "int32", "int64", "uint16", "uint32", "uint64"] | None] = None
    """The type of the token ids that an MDS stream stores as bytes. By default it is `int64`."""

    split: Digested[Name | None] = None
    """The split to read: by default the loader's own for a folder in `path`, and `train` for `hf_name`. For an MDS
    stream it is a subfolder."""

    hf_kwargs: Digested[dict[str, Any]] = Field(default_factory=dict)
    """Other arguments of `datasets.load_dataset`."""

    encoding: Digested[Annotated[Name, AfterValidator(_text_encoding)] | None] = None
    """The encoding of text files, by its name in Python. By default it is UTF-8."""

    sheet: Digested[Name | None] = None
    """The sheet of a workbook. By default it is the visible one whose header has the needed columns."""

    cells: Digested[Annotated[Literal["shown", "stored"], AnyCase]] = "shown"
    """`stored` reads a workbook's values without their formats, and its hidden rows and sheets too."""

    quoting: Digested[bool | None] = None
    """`false` reads every double quote in a CSV or TSV file as text. `true` reads quotes as enclosing a cell, even
    across lines."""

    keep_totals: Digested[bool] = False
    """Reads a table's rows of totals as examples, as `hf_name` and an MLTable always do."""

    subfolders: Digested[bool] = True
    """With `false`, subfolders are read only if the folder itself has no data files and they hold splits, as with
    `data/train-00000.parquet`."""

    split_by_name: Digested[bool | None] = None
    """`true` takes any file of a folder with a word such as `test` in its name for that split. `false` reads all the
    files."""

    split_on: Digested[Annotated[Literal["line", "paragraph"], AnyCase] | None] = None
    """Makes each line or paragraph of a text file a document. By default the whole file is one."""

    preprocessing_fn: Digested[UserCode | None] = None
    """Your function, as `file.py:name` or `module:name`, which returns for each row a row, a list of rows, or `None` to
    drop it. It may be a name that one of `code_paths` registers with `dataset_constructor.register`. A
    mapping is the same as `columns`."""

    preprocessing_setup: Digested[PreprocessingSetup | None] = None
    """With this, `preprocessing_fn` is called once, and returns a function for `datasets.Dataset.map`, perhaps with a
    mapping that has `remove_columns`."""

    repeat: Fixed[Annotated[Positive, Field(le=MOST_REPEATS)] | None] = None
    """How many times an epoch holds each row. A fraction takes a subset, which changes from epoch to epoch."""

    proportion: Fixed[Positive | None] = None
    """In place of `repeat`: this part's share of as many examples as all parts have together. Give it to all of
    them."""

    choose: Fixed[Count | None] = None
    """In place of `repeat`: how many of this part's examples an epoch holds."""

    max_rows: Fixed[Count | None] = None
    """Takes only this many rows, at random and the same in every epoch. It limits evaluation data too."""

    NO_EFFECT: ClassVar = _NO_STREAMING

    @model_validator(mode="before")
    @classmethod
    def _take_a_mapping_for_columns(cls, written: Any) -> Any:
        """In llm-foundry, a mapping in `preprocessing_fn` renames columns as our `columns` does."""
        if isinstance(written, dict) and isinstance(written.get("preprocessing_fn"), dict):
            if written.get("columns"):
                raise ValueError("a mapping in preprocessing_fn is the same as columns; keep one")
            return {**written, "columns": written["preprocessing_fn"], "preprocessing_fn": None}
        return written

    def _check_source(self) -> None:
        if [self.path, self.hf_name, self.stream].count(None) != 2:
            raise ValueError("set exactly one of path and hf_name, or for an MDS stream remote or local")
        if self.hf_kwargs and not self.hf_name:
            raise ValueError("hf_kwargs goes with hf_name, not with path")
        if [self.repeat, self.proportion, self.choose].count(None) < 2:
            raise ValueError("set only one of repeat, proportion and choose")
        if self.hf_name:
            self._fill_in(split="train")

    @property
    def stream(self) -> str | None:
        """The folder of an MDS stream. Beside `remote`, `local` is llm-foundry's cache, which is not needed."""
        return self.remote or self.local

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path or []

    @property
    def source(self) -> str:
        return str(", ".join(self.paths) or self.stream or self.hf_kwargs.get("data_files") or self.hf_name)


class DatasetConfig(SourceConfig):
    """These keys are for the whole data set, and do not go in a part."""

    parts: Annotated[list[SourceConfig], Field(min_length=1)] | None = None
    """Several data sets, each with its own source, that are shuffled together."""

    streams: dict[Name, SourceConfig] = Field(default_factory=dict)
    """MDS streams by name, which become the `parts`, in that order."""

    holdout: Fixed[Share] = 0.0
    """The fraction of the rows that is set aside for evaluation. A hash of the prompt decides, so a row stays on its
    side as the data grows."""

    carve: Fixed[dict[Literal["validation", "test"], Annotated[Share, Field(gt=0)] | RowCount]] = Field(
        default_factory=dict
    )
    """Sets aside exact fractions or whole numbers of the rows, as in `{validation: 0.1, test: 500}`."""

    split_by: Fixed[Annotated[Literal["prompt", "row"], AnyCase]] = "prompt"
    """`holdout` and `carve` keep the rows of one prompt together. With `row`, `holdout` keeps only equal rows together,
    and `carve` none. The rows about one image stay together with both."""

    on_overlap: Digested[Annotated[Literal["drop", "keep"], AnyCase] | None] = None
    """By default, the files and prompts that are evaluated are left out of training. `keep` trains them too."""

    shuffle: Fixed[bool] = True
    """Gives each epoch a new order."""

    shuffle_seed: Fixed[Seed | None] = None
    """Seeds that order, and the rows that `repeat` and `max_rows` choose. By default it is the run's `seed`."""

    keep_together: Fixed[bool] = False
    """Puts rows that share a long prefix into the same step, where it is computed once."""

    keep_images_together: Fixed[bool] = True
    """Shuffles the rows about one image as a group, so that a step computes its tokens once for all of them."""

    decoder_only_format: Free[bool | None] = None
    """It follows from the model. If it is given, it must be `true` for `hf_causal_lm` and `false` for `hf_t5`."""

    root_dir: Digested[Name | None] = None
    """For the `chunked` loader: the folder that holds the sources. By default it is the working directory."""

    sources: Fixed[dict[Name, Positive] | None] = None
    """For the `chunked` loader: the weight of each source, by the name of its folder."""

    add_bos: Digested[bool | None] = None
    """For the `chunked` loader: `false` adds no BOS to a document."""

    add_eos: Digested[bool | None] = None
    """For the `chunked` loader: `false` adds no EOS to a document."""

    NO_EFFECT: ClassVar = {
        **_NO_STREAMING,
        "allow_pad_trimming": "nothing is padded to max_seq_len",
        "pad_to_longest": "nothing is padded to max_seq_len",
        "packing_ratio": "the fast path packs every micro-batch, and batch sizes count examples",
        "max_leftover_bins_to_keep": "packing leaves nothing over",
        "bos_token_id": "the tokenizer's own is used",
        "eos_token_id": "the tokenizer's own is used",
        "safe_load": "no code in a data set is ever run",
    }
    REFUSED: ClassVar = {
        "epoch_size": "give each stream a choose or a repeat",
        "replication": "ranks never share an example",
    }

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.streams and not (self.root_dir or self.sources):
            self._turn_streams_into_parts()
        source_keys = [key for key in SourceConfig.model_fields if key not in FormatConfig.model_fields]
        if self.root_dir or self.sources:
            indexed_keys = "streams", "parts", "min_seq_len", "window_len", "keep_together", "holdout", "carve"
            self._refuse([*source_keys, *indexed_keys], "cannot go with root_dir and sources")
            self._fill_in(root_dir=".", add_bos=True, add_eos=True)
        elif self.parts:
            self._refuse(source_keys, "goes in a part")
            for part in self.parts:
                part._check_source()
            if len({part.proportion is None for part in self.parts}) > 1:
                raise ValueError("give a proportion to all parts or streams, or to none")
        else:
            self._check_source()
        if not self.root_dir and (self.add_bos, self.add_eos) != (None, None):
            raise ValueError("add_bos and add_eos are keys of the chunked loader")
        return self

    def _turn_streams_into_parts(self) -> None:
        self._refuse(["parts"], "cannot go with streams")
        shared = {"split": self.split, "token_encoding_type": self.token_encoding_type}
        for stream in self.streams.values():
            stream._fill_in(**shared)
        self._overwrite(parts=list(self.streams.values()), streams={}, **dict.fromkeys(shared))

    def _refuse(self, keys: list[str], reason: str) -> None:
        if written := [key for key in keys if getattr(self, key) != self.default_of(key)]:
            raise ValueError(f"{written[0]} {reason}")

    @property
    def source(self) -> str:
        return self.root_dir or ", ".join(part.source for part in self.parts or ()) or super().source


class LoaderConfig(Section):
    name: Digested[Annotated[Literal["examples", "finetuning", "chunked"], refusing(text=_NO_TEXT_LOADER), AnyCase]] = (
        "examples"
    )
    """`examples` tokenizes all rows before step 1, and `chunked` streams what `llmfoundry chunk` wrote. `finetuning` is
    `examples` with llm-foundry's defaults: `target_responses: last`, `apply_chat_template: false`, `on_too_long:
    truncate`, `shuffle_seed: 0`, `on_overlap: keep`, `ignore_keys: ["*"]`, `verbatim: true` and `on_lost_text:
    train`."""

    dataset: DatasetConfig
    """The rows. Messages and overrides call that of `train_loader` just `dataset`."""

    drop_last: Fixed[bool] = False
    """Leaves out the last, smaller batch of each epoch."""

    NO_EFFECT: ClassVar = dict.fromkeys(
        ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor", "timeout"), _NO_WORKERS
    )

    @field_validator("dataset", mode="before")
    @classmethod
    def _is_no_list(cls, written: Any) -> Any:
        if isinstance(written, list):
            raise ValueError("list several data sets under dataset.parts")
        return written

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        dataset, as_llm_foundry = self.dataset, self.name == "finetuning"
        if (self.name == "chunked") != bool(dataset.root_dir):
            raise ValueError("name: chunked goes with dataset.root_dir and dataset.sources, and they with it")
        if self.name == "chunked" and self.drop_last:
            raise ValueError("the chunked loader has no drop_last")
        if as_llm_foundry:
            dataset._fill_in(target_responses="last", on_too_long="truncate", apply_chat_template=False, shuffle_seed=0)
            dataset._fill_in(ignore_keys=["*"], verbatim=True, on_lost_text="train")
        dataset._fill_in(target_responses="all", on_overlap="keep" if as_llm_foundry else "drop")
        for each in (dataset, *(dataset.parts or ())):
            each._refuses_bookkeeping_keys, each._is_evaluated = as_llm_foundry, isinstance(self, EvalLoaderConfig)
        for part in dataset.parts or ():
            inherited = FormatConfig.model_fields.keys() - part.model_fields_set
            part._overwrite(**{key: getattr(dataset, key) for key in inherited})
        return self

    def _fill_for_task(self, columns: dict[str, str]) -> None:
        for dataset in (self.dataset, *(self.dataset.parts or ())) if columns else ():
            dataset._overwrite(columns={**columns, **(dataset.columns or {})})

    def sources(self, key: str) -> dict[str, SourceConfig]:
        """Returns this loader's data sets by their dotted keys. `key` is the dotted key of the loader itself."""
        parts = {f"{key}.dataset.parts.{index}": part for index, part in enumerate(self.dataset.parts or ())}
        return parts or {f"{key}.dataset": self.dataset}


class EvalLoaderConfig(LoaderConfig):
    label: Name = "eval"
    """The name of this set in `metrics.jsonl` and in trackers. Each set needs its own."""

    inherit: bool = True
    """Takes each key for the format of the rows that `dataset` leaves out, such as `system_prompt`, from the training
    data."""


class TestLoaderConfig(EvalLoaderConfig):
    label: Name = TEST_LABEL
    """The name of this set in `metrics.jsonl` and in trackers."""


def names_in(columns: Mapping[Any, str | list[str]]) -> list[str]:
    """Returns the names that `columns` may read from a row. `a.b` is a column of that name, or else a part of `a`."""
    names = [name for each in columns.values() for name in ([each] if isinstance(each, str) else each)]
    return [*names, *(name.partition(".")[0] for name in names if "." in name)]


class PromptTemplate(NamedTuple):
    template: Any
    variables: frozenset[str]
    """Those of `prompt`, `input` and `system` that it reads."""


@lru_cache
def compile_prompt_template(source: str) -> PromptTemplate:
    """Compiles a `prompt_template`. Raises a `ValueError` if `source` is no such template."""
    import jinja2.meta
    import jinja2.sandbox

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(keep_trailing_newline=True)
    try:
        template, variables = sandbox.from_string(source), jinja2.meta.find_undeclared_variables(sandbox.parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"it is not valid Jinja: {str(error.message).rstrip('.')}") from None
    if unknown := sorted(variables.difference(_PROMPT_VARIABLES)):
        raise ValueError(f"it can read prompt, input and system, not {unknown[0]}. Name those columns in columns")
    if "prompt" not in variables:
        raise ValueError("it must have {{ prompt }}")
    return PromptTemplate(template, frozenset(variables))
