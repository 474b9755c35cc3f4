import pytest
import torch
from torch.profiler import profile

from vattn.workers.execution.cublas_warmup import MatmulRecorder


def test_each_kind_of_matmul_is_repeated_once_for_each_number_of_rows():
    weight, other = torch.ones(5, 3), torch.ones(7, 3)
    with torch.inference_mode():
        with MatmulRecorder() as matmuls:
            for rows in (4, 2):
                x = torch.nn.functional.linear(torch.ones(rows, 3), weight, None)
            x.new_zeros(2, 7).addmm_(torch.ones(2, 3), other.T)
        with profile(record_shapes=True) as profiler:
            matmuls.run_at_all_sizes()
    calls = [(event.name, event.input_shapes[0]) for event in profiler.events()]
    assert [shape for name, shape in calls if name == "aten::linear"] == [[4, 3], [3, 3], [2, 3], [1, 3]]
    assert [shape for name, shape in calls if name == "aten::addmm_"] == [[2, 7], [1, 7]]


def test_fp8_matmuls_are_repeated_for_all_but_a_few_rows():
    x, weight = (torch.ones(rows, 32).to(torch.float8_e4m3fn) for rows in (19, 16))
    with MatmulRecorder() as matmuls:
        torch._scaled_mm(x, weight.T, torch.ones(19, 1), torch.ones(1, 16), None, None, torch.bfloat16, True)
    with profile(record_shapes=True) as profiler:
        matmuls.run_at_all_sizes()
    shapes = [event.input_shapes[0] for event in profiler.events() if event.name == "aten::_scaled_mm"]
    assert shapes == [[19, 32], [18, 32], [17, 32]]


def test_the_matmuls_may_run_on_another_thread_whose_error_ends_the_block():
    weight = torch.ones(5, 3)
    with torch.inference_mode(), MatmulRecorder() as matmuls:
        torch.nn.functional.linear(torch.ones(2, 3), weight)
    with matmuls.running_meanwhile(weight.device):
        pass
    weight.resize_(5, 4)
    with pytest.raises(RuntimeError, match="cannot be multiplied"), matmuls.running_meanwhile(weight.device):
        pass
