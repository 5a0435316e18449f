"""Estimates the memory of sampling a step's replies. It is free again before the step's activations need it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmfoundry.config.schema.sampling import SamplingKeys
from llmfoundry.data.batch.steps import Example
from llmfoundry.models.generation import footprint
from llmfoundry.models.generation.cache import Sharing
from llmfoundry.models.generation.forest import can_decode
from llmfoundry.models.generation.sampler import Sampling
from llmfoundry.preflight.memory.estimate import (
    Memory,
    device_capacity,
    gathered_bytes,
    memory_of_model,
    mlp_width,
)
from llmfoundry.preflight.plan import Plan


@dataclass(frozen=True)
class SamplingMemory:
    """For one device, in bytes."""

    replies: int
    """A rank's share of a step."""

    replies_at_a_time: int
    cache: int
    working: int
    """For reading the prompts or for the logits, and the weights' copies in the compute type."""

    gathered: int
    """The sharded weights that stay gathered. If they do not, each token gathers them again."""

    @property
    def total(self) -> int:
        return self.cache + self.working + self.gathered


def estimate_sampling(plan: Plan) -> SamplingMemory | None:
    """Makes the generator's own choices for the largest share of the first steps."""
    settings = plan.config.objective
    if not (settings.samples_replies and isinstance(settings, SamplingKeys)) or settings.sampler:
        return None
    sampling = Sampling(settings.temperature, settings.top_p)
    free, gathered, copies = room_for_sampling(plan), 0, 0
    if plan.config.fsdp_config and plan.engine.is_sharded:
        gathered = _gathered_by_fsdp(plan, free)
    elif not plan.engine.gathers_for_each_module and plan.optimizations.dtype.itemsize < 4 and _uses_forest(plan):
        copies = 2 * plan.trained_count * footprint.has_room_for_copies(plan.trained_count, free)
    share = max(*plan.work.shares, [plan.data.longest], key=lambda each: sum(example.tokens for example in each))
    batch = _Batch(plan, sampling, share)
    while len(batch.examples) > 1 and not batch.fits(free - gathered):
        batch = _Batch(plan, sampling, batch.examples[len(batch.examples) // 2 :])
    # The longest prompt has to fit too, if only alone.
    largest = max(batch, _Batch(plan, sampling, [plan.data.longest]), key=lambda each: each.cache + each.working)
    return SamplingMemory(len(share), len(batch.examples), largest.cache, largest.working + copies, gathered)


def with_sampling(memory: Memory, plan: Plan) -> Memory:
    sampling = estimate_sampling(plan)
    beyond = sampling.total - memory.activations - _freed_gradients(plan) if sampling else 0
    return replace(memory, sampling=max(0, beyond))


def room_for_sampling(plan: Plan) -> int:
    memory = memory_of_model(plan)
    return device_capacity(plan.world) - memory.model - memory.buffers + _freed_gradients(plan)


def _freed_gradients(plan: Plan) -> int:
    """DDP and DeepSpeed keep theirs between steps."""
    is_kept = plan.config.deepspeed_config or (plan.world.size > 1 and not plan.engine.is_sharded)
    return 0 if is_kept else memory_of_model(plan).gradients


def _gathered_by_fsdp(plan: Plan, free: int) -> int:
    whole = gathered_bytes(plan, [*plan.skeleton.parameters()], plan.quantized_count)
    as_stored = whole + (4 - plan.optimizations.dtype.itemsize) * plan.trained_count
    return max(1, whole - memory_of_model(plan).buffers) if footprint.has_room_to_gather(as_stored, free) else 0


def _uses_forest(plan: Plan) -> bool:
    return plan.optimizations.reads_forests and can_decode(plan.task.architecture)


class _Batch:
    """Replies that are decoded together. Each planned example is a prompt with a reply of the greatest length."""

    def __init__(self, plan: Plan, sampling: Sampling, examples: Sequence[Example]) -> None:
        self.examples, self._architecture = examples, plan.task.architecture
        width, rows = plan.optimizations.dtype.itemsize, len(examples)
        sequences = [each.sequences[0] for each in examples]
        prompts = sorted((each.ids[: each.labelled.argmax()] for each in sequences), key=lambda ids: ids.tolist())
        sharing = Sharing.of(prompts) if _uses_forest(plan) else Sharing.apart(prompts)
        longest = max(len(each.ids) - int(each.labelled.argmax()) for each in sequences)
        self._tokens = sharing.cached_tokens + rows * longest
        self._of_rows = rows * footprint.row_bytes(plan.skeleton.model, sampling)

        # Keys are in fp32 wherever the scores are written out.
        is_wide = _uses_forest(plan) and (sharing.levels or plan.world.device.type == "cpu")
        values = footprint.values_per_token(self._architecture)
        self.cache = self._tokens * values * (width + (4 if is_wide else width))
        # Reading keeps the prompts' keys and values, and one layer's activations at a time.
        shape = self._architecture.get_text_config()
        reading = width * (2 * values + 3 * mlp_width(shape) + 8 * getattr(shape, "hidden_size", 0))
        self.working = max(self._of_rows, reading * sharing.cached_tokens - self.cache)

    def fits(self, free: int) -> bool:
        has_room = self._tokens <= footprint.tokens_that_fit(self._architecture, free, self._of_rows)
        return has_room and len(self.examples) <= footprint.MOST_ROWS
