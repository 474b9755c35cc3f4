"""Without a GPU, the Triton kernels' tests run in Triton's interpreter."""

import subprocess
import sys

import pytest
import torch

from tests.workers.kernels import interpret
from tests.workers.kernels.triton_kernels import triton_kernel_names


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the same tests run on it")
def test_every_triton_kernel_agrees_with_plain_torch_in_the_interpreter(request):
    command = [sys.executable, "-m", interpret.__name__]
    result = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " skipped" not in result.stdout
    assert set(result.stdout.partition(interpret.LAUNCHED)[2].split()) == triton_kernel_names()
