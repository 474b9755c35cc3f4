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
MAX_STAGES = 12
BARRIER_BYTES = 48  # for each stage, which may be in up to three pipelines, with two mbarriers in each
MAX_SHARED_BYTES = 226 << 10
PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}

_compile_pool = ThreadPoolExecutor(os.cpu_count(), "vattn-nvrtc")


@functools.cache
def num_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def dtype_macros(dtype: torch.dtype, stored: torch.dtype) -> dict[str, object]:
    """The macros that hopper.cuh needs. `dtype` is the activations', and `stored` is the weights' or the cache's."""
    return {"DTYPE": f'"{PTX_TYPES[dtype]}"', "FP8": int(stored.itemsize == 1)}


def checked(call: Any, *arguments: Any) -> Any:
    """Calls a function of cuda-python, which returns a status before its results, and raises if it failed."""
    status, *values = call(*arguments)
    if int(status):
        raise RuntimeError(f"CUDA error: {call.__name__} failed with {status.name}")
    return values[0] if len(values) == 1 else values


def compile_kernel(name: str, macros: dict[str, object]) -> bytes:
    """The cubin of csrc/`name`.cu with these macros defined. It is kept in the cache folder."""
    source, header = (files("vattn.csrc").joinpath(file).read_bytes() for file in (f"{name}.cu", HEADER))
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    source = f"{defines}#line 1\n".encode() + source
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
    """A CUDA kernel. It compiles in the background, and is always launched with PDL (see triton_ops/pdl.py)."""

    def __init__(
        self,
        name: str,
        threads: int,
        stage_bytes: int,
        macros: dict[str, object],
        shared_bytes: int = MAX_SHARED_BYTES,
        other_bytes: int = 0,
    ) -> None:
        """The macro STAGES is defined as the pipeline stages that fit in `shared_bytes`, beside `other_bytes`."""
        stages = min((shared_bytes - other_bytes) // stage_bytes, MAX_STAGES)
        self._name, self._threads = name, threads
        self._shared_bytes = other_bytes + stages * (stage_bytes + BARRIER_BYTES)
        self._function: Any = None
        self._code = _compile_pool.submit(compile_kernel, name, macros | {"STAGES": stages})

    def load(self) -> Any:
        """Returns the CUfunction. The first call waits for the compiler, and for the device to go idle."""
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
        """Launches the kernel. A tensor is passed as its address, a number in 32 bits, and bytes as they are."""
        values = [_to_ctypes(each) for each in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        config = _launch_config(blocks, self._threads, self._shared_bytes, torch.cuda.current_stream().cuda_stream)
        checked(cu.cuLaunchKernelEx, config, self.load(), ctypes.addressof(pointers), 0)


def _to_ctypes(argument: Tensor | float | bytes | None) -> Any:
    if isinstance(argument, int):
        return ctypes.c_int32(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, bytes):
        return ctypes.create_string_buffer(argument)
    return ctypes.c_uint64(0 if argument is None else argument.data_ptr())


@functools.lru_cache(4096)
def _launch_config(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    pdl = cu.CUlaunchAttribute()
    pdl.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, cu.CUstream(stream)
    config.attrs, config.numAttrs = [pdl], 1
    return config
