"""Streamed text and stop strings, with both kinds of tokenizer."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.text_models import BOS, EOS, save_byte_level, save_sentencepiece_style
from vattn import CompletionOutput, SamplingParams
from vattn.runtime.text.output_parser import OutputParser
from vattn.runtime.text.tokenizer import Tokenizer

texts = st.text("ab \né語😀", max_size=12)
stops = st.lists(st.text("ab é😀", min_size=1, max_size=3), min_size=1, max_size=3)


@pytest.fixture(scope="module", params=[save_sentencepiece_style, save_byte_level])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param(folder)
    return Tokenizer(folder)


def stream(tokenizer, prompt, output, **params):
    """The pieces, and the stop string if one ended them."""
    parser, pieces = OutputParser(tokenizer, prompt, SamplingParams(**params)), []
    for piece in [
        *(CompletionOutput(0, token_ids=[token]) for token in output),
        CompletionOutput(0, finish_reason="length"),
    ]:
        parser.parse(piece)
        pieces.append(piece.text)
        if piece.finish_reason:
            break
    return pieces, piece.stop_reason


@given(texts, texts, st.integers(0, 8))
@example("a😀😀", " a", 0)
@example("a", " a", 8)
@example("", "a", 0)
def test_pieces_are_whole_characters_and_continue_the_prompt(tokenizer, before, after, specials):
    prompt = tokenizer.encode(before) + [EOS] * specials
    output = tokenizer.encode(after, add_special_tokens=False)
    pieces, _ = stream(tokenizer, prompt, output)
    assert "\ufffd" not in "".join(pieces)
    assert before + "".join(pieces) == tokenizer.decode(prompt + output, skip_special_tokens=True)
    assert not pieces[-1], "text was held back for no reason"


@given(st.lists(st.one_of(st.integers(3, 263), st.just(" a")), max_size=12))
@example([3 + 0xC3, 3 + 0xA9, 3 + 0xFF, " a", " a"])
def test_invalid_bytes_cost_no_word_or_space(tokenizer, items):
    word = tokenizer.encode("b a")[-1]
    pieces, _ = stream(tokenizer, tokenizer.encode("b"), [word if item == " a" else item for item in items])
    assert "".join(pieces).count(" a") >= items.count(" a")


def test_an_output_that_ends_inside_a_character_keeps_the_text_before_it(tokenizer):
    output = tokenizer.encode("b a 😀")[2:-1]
    assert "".join(stream(tokenizer, tokenizer.encode("b"), output)[0]).rstrip("\ufffd") == " a "


def test_special_tokens_are_shown_only_on_request(tokenizer):
    output = [EOS, tokenizer.encode("b a")[-1]]
    assert "".join(stream(tokenizer, [BOS, 200], output)[0]) == " a"
    assert "".join(stream(tokenizer, [BOS, 200], output, skip_special_tokens=False)[0]) == "</s> a"


def test_a_lone_token_keeps_its_leading_space(tokenizer):
    assert [tokenizer.token_text(token) for token in tokenizer.encode("b a")[-1:]] == [" a"]


@settings(max_examples=400)
@given(texts, stops, st.booleans(), st.integers(0, 4))
@example("baé", ["ba"], False, 0)
@example("bb a", ["b", "aaa"], False, 2)
def test_the_text_ends_at_the_first_stop_string_completed_after_min_tokens(tokenizer, text, stops, include, least):
    prompt, output = tokenizer.encode("x"), tokenizer.encode(text, add_special_tokens=False)
    whole = tokenizer.decode(prompt + output, skip_special_tokens=True)[1:]

    def characters(count):
        decoded = (tokenizer.decode(prompt + output[:n], skip_special_tokens=True) for n in range(count + 1))
        return max(len(each.rstrip("\ufffd")) - 1 for each in decoded)

    pieces, stop = stream(tokenizer, prompt, output, stop=stops, include_stop_str_in_output=include, min_tokens=least)
    ends = [end for end in range(characters(least) + 1, len(whole) + 1) if whole[:end].endswith(tuple(stops))]
    if not ends:
        assert ("".join(pieces), stop) == (whole, None)
        return
    kept = whole[: ends[0]]
    assert stop == max((each for each in stops if kept.endswith(each)), key=len)
    assert "".join(pieces) == (kept if include else kept.removesuffix(stop))
    assert characters(len(pieces) - 1) < ends[0] <= characters(len(pieces))


@pytest.mark.parametrize(
    ("params", "text", "stop"),
    [
        ({"stop": "</s>"}, " a", "</s>"),
        ({"stop": "</s>", "include_stop_str_in_output": True}, " a</s>", "</s>"),
        ({"stop": "</s>", "skip_special_tokens": False}, " a", "</s>"),
        ({"stop": "</s>", "min_tokens": 2}, " a a", "</s>"),
        ({"stop": "a</s> "}, " ", "a</s> "),
        ({"stop": "a</s>b"}, " a a", None),
        ({"stop": "a a"}, " ", "a a"),
    ],
)
def test_a_stop_string_may_spell_a_special_token(tokenizer, params, text, stop):
    word = tokenizer.encode("b a")[-1]
    pieces, found = stream(tokenizer, tokenizer.encode("b"), [word, EOS, word, EOS], **params)
    assert ("".join(pieces), found) == (text, stop)
