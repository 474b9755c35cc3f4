"""The device calls of weight transfers. This process is the trainer, and the worker has a process of its own."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import reduce_tensor

from tests.runtime.api.updates.support import (
    COMPLETIONS,
    FINISH,
    INIT,
    SCORED,
    SHUTDOWN,
    START,
    UPDATE,
    error_of,
    meet_at_store,
    packed,
    pickled,
    pickled_id,
    serving,
    tensor_list,
)
from tests.support import reference, save_random_llama
from tests.training.support import trained
from vattn import LLM

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("is_packed", [False, True])]
CAPACITY = 20_000


@contextlib.contextmanager
def updated_in_block(folder, backend):
    """Yields a server and the tensors that the block must send it."""
    model = save_random_llama(folder, head_dim=64, initializer_range=0.05)
    settings = {"device": "cuda", "kv_cache_memory": "256MiB", "max_num_seqs": 8, "skip_tokenizer_init": True}
    with (
        LLM(model, distributed_executor_backend="mp", **settings) as llm,
        serving(llm._frontend, weight_transfer_config={"backend": backend}, weight_transfer_timeout=60) as site,
    ):
        bound, new = 0.02 + 4 * error_of(site.ok(COMPLETIONS, SCORED), reference(model)), trained(model)
        yield site, {name: tensor.detach().cuda() for name, tensor in new.named_parameters()}
        site.ok(FINISH, b"")
        response = site.ok(COMPLETIONS, SCORED)
        assert error_of(response, new) < bound < error_of(response, reference(model))
        site.ok(SHUTDOWN, b"")


def on_gpu(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).cuda()


def test_ipc(tmp_path, is_packed):
    def handle(tensor):
        return {str(torch.cuda.get_device_properties(0).uuid): reduce_tensor(tensor)[1]}

    def send(tensors, handles, **more):
        torch.cuda.synchronize()
        site.ok(UPDATE, {"update_info": tensor_list(tensors) | {"ipc_handles_pickled": pickled(handles), **more}})

    with updated_in_block(tmp_path, "ipc") as (site, tensors):
        site.ok(INIT, {"init_info": {"packed": is_packed}})
        site.ok(START, b"")
        if not is_packed:
            return send(tensors, [*map(handle, tensors.values())])
        buffer, chunks = on_gpu(bytes(CAPACITY)), list(packed(tensors, CAPACITY))
        for nth, (data, begun) in enumerate(chunks, 1):
            buffer[: len(data)] = on_gpu(data)
            send(begun, handle(buffer) if nth == 1 else {}, chunk_capacity=CAPACITY, last=nth == len(chunks))


def test_nccl(tmp_path, is_packed, monkeypatch):
    core = pytest.importorskip("nccl.core")
    monkeypatch.setenv("NCCL_HOSTID", "worker")  # NCCL refuses two ranks on one GPU of one host.
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    with ThreadPoolExecutor(1) as pool, updated_in_block(tmp_path, "nccl") as (site, tensors):
        monkeypatch.setenv("NCCL_HOSTID", "trainer")
        unique_id, options = core.get_unique_id(), {"packed": is_packed, "packed_buffer_size_bytes": CAPACITY}
        _store, answer = meet_at_store(site, pool, 2, pickled_id(bytes(unique_id)), **options)
        trainer, one = core.Communicator.init(2, 0, unique_id), torch.zeros(1, device="cuda")
        trainer.allreduce(one, one, core.SUM)
        assert answer.result()[0] == 200
        site.ok(START, b"")
        answer = pool.submit(site.ok, UPDATE, {"update_info": tensor_list(tensors)})
        for each in [on_gpu(data) for data, _ in packed(tensors, CAPACITY)] if is_packed else tensors.values():
            trainer.broadcast(each, each, 0)
            torch.cuda.synchronize()
        answer.result()
        trainer.abort()
