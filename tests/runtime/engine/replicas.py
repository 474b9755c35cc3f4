"""Ways to harm an engine, or its data-parallel replicas, at a chosen moment. None of this imports Ray."""

import threading

import pytest

from vattn import LLM
from vattn.runtime.engine.factory import replicas_of
from vattn.runtime.executors.base import WorkersLostError
from vattn.runtime.executors.local import LocalExecutor
from vattn.runtime.executors.settings import worker_config
from vattn.runtime.frontend import processor

SMALL = {"max_model_len": 512, "kv_cache_memory": "64MiB", "max_num_batched_tokens": 256}


class Breakable(LocalExecutor):
    """A real worker in the test's process, which starts in milliseconds, and is lost when the test says so."""

    def __init__(self, config):
        self.is_lost = lambda: False
        self.may_start = threading.Event()
        self.may_start.set()
        super().__init__(config)

    def start(self, check):
        while not self.may_start.wait(0.01):
            check()
        super().start(check)

    def receive(self):
        if self.is_lost():
            raise WorkersLostError("It was unplugged.")
        return super().receive()

    def lose(self, when=lambda: True):
        """Lose the worker once, at the first result for which `when` holds."""

        def is_lost():
            if lost := when():
                self.is_lost = lambda: False
            return lost

        self.is_lost = is_lost


def breakable(model, size=2, kind=LLM, **settings):
    def start(config, model, meanwhile):
        return [Breakable(worker_config(config, model, "cpu")) for _ in range(size)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processor, "start_executors", start)
        return kind(model, device="cpu", data_parallel_size=size, **SMALL | settings)


def replicas(llm):
    return replicas_of(llm._frontend.engine)


def harm_under_load(llm, harm, tokens=8):
    """Once every replica has generated so many more tokens, they all pause, and `harm` is called."""
    barrier = threading.Barrier(len(replicas(llm)), harm, timeout=60)

    def pause(replica):
        executor, due = replica._executor, replica.stats().generation_tokens + tokens

        def receive():
            if replica.stats().generation_tokens >= due:
                del executor.receive
                barrier.wait()
            return type(executor).receive(executor)

        executor.receive = receive

    for replica in replicas(llm):
        pause(replica)
