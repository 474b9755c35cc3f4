"""Starts in which a Hopper kernel does not build. Without a GPU, the CPU is passed off as Hopper to the worker."""

import weakref

import pytest
import torch

from tests.runtime.executors import faults
from tests.support import assert_greedy, greedy, random_prompts
from vattn import LLM, ConfigError
from vattn.workers.execution import worker
from vattn.workers.kernels import capabilities
from vattn.workers.kernels.hopper import compiler


@pytest.fixture
def loads(monkeypatch):
    """For each load of the weights, a weak reference to its worker."""
    workers, load_model = [], worker.Worker._load_model

    def load(self, *arguments):
        assert not any(earlier() for earlier in workers), "a failed worker still holds its memory"
        workers.append(weakref.ref(self))
        return load_model(self, *arguments)

    monkeypatch.setattr(worker.Worker, "_load_model", load)
    monkeypatch.setattr(worker, "has_hopper_kernels", lambda _: capabilities.HOPPER_KERNELS.get())
    monkeypatch.setattr(compiler, "_all_kernels", [])
    return workers


def missing_library():
    raise OSError("libnvrtc.so.13: cannot open shared object file")


def assert_falls_back(tiny, caplog, cause, **settings):
    with LLM(tiny, device="cpu", **settings) as llm:
        assert_greedy(tiny, llm.generate(random_prompts([20]), greedy(2))[0])
        (notice,) = (message for message in caplog.messages if "portable" in message)
        assert cause in notice
        return llm._frontend.engine._executor.info.geometry


@pytest.mark.parametrize(
    ("version", "cause"), [(missing_library, "libnvrtc.so.13: cannot open"), (lambda: (0, 11, 8), "version 11.8")]
)
def test_without_a_usable_nvrtc_the_weights_are_still_read_only_once(tiny, loads, monkeypatch, caplog, version, cause):
    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", version)
    assert_falls_back(tiny, caplog, cause)
    assert len(loads) == 1


def test_a_kernel_that_the_warm_up_does_not_launch_is_still_checked_at_the_start(tiny, loads, caplog):
    compiler.Kernel("decode", 32, 1024, compiler.dtype_macros(torch.float16, torch.float16))
    assert_falls_back(tiny, caplog, 'identifier "HEADS" is undefined')
    assert len(loads) == 2


def test_a_kernel_that_the_driver_does_not_load_counts_too(tiny, loads, monkeypatch, caplog):
    def cuLibraryLoadData(*_):
        return (compiler.cu.CUresult.CUDA_ERROR_INVALID_IMAGE,)

    monkeypatch.setattr(compiler, "compile_kernel", lambda *_: b"damaged")
    monkeypatch.setattr(compiler.cu, "cuLibraryLoadData", cuLibraryLoadData)
    compiler.Kernel("decode", 32, 1024, {})
    assert_falls_back(tiny, caplog, "cuLibraryLoadData failed with CUDA_ERROR_INVALID_IMAGE")


def test_a_healthy_start_happens_once(tiny, loads, caplog):
    with LLM(tiny, device="cpu") as llm:
        assert llm._frontend.engine._executor.config.hopper_kernels
    assert (len(loads), "portable" in caplog.text) == (1, False)


def test_if_one_rank_fails_while_another_waits_for_it_both_fall_back(tiny, caplog):
    settings = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    cause = "Rank 1 failed to start: prefill.cu did not compile"
    geometry = assert_falls_back(tiny, caplog, cause, attention_backend=f"{faults.__name__}:DoesNotBuild", **settings)
    assert geometry.tile == 8


def test_a_back_end_that_was_asked_for_is_refused_and_not_replaced(tiny, loads, monkeypatch):
    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", missing_library)
    with pytest.raises(ConfigError, match=r"--attention-backend hopper cannot run.*libnvrtc"):
        LLM(tiny, device="cpu", attention_backend="hopper")
    with pytest.raises(ConfigError, match="does not work with --no-hopper-kernels"):
        LLM(tiny, device="cpu", attention_backend="hopper", hopper_kernels=False)
