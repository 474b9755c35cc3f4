"""Runs the real launchers as if on a GPU of some architecture. Kernels are compiled for it, and never launched."""

import contextlib
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from vattn.workers.kernels.hopper import compiler, operands

SMS = 132


class _GpuTensor(torch.Tensor):
    """A meta tensor that says that it is on a GPU, to everyone but torch's own functions."""

    is_cuda = True

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.as_subclass(torch.Tensor), (args, kwargs or {}))
        result = func(*args, **kwargs)
        if isinstance(result, torch.Size):  # tree_map would make it a plain tuple
            return result
        return tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(cls), result)


class SimulatedGpu:
    def __init__(self, arch, monkeypatch):
        # The launchers and Triton cache what they learn about a device, so each architecture gets its own index.
        self.device = torch.device("cuda", arch)
        self.triton_launches = []  # (the compiled kernel, its grid, its arguments)
        self.cuda_launches = []  # (the `Kernel`, its blocks, its arguments)
        self._tensor_type = type("GpuTensor", (_GpuTensor,), {"device": self.device})

        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(arch, 10))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=SMS))
        monkeypatch.setattr(torch.cuda, "Stream", lambda _: Mock())
        monkeypatch.setattr(torch.cuda, "current_stream", Mock())
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)

        triton_driver = SimpleNamespace(
            get_current_device=lambda: arch,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
        run = JITFunction.run

        def compile_only(kernel, *args, grid, warmup, **kwargs):
            self.triton_launches.append((run(kernel, *args, grid=grid, warmup=True, **kwargs), grid, args))

        monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # It is for profilers, and slows every pass.
        monkeypatch.setattr(driver, "_active", triton_driver)
        monkeypatch.setattr(JITFunction, "run", compile_only)

        monkeypatch.setattr(operands, "_tensor_map", lambda *arguments: repr(arguments).encode())
        monkeypatch.setattr(compiler.Kernel, "load", lambda _: None)
        monkeypatch.setattr(
            compiler.Kernel, "__call__", lambda kernel, blocks, *args: self.cuda_launches.append((kernel, blocks, args))
        )

    def empty(self, *shape, dtype=torch.bfloat16):
        """A tensor on this GPU. It has a shape, strides and a dtype, but no memory."""
        return torch.empty(shape, dtype=dtype, device="meta").as_subclass(self._tensor_type)
