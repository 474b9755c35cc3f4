import json
from array import array

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import greedy
from vattn import LLM, InvalidRequestError
from vattn.runtime.frontend.token_ids import checked_ids, plain_copy

SIZE = 200


class Index:
    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


IDS = st.integers(0, SIZE - 1) | st.integers(0, 1)
KINDS = st.sampled_from([int, int, int, np.uint8, np.int32, np.int64, torch.tensor, Index])
BAD = st.sampled_from([SIZE, -1, 2**31, 2**32, 2**32 + 5, -(2**32) + 5, True, False, 1.0, np.int64(-1), "1", None, [1]])


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::DeprecationWarning")
@given(st.lists(st.tuples(IDS, KINDS), min_size=1, max_size=30), st.sampled_from([list, tuple]))
def test_any_kind_of_whole_number_comes_back_as_an_int(pairs, container):
    values, given_ids = [value for value, _ in pairs], container(kind(value) for value, kind in pairs)
    checked = checked_ids("It", given_ids, SIZE)
    copy = plain_copy(given_ids, checked)
    assert checked.tobytes() == array("i", values).tobytes()
    assert (copy, {*map(type, copy)}) == (values, {int})
    assert copy is not given_ids


@given(st.lists(IDS, max_size=30), BAD, st.lists(IDS, max_size=30))
def test_what_is_no_id_is_refused_by_name_wherever_it_stands(before, bad, after):
    with pytest.raises(InvalidRequestError) as refusal:
        checked_ids("It", [*before, bad, *after], SIZE)
    assert str(refusal.value) == f"It has {bad!r}, which is not a token id; they go from 0 to 199."


def test_a_results_prompt_is_its_own_and_can_be_saved(tiny):
    prompts = [[5, 6, 7], [5, *np.array([6, 7])]]
    with LLM(tiny, device="cpu") as llm:
        results = llm.generate(prompts, greedy(2))
    prompts[0].clear()
    assert json.dumps([result.prompt_token_ids for result in results]) == "[[5, 6, 7], [5, 6, 7]]"
    assert results[0].outputs == results[1].outputs
