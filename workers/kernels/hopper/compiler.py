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
from vattn.workers.spec.errors import KernelBuildError, one_line

MAX_STAGES = 12
BARRIER_BYTES = 48  # for each stage, which may be in up to three pipelines, with two mbarriers in each
MAX_SHARED_BYTES = 226 << 10
PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}
MIN_NVRTC_VERSION = (12, 0)  # the first that knows sm_90a
MAX_LOG_LINES = 8  # of the compiler's, in an error. One wrong line of source may cause a hundred.

_compile_pool = ThreadPoolExecutor(os.cpu_count(), "vattn-nvrtc")
_all_kernels: list["Kernel"] = []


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


def nvrtc_version() -> tuple[int, int]:
    """Raises KernelBuildError if NVRTC is missing or too old."""
    try:
        major, minor = checked(nvrtc.nvrtcVersion)
    except Exception as error:  # The class depends on the version of cuda-python.
        raise KernelBuildError(f"NVRTC did not load: {one_line(error)}") from error
    if (major, minor) < MIN_NVRTC_VERSION:
        needed = ".".join(map(str, MIN_NVRTC_VERSION))
        raise KernelBuildError(f"NVRTC has the version {major}.{minor}, and Hopper's kernels need {needed} or later.")
    return major, minor


def compile_kernel(name: str, macros: dict[str, object]) -> bytes:
    """The cubin of csrc/`name`.cu with these macros defined. It is kept in the cache folder."""
    folder = files("vattn.csrc")
    names = sorted(file.name for file in folder.iterdir() if file.name.endswith(".cuh"))
    source, *headers = (folder.joinpath(file).read_bytes() for file in (f"{name}.cu", *names))
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    source = f"{defines}#line 1\n".encode() + source
    version = nvrtc_version()
    digest = hashlib.sha256(b"".join([source, *headers, bytes(version)])).hexdigest()
    path = cache_dir() / f"{name}-{digest[:16]}.cubin"
    with contextlib.suppress(OSError):
        return path.read_bytes()
    includes = len(headers), headers, [each.encode() for each in names]
    program = checked(nvrtc.nvrtcCreateProgram, source, f"{name}.cu".encode(), *includes)

    def read(what: str) -> bytes:
        buffer = bytearray(checked(getattr(nvrtc, f"nvrtcGet{what}Size"), program))
        checked(getattr(nvrtc, f"nvrtcGet{what}"), program, buffer)
        return bytes(buffer)

    try:
        if int(nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=sm_90a", b"-std=c++17"])[0]):
            lines = read("ProgramLog").decode(errors="replace").rstrip("\0\n").splitlines()
            first_error = next((number for number, line in enumerate(lines) if "error" in line), 0)
            raise RuntimeError("\n".join([f"{name}.cu did not compile:", *lines[first_error:][:MAX_LOG_LINES]]))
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
        _all_kernels.append(self)

    def load(self) -> Any:
        """Returns the CUfunction. The first call waits for the compiler, and for the device to go idle."""
        if self._function is None:
            # The compiler's own error is not raised again. The future keeps it, and its traceback would then keep the
            # failed worker's tensors alive.
            if cause := self._code.exception():
                raise KernelBuildError(str(cause)) from cause
            try:
                self._function = self._load_cubin(self._code.result())
            except RuntimeError as error:
                advice = f"If {cache_dir()} is damaged, delete it."
                raise KernelBuildError(f"{self._name}.cu did not load: {error}. {advice}") from error
        return self._function

    def _load_cubin(self, code: bytes) -> Any:
        library = checked(cu.cuLibraryLoadData, code, [], [], 0, [], [], 0)
        kernel = checked(cu.cuLibraryGetKernel, library, self._name.encode())
        size = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for index in range(torch.cuda.device_count()):
            if is_hopper(torch.device("cuda", index)):
                checked(cu.cuKernelSetAttribute, size, self._shared_bytes, kernel, checked(cu.cuDeviceGet, index))
        return cu.CUfunction(int(kernel))

    def __call__(self, blocks: int, *arguments: Tensor | float | bytes | None) -> None:
        """Launches the kernel. A tensor is passed as its address, a number in 32 bits, and bytes as they are."""
        values = [_to_ctypes(each) for each in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        config = _launch_config(blocks, self._threads, self._shared_bytes, torch.cuda.current_stream().cuda_stream)
        checked(cu.cuLaunchKernelEx, config, self.load(), ctypes.addressof(pointers), 0)


def load_all_kernels() -> None:
    """Load the kernels that the warm-up has not launched, so that none can first fail in the middle of a request."""
    for kernel in _all_kernels:
        kernel.load()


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
