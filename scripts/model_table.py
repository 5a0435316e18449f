"""Rewrites the table of tested models in docs/models.md. A test fails when it is out of date.

python scripts/model_table.py
"""

import re
from pathlib import Path

from llmfoundry.models.families import FAMILIES, Family

_HEADER = "| family | `model_type` | path | notes |\n|---|---|---|---|"


def table() -> str:
    types: dict[tuple[str, str, str], list[str]] = {}
    for model_type, family in FAMILIES.items():
        path = "padded" if family.no_forest_because else "forest"
        types.setdefault((family.title, path, _notes(family)), []).append(f"`{model_type}`")
    rows = (f"| {title} | {', '.join(names)} | {path} | {notes} |" for (title, path, notes), names in types.items())
    return "\n".join([_HEADER, *rows])


def _notes(family: Family) -> str:
    if family.no_forest_because:
        return family.no_forest_because
    if family.special_attention:
        return f"{family.special_attention}, so SDPA on a GPU too"
    if family.recurrent_layer:
        return "hybrid, with recurrent layers"
    return "hybrid, with short convolutions" if family.convolution_layer else ""


if __name__ == "__main__":
    page = Path(__file__).parent.parent / "docs/models.md"
    page.write_text(re.sub(rf"{re.escape(_HEADER)}(\n\|.*)*", lambda _: table(), page.read_text()))
