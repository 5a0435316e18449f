"""Checks what a run with images asks of the vision tower, and says in the plan what becomes of it."""

from collections.abc import Iterator

from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.models import towers
from llmfoundry.models.lora.targets import tower_targets
from llmfoundry.models.quantization import stored_quantization
from llmfoundry.preflight.findings import Findings, Notice
from llmfoundry.preflight.plan import Plan
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import ConfigError, UserError
from llmfoundry.utils.key_names import user_key

_KEY = "model.train_vision"


def check_towers(plan: Plan, findings: Findings) -> None:
    config, task = plan.config, plan.task
    if config.model.train_vision and (reason := _why_not_trained(plan)):
        findings.errors.append(ConfigError(_KEY, reason))
    elif config.model.train_vision and config.model.peft_config:
        message = (
            "vLLM ignores an adapter's layers in the tower by default, and refuses one that holds a whole projector. "
            f"Serve the merged model that {user_key('`llmfoundry export`')} writes."
        )
        findings.warnings.append(Notice("tower_adapter", message))
    if not task.has_images:
        return
    if config.model.peft_config and not config.model.pretrained_lora_id_or_path:
        findings.errors += _frozen_targets(plan)
    if task.frozen_task and (reason := _why_other_images(task, task.frozen_task)):
        (key,) = config.objective.frozen_models
        findings.errors.append(ConfigError(key, f"{reason} Choose a model of the same family as the run's."))


def describe_towers(plan: Plan) -> Iterator[str]:
    trained, has_adapter = plan.config.model.train_vision, plan.config.model.peft_config
    if trained == "projector":
        yield "it trains the whole projector, and the frozen vision tower runs in every step"
    elif trained:
        yield f"it trains the whole projector and {'adapters on ' if has_adapter else ''}the vision tower"
    elif plan.task.runs_tower:
        yield "its vision tower stays frozen, and runs on every image in every step"
    elif plan.tower_count:
        yield f"its towers, with {plan.tower_count:,} more parameters, stay frozen and off the device"


def _why_not_trained(plan: Plan) -> str | None:
    settings, model = plan.config.model, towers.without_peft(plan.skeleton.model)
    if not plan.skeleton.vision:
        return f"this {type(model).__name__} has no vision tower to train. Set it to false."
    loader = plan.data.loader
    if not (isinstance(loader, IndexedLoader) and len(loader.examples.image_tokens())):
        return "no training row has an image, so the tower would learn nothing. Set it to false."
    if settings.quantization and stored_quantization(plan.task.architecture):
        return "this model's tower may be stored quantized. Name the original model, which is quantized without it."
    projector = towers.parameters_in(model, towers.projector_names(model)) & set(plan.trained.values())
    tower = (towers.vision_parameters(model) & set(plan.trained.values())) - projector
    part, trained = ("tower", tower) if settings.train_vision is True else ("projector", projector)
    if trained:
        return None
    other = "projector" if projector else "false"
    if adapter := settings.pretrained_lora_id_or_path:
        return f"{adapter} has nothing in the {part}. Set it to {other}, or export that adapter and train the result."
    return f"these settings leave nothing in the {part} to train, or the model has none. Set it to {other}."


def _frozen_targets(plan: Plan) -> Iterator[ConfigError]:
    settings, model = plan.config.model, towers.without_peft(plan.skeleton.model)
    assert settings.peft_config
    with towers.with_towers(model):
        projector = tuple(f"{name}." for name in towers.projector_names(model))
        named = tower_targets(model, settings.peft_config)
    for key, layers in named.items():
        wanted = "projector" if all(f"{name}.".startswith(projector) for name in layers) else "true"
        if layers and settings.train_vision is not True and settings.train_vision != wanted:
            reason = f"it names {layers[0]}, which is frozen. Set {user_key(_KEY)}: {wanted}, or leave that layer out."
            yield ConfigError(f"model.peft_config.{key}", reason)


def _why_other_images(task: Task, frozen: Task) -> str | None:
    """A teacher or a reference reads the run's own ids, so it must give each image the same tokens."""
    try:
        ours, theirs = task.processor, frozen.processor
        for size in {image.size for image in task.album}:
            if (ours.token_id, ours.expansion(size)) != (theirs.token_id, theirs.expansion(size)):
                return "it gives an image of {} x {} pixels other tokens than the run's model does.".format(*size)
    except UserError as error:
        return f"it has to read the rows' images too, and {vars(error).get('reason', error)}"
    return None
