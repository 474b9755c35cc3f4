"""Prompts in, text out, and each reason for an output to end."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.support import greedy, token_ids
from tests.text_models import BOS, EOS, change_json
from vattn import LLM, RequestOutput, SamplingParams

LETTERS = dict.fromkeys(range(260, 314), 30.0)  # a logit_bias towards whole characters
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def llm(wordy):
    with LLM(wordy, device="cpu", max_model_len=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(wordy):
    return AutoTokenizer.from_pretrained(wordy)


def answer(llm, max_tokens=16, **params):
    return llm.generate("a b", SamplingParams(temperature=0, max_tokens=max_tokens, **params))[0].outputs[0]


def test_every_form_of_a_prompt_gives_the_same_output(llm, tokenizer):
    ids = tokenizer.encode("a b")
    forms = ["a b", ids, tuple(ids), np.array(ids), torch.tensor(ids), {"prompt": "a b"}, {"prompt_token_ids": ids}]
    results = llm.generate(forms, greedy(4)) + [llm.generate(form, greedy(4))[0] for form in forms]
    assert [result.prompt_token_ids for result in results] == [ids] * 14
    assert token_ids(results) == token_ids(results[:1]) * 14
    assert (results[0].prompt, results[1].prompt, llm.generate([])) == ("a b", None, [])


def test_a_prompt_and_a_chat_each_have_one_bos(llm):
    for result in llm.generate("hi", greedy(1)) + llm.chat([HI, HI * 2], greedy(1)):
        assert (result.prompt_token_ids[0], result.prompt_token_ids.count(BOS)) == (BOS, 1)


def test_the_text_continues_the_prompt_with_its_leading_space(llm, tokenizer):
    output = answer(llm, 2, logit_bias={tokenizer.convert_tokens_to_ids("▁z"): 100}, logprobs=0)
    assert (output.text, output.finish_reason) == (" z z", "length")
    assert [entry.decoded_token for entry in output.logprobs[0].values()] == [" z"]
    assert answer(llm, detokenize=False).text == ""


@pytest.mark.parametrize("more", [{}, {"n": 3, "logprobs": 1, "prompt_logprobs": 1}, {"n": 2, "stop": ["a", "b "]}])
def test_a_streams_pieces_add_up_to_the_result(llm, more):
    def summary(result):
        outputs = [(o.text, o.token_ids, o.finish_reason, o.stop_reason, len(o.logprobs or ())) for o in result.outputs]
        return outputs, len(result.prompt_logprobs or ()), result.finished

    params = greedy(50, temperature=2, seed=3, **more)
    pieces, whole = list(llm.stream("a b", params)), RequestOutput("", None, [])
    for piece in pieces:
        whole.add(piece)
    assert summary(whole) == summary(llm.generate("a b", params)[0])
    assert not any(piece.finished for piece in pieces[:-1])


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_across_tokens_cuts_the_text_and_the_tokens(llm, tokenizer, include):
    whole = answer(llm, 40, logit_bias=LETTERS)
    stop = whole.text[8:13]
    output = answer(llm, 40, logit_bias=LETTERS, stop=["never", stop], include_stop_str_in_output=include, logprobs=0)
    assert output.text == whole.text[: whole.text.index(stop)] + stop * include
    assert (output.finish_reason, output.stop_reason, len(output.logprobs)) == ("stop", stop, len(output.token_ids))
    assert stop in tokenizer.decode(output.token_ids)
    assert stop not in tokenizer.decode(output.token_ids[:-1])


def test_a_stop_token_ends_the_tokens_but_is_not_in_the_text(llm):
    whole = answer(llm, logit_bias=LETTERS).token_ids
    last = next(token for token in whole[3:] if token not in whole[:3])
    output = answer(llm, logit_bias=LETTERS, stop_token_ids=[last], ignore_eos=True)
    assert output.token_ids == whole[: whole.index(last) + 1]
    assert (output.finish_reason, output.stop_reason) == ("stop", last)
    assert output.text == answer(llm, whole.index(last), logit_bias=LETTERS).text


def test_every_eos_id_of_the_generation_config_ends_an_output(wordy, tmp_path):
    folder = shutil.copytree(wordy, tmp_path / "model")
    change_json(folder / "generation_config.json", eos_token_id=[270, 280])
    with LLM(folder, device="cpu", max_model_len=64) as llm:
        for eos in (EOS, 270, 280):
            output = answer(llm, logit_bias={eos: 100})
            assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == (
                [eos],
                "",
                "stop",
                None,
            )
            assert answer(llm, 3, logit_bias={eos: 100}, ignore_eos=True).token_ids == [eos] * 3


@pytest.mark.parametrize(("last", "stop_token_ids"), [(EOS, []), (270, [270])])
def test_min_tokens_bars_the_end_for_exactly_that_long(llm, last, stop_token_ids):
    output = answer(llm, logit_bias={last: 100}, stop_token_ids=stop_token_ids, min_tokens=5)
    assert output.token_ids.index(last) == len(output.token_ids) - 1 == 5


def test_without_max_tokens_the_output_fills_the_context(llm):
    output = llm.generate([[5] * 60], greedy(None))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (4, "length")


def test_the_progress_bar_shows_on_a_terminal_unless_it_is_turned_off(llm, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    llm.generate(["a", "b"], greedy(1), use_tqdm=False)
    assert not capsys.readouterr().err
    llm.generate(["a", "b"], greedy(1))
    assert "2/2" in capsys.readouterr().err
