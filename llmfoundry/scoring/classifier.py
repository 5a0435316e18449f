"""A sequence classifier as a scorer: a reward model that has one output, or the probability of one of its labels.

Each text gets a pass of its own. In a padded batch, rounding would give equal replies different scores, and the
advantages would scale that noise up to the size of a real signal.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights

from llmfoundry.config.schema.model import ModelConfig, ModelSpec, TokenizerConfig
from llmfoundry.config.user_code import UserCode
from llmfoundry.data.rows.examples import Message
from llmfoundry.distributed.world import planned_world
from llmfoundry.models import hub
from llmfoundry.models.identity import base_digests
from llmfoundry.models.load import ModelKind, load_model
from llmfoundry.models.save import USAGE_FILE
from llmfoundry.scoring.built_in import Said
from llmfoundry.utils.exceptions import ConfigError, ModelUnavailableError, listed
from llmfoundry.utils.process_state import end_of_the_call
from llmfoundry.utils.terminal import log


class _TrainedClassifier(ModelKind):
    has_new_head = False


_KIND = _TrainedClassifier("SequenceClassification", "SEQ_CLS")
_opened: dict[tuple[Path, str], "Classifier"] = {}


class Classifier:
    """Making one checks all that can be known without its weights, which load when they are first needed."""

    def __init__(self, code: UserCode) -> None:
        self._code, self._has_cut = code, False
        self._model: Any = None
        folder = Path(code.model).expanduser()
        if (folder / "config.yaml").exists() and not (folder / "config.json").exists():
            folder /= "final"
        if not folder.is_dir() and (folder.name == "final" or code.startswith((".", "/", "~"))):
            raise ConfigError(code.key, f"there is no model in {folder}. A run has one once it has finished.")
        with self._explaining():
            name = str(folder) if folder.is_dir() else code.model
            self._config = hub.pinned(ModelConfig(pretrained_model_name_or_path=name))
            self._architecture = hub.load_architecture(self._config)
            self._label = self._chosen_label()
            self._tokenizer = hub.load_tokenizer(TokenizerConfig(), self._config, feeds_a_head=True)
        # The end of a long text holds the reply.
        self._tokenizer.truncation_side = "left"
        self._limit = min(hub.context_length(self._architecture) or 2**31, self._tokenizer.model_max_length)
        # A decoder scores the last token that is no padding.
        self._architecture.get_text_config().update({"pad_token_id": self._tokenizer.pad_token_id, "use_cache": False})
        usage = json.loads((folder / USAGE_FILE).read_bytes()) if (folder / USAGE_FILE).exists() else {}
        self._reads_pairs = usage.get("reads_pairs", False)

    def __call__(self, prompts: Sequence[Said], completions: Sequence[Said]) -> list[float]:
        score = functools.cache(self._score)
        return [score(*self._input(*pair)) for pair in zip(prompts, completions, strict=True)]

    @functools.cached_property
    def digest(self) -> str:
        return " ".join(base_digests(self._config).values())

    def bytes_on(self, device: torch.device) -> int:
        with self._explaining(), hub.reporting_unavailable(self._code.model), init_empty_weights(include_buffers=False):
            model = _KIND.auto_class.from_config(self._architecture, trust_remote_code=False)
        return model.num_parameters() * self._dtype_on(device).itemsize

    def load(self) -> Any:
        if self._model is None:
            device = planned_world(None).device
            spec = ModelSpec(self._config, "text-classification", 0, (), fast_path=False, ort=False)
            with self._explaining():
                model = load_model(spec, self._architecture, _KIND, self._dtype_on(device), None)
            self._model = model.requires_grad_(False).eval().to(device)
        return self._model

    def _dtype_on(self, device: torch.device) -> torch.dtype:
        return (device.type != "cpu" and self._architecture.dtype) or torch.float32

    def _chosen_label(self) -> int | None:
        """Returns the output whose probability is the score, or None for a model whose only output is the score."""
        code, architecture, label = self._code, self._architecture, self._code.partition("#")[2]
        if not any(name.endswith(f"For{_KIND.name}") for name in architecture.architectures or ()):
            raise ConfigError(code.key, f"{code.model} is no sequence classifier, so it gives no score.")
        numbers = {name: number for number, name in architecture.id2label.items()}
        if label in numbers:
            return numbers[label]
        if label or len(numbers) > 1:
            advice = f"Add the one whose probability is the score, as in {code.model}#{[*numbers][-1]}."
            raise ConfigError(code.key, f"{code.model} has the labels {listed(numbers)}. {advice}")
        return None

    def _input(self, prompt: Said, completion: Said) -> tuple[bool, *tuple[str, ...]]:
        """Returns whether the tokenizer is to add its special tokens, and one text or a pair."""
        if self._label is not None:
            reply = _text_of(completion)
            return (True, _text_of(prompt), reply) if self._reads_pairs else (True, reply)
        # An encoder scores its first token. Other models get the texts as they are, as in TRL.
        is_encoder = self._tokenizer.cls_token is not None
        if isinstance(prompt, str):
            return is_encoder, prompt + _text_of(completion)
        if self._tokenizer.chat_template:
            with self._code.calling():
                return False, self._tokenizer.apply_chat_template([*prompt, *completion], tokenize=False)
        texts = _text_of(prompt), _text_of(completion)
        return (True, *texts) if is_encoder else (False, "\n\n".join(texts))

    @torch.no_grad()
    def _score(self, adds_special_tokens: bool, *texts: str) -> float:
        inputs = self._tokenizer(
            *texts, add_special_tokens=adds_special_tokens, truncation=True, max_length=self._limit, return_tensors="pt"
        )
        if not (length := inputs["input_ids"].numel()):
            return self._score(False, self._tokenizer.pad_token)
        if length == self._limit and not self._has_cut:
            self._has_cut = True
            log.warning(f"{self._code.name} reads {self._limit:,} tokens, so it scores only the end of a longer text.")
        model = self.load()
        logits = model(**inputs.to(model.device)).logits[0].float()
        if self._label is None:
            return logits.item()
        are_independent = self._architecture.problem_type == "multi_label_classification" or len(logits) == 1
        return (logits.sigmoid() if are_independent else logits.softmax(-1))[self._label].item()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """The usual advice names keys of the model in training, which do not apply to this one."""
        try:
            yield
        except ModelUnavailableError as error:
            reason = vars(error)["reason"].partition(". ")[0].rstrip(".")
            rule = "A classifier must be in safetensors and need no code of its own. Call any other from a function."
            raise ConfigError(self._code.key, f"cannot load {self._code.model}: {reason}. {rule}") from None


def classifier_named(code: UserCode) -> Classifier:
    """Training and evaluation share one, which is freed when the call that asked for it returns."""
    if (key := (Path.cwd(), str(code))) not in _opened:
        _opened[key] = Classifier(code)
        end_of_the_call().callback(_opened.pop, key)
    return _opened[key]


def _text_of(said: str | list[Message]) -> str:
    """Of a chat, a model without a template reads the last message."""
    return said if isinstance(said, str) else said[-1].get("content") or ""
