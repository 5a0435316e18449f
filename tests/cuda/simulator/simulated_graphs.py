"""CUDA graphs on the simulated device, as strict as a card's.

A capture changes nothing, and may not wait for the device or exchange a tensor with the host. A replay runs the same
operators again, on the same memory and with the same numbers, and none of the Python around them. It fails if that
memory has been freed, and it spoils what later graphs of its pool have left, as they may lie in its scratch memory.
Unlike on a card, a graph keeps every one of its intermediate results, so its memory is not to scale.
"""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

counts = Counter()
"""The captures and the replays of this process."""

_capturing = []


class _Place:
    """A tensor's address and layout. Like a graph, it does not keep the memory."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self._storage()) is None:
            raise RuntimeError("A graph was replayed on memory that has been freed since its capture.")
        return torch.empty(0, dtype=self._dtype, device="cuda").set_(storage, *self._layout)


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._graph, self.overwritten = graph, {}

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        named = named or {}
        inputs = _tensors_in((arguments, named))
        for schema, value in zip(operator._schema.arguments, arguments, strict=False):
            self._keep_values(schema, value)
        for schema in operator._schema.arguments:
            self._keep_values(schema, named.get(schema.name))
        result = operator(*arguments, **named)
        outputs = _tensors_in(result)
        if not any(each.is_cuda for each in inputs + outputs):
            return result
        # An operator of our own reads its tensors on the host in Python, so their values are baked in.
        if operator.namespace == "aten" and any(each.is_cpu and each.dim() for each in inputs + outputs):
            raise RuntimeError(f"{operator} exchanges a tensor with the host, which a capture does not permit.")
        known = {each.untyped_storage() for each in inputs}
        new = {number: each for number, each in enumerate(outputs) if each.untyped_storage() not in known}
        if new or operator._schema.is_mutable:
            self._graph.memory.update(each.untyped_storage() for each in new.values())
            baked = tree_map_only(
                torch.Tensor, lambda each: _Place(each) if each.is_cuda else each.clone(), (arguments, named)
            )
            self._graph.operations.append((operator, baked, {number: _Place(each) for number, each in new.items()}))
        return result

    def _keep_values(self, schema, value):
        if schema.alias_info and schema.alias_info.is_write:
            for storage in (each.untyped_storage() for each in _tensors_in(value) if each.is_cuda):
                if storage not in self._graph.memory and storage not in self.overwritten:
                    self.overwritten[storage] = _bytes_of(storage).clone()


class CUDAGraph:
    def __init__(self):
        self.operations, self.memory, self.graphs_of_pool = [], set(), []

    def pool(self):
        return self.graphs_of_pool

    def replay(self):
        counts["replays"] += 1
        graphs = [graph for each in self.graphs_of_pool if (graph := each())]
        for later in graphs[graphs.index(self) + 1 :]:
            later.spoil()
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            for operator, baked, places in self.operations:
                arguments, named = tree_map_only(_Place, _Place.tensor, baked)
                outputs = _tensors_in(operator(*arguments, **named))
                for number, place in places.items():
                    place.tensor().copy_(outputs[number])

    def spoil(self):
        """Every floating type reads these bytes as NaN."""
        for storage in self.memory:
            _bytes_of(storage).fill_(255)


@contextmanager
def graph(cuda_graph, pool=None, capture_error_mode="global"):
    counts["captures"] += 1
    cuda_graph.graphs_of_pool = [] if pool is None else pool
    cuda_graph.graphs_of_pool.append(weakref.ref(cuda_graph))
    recorder, random = _Recorder(cuda_graph), torch.cuda.get_rng_state()
    _capturing.append(cuda_graph)
    try:
        with sync_debug_mode("error"), recorder:
            yield
    finally:
        _capturing.pop()
        torch.cuda.set_rng_state(random)
        for storage, values in recorder.overwritten.items():
            _bytes_of(storage).copy_(values)
        cuda_graph.spoil()


@contextmanager
def sync_debug_mode(mode):
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def is_capturing():
    return bool(_capturing)


def _tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)
