from hypothesis import given
from hypothesis import strategies as st

from vattn.runtime.engine.routing import BLOCK_BYTES, MAX_PROMPT_BLOCKS, PrefixTable, prefix_hashes
from vattn.runtime.prompts import Chat

words = st.text("abc", max_size=5)  # a letter stands for a block


def blocks(word, salt=None):
    return prefix_hashes("".join(letter * BLOCK_BYTES for letter in word) + "end", salt)


def shared(one, other):
    return max(count for count in range(min(len(one), len(other)) + 1) if one[:count] == other[:count])


@given(st.lists(st.tuples(st.integers(0, 2), words)), words, st.lists(st.integers(0, 30), min_size=3, max_size=3))
def test_the_choice_has_the_longest_match_of_those_not_overloaded(history, word, loads):
    table = PrefixTable()
    for replica, sent in history:
        table.record(replica, blocks(sent))
    match = [max([0, *(shared(word, sent) for to, sent in history if to == replica)]) for replica in range(3)]
    fit = [replica for replica in range(3) if loads[replica] < 1.25 * min(loads) + 8]
    ranked = table.rank(blocks(word), dict(enumerate(loads)))
    assert sorted(ranked) == [0, 1, 2]
    assert sorted(ranked[: len(fit)]) == fit
    assert (match[ranked[0]], -loads[ranked[0]]) == max((match[replica], -loads[replica]) for replica in fit)


def test_a_full_table_forgets_the_ends_of_the_oldest_prompts():
    table = PrefixTable(capacity=4)
    table.record("full", blocks("abc"))
    table.record("full", blocks("cc"))
    table.record("busy", blocks("ab"))
    assert table.rank(blocks("abc"), {"full": 0, "busy": 1}) == ["full", "busy"]
    assert table.rank(blocks("abc"), {"full": 1, "busy": 0}) == ["busy", "full"]
    table.keep_only(["full"])
    assert table.rank(blocks("abc"), {"full": 1, "busy": 0}) == ["full", "busy"]


def test_a_chats_next_turn_extends_its_prefix():
    turn = [{"role": "user", "content": "word " * 200}]
    later = [*turn, {"role": "assistant", "content": [{"type": "text", "text": "reply " * 100}]}]
    first, second = prefix_hashes(Chat(turn), None), prefix_hashes(Chat(later), None)
    assert 0 < shared(first, second) == len(first) < len(second)


def test_a_salt_shares_nothing_and_a_long_prompt_is_cut():
    assert not set(blocks("abc", "mine")) & set(blocks("abc"))
    assert len(prefix_hashes([1] * 10**6, None)) == len(prefix_hashes("é" * 10**6, None)) == MAX_PROMPT_BLOCKS
