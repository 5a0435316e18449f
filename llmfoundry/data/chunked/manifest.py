"""The manifest of a folder of chunks: the version of their format, and what `llmfoundry chunk` wrote there."""

import json
from pathlib import Path

from llmfoundry.utils.exceptions import InputFileError
from llmfoundry.utils.format_versions import check_format_version

FORMAT_VERSION = 1

# It is hidden, so that whatever reads the folder's JSON files as data leaves it out.
_MANIFEST = ".manifest.json"


def write_manifest(folder: Path, rows: int) -> None:
    """Writes the manifest into `folder`. `rows` counts the rows of all chunks, without the validation rows."""
    sizes = {file.name: file.stat().st_size for file in sorted(folder.glob("*.jsonl"))}
    manifest = {"format_version": FORMAT_VERSION, "rows": rows, "bytes": sizes}
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def check_manifest(folder: Path) -> None:
    """Checks the format version. A folder without a manifest, from another tool or the first release, is version 1."""
    file = folder / _MANIFEST
    if not file.exists():
        return
    try:
        check_format_version(json.loads(file.read_bytes())["format_version"], FORMAT_VERSION, InputFileError, folder)
    except (ValueError, KeyError, TypeError):
        raise InputFileError("The manifest is damaged. Remove it to read the chunks as they are.").at(
            str(file)
        ) from None
