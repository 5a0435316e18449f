"""A vLLM server on the loopback address, behind a front in which a test can cause faults.

By default a stand-in answers, which really samples from the model with the adapters that it is given. `make test-vllm`
names the folder of the real `vllm` in LLMFOUNDRY_TEST_VLLM, and that answers instead.
"""

import contextlib
import copy
import http.client
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import llmfoundry
from llmfoundry.models.generation.sampler import Sampler, Sampling
from support.commands import free_port
from support.configs import changed

REAL = os.environ.get("LLMFOUNDRY_TEST_VLLM")
needs_the_stand_in = pytest.mark.skipif(bool(REAL), reason="It needs another server, or the replies of the process.")

_MOST_RANK = 8
_SECONDS_TO_START = 1200


def error(status, message):
    return status, {"error": {"message": message, "code": status}}


class StandIn:
    """It draws each token as the process does, so that two runs can be compared. Its log-probabilities are its own."""

    def __init__(self, model, context=512, is_processed=True):
        self._name, self._context, self._is_processed = model, context, is_processed
        self._base, self._adapted = transformers.AutoModelForCausalLM.from_pretrained(model), {}
        self._lock = threading.Lock()

    def __call__(self, route, body):
        with self._lock, torch.no_grad():
            return getattr(self, f"_{route}")(**body)

    def _models(self):
        base = {"id": self._name, "root": self._name, "parent": None, "max_model_len": self._context}
        return 200, {"data": [base, *({"id": name, "parent": self._name} for name in self._adapted)]}

    def _load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self._adapted:
            return error(400, f"The lora adapter '{lora_name}' has already been loaded.")
        if not Path(lora_path).exists():
            return error(404, f"Loading lora {lora_name} failed: No adapter found for <path>")
        settings = json.loads(Path(lora_path, "adapter_config.json").read_text())
        if settings["r"] > _MOST_RANK:
            return error(500, f"LoRA rank {settings['r']} is greater than max_lora_rank {_MOST_RANK}.")
        model, weights = copy.deepcopy(self._base), load_file(Path(lora_path, "adapter_model.safetensors"))
        for name in (each for each in weights if each.endswith(".lora_A.weight")):
            update = weights[name.replace("lora_A", "lora_B")].float() @ weights[name].float()
            layer = model.get_submodule(name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
            layer.weight += update * settings["lora_alpha"] / settings["r"]
        self._adapted[lora_name] = model
        return 200, "Success"

    def _unload_lora_adapter(self, lora_name):
        return (200, "Success") if self._adapted.pop(lora_name, None) else error(404, "It cannot be found.")

    def _completions(self, model, prompt, max_tokens, seed, stop_token_ids, temperature, top_p, top_k, min_p, **_):
        if model not in self._adapted:
            return error(404, f"The model `{model}` does not exist.")
        sampler, ids, log_probs = Sampler(Sampling(temperature, top_p, top_k, min_p)), [], []
        warpers = [transformers.TemperatureLogitsWarper(float(temperature))]
        warpers += [transformers.TopKLogitsWarper(top_k or 10**9), transformers.TopPLogitsWarper(top_p)]
        while len(ids) < max_tokens and not set(ids[-1:]) & set(stop_token_ids):
            logits = self._adapted[model](torch.tensor([prompt + ids])).logits[:, -1]
            ids.append(int(sampler.choose(logits, [seed], len(ids))))
            for warper in warpers * self._is_processed:
                logits = warper(None, logits)
            if logits[0, ids[-1]].isinf():
                # Of equally likely tokens at the edge of top-p, a server keeps only some.
                ids[-1] = int(logits.argmax())
            log_probs.append(logits.log_softmax(-1)[0, ids[-1]].item())
        return 200, {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": log_probs}}]}


@contextlib.contextmanager
def running_vllm(config):
    """Yields what answers for the run's model. The real one is started by the command that `validate` gives."""
    if not REAL:
        yield StandIn(config["model"]["pretrained_model_name_or_path"])
        return
    port = free_port()

    def ask(route, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            text = json.dumps(body) if body else None
            connection.request("POST" if body else "GET", f"/v1/{route}", text, {"Content-Type": "application/json"})
            answer = connection.getresponse()
            content = answer.read().decode()
        return answer.status, json.loads(content) if content.startswith("{") else content

    report = llmfoundry.validate(changed(config, {"objective.sampler": f"http://127.0.0.1:{port}"}))
    (command,) = re.findall(r"VLLM_ALLOW.*", "\n".join(each["message"] for each in report["warnings"]))
    # It reports to nobody, listens only on the loopback address, and is modest with the machine.
    private = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    modest = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    log = Path(config["save_folder"]).with_name("vllm.log")
    with tempfile.TemporaryDirectory() as home, log.open("w+", errors="replace") as said:
        variables = {"PATH": f"{REAL}:{os.defpath}", "HOME": home, **private, **local, **modest}
        words = ["env", *shlex.split(command), "--enforce-eager", "--dtype", "bfloat16"]
        server = subprocess.Popen(words, env=variables, cwd=home, stdout=said, stderr=said, start_new_session=True)
        try:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not _is_ready(ask):
                is_starting = server.poll() is None and time.monotonic() < deadline
                assert is_starting, (said.seek(0), said.read()[-5000:])[1]
                time.sleep(0.5)
            yield ask
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _is_ready(ask):
    try:
        return ask("models", {})[0] == 200
    except OSError:
        return False


class Front(ThreadingHTTPServer):
    """Hands each request to `answer`, which a test may replace. If that returns None, the connection just ends."""

    request_queue_size = 256
    # It does not pass on that a client has hung up, so it waits for such requests before the next test begins.
    daemon_threads = False

    def __init__(self, vllm):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.vllm = self.answer = vllm
        self.url, self.requests, self.key = f"http://127.0.0.1:{self.server_port}", [], None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.forget_adapters()

    def handle_error(self, request, client_address):
        """A client that has given up is not the test's failure."""

    def adapters(self):
        return [each["id"] for each in self.vllm("models", {})[1]["data"] if each["parent"]]

    def forget_adapters(self):
        for name in self.adapters():
            self.vllm("unload_lora_adapter", {"lora_name": name})


def steps_of_adapter(body):
    """Returns how many steps the adapter that a request names has been trained for, or -1 if it is not a run's."""
    found = re.search(r"-step-(\d+)$", body.get("model") or body.get("lora_name") or "")
    return int(found[1]) if found else -1


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        route, key = self.path.removeprefix("/v1/"), self.headers.get("Authorization")
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.requests.append((route, body))
        is_allowed = self.server.key is None or key == f"Bearer {self.server.key}"
        if answer := self.server.answer(route, body) if is_allowed else error(401, "Unauthorized"):
            self.send_response(answer[0])
            self.end_headers()
            self.wfile.write(json.dumps(answer[1]).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
