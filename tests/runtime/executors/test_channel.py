"""The step streams, between a real client and real servers."""

import contextlib
import threading
from collections import Counter

import grpc
import pytest

from tests.support import wait_until
from vattn import EngineError
from vattn.kvmem.serial import SerialThread
from vattn.protos.watch_pb2 import WatchRequest
from vattn.protos.watch_pb2_grpc import WatchStub
from vattn.protos.worker_pb2 import Command, ControlResult, Result, Step, StepResult, TokenMasks, WakeUp
from vattn.protos.worker_pb2_grpc import WorkerStub
from vattn.runtime.executors.streams import StepStreams
from vattn.workers.transport.channels import OPTIONS, RELAY_KEY, SECRET_KEY, Loss
from vattn.workers.transport.fanout import Fanout, Peer
from vattn.workers.transport.service import StepServer

SECRET = "right"


@pytest.fixture
def servers():
    """By their addresses."""
    return {}


@pytest.fixture
def serve(servers):
    with contextlib.ExitStack() as cleanup:

        def start(launch):
            cleanup.callback((thread := SerialThread("worker")).stop)
            cleanup.callback((server := StepServer(launch, thread, "127.0.0.1", SECRET)).stop)
            servers[server.address] = server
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


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_result_holds_for_every_rank(serve, ranks):
    results = [StepResult(token_ids=[5 + rank], pool_bytes=30, stalled_seconds=1) for rank in range(ranks)]
    results[-1].pool_bytes, results[-1].memory_low, results[-2].stalled_seconds = 10, True, 2
    with streams_to(*(serve(lambda _, result=result: lambda: Result(step=result)) for result in results)) as streams:
        streams.send(step_of())
        assert streams.receive(60).step == StepResult(token_ids=[5], pool_bytes=10, stalled_seconds=2, memory_low=True)


@pytest.mark.parametrize(
    "errors", [["", "no room"], ["", "no room", ""], ["", "", "", "no room", "later", "", "", "last"]]
)
def test_a_control_command_fails_with_the_first_error_of_any_rank(serve, errors):
    results = [Result(control=ControlResult(error=error)) for error in errors]
    with streams_to(*(serve(lambda _, result=result: lambda: result) for result in results)) as streams:
        streams.send(Command(wake_up=WakeUp()))
        assert streams.receive(60) == Result(control=ControlResult(error="no room"))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_step_may_be_larger_than_grpcs_default_limit(serve, ranks):
    with streams_to(*(serve(echo) for _ in range(ranks))) as streams:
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


@pytest.fixture
def hang(serve):
    """Blocks a rank until the test ends, as a collective does whose peer is gone."""
    ended = threading.Event()
    yield lambda _: ended.wait() and None
    ended.set()


@pytest.mark.parametrize(("ranks", "drivers_streams"), [(1, 1), (2, 2), (3, 1), (8, 1), (16, 1)])
def test_nobody_has_more_than_two_streams_and_every_rank_gets_every_command(serve, monkeypatch, ranks, drivers_streams):
    callers, opened, seen, threads = {}, Fanout.__init__, [[] for _ in range(ranks)], set(threading.enumerate())

    def note_caller(fanout, trees, secret):
        callers.update({root.address: fanout for root, *_ in trees})
        opened(fanout, trees, secret)

    def launch(command, own):
        own.append(command)
        return None if command.step.masked else echo(command)  # The step and its masks have one result.

    of_a_new_kind = Command.FromString(b"\xfa\x07\x03new")  # field 127
    commands = [step_of(1), Command(step=Step(masked=[0])), Command(masks=TokenMasks()), of_a_new_kind, step_of(2)]
    addresses = [serve(lambda command, own=own: launch(command, own)) for own in seen]
    monkeypatch.setattr(Fanout, "__init__", note_caller)
    with streams_to(*addresses) as streams:
        for command in commands:
            streams.send(command)
        assert [streams.receive(60).step.token_ids for _ in range(4)] == [[1], [], [], [2]]
    assert seen == [commands] * ranks
    counts = Counter(callers[address] for address in addresses)
    assert counts[streams._fanout] == drivers_streams
    assert max(counts.values()) <= 2
    readers = [each for each in set(threading.enumerate()) - threads if each.name.startswith("vattn-rank")]
    wait_until(lambda: not any(each.is_alive() for each in readers))  # Closing the driver's streams closes all.


def test_a_rank_neither_relays_nor_reports_without_the_secret(serve):
    address, child = serve(echo), serve(echo)
    assert refusal(address, [(SECRET_KEY, "wrong"), (RELAY_KEY, f"1 {child}")]) == grpc.StatusCode.UNAUTHENTICATED
    with grpc.insecure_channel(address, OPTIONS) as channel:
        for method in WatchStub(channel).AwaitFailure, WatchStub(channel).GetProgress:
            call = method.future(WatchRequest(), metadata=[(SECRET_KEY, "wrong")])
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED
    with streams_to(address, child, serve(echo)) as streams:  # so no stream has been claimed
        streams.send(step_of(1))
        assert streams.receive(60).step.token_ids == [1]
        assert refusal(child, [(SECRET_KEY, SECRET)]) == grpc.StatusCode.ALREADY_EXISTS


def fail(command):
    raise MemoryError("no room")


def test_an_error_is_reported_while_the_ranks_that_relay_wait_for_that_rank(serve, hang):
    with streams_to(*(serve(fail if rank == 7 else hang) for rank in range(8))) as streams:
        streams.send(step_of(1))
        with pytest.raises(EngineError, match="Rank 7 failed: MemoryError: no room"):
            streams.receive(60)


@pytest.mark.parametrize("lost", [0, 4, 7])  # the root, a rank that relays, and a leaf
def test_a_dead_rank_is_named_while_the_others_wait_for_it(serve, servers, hang, lost):
    def launch(command, rank):
        return hang(command) if command.step.req_ids == [2] and rank != lost else echo(command)

    addresses = [serve(lambda command, rank=rank: launch(command, rank)) for rank in range(8)]
    with streams_to(*addresses) as streams:
        streams.send(step_of(1))
        streams.receive(60)
        streams.send(step_of(2))
        servers[addresses[lost]].stop()
        with pytest.raises(EngineError, match=f"Rank {lost} died or stopped answering"):
            streams.receive(60)


@pytest.mark.parametrize("raised", [False, True])
def test_the_ranks_that_relay_pass_on_which_rank_they_have_lost(serve, raised):
    """So a broken link between two ranks is noticed even if the driver can reach both."""
    peers = [Peer(rank, serve(fail if rank == 7 else echo)) for rank in range(8)]
    if not raised:
        with streams_to(peers[7].address) as other:  # Its one stream is then taken.
            other.send(step_of(1))
            with pytest.raises(EngineError, match="no room"):
                other.receive(60)
    with contextlib.closing(Fanout([peers], SECRET)) as fanout:
        fanout.send(step_of(1))
        assert fanout.receive(60) == Loss(
            7, raised, "MemoryError: no room" if raised else "This worker has its driver."
        )


def test_a_timeout_names_the_ranks_that_are_behind_and_not_those_that_relay_to_them(serve, servers, hang):
    addresses = [serve(hang if rank in (3, 6) else echo) for rank in range(8)]
    with streams_to(*addresses) as streams:
        streams.send(step_of(1))
        wait_until(lambda: sum(server._num_results for server in servers.values()) == 6)
        with pytest.raises(EngineError, match=r"Ranks 3, 6 did not finish a step in 0\.01 s; see --step-timeout"):
            streams.receive(0.01)
