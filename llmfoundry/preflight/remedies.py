"""The errors for a run that does not fit in memory. Each names only settings that are not in use and would help."""

from collections.abc import Iterator
from dataclasses import replace

from llmfoundry.data.steps import Example
from llmfoundry.distributed.world import World
from llmfoundry.preflight.activations import Load
from llmfoundry.preflight.changes import changes_that_fit
from llmfoundry.preflight.findings import Notice
from llmfoundry.preflight.memory import device_capacity, fit_of, memory_of_model, offloaded_bytes_of_node
from llmfoundry.preflight.plan import Plan
from llmfoundry.utils.exceptions import OutOfMemoryError, UserError
from llmfoundry.utils.key_names import user_key

_A_SHORT_ROW = Load(tokens=64, labels=64, unshared_tokens=64, is_one_chain=True)


def check_memory(plan: Plan) -> list[Notice]:
    """Raises if the run cannot fit. Whether its activations fit on a real device is left to the dry run."""
    world, needed, capacity = plan.world, memory_of_model(plan).model, device_capacity(plan.world)
    has = f"{'each GPU' if world.is_planned else f'this {world.device.type}'} has {capacity / 1e9:,.2f} GB for tensors"
    for key in plan.config.objective.frozen_models:
        if plan.frozen_bytes > capacity:
            problem = f"{key} needs {plan.frozen_bytes / 1e9:,.2f} GB on each device, and {has}."
            raise OutOfMemoryError(f"{problem} {_one_of([*_smaller_frozen_model(plan)])}")
    if needed > capacity:
        problem = f"Weights, gradients and the optimizer need {needed / 1e9:,.2f} GB on each device, and {has}."
        raise OutOfMemoryError(f"{problem} {_one_of([*_smaller_model(plan)])}")
    if not world.is_planned and (offloaded := offloaded_bytes_of_node(plan)) > (host := device_capacity(World())):
        raise OutOfMemoryError(
            f"What is offloaded needs {offloaded / 1e9:,.2f} GB on each node, and this one has {host / 1e9:,.2f} GB. "
            "Use more nodes, or offload less."
        )
    if (fit := fit_of(plan)).is_safe:
        return []
    needed = capacity - fit.room + fit.activations
    problem = f"Its smallest micro-batch takes the run to about {needed / 1e9:,.2f} GB on each device, and {has}."
    shorter_rows = [f"lower {user_key('max_seq_len')}"] if fit_of(plan, _A_SHORT_ROW).is_safe else []
    advice = _one_of([*_smaller_model(plan), *shorter_rows])
    if world.is_planned and needed > capacity:
        raise OutOfMemoryError(f"{problem} {advice}")
    return [Notice("memory", f"{problem} It may not fit. {advice}")]


def model_does_not_fit(plan: Plan) -> OutOfMemoryError:
    advice = _one_of([*_smaller_model(plan)])
    return OutOfMemoryError(f"The model and its optimizer do not fit in the memory that is free. {advice}")


def example_does_not_fit(plan: Plan, example: Example) -> UserError:
    config, can_checkpoint = plan.config, plan.skeleton.model.supports_gradient_checkpointing
    keys = [key for key in ("activation_checkpointing", "activation_offloading") if getattr(config, key) is False]
    remedies = [f"set {user_key(key)}: true" for key in keys[:1] if can_checkpoint]
    if not config.fast_path and config.task.is_causal:
        remedies.append("set fast_path: true")
    remedies += [f"lower {user_key('max_seq_len')}", *_smaller_model(plan)]
    problem = f"The model, its optimizer and this example of {example.tokens:,} tokens do not fit in memory."
    return OutOfMemoryError(f"{problem} {_one_of([*dict.fromkeys(remedies)])}").at(example.file, example.line)


def microbatch_does_not_fit(plan: Plan, examples: int, tokens: int) -> UserError:
    can_be_auto = plan.config.device_train_microbatch_size != "auto"
    setting = "auto" if can_be_auto else max(1, examples // 2)
    problem = f"A micro-batch of {examples:,} examples and {tokens:,} tokens does not fit in memory."
    return OutOfMemoryError(f"{problem} Set {user_key('device_train_microbatch_size')}: {setting}.")


def _smaller_model(plan: Plan) -> Iterator[str]:
    if plan.config.objective.teacher and memory_of_model(replace(plan, frozen_bytes=0)).model < device_capacity(
        plan.world
    ):
        yield from _smaller_frozen_model(plan)
    yield from changes_that_fit(plan)


def _smaller_frozen_model(plan: Plan) -> Iterator[str]:
    for key, model in plan.config.objective.frozen_models.items():
        if not model.load_in_4bit:
            yield f"set {key}.load_in_4bit: true"
        yield f"choose a smaller {key}"


def _one_of(remedies: list[str]) -> str:
    sentence = "; or ".join(remedies) or "use a device with more memory, or a smaller model"
    return f"{sentence[0].upper()}{sentence[1:]}."
