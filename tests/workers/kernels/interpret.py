"""Runs the kernels' tests in Triton's interpreter: `python -m tests.workers.kernels.interpret [pytest's options]`.

It needs a process of its own. Triton reads TRITON_INTERPRET when it is imported, and the interpreter replaces functions
of `triton.language` for good, so that nothing can be compiled afterwards.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

FILES = [
    Path(__file__).with_name(f"test_{name}.py")
    for name in (
        "kernels",
        "fp8_kernels",
        "packed_kernels",
        "delta_kernels",
        "draft_kernels",
        "speculation_kernels",
        "experts",
        "held_experts",
        "attention_variants",
        "lora_kernels",
    )
]
LAUNCHED = "Launched kernels:"


def round_to_fp8_as_a_gpu_does(interpreter):
    """The interpreter loses the carry when it rounds to FP8, so that 126 becomes 64 and not 128."""
    convert = interpreter._convert_float

    def rounded(values, source, target, mode):
        if not target.is_fp8e4nv():
            return convert(values, source, target, mode)
        return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = rounded


def broadcast_conditions_as_booleans(interpreter):
    """The interpreter broadcasts a comparison of two scalars in their dtype, and then refuses it as a mask."""
    splat = interpreter.InterpreterBuilder.create_splat

    def typed_splat(builder, result_type, scalar):
        return splat(builder, result_type, interpreter.TensorHandle(scalar.data, result_type.scalar))

    interpreter.InterpreterBuilder.create_splat = typed_splat


def record_launches(interpreter):
    """Returns a set that gets the name of each kernel that is launched."""
    names, run = set(), interpreter.InterpretedFunction.run

    def recorded(kernel, *args, **kwargs):
        names.add(kernel.fn.__name__)
        return run(kernel, *args, **kwargs)

    interpreter.InterpretedFunction.run = recorded
    return names


def patch_the_language_once_a_launch(interpreter):
    """The interpreter patches `triton.language` again at every call of a helper, such as tl.sum, which is slow."""
    patched_modules, patch, run = set(), interpreter._patch_lang, interpreter.InterpretedFunction.run

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch(function)

    def run_afresh(*args, **kwargs):
        patched_modules.clear()  # the end of a launch undoes some of the patches
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, run_afresh


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    round_to_fp8_as_a_gpu_does(interpreter)
    broadcast_conditions_as_booleans(interpreter)
    patch_the_language_once_a_launch(interpreter)
    launched = record_launches(interpreter)
    # These tests use no shared fixture, and conftest.py would import the whole engine.
    options = ["-q", "-m", "not gpu", "--noconftest", "-p", "no:cacheprovider", *sys.argv[1:]]
    status = pytest.main([*map(str, FILES), *options])
    print(LAUNCHED, *sorted(launched))
    return status


if __name__ == "__main__":
    sys.exit(main())
