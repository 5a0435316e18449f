"""Compares the fast path with the stock path on this very device, and turns off the parts that disagree.

The comparison runs on a small stand-in, before the run's own model is built. So it takes as long for any size of model,
needs no collective, and cannot touch a weight. Every engine and the memory estimate see only what is left.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.data.batch.steps import Tokens, TokenSequence
from llmfoundry.distributed.world import World
from llmfoundry.engines.choice import ONE_PROCESS, EngineChoice, choose_optimizations
from llmfoundry.engines.engine import Engine, Setup, trained_parameters
from llmfoundry.engines.replicated import SingleEngine
from llmfoundry.models import stand_in
from llmfoundry.models.attention.forest import without_cudnn_attention
from llmfoundry.models.capabilities import MOST_PARAMETERS, PARTS, Capabilities, quietly
from llmfoundry.models.families import image_tokens_of
from llmfoundry.models.generation.generator import Decoding, Generator, Request
from llmfoundry.models.optimize import Stage
from llmfoundry.tasks.task import Task
from llmfoundry.utils.terminal import log

# The share by which the loss or one parameter's gradient may differ. A GPU's kernels may compute fp32 as TF32.
_TOLERANCES = {"fp32": 0.001, "amp_fp16": 0.02, "amp_bf16": 0.08, "fp8": 0.4}
_TOLERANCE_OF_TF32 = 0.01
# A model may round worse than that. The tolerance is then this many times the stock path's distance from fp32.
_TIMES_THE_ROUNDING = 3
# Some gradients are nothing but rounding, so each counts as having at least this share of the mean norm.
_LEAST_NORM = 0.1
# A CPU packs the weights only for a reply as long as the second.
_SHORT_REPLY, _LONG_REPLY = 10, 32
# Special tokens have the lowest ids, or lie above these in a shrunken vocabulary.
_ORDINARY_IDS = 8, 120

_passed: set[tuple[object, ...]] = set()
"""What has agreed in this process, which need not be compared again."""

Outcome = dict[str, Tensor]
"""The loss, and each trained parameter's gradient."""


def check_on_device(
    task: Task, world: World, precision: str, engine: EngineChoice = ONE_PROCESS, generates: bool = False
) -> str | None:
    """Leaves the task with the capabilities that work on every rank's device. Returns a warning if it has lost any."""
    own: dict[str, str] = {}
    with world.together(), quietly(), without_cudnn_attention(), torch.inference_mode(False), torch.enable_grad():
        if task.capabilities.skips_padding or task.capabilities.slices_head:
            own = _faults(_Comparison(task, World(device=world.device), precision, engine, generates))
    by_rank = world.gather(own)
    if not (faults := {part: reason for each in by_rank for part, reason in each.items()}):
        return None
    capabilities = _without(task.capabilities, faults)
    if task.capabilities.skips_padding and not capabilities.skips_padding:
        capabilities = replace(capabilities, limited_because="the fast path does not work on this device")
    task.set_capabilities(capabilities)
    ranks = ", ".join(str(rank) for rank, each in enumerate(by_rank) if each)
    where = f"the device of rank {ranks}" if world.size > 1 else "this device"
    parts = "; ".join(f"{PARTS[part]} ({reason})" for part, reason in faults.items())
    return f"The fast path disagrees with the stock path on {where}. These parts are off, which is slower: {parts}."


def fall_back_on_faults(task: Task, world: World, precision: str, generates: bool = False) -> None:
    """For a command that uses a model, and so has no report to put the warning in."""
    if warning := check_on_device(task, world, precision, generates=generates):
        log.warning(warning)


def _faults(comparison: "_Comparison") -> dict[str, str]:
    """Returns why each part has to be off. It adds one part after the other to the stock path, and keeps the good."""
    capabilities = comparison.task.capabilities
    if comparison.key in _passed or not comparison.run_the_stock_path():
        return {}
    parts, faults = [part for part in PARTS if getattr(capabilities, part)], dict[str, str]()
    try:
        if not comparison.why_not(capabilities):
            _passed.add(comparison.key)
            return {}
        for number, part in enumerate(parts, 1):
            if reason := comparison.why_not(_without(capabilities, [*faults, *parts[number:]])):
                faults[part] = reason
    except torch.OutOfMemoryError:
        log.info("The check of the fast path was cut short, because the device has too little free memory for it.")
    return faults


def _without(capabilities: Capabilities, parts: Iterable[str]) -> Capabilities:
    off: dict[str, Any] = dict.fromkeys(parts, False)
    return replace(capabilities, **off)


@dataclass
class _Comparison:
    task: Task
    world: World
    precision: str
    engine: EngineChoice
    generates: bool

    @property
    def key(self) -> tuple[object, ...]:
        task, model = self.task, self.task.config.model
        chosen = choose_optimizations(task, self.world, self.precision, self.engine)
        settings = repr(model.peft_config), model.quantization, task.architecture.to_json_string()
        return type(task), *settings, chosen, task.capabilities, self.generates, self._has_images

    @property
    def _has_images(self) -> bool:
        return self.task.has_images and bool(image_tokens_of(self.task.architecture))

    def run_the_stock_path(self) -> bool:
        """Returns whether there is a stand-in that it works on. Some configs do not allow for fewer layers."""
        for keeps_all_layers in (False, True):
            with suppress(Exception):
                self._small = small = self.task.stand_in(keeps_all_layers)
                if not self._sequences():
                    return False
                if sum(each.numel() for each in small.empty_module().parameters()) <= MOST_PARAMETERS:
                    self._stock = self._built(_without(small.capabilities, PARTS), self.precision)
                    self._expected = self._outcome(self._stock)
                    if all(each.isfinite().all() for each in self._expected.values()):
                        return True
        log.info("The fast path is not checked on this device, because no small copy of this model runs.")
        return False

    def why_not(self, capabilities: Capabilities) -> str | None:
        is_tf32 = self.precision == "fp32" and self.world.device.type != "cpu"
        tolerance = _TOLERANCE_OF_TF32 if is_tf32 else _TOLERANCES[self.precision]
        try:
            engine = self._built(capabilities, self.precision)
            difference, name = _largest_difference(self._outcome(engine), self._expected)
            if difference > tolerance and self.precision != "fp32":
                tolerance = max(tolerance, _TIMES_THE_ROUNDING * self._rounding())
            if difference > tolerance:
                return f"{name} is off by {difference:.1%}" if math.isfinite(difference) else f"{name} is not finite"
            if self.generates and self._worst_choice(engine) > _TIMES_THE_ROUNDING * tolerance:
                return "it writes other replies"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        return None

    def _built(self, capabilities: Capabilities, precision: str) -> Engine:
        task = self._small.with_config(self._small.config)
        task.set_capabilities(capabilities)
        chosen = replace(choose_optimizations(task, self.world, precision, self.engine), keeps_freed_memory=False)
        engine = SingleEngine(Setup(task, self.world, chosen, lambda trained: torch.optim.SGD(trained.values())))
        stand_in.make_faults_show(engine.module.model)
        if self._has_images:
            engine.module.vision = stand_in.MadeUpVision(engine.module.model, task)
        if quantization := self.task.config.model.quantization:
            stand_in.quantize(engine.module.model, quantization, chosen.dtype, chosen.device)
        engine.optimize(Stage.AFTER_SHARDING)
        engine.optimize(Stage.AFTER_MEASURING)
        engine.set_training(True)
        for router in (each for each in engine.module.modules() if hasattr(each, "router_jitter_noise")):
            router.eval()
        return engine

    def _sequences(self, shortened_by: int = 0) -> list[TokenSequence]:
        draw = np.random.default_rng(shortened_by).integers
        return self._small.made_up_sequences(lambda count: draw(*_ORDINARY_IDS, count - shortened_by, np.int32))

    def _outcome(self, engine: Engine) -> Outcome:
        # A graph is captured in the second pass. It has to be right for other tokens, offsets and scales than those.
        earlier = [(self._sequences(shortened_by=1), 0.5)] * 2 if engine.optimizations.may_replay_training else []
        for sequences, scale in [*earlier, (self._sequences(), 1.0)]:
            engine.module.zero_grad()
            shown = [*map(stand_in.with_an_image, sequences)] if self._has_images else sequences
            loss = engine.wrapped(engine.setup.task.layout.collate(shown))["loss"]
            (loss * scale).backward()
        gradients = {
            f"the gradient of {name}": torch.zeros_like(each) if each.grad is None else each.grad
            for name, each in trained_parameters(engine.module).items()
        }
        return {"the loss": loss.detach(), **gradients}

    def _rounding(self) -> float:
        exact = self._outcome(self._built(self._stock.setup.task.capabilities, "fp32"))
        return _largest_difference(self._expected, exact)[0]

    @torch.no_grad()
    def _worst_choice(self, engine: Engine) -> float:
        """Returns how far the logit of a token that was decoded on a forest lies below the stock path's greatest.

        The replies themselves would differ wherever rounding breaks a tie.
        """
        device, dtype = self.world.device, engine.optimizations.dtype
        generator = Generator(engine.module, Decoding({"eos_token_id": 0}), device, is_alone=True)
        if not (engine.module.forest and engine.module.decodes_on_forests and generator.suits_a_forest):
            return 0.0
        engine.set_training(False)
        self._stock.set_training(False)
        # On a GPU, rows with a common prefix have another attention than those without. They end one after the other.
        prompts = [each.ids for each in self._sequences()]
        alike = [Request(prompt, _SHORT_REPLY + 2 * number) for number, prompt in enumerate(prompts)]
        apart = [Request(prompts[0][-12:], _LONG_REPLY), Request(prompts[1][-3:], _SHORT_REPLY)]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            replies = [each.ids for requests in (alike, apart) for each in generator.generate(requests)]
            return max(map(self._shortfall, (each.prompt for each in alike + apart), replies))

    def _shortfall(self, prompt: Tokens, reply: list[int]) -> float:
        ids = torch.tensor([[*prompt, *reply]], dtype=torch.long, device=self.world.device)
        logits = self._stock.module.logits(input_ids=ids, attention_mask=torch.ones_like(ids))[0, len(prompt) - 1 : -1]
        chosen = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
        return float(((logits.amax(1) - chosen) / logits.std(1)).max())


def _largest_difference(found: Outcome, expected: Outcome) -> tuple[float, str]:
    """Returns the largest difference as a share of the expected norm, and its name."""
    norms = torch.stack([each.float().norm() for each in expected.values()])
    differences = torch.stack([(found[name] - each).float().norm() for name, each in expected.items()])
    shares = (differences / norms.clamp(min=_LEAST_NORM * norms[1:].mean())).nan_to_num(math.inf, math.inf)
    return float(shares.max()), [*expected][int(shares.argmax())]
