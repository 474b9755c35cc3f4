"""The index and the groups, against brute force."""

from array import array
from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from vattn.runtime.cache.keys import NAMESPACE_BYTES
from vattn.runtime.cache.prefix_index import PrefixIndex
from vattn.runtime.cache.shared_prefixes import SharedPrefixes

MIN_LENGTH = 2
# A salt, then tokens. These differ in one byte or another, so the bytes' order is not the tokens'.
SEQUENCES = st.builds(
    lambda salt, tokens: (salt, *tokens),
    st.sampled_from([0, 0, 0, 1]),
    st.lists(st.sampled_from([1, 1, 1, 256, 257]), max_size=7),
)
CHANGES = st.lists(st.tuples(st.integers(0, 7), SEQUENCES | SEQUENCES | st.none()), min_size=4, max_size=30)


def key(sequence):
    return bytes([sequence[0]]) * NAMESPACE_BYTES + array("i", sequence[1:]).tobytes()


def alike(sequences):
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))


def common(*sequences):
    return max(alike(sequences) - 1, 0)


def most_saved(sequences):
    """By one group of all, or by the best grouping of each branch."""
    if len(sequences) < 2:
        return 0
    at, length = alike(sequences), common(*sequences)
    branches = {sequence[at] for sequence in sequences if len(sequence) > at}
    apart = sum(most_saved([each for each in sequences if each[at : at + 1] == (branch,)]) for branch in branches)
    return max(apart, length * (len(sequences) - 1) if length >= MIN_LENGTH else 0)


@given(CHANGES, SEQUENCES.filter(lambda sequence: len(sequence) > 1), st.integers(0, 7))
def test_matches_are_exact_and_include_the_best(changes, wanted, kept):
    index, held = PrefixIndex(), {}
    for req_id, sequence in changes:
        if sequence:
            index.put(req_id, key(sequence))
            held[req_id] = sequence
        else:
            index.truncate(req_id, kept)
            held[req_id] = held.get(req_id, (0,))[: 1 + kept]
        matches, lengths = index.matches(key(wanted)), {each: common(wanted, held[each]) for each in held}
        assert matches.items() <= lengths.items()
        best = max(lengths.values())
        assert max(matches.values(), default=0) == best
        if best and wanted[: 1 + best] in held.values():
            assert wanted[: 1 + best] in [held[each] for each in matches]


@given(CHANGES)
def test_the_last_groups_reported_share_their_prefixes_and_save_the_most(changes):
    index, running, groups = SharedPrefixes(), {}, []
    index.MIN_LENGTH = MIN_LENGTH
    for req_id, sequence in changes:
        index.remove(req_id)
        running.pop(req_id, None)
        if sequence:
            index.put(req_id, key(sequence))
            running[req_id] = sequence
        groups = groups if (changed := index.groups_if_changed()) is None else changed
        members = [member for _, req_ids in groups for member in req_ids]
        assert len(members) == len(set(members))
        assert all(MIN_LENGTH <= length == common(*map(running.get, req_ids)) for length, req_ids in groups)
        assert sum(length * (len(req_ids) - 1) for length, req_ids in groups) == most_saved(list(running.values()))
        assert index.groups_if_changed() is None
