"""What overlaps in a start, and what it reports."""

import re

import psutil
import pytest

from tests.runtime.executors import faults
from tests.support import wait_until
from vattn import LLM, ConfigError
from vattn.runtime.executors import ranks
from vattn.runtime.frontend import processor


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_tokenizer_loads_beside_worker_processes_and_its_failure_ends_them(tiny, replicas, monkeypatch):
    processes, call = [], ranks.Subprocesses.call

    def spy(self, *arguments):
        processes.extend(self._watch.processes.values())
        return call(self, *arguments)

    def load_tokenizer(_):
        wait_until(lambda: len(processes) == replicas)
        raise ConfigError("a bad tokenizer")

    monkeypatch.setattr(ranks.Subprocesses, "call", spy)
    monkeypatch.setattr(processor, "load_tokenizer", load_tokenizer)
    settings = {"distributed_executor_backend": "mp", "data_parallel_size": replicas}
    with pytest.raises(ConfigError, match="a bad tokenizer"):  # and not that the workers never load
        LLM(tiny, device="cpu", attention_backend=f"{faults.__name__}:NeverLoads", load_timeout=30, **settings)
    assert not any(map(psutil.Process.is_running, processes))


def test_the_report_has_the_phases_of_the_driver_and_of_a_worker(tiny):
    with LLM(tiny, device="cpu") as llm:
        phases = re.findall(r"(?:\(|, )([a-z]+) \d+\.\d", llm.start_report)
    assert phases == ["config", "workers", "tokenizer", "device", "weights", "other"]
