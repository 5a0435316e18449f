"""`make gpu-report`: the checks and then the benchmark, written line by line into one file that can be sent to us.

It installs nothing and needs no network. Each part ends within nine minutes, and adds to the file.
"""

import argparse
import datetime
import importlib.util
import os
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each timed part's module of benchmarks/, with its arguments on a GPU and in a rehearsal.
_BENCHMARKS: dict[str, tuple[str, list[str], list[str]]] = {
    "variants": ("variants", [], []),
    "1b": ("speed", [], ["--only=math", "--only=math, full"]),
    "published": ("published", ["--shape=0.6b", "--shape=1.7b"], []),
    "published-8b": ("published", ["--shape=8b"], []),
    "short-runs": ("short_runs", [], []),
    "rl": ("rl", [], ["--only=math, 4"]),
    "images": ("images", ["--shape=1b"], []),
    "8b": ("speed", ["--shape=8b"], ["--only=intents, QLoRA"]),
    "optimizations": ("speed", ["--only=optimizations"], ["--only=optimizations"]),
}
PARTS = "checks", *_BENCHMARKS

_SECONDS_PER_PART = 520
_SIMULATED_CARD_BYTES = 8 * 10**9
_LINES_OF_A_FAILURE = 60
_DESCRIBE_MACHINE = """
import importlib.metadata as metadata, platform, sys, torch
if sys.argv[1] != "cpu" and not torch.cuda.is_available():
    sys.exit("torch finds no GPU. DEVICE=cpu or DEVICE=simulated rehearses the report without one.")
cards = [torch.cuda.get_device_properties(each) for each in range(torch.cuda.device_count())]
print(*(f"{each.name}, {each.total_memory / 1e9:.0f} GB." for each in cards), f"Python {platform.python_version()}.")
names = "torch triton transformers accelerate peft bitsandbytes deepspeed trl liger-kernel".split()
print(", ".join(f"{name} {each.version}" for name in names for each in [*metadata.distributions(name=name)][:1]))
"""

Write = Callable[[str], object]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Some of {', '.join(PARTS)}. All, unless they are given.")
    parser.add_argument("--device", choices=("cuda", "simulated", "cpu"), default="cuda", help="The others rehearse.")
    parser.add_argument(
        "--data", type=Path, help="Has math.jsonl, orders.jsonl and intents.jsonl. Else they are made up."
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    if unknown := set(options.parts).difference(PARTS):
        parser.error(f"there is no part {min(unknown)}. The parts are {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as scratch, options.out.open("a") as file, _fake_hub() as (address, requests):

        def write(line: str) -> None:
            for stream in (file, sys.stdout):
                print(line, file=stream, flush=True)

        variables, tokenizer = _unpack(Path(scratch), options.device)
        variables |= {"HF_ENDPOINT": address, "HF_HOME": f"{scratch}/hub", "HF_HUB_DISABLE_TELEMETRY": "1"}
        kind = "GPU report" if options.device == "cuda" else f"Rehearsal on no GPU ({options.device})"
        write(f"\n# {kind}, {datetime.datetime.now():%Y-%m-%d %H:%M}\n")
        if not _run(["-c", _DESCRIBE_MACHINE, options.device], variables, write):
            sys.exit(1)
        are_passed = []
        for part in options.parts or PARTS:
            write(f"\n## {part}\n")
            command = _checks(options.device) if part == "checks" else _benchmark(part, options, tokenizer)
            are_passed.append(_run(command, variables, write))
        write(f"\nRequests to the hub: {len(requests)}. {' '.join(requests[:5])}")
    sys.exit(0 if all(are_passed) and not requests else 1)


def _unpack(scratch: Path, device: str) -> tuple[dict[str, str], Path | None]:
    """Unpacks gpu-wheels/. Returns the environment that puts those packages first, and the tokenizer's folder."""
    for wheel in ROOT.glob("gpu-wheels/*.whl"):
        name, version, *_, abi, _ = wheel.stem.split("-")
        if any(each.version == version for each in metadata.distributions(name=name)):
            continue
        if abi not in ("none", "abi3", "cp{}{}".format(*sys.version_info)):
            python = "{}.{}".format(*sys.version_info)
            sys.exit(f"{wheel.name} is not for this Python. Run: make gpu-wheels GPU_PYTHON={python}")
        zipfile.ZipFile(wheel).extractall(scratch / "packages")
    if has_tokenizer := (archive := ROOT / "gpu-wheels/tokenizer.zip").exists():
        zipfile.ZipFile(archive).extractall(scratch / "tokenizer")
    path = [ROOT, scratch / "packages", *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        "PYTHONUNBUFFERED": "1",
        "TYPER_STANDARD_TRACEBACK": "1",
        "HF_HUB_OFFLINE": "0",
        "LLMFOUNDRY_CACHE": str(scratch / "tokens"),
        # What an earlier report has compiled would hide the time that compiling takes.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "compiled"),
    }
    if device == "simulated":
        path.append(ROOT / "tests/cuda/simulator")
        variables["SIMULATED_CUDA_BYTES"] = str(_SIMULATED_CARD_BYTES)
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    variables["PYTHONPATH"] = os.pathsep.join(map(str, path))
    return variables, scratch / "tokenizer" if has_tokenizer else None


def _checks(device: str) -> list[str]:
    # The models are tiny, so the time goes to the host, and several workers share a GPU well.
    workers = (
        [f"--numprocesses={min(8, os.cpu_count() or 1)}", "--dist=worksteal"]
        if importlib.util.find_spec("xdist")
        else []
    )
    output = "--verbose", "--tb=short", "--show-capture=no", "--disable-warnings", "-rsfE", "--durations=5"
    return ["-m", "pytest", "tests/cuda", f"--device={device}", "-p", "no:cacheprovider", *workers, *output]


def _benchmark(part: str, options: argparse.Namespace, tokenizer: Path | None) -> list[str]:
    if not tokenizer:
        return [
            "-c",
            "raise SystemExit('The benchmark needs a tokenizer. Run make gpu-wheels where there is a network.')",
        ]
    module, on_a_gpu, in_a_rehearsal = _BENCHMARKS[part]
    arguments = on_a_gpu if options.device == "cuda" else ["--shape=tiny", *in_a_rehearsal]
    # The published setting and the pictures have rows of their own.
    data = [str(options.data.resolve())] if options.data and module not in ("published", "images") else []
    return ["-m", f"benchmarks.{module}", *data, f"--tokenizer={tokenizer}", *arguments]


def _run(arguments: Sequence[str], variables: dict[str, str], write: Write) -> bool:
    """Runs Python, and writes what it prints as it comes. Its standard error is written only if it fails."""
    started, has_failed = time.monotonic(), False
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        timer = threading.Timer(_SECONDS_PER_PART, _kill, [process])
        timer.start()
        try:
            for line in process.stdout or ():
                has_failed |= "FAILED" in line or "DIFFERENT" in line
                # pytest names each check as it starts, and again with its outcome.
                if not line.startswith("tests/cuda/") or "::" not in line or "%]" in line:
                    write(line.rstrip())
            has_failed |= process.wait() != 0
        finally:
            timer.cancel()
            _kill(process)
        seconds = time.monotonic() - started
        if has_failed:
            errors.seek(0)
            write("\n```\n" + "".join(errors.readlines()[-_LINES_OF_A_FAILURE:]) + "```")
    outcome = "was stopped" if seconds >= _SECONDS_PER_PART else "FAILED" if has_failed else "ended"
    write(f"\nThis {outcome} after {seconds:.0f} s.")
    return not has_failed


def _kill(process: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def _fake_hub() -> Iterator[tuple[str, list[str]]]:
    """Runs a local server in place of the hub. Yields its address, and the list of requests that it has had."""
    requests: list[str] = []

    class Refusal(BaseHTTPRequestHandler):
        """A handler with no methods, which therefore answers each request with an error, and records it."""

        def log_request(self, code: object = "", size: object = "") -> None:
            requests.append(self.path)

        def log_error(self, *arguments: object) -> None:
            pass

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", requests
        server.shutdown()


if __name__ == "__main__":
    main()
