"""text_offset is where a token begins in the choice's text, with both kinds of tokenizer."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.text_models import BOS, EOS, save_byte_level, save_sentencepiece_style
from vattn.runtime.api.openai.text_offsets import OutputOffsets, prompt_offsets
from vattn.runtime.text.tokenizer import Tokenizer

texts = st.text("ab \né語😀", max_size=8).map("a".__add__)


@pytest.fixture(scope="module", params=[save_sentencepiece_style, save_byte_level])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param(folder)
    return Tokenizer(folder)


def expected_offsets(tokenizer, ids, skip_special_tokens):
    """The text before a token is the longest run of whole characters that the earlier tokens decode to."""

    def whole_characters(count):
        texts = (tokenizer.decode(ids[:end], skip_special_tokens) for end in range(count + 1))
        return max(len(text.partition("\ufffd")[0]) for text in texts)

    return [whole_characters(count) for count in range(len(ids))]


@given(texts)
@example("a😀 b")
def test_a_prompt_of_text_has_no_bos_and_no_added_space(tokenizer, text):
    ids = tokenizer.encode(text)
    assert prompt_offsets(tokenizer, text, ids, True) == expected_offsets(tokenizer, ids, skip_special_tokens=True)


@given(texts)
def test_a_prompt_of_ids_is_echoed_with_its_special_tokens(tokenizer, text):
    ids = [BOS, *tokenizer.encode(text, add_special_tokens=False)]
    assert prompt_offsets(tokenizer, None, ids, True) == expected_offsets(tokenizer, ids, skip_special_tokens=False)


@given(texts | st.just(""), texts, st.booleans())
def test_an_output_continues_its_prompt_however_it_is_split(tokenizer, before, after, skip):
    prompt = [BOS, *tokenizer.encode(before, add_special_tokens=False)]
    words = tokenizer.encode(after, add_special_tokens=False)
    output = [*words, EOS, *words]
    offsets = OutputOffsets(tokenizer, prompt, skip, start=len(tokenizer.decode(prompt, skip)))
    found = [offset for token in output for offset in offsets.add([token])]
    assert found == expected_offsets(tokenizer, prompt + output, skip)[len(prompt) :]
