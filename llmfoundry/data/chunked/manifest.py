"""The manifest of a folder of chunks: the version of their format, and what `llmfoundry chunk` wrote there."""

import json
from collections.abc import Mapping
from pathlib import Path

from llmfoundry.utils.exceptions import InputFileError
from llmfoundry.utils.filling import UNFINISHED
from llmfoundry.utils.format_versions import check_format_version
from llmfoundry.utils.object_store import Location

FORMAT_VERSION = 1

# It is hidden, so that whatever reads the folder's JSON files as data leaves it out.
_MANIFEST = ".manifest.json"


def write_manifest(folder: Path, rows: int) -> None:
    """Writes the manifest into `folder`. `rows` counts the rows of all chunks, without the validation rows."""
    sizes = {file.name: file.stat().st_size for file in sorted(folder.glob("*.jsonl"))}
    manifest = {"format_version": FORMAT_VERSION, "rows": rows, "bytes": sizes}
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def check_manifest(folder: Location, sizes: Mapping[str, int]) -> None:
    """Raises unless the folder, whose files have `sizes`, has each file as it was written.

    A folder from another tool or from the first release has no manifest, and passes.
    """
    if UNFINISHED in sizes:
        reason = "`llmfoundry chunk` has not finished writing it. Wait for that command, or run it again."
        raise InputFileError(reason).at(str(folder))
    if _MANIFEST not in sizes:
        return
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        check_format_version(manifest["format_version"], FORMAT_VERSION, InputFileError, folder)
        written = {name: int(size) for name, size in dict(manifest["bytes"]).items()}
    except (ValueError, KeyError, TypeError):
        reason = "The manifest is damaged. Remove it to read the chunks as they are."
        raise InputFileError(reason).at(str(folder / _MANIFEST)) from None
    for name, size in written.items():
        if sizes.get(name) != size:
            fault = f"has {sizes[name]:,} bytes instead of {size:,}" if name in sizes else "is missing"
            advice = f"Copy it again. If you changed it on purpose, remove {folder / _MANIFEST}."
            raise InputFileError(f"This file, which `llmfoundry chunk` wrote, {fault}. {advice}").at(str(folder / name))
