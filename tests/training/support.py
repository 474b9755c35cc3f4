import copy
import threading

import torch

from tests.support import reference

ENGINE = {"device": "cpu", "max_model_len": 256, "kv_cache_memory": "64MiB"}


def trained(model, seed=1):
    """transformers' model, with every parameter moved."""
    changed, generator = copy.deepcopy(reference(model)), torch.Generator().manual_seed(seed)
    for parameter in changed.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return changed


def stop_after_tokens(engine, tokens):
    """The engine's thread stops once it has generated so many more. Returns the events: it has, and it may go on."""
    executor, due = engine._executor, engine.stats().generation_tokens + tokens
    stopped, go_on = threading.Event(), threading.Event()

    def receive():
        if engine.stats().generation_tokens >= due:
            del executor.receive
            stopped.set()
            go_on.wait(60)
        return type(executor).receive(executor)

    executor.receive = receive
    return stopped, go_on
