"""Starts a server on loopback and talks to its /v1/completions, for the soak and the benchmark."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from typing import Any

HOST = "127.0.0.1"
WINDLASS = (sys.executable, "-m", "engine.serve")
PATIENCE_SECONDS = 300


@dataclass
class Reply:
    status: int
    text: str = ""
    tokens: list[str] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    def add(self, part: dict[str, Any]) -> None:
        self.usage = part.get("usage") or self.usage
        if "error" in part:
            self.error = part["error"]["message"]
        for choice in part.get("choices", ()):
            self.text += choice["text"]
            if scores := choice.get("logprobs"):
                self.tokens += scores["tokens"]
                self.logprobs += scores["token_logprobs"]

    @property
    def cached_tokens(self) -> int:
        return int(self.usage["prompt_tokens_details"]["cached_tokens"])


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def get(self, path: str) -> tuple[int, Any]:
        with self._connection() as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, json.load(response)

    def complete(self, **body: object) -> Reply:
        with self._asked(body) as connection:
            response = connection.getresponse()
            reply = Reply(response.status)
            if "event-stream" not in response.getheader("Content-Type", ""):
                reply.add(json.load(response))
            for line in response:
                if line.startswith(b"data: {"):
                    reply.add(json.loads(line.removeprefix(b"data: ")))
            return reply

    def abandon(self, after_seconds: float, **body: object) -> None:
        with self._asked(body):
            time.sleep(after_seconds)

    @contextmanager
    def _asked(self, body: dict[str, object]) -> Iterator[HTTPConnection]:
        body = {"temperature": 0, "ignore_eos": True, **body}
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True}
        with self._connection() as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            yield connection

    def _connection(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS))


@contextmanager
def serving(*command: object) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", HOST, "--port", str(port)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server = Server(port, process.pid)
        try:
            while process.poll() is None and not _is_ready(server):
                time.sleep(0.05)
            if process.poll() is None:
                yield server
        finally:
            ended = process.poll() is not None
            process.kill()
            process.wait()
            log.seek(0)
            output = log.read().decode(errors="replace")
            if ended or "Traceback" in output:
                place = max(output.find("Traceback"), 0) or max(len(output) - 4000, 0)
                raise SystemExit(f"The server failed:\n{output[place : place + 4000]}")


def _is_ready(server: Server) -> bool:
    with suppress(OSError, HTTPException):
        return server.get("/health")[0] == 200
    return False
