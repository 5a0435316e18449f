"""A client of a vLLM server, which samples replies with the adapters that it is given.

It speaks only HTTP, so no release of vLLM can break an import here, and no collective can hang. An adapter travels as
a folder that both sides see, and is known to the server by that folder's name.

vLLM reads an adapter that it has evicted from the folder again, and its engine dies if that is gone. So the folder must
outlive every request, and only an answer shows that a request is over: a proxy may not pass on that we have hung up.
"""

import http.client
import json
import math
import os
import shutil
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from http import HTTPStatus
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import safetensors.torch
from torch import Tensor

from llmfoundry.config.schema.sampling import API_KEY, SamplerConfig
from llmfoundry.models.fused.lora import ADAPTER
from llmfoundry.models.generation.generator import Reply, Request
from llmfoundry.models.generation.sampler import Sampling
from llmfoundry.models.lora.stored import ADAPTER_WEIGHTS
from llmfoundry.storage.location import reason_of, retrying
from llmfoundry.utils.exceptions import SamplerError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.secrets import REDACTED
from llmfoundry.utils.terminal import log

_Result = TypeVar("_Result")

# Each reply has a request of its own, for the sake of its seed. This many fill a GPU, and stay within `ulimit -n`.
_REQUESTS_AT_ONCE = 256
_SECONDS_FOR_A_TRIFLE = 10
_LONGEST_QUOTE = 500
_NO_SUCH_ROUTE = HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED
# A server that has too many connections waiting resets some, without reading their requests.
_TURNED_AWAY = ConnectionResetError, BrokenPipeError
# The server would otherwise take these from the model's generation_config.json.
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class _RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{message} (status {status})")
        self.status = status


class VllmServer:
    """Its methods may be called from any thread, and raise `SamplerError`."""

    def __init__(self, settings: SamplerConfig, command: str, may_wait: Callable[[], bool]) -> None:
        """`command` starts a server that would do. One that has gone away is tried again while `may_wait()`."""
        self._settings, self._command, self._may_wait = settings, command, may_wait
        self._url, self._key = urlsplit(settings.url), os.environ.get(API_KEY, "").strip()
        self._loading, self._is_closed, self._is_away = threading.Lock(), False, False
        self._connections: set[http.client.HTTPConnection] = set()
        self._unanswered: dict[object, Path] = {}
        if not (self._key.isascii() and self._key.isprintable()):
            raise SamplerError(f"{API_KEY} has a character that no API key can have.")

    def base_models(self) -> list[dict[str, Any]] | None:
        """Returns None if the server does not list them."""

        def ask() -> list[dict[str, Any]] | None:
            try:
                listed = json.loads(self._ask("models", None, _SECONDS_FOR_A_TRIFLE))["data"]
            except _RefusalError as refusal:
                if refusal.status in _NO_SUCH_ROUTE:
                    return None
                raise
            return [each for each in listed if each["id"] and not each.get("parent")]

        return self._attempt(ask)

    def load(self, adapter: Path) -> None:
        self._attempt(lambda: self._load(adapter))

    def may_be_using(self, adapter: Path) -> bool:
        """Whether one of this client's requests for the adapter has had no answer."""
        return adapter in self._unanswered.copy().values()

    def discard(self, adapter: Path, keep_files: bool) -> None:
        with suppress(OSError, _RefusalError):
            self._ask("unload_lora_adapter", {"lora_name": adapter.name}, _SECONDS_FOR_A_TRIFLE)
        if not keep_files:
            shutil.rmtree(adapter, ignore_errors=True)

    def generate(
        self, adapter: Path, ends: Sequence[int], requests: Sequence[Request], sampling: Sampling
    ) -> list[Reply]:
        """Returns a reply to each request, with the log-probabilities under which its tokens were drawn."""
        shared = {"model": adapter.name, "stop_token_ids": [*ends], "logprobs": 0, "return_token_ids": True}

        def reply_to(request: Request) -> Reply:
            own = {"prompt": request.prompt.tolist(), "max_tokens": request.limit, "seed": request.seed % 2**63}
            body = {**shared, **asdict(sampling), **_NO_PENALTIES, **own}
            return self._attempt(lambda: _read_reply(self._complete(adapter, body), ends, request.limit))

        # Unlike those of an executor, its threads do not keep a process that has failed from ending.
        with ThreadPool(max(1, min(len(requests), _REQUESTS_AT_ONCE))) as pool:
            return [*pool.imap(reply_to, requests)]

    def close(self) -> None:
        """Hangs up on the requests that are under way, so that the server may drop them."""
        self._is_closed = True
        for own in filter(None, (each.sock for each in self._connections.copy())):
            with suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)

    def failure(self, problem: str, is_unreachable: bool = False) -> SamplerError:
        message = f"The server at {self._settings.url} {problem} This command starts one that suits the run:"
        return SamplerError(f"{message}\n  {self._command}", is_unreachable)

    def _complete(self, adapter: Path, body: Mapping[str, Any]) -> bytes:
        try:
            return self._ask_to_complete(adapter, body)
        except _RefusalError as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
        # A server that was restarted has lost the adapter.
        with self._loading:
            self._load(adapter)
        return self._ask_to_complete(adapter, body)

    def _ask_to_complete(self, adapter: Path, body: Mapping[str, Any]) -> bytes:
        self._unanswered[request := object()] = adapter
        try:
            answer = self._ask("completions", body)
        except (_RefusalError, ConnectionRefusedError, *_TURNED_AWAY) as error:
            # A higher status may come from a proxy that has given up waiting.
            if getattr(error, "status", 0) <= HTTPStatus.INTERNAL_SERVER_ERROR:
                del self._unanswered[request]
            raise
        del self._unanswered[request]
        return answer

    def _load(self, adapter: Path) -> None:
        try:
            self._ask("load_lora_adapter", {"lora_name": adapter.name, "lora_path": str(adapter)})
        except _RefusalError as refusal:
            # A missing folder and a missing route have the same status.
            if "no adapter found" in str(refusal).lower():
                raise SamplerError(
                    f"The server at {self._settings.url} cannot see the adapter in {adapter.parent}. Set "
                    f"{user_key('objective.sampler.adapter_folder')} to a folder that it can read under the same path."
                ) from None
            if refusal.status in _NO_SUCH_ROUTE:
                raise self.failure("does not load adapters while it runs.") from None
            # Another rank may have been faster, or the answer to an earlier attempt may have been lost.
            if "already been loaded" not in str(refusal):
                raise

    def _attempt(self, action: Callable[[], _Result]) -> _Result:
        def once() -> _Result:
            if self._is_closed:
                raise SamplerError("The run has ended.")
            try:
                return action()
            except _RefusalError as refusal:
                # vLLM also answers so for an adapter that it cannot take, which the checks before a run are to report.
                may_pass = refusal.status >= 500 or refusal.status == HTTPStatus.TOO_MANY_REQUESTS
                raise ConnectionError(str(refusal)) if may_pass and self._may_wait() else refusal from None

        def is_too_late(tried: Any) -> bool:
            return tried.seconds_since_start >= seconds or not self._may_wait()

        seconds = self._settings.retry_seconds
        try:
            result = retrying(seconds, stop=is_too_late, before_sleep=self._note_absence)(once)
        except OSError as error:
            waited = f", and has not come back within {seconds:g} seconds" if seconds and self._may_wait() else ""
            raise self.failure(f"does not answer ({reason_of(error)}){waited}.", is_unreachable=True) from None
        except _RefusalError as refusal:
            if refusal.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise SamplerError(f"The server at {self._settings.url} needs its API key in {API_KEY}.") from None
            raise self.failure(f"has refused a request: {refusal}.") from None
        except (ValueError, LookupError, TypeError):
            raise self.failure("does not answer as vLLM does, with token ids and finite log-probabilities.") from None
        self._is_away = False
        return result

    def _note_absence(self, tried: Any) -> None:
        if isinstance(tried.outcome.exception(), _TURNED_AWAY):
            return
        was_away, self._is_away = self._is_away, True
        if not (was_away or self._is_closed):
            reason, seconds = reason_of(tried.outcome.exception()), self._settings.retry_seconds
            log.warning(f"The sampler does not answer ({reason}). It is tried again for {seconds:g} seconds.")

    def _ask(self, route: str, body: Mapping[str, Any] | None, most_seconds: float = math.inf) -> bytes:
        """No proxy is used and no redirection is followed, so the prompts and the key reach only the named server."""
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        path = f"{self._url.path.rstrip('/').removesuffix('/v1')}/v1/{route}"
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        self._connections.add(connection := kind(self._url.netloc, timeout=min(self._settings.timeout, most_seconds)))
        try:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            content = response.read()
        except http.client.HTTPException as error:
            raise ConnectionError(f"a broken answer: {type(error).__name__}") from None
        finally:
            self._connections.remove(connection)
            connection.close()
        if response.status != HTTPStatus.OK:
            raise _RefusalError(response.status, self._quote(content))
        return content

    def _quote(self, content: bytes) -> str:
        text = content.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(text)["error"]["message"])
        text = text.replace(self._key, REDACTED) if self._key else text
        return " ".join(text.split())[:_LONGEST_QUOTE].rstrip(".")


def write_adapter(folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
    """Writes an adapter as peft does. `model` gives the settings, and `weights` have its parameters' names."""
    stored = {name.replace(f".{ADAPTER}", ""): tensor for name, tensor in weights.items()}
    try:
        model.peft_config[ADAPTER].save_pretrained(str(folder))
        # `save_file` would hide the file from a server that runs as another user.
        (folder / ADAPTER_WEIGHTS).write_bytes(safetensors.torch.save(stored, {"format": "pt"}))
    except OSError as error:
        raise SamplerError(
            f"Cannot write an adapter in {folder.parent}: {error.strerror}. "
            f"Set {user_key('objective.sampler.adapter_folder')} to another folder."
        ) from None


def _read_reply(answer: bytes, ends: Sequence[int], limit: int) -> Reply:
    (choice,) = json.loads(answer)["choices"]
    ids, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    if not (0 < len(ids) == len(log_probs) and all(map(math.isfinite, log_probs))):
        raise ValueError
    length = min(limit, next((place + 1 for place, token in enumerate(ids) if token in ends), limit))
    return Reply(ids[:length], has_ended=ids[:length][-1] in ends, log_probs=log_probs[:length])
