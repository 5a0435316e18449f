"""Every difference between the supported versions of Python, torch, Triton and transformers.

Each function asks the library what it has, since the version numbers of vendors' builds say little. Private names are
touched only where the public one is missing, that is, in releases that no longer change.
"""

from __future__ import annotations

import atexit
import gc
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from llmfoundry.utils.exceptions import UserError

if TYPE_CHECKING:
    from torch.nn import Module


def enable_activation_checkpointing(model: Any, **options: Any) -> None:
    """Enables non-reentrant checkpointing. transformers 5.17 has only the older method, which later ones warn about."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False, **options})
    # Only the reentrant kind needs that gradient, for which autograd would hold the embeddings' output to the end.
    model.disable_input_require_grads()


def ddp_without_buffer_sync() -> dict[str, Any]:
    """The option that keeps DDP from broadcasting buffers before each forward. torch 2.11 has only the older name."""
    from torch.nn.parallel import DistributedDataParallel

    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    return {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}


def reduce_unused_parameters(root: Module) -> None:
    """Make FSDP2 reduce zeros for a parameter that a rank did not use. Otherwise the ranks' buffers differ in size."""
    from torch.distributed.fsdp import FSDPModule

    if setter := getattr(root, "set_reduce_scatter_unused_params", None):
        setter(True)
        return
    for module in root.modules():
        if isinstance(module, FSDPModule) and (group := module._get_fsdp_state()._fsdp_param_group):
            _fill_missing_gradients(group)


def _fill_missing_gradients(group: Any) -> None:
    import torch

    reduce = group.post_backward

    def post_backward(*unused: Any) -> None:
        for parameter in group.fsdp_params:
            whole = getattr(parameter, "_unsharded_param", None)
            if whole is not None and whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros_like(whole)
        reduce(*unused)

    group.post_backward = post_backward


def can_shard_integers() -> bool:
    """Whether FSDP2 takes parameters of integers, which torch 2.11 does not. Only the version tells."""
    import torch

    return torch.__version__ >= "2.13.0a0"


def freeze_objects() -> None:
    """Calls `gc.freeze`, and undoes it at exit for Triton 3.9 (torch 2.16), which lists frozen objects as leaks."""
    gc.freeze()
    atexit.register(_thaw_for_triton)


def _thaw_for_triton() -> None:
    bindings = getattr(sys.modules.get("triton._C.libtriton"), "ir", None)
    if type(getattr(bindings, "builder", None)).__module__ == "nanobind":
        gc.unfreeze()


def stack_of(thread_id: int) -> list[tuple[str, int, str]]:
    """Returns the file, line and function of each frame of a running thread, the innermost last.

    Python 3.11 may collect garbage whenever it creates a frame's object, and a finalizer lets other threads run. Before
    3.11.9 that freezes the process if one of them starts or ends (CPython 106883), so the collector is paused.
    """
    pauses = sys.version_info < (3, 12) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        frames = traceback.walk_stack(sys._current_frames()[thread_id])
        return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames][::-1]
    finally:
        if pauses:
            gc.enable()


def set_shutdown_timeout(seconds: int) -> None:
    """Sets how long torchrun, in this process, lets ranks live after a signal. torch 2.11 has no setting for that."""
    from torch.distributed.launcher import api

    seconds = int(os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(seconds)))
    if hasattr(api.LaunchConfig, "shutdown_timeout"):
        return

    class PatientAgent(api.LocalElasticAgent):
        def _shutdown(self, death_sig: signal.Signals | None = None, timeout: int = seconds) -> None:
            # Without a signal a rank has failed, and the others have nothing to save.
            if death_sig and self._pcontext:
                self._pcontext.close(death_sig, timeout)
            super()._shutdown()

    api.LocalElasticAgent = PatientAgent  # type: ignore[misc]


@contextmanager
def without_allocator_warm_up() -> Iterator[None]:
    """Turns off transformers' allocator warm-up, which computes a negative size on a GPU of under 1.2 GiB."""
    from transformers import modeling_utils

    warm_up, modeling_utils.caching_allocator_warmup = modeling_utils.caching_allocator_warmup, lambda *_: None
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = warm_up


@contextmanager
def without_unwrapping() -> Iterator[None]:
    """For saving a plain model. transformers would import DeepSpeed, which takes seconds, to look for its wrapper."""
    from transformers import modeling_utils

    unwrap, modeling_utils.unwrap_model = modeling_utils.unwrap_model, lambda model, *_, **__: model
    try:
        yield
    finally:
        modeling_utils.unwrap_model = unwrap


def check_supports_images() -> None:
    """This goes by the version, since images rest on too many parts of transformers to ask for each."""
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        problem = f"Images need transformers 5.27 or later, and this is {transformers.__version__}."
        raise UserError(f"{problem} Run: pip install --upgrade transformers")


def forget_quantized_layout(model: Any) -> None:
    """Lets a dequantized model be saved with plain weights. transformers 5.17 would try to quantize them again."""
    vars(model).pop("_weight_conversions", None)
