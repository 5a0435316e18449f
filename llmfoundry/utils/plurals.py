"""Writes a count with its noun."""


def counted(count: int, noun: str) -> str:
    """Returns `1 row` or `1,200 rows`. The noun's plural must be a regular one."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
