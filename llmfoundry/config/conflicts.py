"""Settings that are each valid and cannot hold together."""

from collections.abc import Iterator

from llmfoundry.config.data import HOLDOUT_LABEL
from llmfoundry.config.run import Config
from llmfoundry.config.task import COLUMNS
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.key_names import user_key


def conflicts(config: Config) -> Iterator[ConfigError]:
    train = config.train_loader.dataset
    labels: list[str] = [HOLDOUT_LABEL, *train.carve] if train.holdout else [*train.carve]
    yield from _task_conflicts(config)
    for key, loader in config.eval_loaders.items():
        if loader.label in labels:
            yield ConfigError(f"{key}.label", f"{loader.label!r} is taken; give each evaluation set its own label.")
        labels.append(loader.label)
        if loader.name == "chunked":
            yield ConfigError(
                f"{key}.name", "evaluation reads each source's *.val.jsonl, or the files in dataset.path."
            )
        for name in (name for name in ("holdout", "carve") if getattr(loader.dataset, name)):
            yield ConfigError(f"{key}.dataset.{name}", "belongs in train_loader.dataset.")
    if config.is_chunked and config.train_subset_num_batches > 0:
        yield ConfigError("train_subset_num_batches", "the chunked loader does not count an epoch. Set max_duration.")
    if config.autoresume and not (config.save_folder or config.run_name):
        yield ConfigError("autoresume", "needs save_folder, to know which run to continue.")
    no_checkpoints = f"needs checkpoints, and {user_key('save_num_checkpoints_to_keep')} is 0."
    if config.autoresume and config.save_num_checkpoints_to_keep == 0:
        yield ConfigError("autoresume", no_checkpoints)
    if config.keep_best and config.save_num_checkpoints_to_keep == 0:
        yield ConfigError("keep_best", no_checkpoints)


def _task_conflicts(config: Config) -> Iterator[ConfigError]:
    task, own = config.task, COLUMNS.get(config.task.name)
    of_other_tasks = {key for keys in COLUMNS.values() for key in keys} - {"text"}
    for key, dataset in config.datasets.items():
        written = set(dataset.columns or ())
        if foreign := sorted(written.difference(own) if own else written & of_other_tasks):
            advice = f"It has {', '.join(own)}." if own else "Set task."
            yield ConfigError(f"{key}.columns", f"{task.name} has no column {foreign[0]}. {advice}")
        if dataset.on_too_long == "split" and not task.is_causal:
            reason = f"split is for documents in text generation, not for {task.name}. Use truncate or drop."
            yield ConfigError(f"{key}.on_too_long", reason)
    for key, loader in config.loaders.items():
        if not own and loader.dataset.decoder_only_format not in (None, task.is_causal):
            reason = "it is true for model.name: hf_causal_lm, and false for hf_t5."
            yield ConfigError(f"{key}.dataset.decoder_only_format", reason)
    if not task.is_causal and config.is_chunked:
        yield ConfigError("train_loader.name", f"chunks are for text generation, not for {task.name}.")
    if not task.is_causal and config.model.load_in_4bit:
        yield ConfigError("model.load_in_4bit", f"it is for text generation, not for {task.name}.")
