"""A server with the routes that change its model, and a trainer that speaks vLLM's formats to it."""

import base64
import contextlib
import ctypes
import pickle
import socket
import sys
import types
from datetime import timedelta
from unittest import mock

import torch

from tests.runtime.api.http.serving import KEY, app_in_thread
from tests.support import random_prompts
from vattn.runtime.api.common.directory import ModelDirectory
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.http.app import build_app
from vattn.runtime.api.http.service import LocalService
from vattn.runtime.api.updates.routes import update_routes
from vattn.runtime.config import HttpSettings, ServerLimits, UpdateSettings

INIT, SHUTDOWN = "/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"
START, UPDATE, FINISH = "/start_weight_update", "/update_weights", "/finish_weight_update"
COMPLETIONS, PROMPT = "/v1/completions", random_prompts([20])[0]
SCORED = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}


@contextlib.contextmanager
def serving(loaded, names=("base",), **updates):
    gate = Gate(ServerLimits()).open(loaded)
    routes = update_routes(UpdateSettings(**updates), ModelDirectory(names, lambda: gate.models.frontends))
    app = build_app(LocalService(names, gate), "base", (KEY,), gate.limits, HttpSettings(), update_routes=routes)
    with app_in_thread(app, gate) as site:
        yield site


@torch.inference_mode()
def error_of(response, expected):
    """The largest difference between the log-probabilities in a response to SCORED and transformers' model's."""
    rows = expected(torch.tensor([PROMPT], device=expected.device)).logits[0, :-1].float().log_softmax(-1).cpu()
    got = torch.tensor(response["choices"][0]["logprobs"]["token_logprobs"][1:])
    return (got - rows[range(len(rows)), PROMPT[1:]]).abs().max().item()


def assert_serves(site, expected, **fields):
    assert error_of(site.ok(COMPLETIONS, SCORED | fields), expected) < 1e-3


def tensor_list(tensors):
    dtypes = [str(each.dtype).removeprefix("torch.") for each in tensors.values()]
    return {"names": [*tensors], "dtype_names": dtypes, "shapes": [[*each.shape] for each in tensors.values()]}


def bytes_of(tensor):
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def packed(tensors, capacity):
    """Each chunk's bytes, with the tensors that begin in it. `capacity` is a multiple of 16."""
    stream, starts, ends = bytearray(), {}, []
    for name, tensor in tensors.items():
        stream += b"\xff" * (-len(stream) % 16)
        starts[name] = len(stream)
        stream += bytes_of(tensor)
        ends.append(len(stream))
    for cut in range(0, len(stream), capacity):
        end = next((each for each in ends if 0 <= cut + capacity - each < 16), cut + capacity)
        yield bytes(stream[cut:end]), {name: tensors[name] for name, at in starts.items() if 0 <= at - cut < capacity}


def pickled(value):
    return base64.b64encode(pickle.dumps(value)).decode()


def pickled_id(unique_id):
    """As vLLM's trainer stores it: an instance of a ctypes structure in one of vLLM's modules."""
    module = types.ModuleType("vllm.distributed.device_communicators.pynccl_wrapper")
    fields = {"_fields_": [("internal", ctypes.c_byte * 128)], "__module__": module.__name__}
    module.ncclUniqueId = type("ncclUniqueId", (ctypes.Structure,), fields)
    with mock.patch.dict(sys.modules, {"vllm": module, module.__name__: module}):
        return pickle.dumps(module.ncclUniqueId.from_buffer_copy(unique_id))


def meet_at_store(site, pool, world_size, stored, **info):
    """Be rank 0 of the rendezvous. Returns the store, and the future of the server's status and body."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    info |= {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": world_size}
    answer = pool.submit(site.send, INIT, {"init_info": info})
    options = {"master_listen_fd": listener.detach(), "use_libuv": False}
    store = torch.distributed.TCPStore(host, port, world_size, True, timedelta(seconds=120), **options)
    store.set("broadcast_from/0/0", stored)
    return store, answer
