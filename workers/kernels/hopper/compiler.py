"""Compiles the CUDA kernels in csrc/ with NVRTC, which comes with torch, and launches them."""

import contextlib
import ctypes
import functools
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

import torch
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc
from torch import Tensor

from vattn.csrc import cache_dir, keep
from vattn.workers.kernels.capabilities import is_hopper

HEADER = "hopper.cuh"
MOST_STAGES, BARRIER_BYTES = 12, 48  # a stage may have three pairs of barriers
PTX = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}

_compilers = ThreadPoolExecutor(os.cpu_count(), "vattn-nvrtc")


@functools.cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def types(activations: torch.dtype, stored: torch.dtype) -> dict[str, object]:
    """The header's constants, given the type of the weights or the cache."""
    return {"HALF": f'"{PTX[activations]}"', "FP8": int(stored.itemsize == 1)}


def checked(call: Any, *arguments: Any) -> Any:
    status, *values = call(*arguments)
    if int(status):
        raise RuntimeError(f"CUDA error: {call.__name__} failed with {status.name}")
    return values[0] if len(values) == 1 else values


def compile_kernel(name: str, constants: dict[str, object]) -> bytes:
    """The machine code of csrc/`name`.cu, which is kept in the cache folder."""
    source, header = (files("vattn.csrc").joinpath(file).read_bytes() for file in (f"{name}.cu", HEADER))
    macros = "".join(f"#define {macro} {value}\n" for macro, value in constants.items())
    source = f"{macros}#line 1\n".encode() + source
    version = checked(nvrtc.nvrtcVersion)
    path = cache_dir() / f"{name}-{hashlib.sha256(source + header + bytes(version)).hexdigest()[:16]}.cubin"
    with contextlib.suppress(OSError):
        return path.read_bytes()
    program = checked(nvrtc.nvrtcCreateProgram, source, f"{name}.cu".encode(), 1, [header], [HEADER.encode()])

    def read(what: str) -> bytes:
        buffer = bytearray(checked(getattr(nvrtc, f"nvrtcGet{what}Size"), program))
        checked(getattr(nvrtc, f"nvrtcGet{what}"), program, buffer)
        return bytes(buffer)

    try:
        if int(nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=sm_90a", b"-std=c++17"])[0]):
            raise RuntimeError(f"{name}.cu did not compile:\n{read('ProgramLog').decode()}")
        code = read("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    keep(path, code)
    return code


class Kernel:
    """It compiles in the background. Its launches are chained, as kernels/chain.py explains."""

    def __init__(
        self, name: str, threads: int, stage_bytes: int, constants: dict[str, object], room: int = 226 << 10
    ) -> None:
        """It gets as many STAGES as fit in `room` bytes of shared memory."""
        stages = min(room // stage_bytes, MOST_STAGES)
        self._name, self._threads, self._shared_bytes = name, threads, stages * (stage_bytes + BARRIER_BYTES)
        self._function: Any = None
        self._code = _compilers.submit(compile_kernel, name, constants | {"STAGES": stages})

    def load(self) -> Any:
        """The first time, this waits for the compiler and for the device to go idle."""
        if self._function is None:
            code = self._code.result()
            try:
                library = checked(cu.cuLibraryLoadData, code, [], [], 0, [], [], 0)
                kernel = checked(cu.cuLibraryGetKernel, library, self._name.encode())
            except RuntimeError as error:
                raise RuntimeError(f"{error}. If {cache_dir()} is damaged, delete it.") from None
            size = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            for index in range(torch.cuda.device_count()):
                if is_hopper(torch.device("cuda", index)):
                    checked(cu.cuKernelSetAttribute, size, self._shared_bytes, kernel, checked(cu.cuDeviceGet, index))
            self._function = cu.CUfunction(int(kernel))
        return self._function

    def __call__(self, blocks: int, *arguments: Tensor | float | bytes | None) -> None:
        """A tensor is passed as its address, a number in 32 bits, and bytes as they are."""
        values = [_value(each) for each in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        config = _launch(blocks, self._threads, self._shared_bytes, torch.cuda.current_stream().cuda_stream)
        checked(cu.cuLaunchKernelEx, config, self.load(), ctypes.addressof(pointers), 0)


def _value(argument: Tensor | float | bytes | None) -> Any:
    if isinstance(argument, int):
        return ctypes.c_int32(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, bytes):
        return ctypes.create_string_buffer(argument)
    return ctypes.c_uint64(0 if argument is None else argument.data_ptr())


@functools.lru_cache(4096)
def _launch(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    chained = cu.CUlaunchAttribute()
    chained.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    chained.value.programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, cu.CUstream(stream)
    config.attrs, config.numAttrs = [chained], 1
    return config
