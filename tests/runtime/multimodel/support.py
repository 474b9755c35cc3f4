"""A server with several real engines, in the test's own process."""

import asyncio
import contextlib
import socket
import threading

import uvicorn

from tests.runtime.api.http.serving import KEY, Site
from tests.support import greedy
from vattn import LLM
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.grpc.server import start_grpc
from vattn.runtime.api.http.app import build_app
from vattn.runtime.api.http.service import LocalService
from vattn.runtime.config import HttpSettings, ServerLimits
from vattn.runtime.multimodel.loading import load_models
from vattn.runtime.multimodel.settings import SharingSettings, read_specs

COMPLETIONS, PROMPT = "/v1/completions", [5, 6, 7]
SHARED = {"device": "cpu", "load_format": "dummy", "kv_cache_memory": "64MiB", "max_num_seqs": 2}
SEEDS = {"a": 1, "b": 2, "c": 3}
ENDLESS = {"prompt": PROMPT, "max_tokens": 100_000, "ignore_eos": True, "stream": True}


def answers_alone(model, names="abc", shared=SHARED):
    """Each model's tokens from an engine of its own, and the size of a model's weights."""
    tokens = {}
    for name in names:
        with LLM(model, seed=SEEDS[name], **shared) as llm:
            tokens[name], size = llm.generate(PROMPT, greedy(8))[0].outputs[0].token_ids, llm.stats().weight_bytes
    assert len(set(map(tuple, tokens.values()))) == len(names)
    return tokens, size


def entries(model, names="abc", **changes):
    return [{"model": model, "served_model_name": name, "seed": SEEDS[name]} | changes.get(name, {}) for name in names]


class Server(Site):
    def tokens(self, model):
        body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        return self.ok(COMPLETIONS, body | {"return_token_ids": True})["choices"][0]["token_ids"]

    def of_each(self, field):
        return {model["name"]: model[field] for model in self.ok("/status")["sharing"][0]["models"]}

    def awake(self):
        return [name for name, state in self.of_each("state").items() if state == "awake"]

    @contextlib.contextmanager
    def busy(self, model):
        """The model runs a request for the length of the block."""
        with self.open(COMPLETIONS, ENDLESS | {"model": model}) as connection, connection.getresponse() as response:
            assert response.readline().startswith(b"data:")
            yield response


@contextlib.contextmanager
def serving(models, limits=None, shared=SHARED, **sharing):
    """Both protocols on one loop, as in `vattn serve`."""
    specs = read_specs(models, shared)
    names = [each.names for each in specs]
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    with contextlib.ExitStack() as stack:
        loaded = stack.enter_context(contextlib.closing(load_models(specs, SharingSettings(**sharing))))
        gate = Gate(ServerLimits(**limits or {})).open(loaded)
        thread.start()
        stack.callback(loop.close)
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)

        def start(coroutine):
            return asyncio.run_coroutine_threadsafe(coroutine, loop)

        grpc = start(start_grpc(gate, host="127.0.0.1", port=0, model_names=names, api_keys=(), tls=None)).result()
        stack.callback(lambda: start(grpc.stop(None)).result())
        app = build_app(LocalService(names, gate), names[0][0], (KEY,), gate.limits, HttpSettings())
        http = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(start(http.serve([listener])).result)
        stack.callback(setattr, http, "should_exit", True)
        server = Server(listener.getsockname()[1], gate=gate)
        server.address, server.start, server.names = f"127.0.0.1:{grpc.port}", start, names
        yield server
