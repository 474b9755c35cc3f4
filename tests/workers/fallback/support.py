"""Loads a model of the Transformers fallback without an engine. Threads stand in for the ranks' processes."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from tests.support import random_prompts, reference_logprobs
from vattn.runtime.config import EngineConfig
from vattn.runtime.executors.settings import worker_config
from vattn.workers.attention.sdpa import attend_one
from vattn.workers.execution.loader import load_weights
from vattn.workers.fallback.layers import OurLayer
from vattn.workers.fallback.model import TransformersModel
from vattn.workers.shard import Shard


@dataclass(frozen=True, kw_only=True)
class ThreadShard(Shard):
    barrier: threading.Barrier
    posted: list

    def _exchange(self, x):
        self.posted[self.rank] = x.clone()
        self.barrier.wait()
        parts = list(self.posted)
        self.barrier.wait()
        return parts

    def all_reduce(self, x):
        return x.copy_(sum(self._exchange(x)))

    def join_columns(self, x):
        return torch.cat(self._exchange(x), dim=1)


def on_each_rank(models, work):
    def run(model):
        try:
            with torch.inference_mode():
                return work(model)
        except threading.BrokenBarrierError:
            return None  # another rank has failed, and raises the cause
        except BaseException:
            model._shard.barrier.abort()
            raise

    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(run, models))


def load(folder, ranks=1, **settings):
    """Each rank's model."""
    engine = EngineConfig.of(str(folder), **settings)
    config = worker_config(engine, engine.read_model(), "cpu")
    shared = {"barrier": threading.Barrier(ranks), "posted": [None] * ranks}
    with torch.inference_mode():
        models = [load_weights(TransformersModel, config, ThreadShard(n, ranks, **shared), None) for n in range(ranks)]
    on_each_rank(models, TransformersModel.finish_loading)
    return models


def our_layers(model):
    """How many there are of each kind. A column layer that gathers its outputs is a kind of its own."""
    ours = [each for each in model.module.modules() if isinstance(each, OurLayer)]
    return Counter("Gathered" if getattr(each, "gathers", False) else type(each).__name__ for each in ours)


def logprobs(model, prompt):
    def attend(layer, q, k, v):
        attend_one(q.contiguous(), k, v, out := q.new_empty(q.shape), model._config.windows[layer])
        return out

    forward = model._forward
    hidden = forward(torch.tensor(prompt), torch.arange(len(prompt)), forward.on_own_heads(attend))
    return model.vocabulary.logits(hidden).float().log_softmax(-1)


def distance(models, folder):
    """The furthest that a log-probability on any rank is from that of transformers on the model in `folder`."""
    (prompt,) = random_prompts([14], vocab_size=250)
    ours = torch.stack(on_each_rank(models, lambda model: logprobs(model, prompt)))
    return (ours - reference_logprobs(str(folder), prompt)).abs().max().item()
