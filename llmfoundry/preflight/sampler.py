"""Checks that a vLLM server can sample for a run, by having it load an empty adapter and sample a few tokens."""

import json
import shlex
import statistics
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch

from llmfoundry.config import Config
from llmfoundry.config.schema.sampling import SamplerConfig
from llmfoundry.models.generation.generator import Request
from llmfoundry.models.generation.sampler import Sampling
from llmfoundry.models.generation.vllm_server import VllmServer, write_adapter
from llmfoundry.models.hub import context_length
from llmfoundry.models.lora import token_rows
from llmfoundry.preflight.data.untrained_tokens import named_tokens
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.plan import Plan
from llmfoundry.utils.exceptions import ConfigError, SamplerError
from llmfoundry.utils.key_names import user_key

# These are the values that `vllm serve --max-lora-rank` takes, and the temperatures that it leaves as they are.
_RANK_LIMITS = 8, 16, 32, 64, 128, 256, 320, 512
_TEMPERATURES = 0.01, 2
_VLLMS_OWN_PORT = 8000
_ONLY_THE_LIKELIEST = Sampling(temperature=0.01, top_p=1e-6, top_k=1)
_TOKENS_TRIED = 4


def sampler_of(config: Config) -> SamplerConfig | None:
    return getattr(config.objective, "sampler", None)


def sampling_of(config: Config) -> Sampling:
    settings: Any = config.objective
    return Sampling(settings.temperature, settings.top_p, settings.top_k, settings.min_p)


def server_for(plan: Plan, may_wait: Callable[[], bool] = lambda: False) -> VllmServer:
    settings = sampler_of(plan.config)
    assert settings
    return VllmServer(settings, _serve_command(plan, settings), may_wait)


def check_sampler(plan: Plan, run_folder: Path, findings: Findings, of_this_machine: Findings) -> None:
    if not (settings := sampler_of(plan.config)):
        return
    if obstacles := [*_obstacles(plan)]:
        without = f"or remove {user_key('objective.sampler')} to sample in the process."
        findings.errors += [ConfigError(key, f"{reason}, {without}") for key, reason in obstacles]
        return
    try:
        server = server_for(plan)
        _check_model(plan, server, settings)
        if plan.world.is_main:
            _try_an_adapter(plan, server, Path(settings.adapter_folder or run_folder).expanduser().absolute())
    except SamplerError as error:
        (of_this_machine if error.is_unreachable else findings).errors.append(error)


def _obstacles(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yields each key whose value no server could follow, with the reason and the fix."""
    model, (coldest, hottest) = plan.config.model, _TEMPERATURES
    if not coldest <= sampling_of(plan.config).temperature <= hottest:
        yield "objective.temperature", f"vLLM samples at {coldest} to {hottest}. Choose a temperature between them"
    if plan.task.has_images:
        yield "objective.sampler", "the server is sent token ids, which hold no image. Leave out the rows with images"
    if not model.pretrained:
        yield "model.pretrained", "the server cannot have the run's random weights. Start from a saved model"
    if model.allow_embedding_resizing:
        yield "model.allow_embedding_resizing", "vLLM cannot add tokens. Set this to false, with a model that has them"
    if not (lora := model.peft_config):
        yield "model.peft_config", "only an adapter can be sent to a vLLM server. Set this key to {} for LoRA"
        return
    for key, what in (("use_dora", "DoRA"), ("bias", "trained biases"), ("modules_to_save", "layers trained whole")):
        if getattr(lora, key) and getattr(lora, key) != lora.default_of(key):
            yield f"model.peft_config.{key}", f"vLLM cannot serve an adapter with {what}. Leave this key out"
    if lora.trained_tokens:
        names = named_tokens(plan.task.tokenizer, lora.trained_tokens)
        yield token_rows.KEY, f"the run would train the rows of {names}, which vLLM cannot serve. Set this key to []"
    if _rank(plan) > _RANK_LIMITS[-1]:
        yield "model.peft_config.r", f"vLLM serves no rank above {_RANK_LIMITS[-1]}. Lower it"


def _check_model(plan: Plan, server: VllmServer, settings: SamplerConfig) -> None:
    """Only names are compared here. The run compares the log-probabilities, before it trains on any reply."""
    name, served = plan.config.model.pretrained_model_name_or_path, server.base_models()
    if served is None:
        return

    def is_ours(card: dict[str, Any]) -> bool:
        if settings.model:
            return card["id"] == settings.model
        return not card.get("root") or _last_part(name) in (_last_part(card["id"]), _last_part(card["root"]))

    if not (card := next(filter(is_ours, served), None)):
        theirs, key = ", ".join(str(each["id"]) for each in served) or "no model", user_key("objective.sampler.model")
        fix = f"If that is the same model under another name, set {key} to that name."
        raise server.failure(f"has {theirs}, and not {settings.model or name}. {fix}")
    if (context := card.get("max_model_len")) and context < (needed := _context(plan)):
        raise server.failure(f"has a context of {context:,} tokens, and a prompt with its reply may have {needed:,}.")


def _try_an_adapter(plan: Plan, server: VllmServer, folder: Path) -> None:
    # The run's own folders are not made before its checks have passed.
    adapter = next(each for each in (folder, *folder.parents) if each.exists()) / f"trial-{uuid.uuid4().hex}"
    zeros = {name: torch.zeros(each.shape, dtype=torch.bfloat16, device="cpu") for name, each in plan.trained.items()}
    try:
        write_adapter(adapter, plan.skeleton.model, zeros)
        server.load(adapter)
        # The first tokens of a vocabulary make no sense together, so no model is certain of what follows them.
        request = Request(np.arange(_TOKENS_TRIED, dtype=np.int32), _TOKENS_TRIED)
        (reply,) = server.generate(adapter, [], [request], _ONLY_THE_LIKELIEST)
    finally:
        server.discard(adapter, keep_files=server.may_be_using(adapter))
    assert reply.log_probs
    is_processed = statistics.median_low(map(abs, reply.log_probs)) < 1e-4
    if not is_processed and sampling_of(plan.config) != Sampling(temperature=1):
        raise server.failure("gives log-probabilities that ignore the temperature and top-p. Check --logprobs-mode.")


def _serve_command(plan: Plan, settings: SamplerConfig) -> str:
    model, url = plan.config.model, urlsplit(settings.url)
    name = model.pretrained_model_name_or_path
    # A little room spares a restart when the prompts change.
    ample = 1 << _context(plan).bit_length()
    flags = {
        "--revision": model.revision,
        "--served-model-name": settings.model,
        "--hf-config-path": model.config_path,
        "--hf-overrides": model.config_overrides and json.dumps(model.config_overrides),
        "--host": url.hostname,
        "--port": url.port or _VLLMS_OWN_PORT,
        "--max-model-len": min(ample, context_length(plan.task.architecture) or ample),
        "--max-lora-rank": next(each for each in _RANK_LIMITS if each >= _rank(plan)),
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
    }
    words = [str(Path(name).absolute()) if Path(name).exists() else name, "--enable-lora"]
    words += ["--trust-remote-code"] * model.trust_remote_code
    words += [word for flag, value in flags.items() if value for word in (flag, str(value))]
    return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {shlex.join(words)}"


def _context(plan: Plan) -> int:
    """Returns the most tokens that a prompt and its reply may have."""
    return plan.data.longest.tokens


def _rank(plan: Plan) -> int:
    lora = plan.config.model.peft_config
    assert lora
    return max([lora.r, *lora.rank_pattern.values()])


def _last_part(name: object) -> str:
    """Returns the model's name without its owner or its parent folders, which may differ between machines."""
    return Path(str(name)).resolve().name.lower()
