"""Notices what a run asks of the hub. Offline that is refused, but a library may catch the refusal and carry on."""

import traceback
from contextlib import ExitStack, contextmanager
from unittest import mock

from huggingface_hub import errors


@contextmanager
def refusing_the_hub():
    """Fails at its end if anything asked for a page, a file or a kernel. The hub's cache is empty."""
    requests = []

    def note(error, *arguments, **options):
        OSError.__init__(error, *arguments)
        requests.append(f"{error}\n{''.join(traceback.format_stack(limit=20))}")

    with ExitStack() as stack:
        for refusal in (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError):
            stack.enter_context(mock.patch.object(refusal, "__init__", note))
        yield
    assert not requests, f"The hub was asked {len(requests)} times. The first: {requests[0]}"
