"""Which kinds of work a model lets us skip."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    packs: bool = False
    """Sequences can be laid end to end in one row, so no padding is computed."""

    shares_prefixes: bool = False
    """A prefix that packed sequences have in common is computed once."""

    slices_head: bool = False
    """The output head runs only on labelled tokens, a slice at a time, so the full logits never exist."""

    limited_because: str | None = None
    """Why some of these capabilities are missing. The plan prints it."""


FAST_PATH = Capabilities(packs=True, shares_prefixes=True, slices_head=True)
