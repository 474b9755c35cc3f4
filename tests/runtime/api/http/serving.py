"""Real HTTP servers, and plain ways to talk to them."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from tests.support import save_random_llama, wait_until
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.http.app import build_app
from vattn.runtime.api.http.service import LocalService
from vattn.runtime.config import HttpSettings, ServerLimits

ROOT = Path(__file__).parents[4]
KEY = "open-sesame"
ENDLESS = {"prompt": "Hi", "max_tokens": 30_000, "ignore_eos": True}  # far longer than any test
HELLO = [{"role": "user", "content": "Hello"}]


def save_wordy_llama(folder):
    """It has SmolLM2's vocabulary and a long context."""
    sizes = {"vocab_size": 49152, "hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 32768}
    return save_random_llama(folder, **sizes)


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


def events(data):
    """The JSON of a whole stream's events."""
    *texts, done, end = data.decode().split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    assert all(text.startswith("data: ") and len(text.splitlines()) == 1 for text in texts)
    return [strict_json(text.removeprefix("data: ")) for text in texts]


@dataclass
class Site:
    port: int
    key: str | None = KEY
    root: str = ""
    gate: Gate | None = None  # Of a server in this process.

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}{self.root}"

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    def anthropic(self):
        import anthropic  # late, since the GPU tests use this module on hosts that lack it

        return anthropic.Anthropic(base_url=self.url, api_key=self.key or "none", max_retries=0)

    @contextlib.contextmanager
    def open(self, path, body=None, method=None, **headers):
        """A connection on which the request has been sent. Leaving the block hangs up."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = ({"authorization": f"Bearer {self.key}"} if self.key else {}) | headers
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), self.root + path, data, headers)
            yield connection

    def send(self, *args, **options):
        with self.open(*args, **options) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def ok(self, *args, **options):
        status, data = self.send(*args, **options)
        assert status == 200, data
        return events(data) if data.startswith(b"data:") else data and strict_json(data)

    def refusal(self, *args, status=400, **options):
        """The message of the error, which must have OpenAI's form."""
        got, data = self.send(*args, **options)
        assert got == status, data
        error = strict_json(data)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error["message"]

    def samples(self, prefix=""):
        """Those whose names begin with `prefix`. Parsing all of them takes long, which matters to a test that polls."""
        status, data = self.send("/metrics")
        assert status == 200, data
        text = "".join(line for line in data.decode().splitlines(True) if line.startswith(prefix))
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, **labels):
        """Summed over the engines."""
        samples = self.samples(name := f"vattn:{name}")
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, name
        return sum(found)

    @contextlib.contextmanager
    def aborting(self, count=1):
        """The block must leave that many more requests aborted, and none running."""

        def aborted():
            return self.metric("request_success_total", finished_reason="abort")

        before = aborted()
        yield
        wait_until(lambda: aborted() == before + count and not self.metric("num_requests_running"))


def gate_for(llm, **limits):
    return Gate(ServerLimits(**limits)).open(llm._frontend)


@contextlib.contextmanager
def in_thread(llm, names=("first", "second"), **limits):
    """A server in the test's own process, so that a test can reach its engine."""
    gate = gate_for(llm, **limits)
    app = build_app(LocalService(names, gate), names[0], (KEY,), gate.limits, HttpSettings())
    with app_in_thread(app, gate) as site:
        yield site


@contextlib.contextmanager
def app_in_thread(app, gate):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Site(listener.getsockname()[1], gate=gate)
        finally:
            server.should_exit = True
            thread.join()


def serve_command(*arguments):
    return [sys.executable, "-m", "vattn", "serve", "--device", "cpu", "--port", "0", "--grpc-port", "0", *arguments]


@contextlib.contextmanager
def vattn_serve(log, *arguments, loaded=True, **options):
    """The process, its HTTP port and its gRPC port."""
    with (
        log.open("w") as out,
        subprocess.Popen(serve_command(*arguments), stdout=out, stderr=out, **options) as process,
    ):
        try:
            wait_until(
                lambda: ("gRPC at" if loaded else "health checks") in log.read_text() or process.poll() is not None, 300
            )
            ports = re.search(r"Ports (\d+) and (\d+)", log.read_text())
            assert ports, log.read_text()
            yield process, int(ports[1]), int(ports[2])
        finally:
            process.kill()
