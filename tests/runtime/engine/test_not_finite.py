"""A request whose logits are NaN or infinite fails alone, and says so by every way in."""

import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import greedy, random_prompts, token_ids
from vattn import LLM, EngineError, SamplingParams, StructuredOutputsParams
from vattn.runtime.sampling_params import BIAS, GREEDY_BELOW, NUMBERS
from vattn.workers.layers.vocabulary import Vocabulary

BAD = 257  # its embedding is NaN; random prompts do not have it
CAUSE = "logits for this request are not finite"


@pytest.fixture(scope="module")
def spoilt(wordy, tmp_path_factory):
    folder = shutil.copytree(wordy, tmp_path_factory.mktemp("spoilt") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][BAD] = torch.nan
    weights["lm_head.weight"][BAD] = 0  # so it is drawn only under a bias
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def open_llm(model, device):
    return LLM(model, device=device, dtype="float32", max_model_len=512, max_num_seqs=16, max_num_batched_tokens=64)


@pytest.fixture(scope="module")
def llm(spoilt):
    with open_llm(spoilt, "cpu") as llm:
        yield llm


def test_it_fails_alone_though_others_branched_from_it(spoilt, device):
    prefix, tail = random_prompts([40, 100])
    failing = [
        ([*prefix, BAD], greedy(8, logprobs=1), []),
        ([BAD, 5], SamplingParams(top_p=0.5, top_k=9, min_p=0.1, seed=1, repetition_penalty=1.2), []),
        ([7, 8], greedy(8, logit_bias={BAD: 100}, logprobs=1), [BAD]),
        ([BAD, *tail], greedy(8, prompt_logprobs=1), []),
    ]
    sound, params = [[*prefix, 3], [*prefix, 4, 5], tail], greedy(8, min_tokens=8, logit_bias={9: -100})
    with open_llm(spoilt, device) as llm:
        expected = token_ids(llm.generate(sound, params))
        llm.reset_prefix_cache()
        results = llm.generate([each[0] for each in failing] + sound, [each[1] for each in failing] + [params] * 3)
        assert token_ids(results[4:]) == expected
        for result, (_, _, tokens) in zip(results, failing, strict=False):
            (output,) = result.outputs
            assert (output.finish_reason, output.token_ids) == ("error", tokens)
            assert CAUSE in output.stop_reason
        assert (len(results[2].outputs[0].logprobs), results[3].prompt_logprobs) == (1, [None])
        assert llm.stats().finished == {"length": 6, "error": 4}


def test_its_cache_is_not_kept(llm):
    (prefix,) = random_prompts([40], seed=1)
    llm.generate([*prefix, BAD], greedy(2))
    (later,) = llm.generate([*prefix, 3], greedy(2))
    assert (later.num_cached_tokens, later.outputs[0].finish_reason) == (0, "length")


def test_no_sampling_setting_can_make_a_sound_model_lose_the_cache(llm):
    kept, prompt = random_prompts([40, 8], seed=2)
    llm.generate(kept, greedy(1))
    extremes = {
        name: [NUMBERS[name].low if NUMBERS[name].low_allowed else 5e-324, NUMBERS[name].high]
        for name in ("temperature", "top_p", "min_p", "repetition_penalty")
    }
    extremes["temperature"].append(GREEDY_BELOW)
    extremes["logit_bias"] = [dict.fromkeys(prompt, bias) for bias in (BIAS.low, BIAS.high)]
    rest = {"presence_penalty": -2, "frequency_penalty": -2, "logprobs": 1, "min_tokens": 3, "max_tokens": 3, "seed": 0}
    params = [SamplingParams(**dict(zip(extremes, each, strict=True)), **rest) for each in product(*extremes.values())]
    for each in params:
        each.stop_token_ids = [BAD]  # so min_tokens bars it
    results = llm.generate([prompt] * len(params), params)
    assert {result.outputs[0].finish_reason for result in results} == {"length"}
    assert llm.generate(kept, greedy(1))[0].num_cached_tokens == 39


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("lasting", [False, True])
def test_one_bad_logit_counts_even_under_a_mask_and_one_that_passes_changes_nothing(llm, monkeypatch, value, lasting):
    params = SamplingParams(
        seed=3, max_tokens=12, logprobs=0, structured_outputs=StructuredOutputsParams(regex=r"(a\db)+")
    )
    (expected,) = llm.generate([1, 2, 3], params)[0].outputs
    llm.reset_prefix_cache()  # which waits for the step that was still in flight
    real, calls = Vocabulary.logits, []

    def logits(*arguments):
        calls.append(result := real(*arguments))
        if len(calls) == 3 or (lasting and len(calls) > 3):
            result[:, 0] = value
        return result

    monkeypatch.setattr(Vocabulary, "logits", logits)
    (output,) = llm.generate([1, 2, 3], params)[0].outputs
    assert output.token_ids == expected.token_ids[: 2 if lasting else None]
    assert output.finish_reason == ("error" if lasting else expected.finish_reason)
    assert len(output.logprobs) == len(output.token_ids)


@pytest.mark.filterwarnings("ignore:deprecated")  # all that the openai client says of /v1/completions
def test_http_and_grpc_give_the_cause(llm):
    pytest.importorskip("fastapi")
    import openai

    from tests.runtime.api.grpc.serving import serve
    from tests.runtime.api.http.serving import in_thread
    from vattn import Client

    with in_thread(llm) as site:
        for more in ({}, {"n": 2}, {"echo": True, "logprobs": 1}, {"echo": True, "max_tokens": 0}):
            assert CAUSE in site.refusal("/v1/completions", {"prompt": [5, BAD, 6]} | more, status=500)
        mixed = {"prompt": [[5, BAD], [5]], "max_tokens": 1, "ignore_eos": True}
        failed, answered = site.ok("/v1/completions", mixed)["choices"]
        assert (failed["finish_reason"], answered["finish_reason"]) == ("error", "length")
        assert CAUSE in failed["stop_reason"]
        stuck = {"grammar": 'start: "1" "2" endless\nendless: endless "x"'}
        assert "No token can continue" in site.refusal("/v1/completions", {"prompt": [5], "structured_outputs": stuck})

        before = llm.stats().finished["error"]
        with openai.OpenAI(base_url=f"{site.url}/v1", api_key=site.key or "none") as client:
            call = {"model": client.models.list().data[0].id, "prompt": [5, BAD]}
            with pytest.raises(openai.InternalServerError, match=CAUSE):
                client.completions.create(**call)
            assert llm.stats().finished["error"] == before + 1  # it was not sent again
            with pytest.raises(openai.APIError, match=CAUSE):
                list(client.completions.create(**call, stream=True))
    with serve(llm) as served, Client(served.address) as client:
        assert CAUSE in client.generate([5, BAD], greedy(2, prompt_logprobs=1))[0].outputs[0].stop_reason


def test_a_batch_job_gives_it_an_error_row(spoilt, tmp_path):
    from tests.deploy.batch.support import read_rows, run, write_lines

    source = write_lines(tmp_path / "in", [{"prompt": [token], "max_tokens": 1} for token in (BAD, 5)])
    run(spoilt, source, tmp_path / "out")
    failed, answered = read_rows(tmp_path / "out")
    assert CAUSE in failed["error"]["message"]
    assert (failed["response"]["status_code"], answered["response"]["status_code"]) == (500, 200)


def test_the_command_line_raises_the_cause(llm):
    from vattn.cli.text import _answer

    with pytest.raises(EngineError, match=CAUSE):
        _answer(llm, [BAD], greedy(2))
