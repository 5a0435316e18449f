"""A compute node often has no network, and there each of a run's dozen requests to the hub would wait its time-out."""

import functools

from huggingface_hub import constants, get_session

from llmfoundry.utils.terminal import log

_SECONDS_TO_ANSWER = 10


@functools.cache
def go_offline_if_unreachable() -> None:
    """Ask once. Without an answer, this process goes on as if HF_HUB_OFFLINE were set."""
    if constants.is_offline_mode():
        return
    try:
        get_session().head(constants.ENDPOINT, timeout=_SECONDS_TO_ANSWER, follow_redirects=False)
    except Exception as error:
        # The client's errors are those of httpx or of httpx2, by its version.
        constants.HF_HUB_OFFLINE = True
        log.warning(
            f"The Hugging Face hub does not answer ({type(error).__name__}), so this process uses only what is in its "
            "cache. HF_HUB_OFFLINE=1 skips this wait."
        )
