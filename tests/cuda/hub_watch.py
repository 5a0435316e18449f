"""Notices what a run asks of the hub. Offline that is refused, but a library may catch the refusal and carry on."""

import os
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from huggingface_hub import errors


@contextmanager
def refusing_the_hub():
    """Fails at its end if the block asked for anything, such as a kernel, but the files of a cached model."""
    requests = []

    def note(error, *arguments, **options):
        OSError.__init__(error, *arguments)
        if not _is_about_a_cached_model():
            requests.append(f"{error}\n{''.join(traceback.format_stack(limit=20))}")

    with ExitStack() as stack:
        for refusal in (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError):
            stack.enter_context(mock.patch.object(refusal, "__init__", note))
        yield
    assert not requests, f"The hub was asked {len(requests)} times. The first: {requests[0]}"


def _is_about_a_cached_model():
    frames = [frame.f_locals for frame, _ in traceback.walk_stack(None)]
    names = (str(variables.get(key)) for variables in frames for key in ("repo_id", "path_or_repo"))
    return any(Path(os.environ["HF_HUB_CACHE"], f"models--{name.replace('/', '--')}").exists() for name in names)
