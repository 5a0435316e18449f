"""Merges an adapter into its base model, rounds a model, and measures how much of the training survives that.

A merged or rounded weight is computed as it is read, so memory does not grow with the model.
"""

import copy
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import peft
import torch
from accelerate import init_empty_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from llmfoundry.models.towers import with_towers
from llmfoundry.utils.exceptions import UserError

Inputs = Mapping[str, Any]

# A layer goes back and forth between a few of its weights, such as those of its fused experts.
_WEIGHTS_KEPT = 4

_WRAPPERS = BaseTunerLayer, ModulesToSaveWrapper, TrainableTokensWrapper

_LEAST_KEPT = 0.95
# Rounding that swallows a twentieth of a change leaves an error of about a quarter of it. More than that is noise,
# which can drown the change although it averages out of the share that is kept.
_MOST_ERROR = 0.25
_WEIGHTS_COMPARED = 2**28


@dataclass(frozen=True)
class LazyModel:
    """A model whose weights are computed as they are read."""

    model: Any
    read: Callable[[Tensor], Tensor] = Tensor.detach
    """Returns the values that one of the model's own tensors stands for."""

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The model's own tensors, by their names. Tied weights are one tensor."""
        with with_towers(self.model):
            return self.model.state_dict(keep_vars=True)

    def _stored_types(self, dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
        """Returns the type that transformers gives each weight when it loads the model in `dtype`."""
        floats = {name: weight for name, weight in self.weights.items() if weight.is_floating_point()}
        if dtype == torch.float32:
            return dict.fromkeys(floats.values(), dtype)
        with init_empty_weights(include_buffers=False):
            architecture = copy.deepcopy(self.model.config)
            built = type(self.model)._from_config(architecture, dtype=dtype, attn_implementation="eager")
        declared, kept_wide = built.state_dict(), built._get_dtype_plan(dtype)

        def stored_type(name: str) -> torch.dtype:
            is_kept_wide = any(re.search(each.replace("*", ".*"), name) for each in kept_wide)
            return torch.float32 if is_kept_wide else declared[name].dtype

        return {weight: stored_type(name) for name, weight in floats.items()}

    def rounded(self, dtype: torch.dtype) -> "LazyModel":
        types = self._stored_types(dtype)
        return LazyModel(self.model, lambda weight: self.read(weight).to("cpu", types.get(weight)))

    def to_store(self, name: str, weight: Tensor) -> Tensor:
        """Reads a weight that is to be written to a file, and raises if rounding has made it overflow."""
        values = self.read(weight)
        if values.dtype == torch.float16 and values.isinf().any():
            raise UserError(f"{name} has values that are too large for float16. Choose bfloat16 or float32.")
        return values

    @torch.no_grad()
    def output(self, inputs: Inputs) -> Any:
        """Runs the model on the CPU in fp32."""
        with with_towers(self.model), _ReadingWeights(self):
            return self.model(**inputs)

    def logits(self, inputs: Inputs) -> Tensor:
        """Returns the logits of all rows without those of their padding."""
        output = self.output(inputs)
        is_token = inputs.get("decoder_attention_mask", inputs["attention_mask"]).bool()
        is_token = is_token[:, inputs.get("logits_to_keep", slice(None))]
        if "start_logits" in output:
            return torch.stack([output.start_logits, output.end_logits], -1)[is_token]
        return output.logits[is_token] if output.logits.dim() > 2 else output.logits

    def largest_activation(self, inputs: Inputs) -> float:
        """Returns the largest value that goes into or comes out of a layer with weights."""
        peaks: list[Tensor] = []

        def note(layer: Any, arguments: tuple[Any, ...], output: Any) -> None:
            peaks.extend(each.abs().max() for each in (*arguments, output) if _is_float(each) and each.numel())

        with with_towers(self.model), ExitStack() as hooks:
            for layer in (each for each in self.model.modules() if hasattr(each, "weight")):
                hooks.enter_context(layer.register_forward_hook(note))
            self.output(inputs)
        return max(map(float, peaks))


def merged(model: Any) -> LazyModel:
    """Returns the plain transformers model, whose adapted weights are summed in fp32. `model` stays as it is."""
    if not isinstance(model, peft.PeftModel):
        return LazyModel(model)
    with with_towers(model):
        wrappers = dict(_outermost_wrappers(model.get_base_model()))
        plain = _copy(model.get_base_model(), Tensor.detach)
    del plain.peft_config
    sources: dict[Tensor, tuple[str, str]] = {}
    for path in wrappers:
        plain.set_submodule(path, layer := _unwrapped(plain.get_submodule(path), merges=False))
        for name, weight in list(layer.named_parameters(remove_duplicate=False)):
            # A parameter of its own, because a weight that is tied to this one is not adapted with it.
            owner, _, attribute = name.rpartition(".")
            setattr(layer.get_submodule(owner), attribute, own := torch.nn.Parameter(weight.detach()))
            sources[own] = path, name

    @lru_cache(1)
    @torch.no_grad()
    def merged_layer(path: str) -> Any:
        return _unwrapped(_copy(wrappers[path], _in_fp32), merges=True)

    def read(weight: Tensor) -> Tensor:
        if weight not in sources:
            return weight.detach()
        path, name = sources[weight]
        return merged_layer(path).get_parameter(name).detach()

    _tie_if_equal(plain, read)
    return LazyModel(plain, read)


@dataclass(frozen=True)
class Survival:
    """How much of its training a model still has after it was merged, rounded or quantized."""

    kept: float
    """The written model's change from the start, projected on the trained model's, as a share of the latter."""

    error: float
    """The distance between the written and the trained model, as a share of the size of the trained model's change."""

    measured_in: str

    @classmethod
    def of(cls, triples: Iterable[tuple[Tensor, Tensor, Tensor]], measured_in: str) -> "Survival":
        """Takes the same values of the model before training, after training, and as it is written."""
        change = along = missed = 0.0
        for start, trained, written in triples:
            wanted, off = trained - start, written - trained
            change += float(wanted.square().sum())
            along += float((off * wanted).sum())
            missed += float(off.square().sum())
        if not change:
            return cls(1.0, math.inf if missed else 0.0, measured_in)
        return cls(1 + along / change, math.sqrt(missed / change), measured_in)

    @classmethod
    def in_weights(cls, start: LazyModel, trained: LazyModel, written: LazyModel) -> "Survival":
        """Compares the trained weights, or a sample of them if there are many."""
        return cls.of(_sampled_weights(start, trained, written), "weights")

    @property
    def is_enough(self) -> bool:
        return self.kept >= _LEAST_KEPT and self.error <= _MOST_ERROR

    def __str__(self) -> str:
        return (
            f"keeps {self.kept:.1%} of the change that training made to the {self.measured_in}, "
            f"with an error of {self.error:.1%} of that change"
        )


class _ReadingWeights(TorchFunctionMode):
    """Gives each operation a weight's values in place of the weight. Hooks would miss those that a parent reads."""

    def __init__(self, lazy: LazyModel) -> None:
        super().__init__()
        self._own = set(filter(_is_float, (*lazy.model.parameters(), *lazy.model.buffers())))
        self._read = lru_cache(_WEIGHTS_KEPT)(lambda weight: lazy.read(weight).float())

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        arguments, options = tree_map_only(Tensor, self._values_of, (arguments, options or {}))
        return function(*arguments, **options)

    def _values_of(self, tensor: Tensor) -> Tensor:
        return self._read(tensor) if tensor in self._own else tensor


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _outermost_wrappers(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if isinstance(child, _WRAPPERS):
            yield prefix + name, child
        else:
            yield from _outermost_wrappers(child, f"{prefix}{name}.")


def _unwrapped(module: Any, merges: bool) -> Any:
    """Returns the plain module inside peft's wrappers, which may lie around each other."""
    if isinstance(module, TrainableTokensWrapper):
        return _unwrapped(module.token_adapter, merges)
    if isinstance(module, ModulesToSaveWrapper):
        return _unwrapped(module.modules_to_save["default"], merges)
    if isinstance(module, BaseTunerLayer):
        module.base_layer = _unwrapped(module.base_layer, merges)
        if merges:
            module.merge()
        return module.base_layer
    for path, wrapper in list(_outermost_wrappers(module)):
        module.set_submodule(path, _unwrapped(wrapper, merges))
    return module


def _copy(module: Any, values_of: Callable[[Tensor], Tensor]) -> Any:
    copies = {id(each): torch.nn.Parameter(values_of(each), each.requires_grad) for each in module.parameters()}
    return copy.deepcopy(module, {**copies, **{id(each): values_of(each) for each in module.buffers()}})


def _in_fp32(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)


def _tie_if_equal(model: Any, read: Callable[[Tensor], Tensor]) -> None:
    """A causal model's head stays tied to its embeddings only if the adapter has left them equal."""
    # In a model with towers, either config may be the one that says so.
    configs, head = (model.config, model.config.get_text_config()), model.get_output_embeddings()
    if model.config.is_encoder_decoder or head is None:
        return
    table = model.get_input_embeddings().weight
    was_tied = any(getattr(each, "tie_word_embeddings", False) for each in configs)
    if is_tied := was_tied and (head.weight is table or torch.equal(read(table).float(), read(head.weight).float())):
        head.weight = table
    for each in configs:
        each.tie_word_embeddings = is_tied


def _sampled_weights(*models: LazyModel) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    names = [name for name, weight in models[1].weights.items() if weight.requires_grad]
    random.Random(0).shuffle(names)
    compared = 0
    for name in names:
        start, trained, written = (each.read(each.weights[name]).cpu().float() for each in models)
        yield start, trained, written
        if (compared := compared + trained.numel()) > _WEIGHTS_COMPARED:
            return
