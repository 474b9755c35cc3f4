"""Weight transfers on a CPU. Only the calls in `workers/updates/cuda.py` are replaced, by sockets and files."""

import base64
import concurrent.futures
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.families import save_family
from tests.runtime.api.http.serving import KEY
from tests.runtime.api.updates.support import (
    COMPLETIONS,
    FINISH,
    INIT,
    SCORED,
    SHUTDOWN,
    START,
    UPDATE,
    assert_serves,
    bytes_of,
    error_of,
    meet_at_store,
    packed,
    pickled,
    pickled_id,
    serving,
    tensor_list,
)
from tests.support import wait_until
from tests.training.support import ENGINE, trained
from vattn import LLM
from vattn.runtime.api.updates.packing import PackedLayout
from vattn.workers.updates import cuda, group

CAPACITY, NORM = 20_000, "model.norm.weight"
IGNORED = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3, dtype=torch.float16)}  # It needs padding.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("moe"), "qwen3_moe")  # transformers stacks its experts


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, skip_tokenizer_init=True, **ENGINE) as llm:
        yield llm


@pytest.fixture(scope="module")
def policies(model):
    return trained(model, 1), trained(model, 2)


@pytest.fixture
def old(llm, policies):
    llm.update_weights(policies[0].named_parameters())
    return policies[0]


@pytest.fixture
def new(old, policies):
    return policies[1]


def tensors_of(policy):
    return IGNORED | {name: tensor.detach() for name, tensor in policy.named_parameters()}


class SocketCommunicator:
    """As in NCCL, the unique id holds the address of rank 0, and both sides must agree on each broadcast's size."""

    def __init__(self, device):
        self._socket = socket.socket()

    def join(self, unique_id, rank, world_size):
        self._socket.connect(("127.0.0.1", int.from_bytes(unique_id)))
        self._socket.sendall(bytes([rank, world_size]))
        self._file = self._socket.makefile("rb")

    def receive(self, tensor, source):
        if self._file.read(8) != (tensor.nbytes + (source << 40)).to_bytes(8):
            raise ConnectionError("the peer has gone, or disagrees")
        self._file.readinto(tensor.view(torch.uint8).numpy())

    def abort(self):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class NcclTrainer:
    def __init__(self, site, pool, listener):
        self.site, self.pool, self.listener = site, pool, listener
        self.unique_id = listener.getsockname()[1].to_bytes(128)

    def connect(self, **info):
        info |= {"nccl_unique_id_b64": base64.b64encode(self.unique_id).decode(), "rank_offset": 2, "world_size": 4}
        self.site.ok(INIT, {"init_info": info})
        assert self.accept() == [2, 4]

    def accept(self):
        self.peer = self.listener.accept()[0]
        return list(self.peer.recv(2, socket.MSG_WAITALL))

    def update(self, info, broadcasts):
        """Like vLLM's trainer, it broadcasts without waiting for the answer."""
        answer = self.pool.submit(self.site.send, UPDATE, {"update_info": info})
        for data in broadcasts:
            self.peer.sendall((len(data) + (info.get("src", 0) << 40)).to_bytes(8) + data)
        return answer


@pytest.fixture(scope="module")
def nccl_site(llm):
    with serving(llm._frontend, weight_transfer_config={}) as site:
        yield site


@pytest.fixture
def trainer(nccl_site, monkeypatch):
    monkeypatch.setattr(cuda, "Communicator", SocketCommunicator)
    with ThreadPoolExecutor(2) as pool, socket.create_server(("127.0.0.1", 0)) as listener:
        yield NcclTrainer(nccl_site, pool, listener)
        nccl_site.ok(SHUTDOWN, b"")


@pytest.fixture(scope="module")
def ipc_site(llm):
    with serving(llm._frontend, weight_transfer_config={"backend": "ipc"}) as site:
        yield site


@pytest.fixture
def share(ipc_site, tmp_path, monkeypatch):
    """Puts a tensor in a file that the worker maps, and returns what torch's `reduce_tensor` would for a GPU's."""

    def open_shared(handle, device):
        path, size = bytes.fromhex(handle["storage_handle"]).decode(), handle["storage_size_bytes"]
        return torch.from_file(path, True, size, dtype=torch.uint8)[handle["offset"] :][: handle["size"]]

    def share(name, tensor, gpu="GPU-0"):
        (path := tmp_path / name).write_bytes(data := bytes(32) + bytes_of(tensor))
        view = torch.Tensor, tensor.size(), tensor.stride(), 32 // tensor.itemsize, torch.storage.TypedStorage
        return {gpu: (*view, tensor.dtype, 3, bytes(path), len(data), 0, False, b"/torch_1_2_0", 0, bytes(64), True)}

    monkeypatch.setattr(cuda, "gpu_uuid", lambda device: "GPU-0")
    monkeypatch.setattr(cuda, "open_shared", open_shared)
    yield share
    ipc_site.ok(SHUTDOWN, b"")


def ipc_update(tensors, handles, **more):
    return {"update_info": tensor_list(tensors) | {"ipc_handles_pickled": pickled(handles), **more}}


def test_the_packed_layout_is_vllms():
    layout = PackedLayout(70)
    layout.add({"size": size, "nth": nth} for nth, size in enumerate([6, 0, 34, 2, 150, 32, 4]))
    assert [
        (
            chunk["size"],
            [(each["tensor"]["nth"], each["start"], each["end"], each["offset"]) for each in chunk["pieces"]],
        )
        for chunk in layout.remaining_chunks()
    ] == [  # from vLLM 0.35's `chunks`
        (50, [(0, 0, 6, 0), (2, 0, 34, 16)]),
        (64, [(3, 0, 2, 0), (4, 0, 48, 16)]),
        (64, [(4, 48, 112, 0)]),
        (64, [(4, 112, 150, 0), (5, 0, 16, 48)]),
        (20, [(5, 16, 32, 0), (6, 0, 4, 16)]),
    ]


def test_nccl_meets_at_the_store_and_takes_packed_updates_with_one_list(trainer, old, new):
    site, options = trainer.site, {"packed": True, "packed_buffer_size_bytes": CAPACITY + 7, "packed_num_buffers": 2}
    _store, answer = meet_at_store(site, trainer.pool, 2, pickled_id(trainer.unique_id), **options)
    assert (answer.result()[0], trainer.accept()) == (200, [1, 2])
    for policy, info, finish in (new, tensor_list(tensors_of(new)), {"weight_version": "7"}), (old, {"names": []}, b""):
        site.ok(START, b"")
        assert trainer.update(info, [data for data, _ in packed(tensors_of(policy), CAPACITY)]).result()[0] == 200
        site.ok(FINISH, finish)
        assert_serves(site, policy)
        assert site.ok("/weight_info") == {"weight_version": "7"}
    assert site.ok("/update_weight_version", {"new_version": "8"}) == {"success": True, "new_version": "8"}
    assert site.ok("/weight_info") == {"weight_version": "8"}


def test_a_request_waits_for_an_unpacked_update_from_two_senders(trainer, llm, new):
    trainer.connect()
    trainer.site.ok(START, b"")
    response = trainer.pool.submit(trainer.site.ok, COMPLETIONS, SCORED)
    wait_until(lambda: llm.stats().waiting)
    for source in 0, 1:
        part = dict([*tensors_of(new).items()][source::2])
        assert trainer.update(tensor_list(part) | {"src": source}, map(bytes_of, part.values())).result()[0] == 200
    trainer.site.ok(FINISH, b"")
    assert error_of(response.result(), new) < 1e-3


def test_a_wrong_name_changes_nothing_and_does_not_leave_the_trainer_in_its_broadcast(trainer, old, new):
    trainer.connect()
    trainer.site.ok(START, b"")
    tensors = tensors_of(new) | {"model.nrom.weight": torch.ones(4)}
    status, body = trainer.update(tensor_list(tensors), map(bytes_of, tensors.values())).result()
    assert (status, NORM.encode() in body) == (400, True)
    assert "model.nrom.weight" in trainer.site.refusal(FINISH, b"")
    assert_serves(trainer.site, old)
    trainer.site.ok(START, b"")
    del tensors["model.nrom.weight"]
    assert trainer.update(tensor_list(tensors), map(bytes_of, tensors.values())).result()[0] == 200
    trainer.site.ok(FINISH, b"")
    assert_serves(trainer.site, new)


@pytest.mark.parametrize("hangs", [False, True])
def test_a_trainer_that_vanishes_in_a_broadcast_leaves_errors_until_the_next_update(trainer, new, monkeypatch, hangs):
    site, tensors = trainer.site, tensors_of(new)
    trainer.connect()
    site.ok(START, b"")
    with monkeypatch.context() as patch:
        if hangs:
            patch.setattr(group, "wait", lambda futures, timeout: concurrent.futures.wait(futures, 0))
        answer = trainer.update(tensor_list(tensors), [] if hangs else map(bytes_of, [*tensors.values()][:3]))
        if not hangs:
            trainer.peer.shutdown(socket.SHUT_WR)
        status, body = answer.result()
    assert (status, b"was silent" in body, b"has gone" in body) == (503, hangs, not hangs)
    assert trainer.peer.recv(1) == b""  # The worker has aborted its communicator.
    assert "did not finish" in site.refusal(COMPLETIONS, SCORED, status=503)
    assert INIT in site.refusal(START, b"", status=503)
    trainer.connect()
    site.ok(START, b"")
    assert trainer.update(tensor_list(tensors), map(bytes_of, tensors.values())).result()[0] == 200
    site.ok(FINISH, b"")
    assert_serves(site, new)


def test_calls_that_are_malformed_or_out_of_order_are_refused_with_the_cause(trainer, old):
    site, group_of = trainer.site, {"rank_offset": 1, "world_size": 2}
    assert INIT in site.refusal(START, b"")
    for info, cause in [
        ({}, "either master_address"),
        ({"nccl_unique_id_b64": "AAAA", "master_port": 1}, "either master_address"),
        ({"nccl_unique_id_b64": "AAAA"}, "128 bytes"),
        ({"nccl_unique_id_b64": "-_-_"}, "standard base64"),
        ({"nccl_unique_id_b64": "AAAA", "rank_offset": 2}, "/get_world_size"),
    ]:
        assert cause in site.refusal(INIT, {"init_info": group_of | info})
    trainer.connect()
    assert START in site.refusal(UPDATE, {"update_info": {}})
    one = {"names": [NORM], "dtype_names": ["float32"], "shapes": [[64]]}
    for info, cause in [
        ([one], "JSON object"),
        ({}, "no earlier list"),
        (one | {"shapes": []}, "equally long"),
        (one | {"dtype_names": ["load"]}, "not one of torch's"),
        (one | {"shapes": [[2**24] * 3]}, "too large"),
        (one | {"src": 2}, "below 2"),
    ]:
        site.ok(START, b"")
        assert cause in site.refusal(UPDATE, {"update_info": info})
    site.ok(START, b"")
    assert "in progress" in site.refusal(START, b"")
    assert "in progress" in site.refusal("/sleep", b"")
    assert "baseline" in site.refusal(FINISH, {"baseline": {}})
    site.ok(SHUTDOWN, b"")
    assert_serves(site, old)


def test_no_pickle_can_call_anything(trainer, ipc_site, share, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    _store, answer = meet_at_store(trainer.site, trainer.pool, 2, pickle.dumps(MakesFolder()))
    assert b"posix.mkdir, which is not allowed" in answer.result()[1]
    ipc_site.ok(INIT, {"init_info": {}})
    ipc_site.ok(START, b"")
    assert "not allowed" in ipc_site.refusal(UPDATE, ipc_update({}, MakesFolder()))
    assert not (tmp_path / "made").exists()


def test_ipc_updates_an_engine_that_has_woken_only_its_weights(ipc_site, share, new):
    site, tensors = ipc_site, tensors_of(new)
    assert site.ok("/sleep?level=2", b"") == {"status": "sleeping", "level": 2}
    site.ok(INIT, {"init_info": {"packed": False}})
    assert "asleep" in site.refusal(START, b"", status=503)
    assert site.ok("/wake_up?tags=weights", b"") == {"status": "sleeping", "tags": ["weights"]}
    site.ok(START, b"")
    site.ok(UPDATE, ipc_update(tensors, [share(*each) for each in tensors.items()], chunk_capacity=None, last=False))
    site.ok(FINISH, b"")
    assert site.ok("/wake_up?tags=kv_cache", b"")["status"] == "awake"
    assert_serves(site, new)


def test_packed_ipc_reads_one_buffer_that_is_refilled_and_needs_its_last_chunk(ipc_site, share, new, tmp_path):
    site, chunks = ipc_site, list(packed(tensors_of(new), CAPACITY))
    handle = share("buffer", torch.zeros(CAPACITY, dtype=torch.uint8))

    def send(count):
        site.ok(START, b"")
        for nth, (data, begun) in enumerate(chunks[:count], 1):
            with (tmp_path / "buffer").open("r+b") as file:
                file.write(bytes(32) + data)
            first = {"chunk_capacity": CAPACITY} if nth == 1 else {}
            site.ok(UPDATE, ipc_update(begun, handle if first else {}, last=nth == len(chunks), **first))

    def is_mapped():
        return str(tmp_path / "buffer") in Path("/proc/self/maps").read_text()

    site.ok(INIT, {"init_info": {"packed": True}})
    send(5)
    assert is_mapped()
    assert "last chunk" in site.refusal(FINISH, b"")
    assert not is_mapped()
    assert "did not finish" in site.refusal(COMPLETIONS, SCORED, status=503)
    send(len(chunks))
    assert not is_mapped()
    site.ok(FINISH, b"")
    assert_serves(site, new)


def test_ipc_handles_must_fit_their_tensors_and_the_workers_gpu(ipc_site, share, old):
    site, norm = ipc_site, old.model.norm.weight.detach()
    good = share("norm", norm)["GPU-0"]
    site.ok(INIT, {"init_info": {}})
    for handles, cause in [
        ([], "1 names but 0"),
        ({"GPU-0": good}, "a list with a dict"),
        ([share("half", norm.half())], "another type or shape"),
        ([share("strided", norm.repeat(2)[::2])], "contiguous"),
        ([{"GPU-0": (*good[:8], 8, *good[9:])}], "within its storage"),
        ([{"GPU-0": (*good[:11], b"/other", *good[12:])}], "reference counter"),
    ]:
        site.ok(START, b"")
        assert cause in site.refusal(UPDATE, ipc_update({NORM: norm}, handles))
    assert_serves(site, old)
    site.ok(START, b"")
    assert "no copy on this GPU" in site.refusal(UPDATE, ipc_update({NORM: norm}, [{"GPU-1": good}]), status=503)


def test_an_update_that_is_never_finished_is_given_up_and_requests_go_on(llm, old, caplog):
    with serving(llm._frontend, weight_transfer_config={"backend": "ipc"}, weight_transfer_timeout=0.05) as site:
        site.ok(INIT, {"init_info": {}})
        site.ok(START, b"")
        assert_serves(site, old)
        assert "--weight-transfer-timeout" in site.refusal(FINISH, b"")
        assert "given up" in caplog.text


def test_a_part_that_is_refused_before_it_is_read_ends_the_update_too(ipc_site, old):
    ipc_site.ok(INIT, {"init_info": {}})
    ipc_site.ok(START, b"")
    assert "is not supported" in ipc_site.refusal(f"{UPDATE}?misspelt=1", {})
    assert "was given up. The option" in ipc_site.refusal(FINISH, b"")
    assert_serves(ipc_site, old)
    ipc_site.ok(SHUTDOWN, b"")


def test_a_trainer_that_never_shares_its_id_is_reported_and_holds_no_request(llm, old):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    info = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1, "world_size": 2}
    with serving(llm._frontend, weight_transfer_config={}, weight_transfer_timeout=0.05) as site:
        assert "gave no NCCL id" in site.refusal(INIT, {"init_info": info}, status=503)
        assert_serves(site, old)


def test_the_routes_need_their_flag_and_the_key_which_may_be_a_urls_password(ipc_site):
    stranger = replace(ipc_site, key=None)

    def basic(password):
        return {"authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}

    for path in INIT, SHUTDOWN, START, UPDATE, FINISH, "/update_weight_version", "/pause", "/resume":
        stranger.refusal(path, b"", status=401)
    stranger.ok("/weight_info", **basic(KEY))
    stranger.refusal("/weight_info", status=401, **basic("wrong"))
    stranger.refusal("/v1/models", status=401, **basic(KEY))
    ipc_site.refusal("/v1/load_lora_adapter", {}, status=404)
    assert "security" in ipc_site.ok("/openapi.json")["paths"][UPDATE]["post"]


def test_pausing_refuses_or_holds_requests_until_it_is_resumed(ipc_site, llm, old):
    site = ipc_site
    assert site.ok("/get_world_size?include_dp=False") == {"world_size": 1}
    for path in "/pause?mode=stop", "/pause?clear_cache=maybe", "/pause?model=base", "/wake_up?tags=all":
        site.refusal(path, b"")
    assert site.ok("/pause", b"") == {"status": "paused"}
    assert site.ok("/is_paused") == {"is_paused": True}
    assert "paused" in site.refusal(COMPLETIONS, SCORED, status=503)
    assert site.ok("/resume", b"") == {"status": "resumed"}
    for stop, go_on in ("/pause?mode=keep&clear_cache=false", "/resume"), ("/sleep?level=0", "/wake_up"):
        site.ok(stop, b"")
        with ThreadPoolExecutor(1) as pool:
            response = pool.submit(site.ok, COMPLETIONS, SCORED)
            wait_until(lambda: llm.stats().waiting)
            assert site.ok("/is_paused")["is_paused"] != site.ok("/is_sleeping")["is_sleeping"]
            site.ok(go_on, b"")
            assert error_of(response.result(), old) < 1e-3
