"""`make gpu-wheels`: gathers into gpu-wheels/ what `make gpu-report` needs and a PyTorch image usually lacks.

The image must have torch, transformers, accelerate, pandas, pyarrow, scipy, typer, pytest and their own dependencies.
Unsloth is left out: its wheels take 32 MiB beside bitsandbytes' 41, and it needs an older TRL and `datasets` than ours.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "gpu-wheels"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Dependencies are named too, since pip's own resolver would bring torch along.
_WHEELS = (
    "absl-py", "annotated-types", "backports.zstd", "bitsandbytes", "cloudpickle", "datasets", "defusedxml",
    "dill", "einops", "filelock", "hjson", "joblib", "liger-kernel", "msgpack", "multiprocess", "nltk", "omegaconf",
    "peft", "py-cpuinfo", "pydantic", "six", "tenacity", "trl", "typing-extensions", "typing-inspection", "xxhash",
)  # fmt: skip
# These are published as source alone, and are pure Python once they are built.
_SOURCES = "deepspeed", "rouge-score"
_PLATFORMS = "manylinux_2_28", "manylinux_2_24", "manylinux_2_17", "manylinux2014"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", default="3.12", help="The version on the machine with the GPU.")
    version = parser.parse_args().python
    shutil.rmtree(FOLDER, ignore_errors=True)
    pinned = "--no-deps", "--constraint", str(ROOT / "constraints.txt")
    target = f"--python-version={version}", *(f"--platform={each}_x86_64" for each in _PLATFORMS)
    # pydantic takes exactly one version of its core, which is the one beside it here.
    core = f"pydantic-core=={metadata.version('pydantic-core')}"
    _pip("download", *pinned, *target, "--only-binary=:all:", f"--dest={FOLDER}", *_WHEELS, core)
    _pip("wheel", *pinned, f"--wheel-dir={FOLDER}", *_SOURCES)
    _save_tokenizer()
    size = sum(file.stat().st_size for file in FOLDER.rglob("*") if file.is_file())
    print(f"{FOLDER.name}/ has {size / 2**20:.1f} MiB, for Python {version}. Take it along with the tree.")


def _pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def _save_tokenizer() -> None:
    from huggingface_hub import snapshot_download

    with tempfile.TemporaryDirectory() as folder:
        snapshot_download(TOKENIZER, allow_patterns=["tokenizer*.json", "chat_template.jinja"], local_dir=folder)
        shutil.rmtree(Path(folder, ".cache"), ignore_errors=True)
        shutil.make_archive(str(FOLDER / "tokenizer"), "zip", folder)


if __name__ == "__main__":
    main()
