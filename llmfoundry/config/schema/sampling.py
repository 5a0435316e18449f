"""The keys that all objectives share which train on the model's own samples."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from llmfoundry.config.resume import BendsCurve, Free
from llmfoundry.config.schema.section import Count, Name, NonNegative, Positive, Section
from llmfoundry.config.user_code import UserCode

API_KEY = "VLLM_API_KEY"
"""The variable that has the key of a vLLM server, which itself reads the same one."""


def _as_list(written: Any) -> Any:
    return written if isinstance(written, list) else [written]


Functions = Annotated[list[UserCode], BeforeValidator(_as_list)]
"""A list of functions, which may be written as just one."""

Temperature = Annotated[Positive, Field(ge=1e-3, le=1e3)]


def _server_address(url: str) -> str:
    parts = urlsplit(url)
    if "@" in url or parts.query:
        raise ValueError(f"expected no password or query; put the server's API key in the variable {API_KEY}")
    if not (re.fullmatch(r"https?://[!-~]+", url) and parts.hostname and parts.port != 0):
        raise ValueError("expected an address such as http://127.0.0.1:8000")
    return url


def _sampler_if_any(written: Any) -> Any:
    """The section may be written as just its URL, and a null for that takes all of it back."""
    if isinstance(written, dict):
        return None if written.get("url", "") is None else written
    return {"url": written} if isinstance(written, str) else written


class SamplerConfig(Section):
    """A vLLM server that samples the replies of a LoRA run. Its API key, if it has one, is read from `VLLM_API_KEY`."""

    url: Annotated[Name, AfterValidator(_server_address)]
    """The server's address, such as `http://127.0.0.1:8000`."""

    model: Name | None = None
    """The server's name for the base model, if that is not the run's name for it."""

    adapter_folder: Name | None = None
    """Where the adapter is written for the server, which must see it under the same path. By default that is the run
    folder."""

    sample_ahead: bool = True
    """Samples the next batch while this one trains, with weights that are one step old by the time it is trained."""

    timeout: Annotated[Positive, Field(le=1e6)] = 600.0
    """The seconds that one reply may take, with its wait in the server's queue."""

    retry_seconds: Annotated[NonNegative, Field(le=1e6)] = 300.0
    """How long a server that has gone away is tried again, before the run saves and stops."""

    max_importance_weight: Positive = 3.0
    """The most that a token counts for, where the model finds it likelier than the server did."""


class SamplingKeys(Section):
    num_generations: BendsCurve[Count] = 1
    """How many replies are sampled for each prompt."""

    max_completion_length: BendsCurve[Count] = 512
    """A sampled reply is cut off after this many tokens."""

    temperature: BendsCurve[Temperature] = 1.0
    """Divides the logits, both for sampling and for the log-probabilities that are trained."""

    top_p: BendsCurve[Annotated[Positive, Field(le=1)]] = 1.0
    """Samples only from the likeliest tokens that together have this much probability."""

    top_k: BendsCurve[Annotated[int, Field(ge=0)]] = 0
    """Samples only from this many of the likeliest tokens. 0 stands for all."""

    min_p: BendsCurve[Annotated[float, Field(ge=0, le=1)]] = 0.0
    """Samples only from the tokens that have this share of the likeliest one's probability."""

    tools: BendsCurve[Functions] = Field(default_factory=list)
    """Functions that the model may call, as `path/to/file.py:name` or `module:name`. Their results are not trained."""

    max_turns: BendsCurve[Count] = 8
    """With `tools`, how many times the model may speak in one rollout. The calls of its last turn are not run."""

    tool_timeout: BendsCurve[Annotated[Positive, Field(le=86400)]] = 30.0
    """The seconds after which a call is given up on, and gets an error as its result."""

    tool_concurrency: Free[Count] = 64
    """How many calls a rank runs at the same time. Set it to 1 for tools that are not thread-safe."""

    max_rollouts_mb: Free[Annotated[float, Field(ge=0, le=1e6)]] = 10.0
    """The most megabytes of sampled replies that `rollouts.jsonl` keeps, from all parts of the run. 0 keeps none."""

    sampler: Free[Annotated[SamplerConfig | None, BeforeValidator(_sampler_if_any)]] = None
    """A vLLM server that samples the replies. By default the training process does."""
