"""Decides how much of the fast path a causal model gets."""

from typing import Any

from llmfoundry.config.model import ModelSpec
from llmfoundry.models.architectures import wants_router_loss
from llmfoundry.models.capabilities import FAST_PATH, Capabilities
from llmfoundry.models.families import family_of
from llmfoundry.models.small_copy import has_sliceable_head


def capabilities_of(spec: ModelSpec, architecture: Any) -> Capabilities:
    """Return what can be skipped for a causal model under these settings."""
    if not spec.fast_path:
        return Capabilities(limited_because="fast_path is false")
    if spec.ort:
        return Capabilities(limited_because="ONNX Runtime runs the stock forward")
    if reason := why_untested(spec, architecture):
        return Capabilities(slices_head=has_sliceable_head(spec, architecture), limited_because=reason)
    if wants_router_loss(spec):
        return Capabilities(slices_head=True, limited_because="the router's auxiliary loss counts every token")
    if (family := family_of(architecture)) and family.no_forest_because:
        return Capabilities(slices_head=True, limited_because=family.no_forest_because)
    return FAST_PATH


def why_untested(spec: ModelSpec, architecture: Any) -> str | None:
    if spec.model.trust_remote_code and getattr(architecture, "auto_map", None):
        return "the model brings its own code"
    return None if family_of(architecture) else f"{architecture.model_type} is not among the tested types"
