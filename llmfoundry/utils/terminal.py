"""Standard error, where all progress and logs go."""

import logging
import re

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
log = logging.getLogger("llmfoundry")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def show(text: str, style: str | None = None) -> None:
    """Print `text` as text: escape codes that come from a user's file never reach the terminal."""
    console.print(_CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text), style=style)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            show(f"warning: {record.getMessage()}", "yellow")
        else:
            show(record.getMessage())


def start_logging(is_main: bool) -> None:
    """Let one rank speak for all."""
    log.setLevel(logging.INFO if is_main else logging.ERROR)
    if not log.handlers:
        log.addHandler(_ConsoleHandler())
        log.propagate = False
