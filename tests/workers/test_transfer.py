import numpy as np
import torch

from vattn.workers.attention.inputs import DecodeInputs, GroupInputs, SharedPrefixInputs
from vattn.workers.transfer import Packer, structure_of, unpack, upload, upload_nested

CPU = torch.device("cpu")


def test_arrays_arrive_as_int32_or_float32_and_aligned_to_16_bytes():
    ints, floats, table = upload(CPU, np.arange(3), np.array([0.5]), np.arange(6).reshape(2, 3))
    assert (ints.tolist(), floats.tolist(), table.tolist()) == ([0, 1, 2], [0.5], [[0, 1, 2], [3, 4, 5]])
    assert (ints.dtype, floats.dtype) == (torch.int32, torch.float32)
    assert [each.data_ptr() % 16 for each in (ints, floats, table)] == [0, 0, 0]


def test_a_packer_leaves_what_it_has_packed_before_as_it_was():
    first = np.arange(3), np.array([0.5]), np.zeros((0, 3), int), np.arange(6).reshape(3, 2).T
    second, pack = [each + 1 for each in first], Packer(first, CPU)
    for arrays, packed in [(first, pack(first)), (second, pack(second))]:
        assert [each.tolist() for each in unpack(packed, arrays)] == [each.tolist() for each in arrays]


def test_nested_inputs_keep_their_types_and_their_gaps():
    shared = SharedPrefixInputs(np.array([4]), np.array([5]))
    got = upload_nested(CPU, GroupInputs(None, DecodeInputs(np.array([1]), np.array([2]), np.array([3]), shared)))
    assert (got.prefill, got.decode.reserve_sms) == (None, None)
    assert [got.decode.segments.item(), got.decode.shared_prefixes.members.item()] == [2, 5]


def test_the_structure_tells_inputs_apart_by_what_they_have_and_not_by_their_values():
    one, two = (DecodeInputs(*[np.full(3, value)] * 3) for value in (1, 2))
    assert structure_of(one) == structure_of(two)
    assert structure_of(one) != structure_of(one._replace(reserve_sms=np.zeros(1)))
    assert structure_of(one) != structure_of(one._replace(merges=np.zeros(4)))
