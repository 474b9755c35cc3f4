import json

from hypothesis import given
from hypothesis import strategies as st

from vattn.runtime.api.calls.json_parts import PIECE_CHARACTERS, encode_items, join_into_pieces, json_array, json_object

values = st.none() | st.integers() | st.text(max_size=3) | st.lists(st.booleans(), max_size=2)


@given(st.lists(st.lists(values, max_size=5), max_size=3), values, st.integers(1, 3))
def test_parts_add_up_to_the_same_json(runs, other, items_per_part):
    array = json_array(encode_items(run, items_per_part) for run in runs)
    parts = json_object({"inner": json_object({"array": array}), "other": other})
    assert json.loads("".join(parts)) == {"inner": {"array": [item for run in runs for item in run]}, "other": other}


def test_pieces_have_a_bounded_size_and_lose_nothing():
    parts = [str(number % 10) * 1000 for number in range(1000)]
    pieces = list(join_into_pieces(parts))
    assert "".join(pieces) == "".join(parts)
    assert max(map(len, pieces)) < PIECE_CHARACTERS + 1000
