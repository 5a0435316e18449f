"""Rewrites the table of tested models in docs/models.md. A test fails when it is out of date.

python scripts/model_table.py
"""

import re
from pathlib import Path

from llmfoundry.models.families import FAMILIES, Family

_HEADER = "| path | families, with their `model_type` |\n|---|---|"


def table() -> str:
    paths: dict[str, dict[str, list[str]]] = {}
    for model_type, family in FAMILIES.items():
        mark = " with images" if family.images else ""
        paths.setdefault(_path(family), {}).setdefault(family.title, []).append(f"`{model_type}`{mark}")
    rows = [_HEADER]
    for path, families in sorted(paths.items()):
        listed = ", ".join(f"{title} ({', '.join(types)})" for title, types in families.items())
        rows.append(f"| {path} | {listed} |")
    return "\n".join(rows)


def _path(family: Family) -> str:
    if family.no_forest_because:
        return f"Padded: {family.no_forest_because}"
    if family.special_attention:
        return f"Forest, with SDPA on a GPU too for its {family.special_attention}"
    if family.recurrent_layer:
        return "Forest, as a hybrid with recurrent layers"
    if family.convolution_layer:
        return "Forest, as a hybrid with short convolutions"
    return "Forest"


if __name__ == "__main__":
    page = Path(__file__).parent.parent / "docs/models.md"
    page.write_text(re.sub(rf"{re.escape(_HEADER)}(\n\|.*)*", lambda _: table(), page.read_text()))
