"""The step streams, between a real client and real servers."""

import contextlib
import threading

import grpc
import pytest

from vattn import EngineError
from vattn.kvmem.serial import SerialThread
from vattn.protos.worker_pb2 import Command, ControlResult, Result, Step, StepResult, WakeUp
from vattn.protos.worker_pb2_grpc import WorkerStub
from vattn.runtime.executors.streams import StepStreams
from vattn.workers.transport.service import OPTIONS, SECRET_KEY, StepServer

SECRET = "right"


@pytest.fixture
def serve():
    with contextlib.ExitStack() as cleanup:

        def start(launch):
            cleanup.callback((thread := SerialThread("worker")).stop)
            cleanup.callback((server := StepServer(launch, thread, "127.0.0.1", SECRET)).stop)
            return server.address

        yield start


def streams_to(*addresses):
    return contextlib.closing(StepStreams(addresses, SECRET))


def step_of(*req_ids):
    return Command(step=Step(req_ids=req_ids))


def echo(command):
    return lambda: Result(step=StepResult(token_ids=command.step.req_ids))


def refusal(address, metadata):
    with grpc.insecure_channel(address, OPTIONS) as channel, pytest.raises(grpc.RpcError) as caught:
        next(WorkerStub(channel).Run(iter([step_of(9)]), metadata=metadata))
    return caught.value.code()


def test_only_the_first_holder_of_the_secret_is_served(serve):
    seen = []
    address = serve(lambda command: seen.extend(command.step.req_ids) or echo(command))
    for metadata in ([], [(SECRET_KEY, "")], [(SECRET_KEY, "wrong")], [(SECRET_KEY, SECRET[:-1])]):
        assert refusal(address, metadata) == grpc.StatusCode.UNAUTHENTICATED
    with streams_to(address) as streams:
        for req_id in (1, 2):
            streams.send(step_of(req_id))
            assert streams.receive(60).step.token_ids == [req_id]
            assert refusal(address, [(SECRET_KEY, SECRET)]) == grpc.StatusCode.ALREADY_EXISTS
    assert seen == [1, 2]


def test_the_next_step_is_launched_while_the_last_one_runs(serve):
    both = threading.Event()

    def launch(command):
        if command.step.req_ids == [2]:
            both.set()
        return lambda: Result(step=StepResult(token_ids=command.step.req_ids if both.wait(30) else []))

    with streams_to(serve(launch)) as streams:
        streams.send(step_of(1))
        streams.send(step_of(2))
        assert [streams.receive(60).step.token_ids for _ in range(2)] == [[1], [2]]


def test_a_result_holds_for_every_rank(serve):
    results = [
        StepResult(token_ids=[5], pool_bytes=30, stalled_seconds=1),
        StepResult(pool_bytes=10, memory_low=True),
        StepResult(pool_bytes=20, stalled_seconds=2),
    ]
    with streams_to(*(serve(lambda _, result=result: lambda: Result(step=result)) for result in results)) as streams:
        streams.send(step_of())
        assert streams.receive(60).step == StepResult(token_ids=[5], pool_bytes=10, stalled_seconds=2, memory_low=True)


def test_a_control_command_fails_if_it_does_on_any_rank(serve):
    results = [Result(control=ControlResult(error=error)) for error in ("", "no room", "")]
    with streams_to(*(serve(lambda _, result=result: lambda: result) for result in results)) as streams:
        streams.send(Command(wake_up=WakeUp()))
        assert streams.receive(60) == results[1]


def test_a_step_may_be_larger_than_grpcs_default_limit(serve):
    with streams_to(serve(echo)) as streams:
        streams.send(step_of(*[1 << 30] * 1_000_000))
        assert len(streams.receive(60).step.token_ids) == 1_000_000


def test_a_rank_launches_nothing_after_a_step_has_failed(serve):
    launched, both_sent = [], threading.Event()

    def launch(command):
        launched.extend(command.step.req_ids)
        both_sent.wait(30)
        raise MemoryError("no room")

    def peer(command):
        if command.step.req_ids == [2]:
            both_sent.set()
        return echo(command)

    with streams_to(serve(peer), serve(launch)) as streams:
        streams.send(step_of(1))
        streams.send(step_of(2))
        with pytest.raises(EngineError, match="Rank 1 failed: MemoryError: no room"):
            streams.receive(60)
    assert launched == [1]
