"""However a program ends, it leaves nothing behind. `on_ray` checks the cluster after each test."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.runtime.executors.support import FAULTS, is_alive, placement_groups, rank_processes, wait_until_vacant
from tests.support import wait_until

PRELUDE = """
import signal, sys, threading
from vattn import LLM, SamplingParams

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored

def start(**settings):
    return LLM(sys.argv[1], **{"device": "cpu", "distributed_executor_backend": "ray"} | settings)

def answer(llm):
    return llm.generate([[1, 2, 3]], SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].token_ids
"""


@pytest.fixture
def program(tiny):
    with contextlib.ExitStack() as cleanup:

        def start(code):
            command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code), tiny]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = cleanup.enter_context(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
            cleanup.callback(process.kill)
            return process

        yield start


@pytest.fixture
def no_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def descendants_when_ready(process):
    assert process.stdout.readline() == "ready\n", process.communicate()[1]
    return psutil.Process(process.pid).children(recursive=True)


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole group
    stderr = process.communicate(timeout=100)[1]
    assert stderr.endswith("KeyboardInterrupt\n"), stderr


def test_ctrl_c_cleans_up_while_waiting_for_gpus_while_loading_and_while_generating(on_ray, program):
    process = program(f"""
        from vattn.runtime.executors import ray_cluster

        with ray_cluster.connect():  # so that it is not Ray that cleans up after the program
            for settings in [
                dict(device="cuda", tensor_parallel_size=4, placement_timeout=900),
                dict(attention_backend="{FAULTS}:NeverLoads"),
            ]:
                try:
                    start(**settings)
                except KeyboardInterrupt:
                    print("interrupted")
                    input()
        llm = start(tensor_parallel_size=2, max_num_seqs=1)
        for index, _ in enumerate(llm.stream([1], SamplingParams(n=64, max_tokens=500, ignore_eos=True))):
            if index == 0:
                print("ready")
    """)
    loading = lambda: any(line.endswith("loading\n") for line in process.stderr)  # noqa: E731
    for stage in (placement_groups, loading):
        wait_until(stage, 200)
        os.killpg(process.pid, signal.SIGINT)
        assert "interrupted\n" in process.stdout
        wait_until_vacant()
        print(file=process.stdin, flush=True)
    assert "ready\n" in process.stdout
    assert len(rank_processes()) == 2
    press_ctrl_c(process)


def test_a_killed_driver_takes_its_actors_and_its_subprocesses_with_it(on_ray, program):
    process = program("""
        engines = [start(), start(distributed_executor_backend="mp")]
        print("ready")
        input()
    """)
    descendants_when_ready(process)
    ranks = rank_processes()
    assert (len(ranks), len(placement_groups())) == (2, 1)
    process.kill()
    wait_until(lambda: not any(map(is_alive, ranks)))


def test_a_local_ray_outlives_its_thread_and_its_first_engine_but_not_an_exception(no_cluster, program):
    process = program("""
        engines = []
        thread = threading.Thread(target=lambda: engines.append(start(tensor_parallel_size=2)))
        thread.start()
        thread.join()
        second = start()
        expected = answer(engines[0])
        assert answer(second) == expected
        engines[0].close()
        assert answer(second) == expected
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        print("ready")
        print("the end", file=sys.stderr)
        raise KeyError(input())
    """)
    started = descendants_when_ready(process)
    assert {"raylet", "gcs_server"} <= {each.name() for each in started if is_alive(each)}
    stdout, stderr = process.communicate("a bug\n", timeout=100)
    assert stdout == ""
    assert stderr.startswith("the end\nTraceback"), stderr
    assert stderr.endswith("KeyError: 'a bug'\n"), stderr
    wait_until(lambda: not any(map(is_alive, started)))


def test_a_local_ray_stops_with_its_last_engine_and_with_a_killed_driver(no_cluster, program):
    process = program("""
        for _ in range(2):
            with start():
                print("ready")
                input()
            input()
    """)
    started = descendants_when_ready(process)
    print(file=process.stdin, flush=True)
    wait_until(lambda: not any(map(is_alive, started)))
    print(file=process.stdin, flush=True)
    started = descendants_when_ready(process)
    process.kill()
    wait_until(lambda: not any(map(is_alive, started)))
