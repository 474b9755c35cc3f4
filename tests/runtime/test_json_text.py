import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vattn.runtime import json_text

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=8,
)


@given(VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from([0, 2**18]))
def test_a_long_text_reads_like_a_short_one(value, encoding, many):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "LONG_CHARACTERS", 0)
        patch.setattr(json_text, "MANY_LISTS_AND_STRINGS", many)
        assert repr(json_text.read_json_text(json.dumps(value, ensure_ascii=False).encode(encoding))) == repr(value)


@pytest.mark.parametrize("part", [[], {}, 0.5])
def test_a_text_of_very_many_parts_is_refused_and_one_that_only_quotes_them_is_not(part, monkeypatch):
    monkeypatch.setattr(json_text, "MAX_VALUES", 100)
    text = json.dumps([part] * 300_000)
    with pytest.raises(ValueError, match="over 100 lists"):
        json_text.read_json_text(text)
    assert json_text.read_json_text(json.dumps(text)) == text
