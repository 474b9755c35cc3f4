"""Triton's interpreter cannot run the PTX that widens 4-bit codes, so this follows it instruction by instruction."""

import operator

import pytest
import torch

from vattn.workers.kernels.packed.layout import E2M1
from vattn.workers.kernels.packed.widen import code_bits_ptx


def lop3(a, b, c, table):
    """Bit 4a + 2b + c of the table is the result for those three bits."""
    return sum((table >> (a >> n & 1) * 4 + (b >> n & 1) * 2 + (c >> n & 1) & 1) << n for n in range(32))


INSTRUCTIONS = {"shl.b32": operator.lshift, "shr.b32": operator.rshift, "and.b32": operator.and_, "lop3.b32": lop3}
INSTRUCTIONS["mul.lo.u32"] = operator.mul


def run_ptx(ptx, argument):
    registers = {"$1": argument}
    for line in ptx.strip("{ ;}").split(";")[1:]:  # the first declares registers
        name, out, *operands = line.replace(",", " ").split()
        values = [registers[each] if each in registers else int(each, 0) for each in operands]
        registers[out] = INSTRUCTIONS[name](*values) & 0xFFFFFFFF
    return registers["$0"]


@pytest.mark.parametrize(("dtype", "mantissa", "bias"), [(torch.bfloat16, 7, 127), (torch.float16, 10, 15)])
@pytest.mark.parametrize("quarter", range(4))
def test_both_words_of_a_register_become_their_codes_floats(dtype, mantissa, bias, quarter):
    words = torch.randint(-(2**15), 2**15, (1024,), generator=torch.Generator().manual_seed(0)).short()
    codes = (words >> 4 * quarter & 15).long()
    for is_int, want in (True, codes + 2**mantissa), (False, torch.tensor(E2M1).double()[codes] / 2.0 ** (bias - 1)):
        bits = run_ptx(code_bits_ptx(quarter, is_int, mantissa, bias), words.view(torch.int32).long() & 0xFFFFFFFF)
        assert torch.equal(bits.int().view(dtype).double(), want.double())
