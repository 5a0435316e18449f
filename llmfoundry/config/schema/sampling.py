"""The keys that all objectives share which train on the model's own samples."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from llmfoundry.config.resume import BendsCurve, Free
from llmfoundry.config.schema.section import Count, Name, Positive, Section
from llmfoundry.config.user_code import UserCode


def _as_list(written: Any) -> Any:
    return written if isinstance(written, list) else [written]


Functions = Annotated[list[UserCode], BeforeValidator(_as_list)]
"""A list of functions, which may be written as just one."""

Temperature = Annotated[Positive, Field(ge=1e-3, le=1e3)]


class SamplerConfig(Section):
    """A vLLM server that samples the replies."""

    url: Name
    """The server's address."""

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

    sampler: Free[SamplerConfig | None] = None
    """A vLLM server that samples the replies. By default the training process does."""
