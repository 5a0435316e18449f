"""Publishes an exported model: writes its model card, and uploads it to the Hugging Face hub."""

import html
import re
import shlex
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id

from llmfoundry.config import Config
from llmfoundry.config.schema.sampling import SamplingKeys
from llmfoundry.config.user_code import UserCode, code_in, with_each_code
from llmfoundry.runs.run import Run
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.terminal import log, printable
from llmfoundry.utils.version import __version__

# What an earlier model may have left in the repository, and a library would load instead of the new files.
_REPLACED = {
    "merged": [
        "adapter_config.json", "adapter_model.*", "model.safetensors*", "model-?????-of-?????.safetensors",
        "pytorch_model.bin*", "pytorch_model-?????-of-?????.bin", "chat_template.j*", "additional_chat_templates/*",
        "added_tokens.json", "special_tokens_map.json", "tokenizer.model",
    ],
    "gguf": ["*.gguf"],
    "mlflow": ["model/*", "components/*"],
    "ctranslate2": ["*_vocabulary.json", "*.spm.model"],
}  # fmt: skip

_NAME = "pretrained_model_name_or_path"
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("task", "max_duration", "global_train_batch_size", "max_seq_len", "seed"), True),
    **dict.fromkeys(("optimizer", "scheduler", "algorithms", "keep_best"), True),
    "model": {"revision", "peft_config", "load_in_4bit", "load_in_8bit", "config_overrides"},
}
_WITH_AN_IMAGE = """\
The processor here has the size limit and the chat template of training. In this folder, run:

    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(".", backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(".", dtype="auto")
    parts = [{"type": "image", "path": "image.png"}, {"type": "text", "text": "What is this?"}]
    chat = [{"role": "user", "content": parts}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chat, **options).to(model.dtype)
    reply = model.generate(**inputs, max_new_tokens=200)[0, inputs["input_ids"].shape[1] :]
    print(processor.decode(reply, skip_special_tokens=True))"""


def public_name(run: Run) -> str:
    """The run's name, without any value that came from the environment."""
    config = run.config()
    return str(config.origin.redacted({"run_name": config.run_name or run.location.name})["run_name"])


def model_card(run: Run, serving: str) -> str:
    """Returns the README, with the settings and the figures. It is meant to be published, so it has no paths."""
    config = run.config()
    base = config.model.pretrained_model_name_or_path
    shown = config.origin.redacted({"model": {_NAME: base}})["model"][_NAME]
    is_on_hub = config.model.pretrained and shown == base and not Path(base).is_absolute()
    about = {"tags": ["llmfoundry"], **({"base_model": base} if is_on_hub else {})}
    if run.has_images:
        about["pipeline_tag"], serving = "image-text-to-text", f"{serving}\n\n{_WITH_AN_IMAGE}"
    origin = f"Finetuned from {_as_text(_without_path(shown))}" if config.model.pretrained else "Trained"
    figures = (f"| {_as_text(name)} | {_as_figure(value)} |" for name, value in _figures(run, config).items())
    settings = yaml.safe_dump(_settings(config), sort_keys=False, default_flow_style=None, allow_unicode=True)
    code = (f"    {line}" for line in settings.splitlines())
    return "\n".join([
        f"---\n{yaml.safe_dump(about)}---\n",
        f"# {_as_text(public_name(run))}\n",
        f"{origin} with llmfoundry {__version__}.\n",
        f"## Serving\n\n{serving}\n",
        "## Figures\n\n| figure | value |\n|---|---|", *figures,
        "\n## Settings\n", *code, "",
    ])  # fmt: skip


def check_can_push(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise ConfigError("--push", str(error)) from None
    if "/" not in repository:
        raise ConfigError("--push", "write it as OWNER/NAME.")
    if not huggingface_hub.get_token():
        raise ConfigError("--push", "it needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")


def push(folder: Path, repository: str, is_public: bool, kind: str) -> None:
    hub, deletions = huggingface_hub.HfApi(), [f"--delete={each}" for each in _REPLACED[kind]]
    command = shlex.join(["hf", "upload", repository, str(folder), ".", *deletions])
    try:
        was_public = _create(hub, repository, is_public)
        if was_public and not is_public:
            reason = f"{repository} exists and is public, so nothing was uploaded without --public."
            raise ConfigError("--push", f"{reason} The model is in {folder}. To publish it, run: {command}")
        hub.upload_folder(
            repo_id=repository,
            folder_path=folder,
            commit_message="Upload with llmfoundry",
            delete_patterns=_REPLACED[kind],
        )
    except ConfigError:
        raise
    except Exception as error:
        # The hub's client raises the errors of several HTTP libraries.
        reason = f"the upload has failed ({' '.join(str(error).split())}). The model is in {folder}."
        private = "" if is_public else " --private"
        raise ConfigError("--push", f"{reason} To try again, run: {command}{private}") from None
    log.info(f"Uploaded to {hub.endpoint}/{repository}, which is {'public' if was_public else 'private'}.")


def _create(hub: huggingface_hub.HfApi, repository: str, is_public: bool) -> bool:
    """Creates the repository unless it exists, and returns whether it is public. One that exists stays as it is."""
    try:
        hub.create_repo(repository, private=not is_public)
    except HfHubHTTPError as error:
        # A token may be allowed to write to a repository, and not to create one.
        if error.response.status_code != HTTPStatus.CONFLICT and not hub.repo_exists(repository):
            raise
        return not hub.model_info(repository).private
    return is_public


def _settings(config: Config) -> dict[str, Any]:
    if stored := config.origin.stored_file:
        return config.origin.redacted(dict(stored.shareable))
    settings = config.model_dump(mode="json", include=_SETTINGS, exclude_none=True)
    if config.processor.changes_images:
        settings["processor"] = config.processor.model_dump(mode="json", exclude_defaults=True)
    if config.model.train_vision:
        settings["model"]["train_vision"] = config.model.train_vision
    # The place of the user's code is of no use to others, and may be private.
    if code_in(config.objective) or not config.objective.is_supervised:
        named = with_each_code(config.objective, lambda _, code: UserCode(code.name))
        idle = (
            {"sampler", "max_rollouts_mb"} if named.samples_replies else {*SamplingKeys.model_fields} - {"temperature"}
        )
        left_out = idle if isinstance(named, SamplingKeys) else None
        settings["objective"] = named.model_dump(mode="json", exclude=left_out, exclude_none=True)
    # A value from the environment is known by its whole key.
    dataset = next(iter(config.datasets))
    prompts = config.first_dataset.model_dump(include={"system_prompt", "prompt_template"}, exclude_none=True)
    settings |= {f"{dataset}.{key}": value for key, value in prompts.items()}
    settings = {key.removeprefix(f"{dataset}."): value for key, value in config.origin.redacted(settings).items()}
    objective = settings.get("objective", {})
    for key in objective.keys() & {"reference", "teacher"}:
        objective[key] = _without_path(objective[key][_NAME])
    return settings


def _without_path(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def _figures(run: Run, config: Config) -> dict[str, float]:
    """Returns the training and evaluation figures as of the step whose weights are exported."""
    steps = [line for line in run.metrics if "eval" not in line and line["step"] <= run.step]
    if not steps:
        return {}
    figures = {name: sum(line[name] for line in steps) for name in ("examples", "tokens", "labelled_tokens")}
    # The loss of reinforcement learning is near 0 by design.
    shown = "reward" if config.objective.rewards else "loss"
    last = {f"{shown} of the last step": steps[-1][shown]} if shown in steps[-1] else {}
    figures = {"steps": steps[-1]["step"], **figures, **last}
    for line in (each for each in run.metrics if "eval" in each):
        # The test comes at the last step, but scores the weights of `final/`.
        is_test = line["eval"] == config.test_label
        is_of_these_weights = run.checkpoint is None if is_test else line["step"] == run.step
        if is_of_these_weights:
            figures |= {f"{line['eval']} {name}": value for name, value in line.items() if name not in ("step", "eval")}
    return figures


def _as_figure(value: float) -> str:
    return f"{value:,.4f}" if isinstance(value, float) else f"{value:,}"


def _as_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]|]", r"\\\g<0>", html.escape(printable(" ".join(text.split())), quote=False))
