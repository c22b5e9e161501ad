"""A GGUF file in `llama-server`, on the loopback address, for as long as it takes to question it."""

import http.client
import json
import re
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.backend.checkpoints.gguf.programs import LlamaCppError, environment, killed
from trainwright.backend.checkpoints.gguf.toolchain import LlamaCpp
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.workers import tied_program

_HOST = "127.0.0.1"
_CONTEXT_TOKENS = 4096
_PATIENCE_SECONDS = 1800
"""To load a large file from a slow disk, or to answer on a busy CPU."""
_DYING_SECONDS = 10
"""A process closes its connections before it has ended."""
_ONE_PLAIN_TOKEN = {"temperature": 0, "logit_bias": [["a", 1000]]}
"""The server holds back a token that is half a character, and its probabilities with it. They ignore the bias."""
_AFRESH = {"cache_prompt": False}
"""A recurrent layer's state cannot be wound back, and the server may abort when it tries."""


class RefusedError(LlamaCppError):
    """The server is up, but would not do what was asked."""

    def __init__(self, details: dict[str, Any]) -> None:
        super().__init__(f"llama-server answered: {' '.join(str(details.get('message')).split()):.300}")
        self.details = details


@dataclass(frozen=True)
class Server:
    port: int
    key: str

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Of a stream, only the first event."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        with closing(http.client.HTTPConnection(_HOST, self.port, timeout=_PATIENCE_SECONDS)) as connection:
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            is_stream = response.getheader("Content-Type") == "text/event-stream"
            answer = json.loads(response.readline().removeprefix(b"data:") if is_stream else response.read())
        if response.status != http.client.OK:
            raise RefusedError(answer.get("error", {}))
        return answer

    def tokenize(self, text: str, as_prompt: bool) -> list[int]:
        """A prompt also gets the tokens that the server adds by itself."""
        return list(self.ask("/tokenize", {"content": text, "add_special": as_prompt, "parse_special": True})["tokens"])

    def apply_template(self, chat: dict[str, Any]) -> str:
        return str(self.ask("/apply-template", chat)["prompt"])

    def prompt_tokens(self, chat: dict[str, Any]) -> int:
        """How many the model is given for a real request to the OpenAI endpoint."""
        try:
            asked = chat | {"max_tokens": 1, "stream": True, "return_progress": True} | _AFRESH
            answer = self.ask("/v1/chat/completions", asked)
        except RefusedError as error:
            if "n_prompt_tokens" not in error.details:  # It says so for a prompt that the model has no room for.
                raise
            return int(error.details["n_prompt_tokens"])
        return int(answer["prompt_progress"]["total"])

    def stops_on(self, prompt: Sequence[int], token: int) -> bool:
        """The model is made to write the token, so the answer does not depend on how well it was trained."""
        forced = {"prompt": prompt, "n_predict": 2, "temperature": 0, "logit_bias": [[token, 1000]]}
        answer = self.ask("/completion", forced | _AFRESH)
        return bool(answer["stop_type"] == "eos" and answer["tokens_predicted"] == 1)

    def next_token(self, prompt: Sequence[int], most: int, extends: bool) -> dict[int, float]:
        """The log-probabilities of the likeliest tokens, over the whole vocabulary. NaN comes as None.

        If the prompt `extends` the last one, only its new tokens are computed.
        """
        asked = {"prompt": prompt, "n_predict": 1, "n_probs": most, "cache_prompt": extends}
        top = self.ask("/completion", asked | _ONE_PLAIN_TOKEN)["completion_probabilities"][0]["top_logprobs"]
        return {each["id"]: each["logprob"] for each in top}


@contextmanager
def serving(tools: LlamaCpp, file: Path, threads: int, projector: Path | None = None) -> Iterator[Server]:
    """With the template, BOS and stop tokens that the file itself has, as its user's server will."""
    with socket.create_server((_HOST, 0)) as free:
        server = Server(free.getsockname()[1], secrets.token_hex())
    command: list[object] = [tools.server, "--model", file, "--jinja", "--host", _HOST, "--port", server.port]
    command += ["--ctx-size", _CONTEXT_TOKENS, "--parallel", 1, "--device", "none", "--threads", threads]
    command += ["--mmproj", projector, "--no-mmproj-offload"] if projector else []
    # Threads that spin while they wait would crawl on cores that they share with a run.
    settings = {"LLAMA_API_KEY": server.key, "LLAMA_ARG_CACHE_RAM": "0", "OMP_WAIT_POLICY": "passive"}
    settings |= {"LLAMA_LOG_PREFIX": "1", "LLAMA_LOG_TIMESTAMPS": "1"}
    with tempfile.TemporaryFile() as log, tied_program(command, environment() | settings, log) as process:

        def failure(what: str) -> TrainwrightError:
            with suppress(subprocess.TimeoutExpired):
                if process.wait(_DYING_SECONDS) == -signal.SIGKILL:
                    return killed("llama-server")
            process.kill()
            status = process.wait()
            log.seek(0)
            lines = log.read().decode(errors="replace").replace(f"{file.parent}/", "").splitlines()
            errors = [found[1] for line in lines if (found := re.match(r"[\d.]+ E (.*\w.*)", line))]
            errors += [line for line in lines if re.search(r"error|\.(c|cpp):\d+: ", line, re.IGNORECASE)]
            telling = next(iter(errors), f"status {status}")
            return LlamaCppError(f"llama-server {what} ({telling.strip():.300}).")

        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise failure("could not load the file")
            time.sleep(0.05)
        try:
            yield server
        except (ConnectionError, TimeoutError, http.client.HTTPException):
            raise failure("stopped answering") from None


def _is_ready(server: Server) -> bool:
    try:
        return bool(server.ask("/props"))
    except (OSError, ValueError, RefusedError, http.client.HTTPException):
        return False
