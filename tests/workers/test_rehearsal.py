import torch
from torch.profiler import profile

from vattn.workers.rehearsal import Matmuls


def test_each_kind_of_matmul_is_repeated_once_for_each_number_of_rows():
    weight, other = torch.ones(5, 3), torch.ones(7, 3)
    with torch.inference_mode():
        with Matmuls() as matmuls:
            for rows in (4, 2):
                x = torch.nn.functional.linear(torch.ones(rows, 3), weight, None)
            x.new_zeros(2, 7).addmm_(torch.ones(2, 3), other.T)
        with profile(record_shapes=True) as profiler:
            matmuls.rehearse()
    calls = [(event.name, event.input_shapes[0]) for event in profiler.events()]
    assert [shape for name, shape in calls if name == "aten::linear"] == [[4, 3], [3, 3], [2, 3], [1, 3]]
    assert [shape for name, shape in calls if name == "aten::addmm_"] == [[2, 7], [1, 7]]
