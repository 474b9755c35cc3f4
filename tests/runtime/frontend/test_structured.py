"""A random model knows no format, so whatever matches is the masks' doing."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest

from tests.runtime.executors.support import split
from tests.support import greedy, reference_logprobs, save_random_llama, token_ids
from tests.text_models import EOS, save_byte_level
from vattn import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams
from vattn.runtime.executors.local import LocalExecutor

SMALL = {"max_model_len": 256, "max_num_seqs": 16, "kv_cache_memory": "64MiB"}
PATTERN = r"[a-f]{20,40}-\d{3}é"
SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "integer", "minimum": 3, "maximum": 99}, "tags": {"$ref": "#/$defs/tags"}},
    "required": ["id", "tags"],
    "additionalProperties": False,
    "$defs": {"tags": {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2}},
}


def held_to(seed=0, n=1, **constraint):
    return SamplingParams(n=n, seed=seed, max_tokens=120, structured_outputs=StructuredOutputsParams(**constraint))


def mixed(llm):
    """Constrained and free requests in turn, with prompts that end in different steps."""
    prompts = [f"{nth} " + "word " * 2 * nth for nth in range(8)]
    params = [greedy(50) if nth % 2 else held_to(nth, n=2, regex=PATTERN) for nth in range(8)]
    results = llm.generate(prompts, params)
    for output in (output for result in results[::2] for output in result.outputs):
        assert re.fullmatch(PATTERN, output.text, re.ASCII)
        assert (output.finish_reason, output.token_ids[-1]) == ("stop", EOS)
    return results


@pytest.fixture(scope="module")
def llm(wordy):
    with LLM(wordy, device="cpu", **SMALL) as llm:
        yield llm


@pytest.mark.parametrize(
    ("constraint", "matches"),
    [
        ({"json": SCHEMA}, lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))),
        ({"json": '{"enum": [1, null, "é"]}'}, lambda text: json.loads(text) in (1, None, "é")),
        ({"choice": [f"w{n}" for n in range(2000)]}, lambda text: int(text[1:]) < 2000),
        ({"regex": r"a/\w{2}\n"}, lambda text: re.fullmatch(r"a/\w{2}\n", text, re.ASCII)),
        ({"choice": ["yes", "yes!", 'a "b"', "😀"]}, lambda text: text in ("yes", "yes!", 'a "b"', "😀")),
        ({"grammar": 'start: "(" X ")"\nX: /[xy]{2}/'}, lambda text: re.fullmatch(r"\([xy]{2}\)", text)),
        ({"grammar": 'root ::= "n=" [0-9] [0-9]'}, lambda text: re.fullmatch(r"n=[0-9]{2}", text)),
    ],
)
def test_every_choice_matches_its_constraint(llm, constraint, matches):
    params = replace(held_to(n=8, **constraint), temperature=10)
    texts = [output.text for output in llm.generate("go", params)[0].outputs]
    assert all(map(matches, texts)), texts
    assert len(set(texts)) > 1


def test_constrained_and_free_requests_share_steps(wordy, device):
    with LLM(wordy, device=device, dtype="float32" if device == "cpu" else "auto", **SMALL) as llm:
        assert all(len(result.outputs[0].token_ids) == 50 for result in mixed(llm)[1::2])
        assert llm.stats().steps < 60  # none sat a step out


def test_greedy_takes_the_likeliest_allowed_token_and_scores_stay_the_models_own(llm, wordy):
    params = replace(held_to(regex="[0-9]{12}"), temperature=0, logprobs=0)
    result = llm.generate("go", params)[0]
    prompt, output = result.prompt_token_ids, result.outputs[0]
    expected = reference_logprobs(wordy, prompt + output.token_ids)[len(prompt) - 1 : -2]
    zero = 3 + ord("0")  # digits exist only as bytes
    assert output.token_ids == [*(zero + expected[:, zero : zero + 10].argmax(-1)).tolist(), EOS]
    for row, token, scored in zip(expected, output.token_ids, output.logprobs, strict=False):
        assert scored[token].logprob == pytest.approx(row[token].item(), abs=1e-3)


def test_neighbours_chunks_preemption_and_the_prefix_cache_change_no_token(llm, wordy):
    results = mixed(llm)
    alone = llm.generate([result.prompt for result in results[1::2]], greedy(50))
    assert token_ids(alone) == token_ids(results[1::2])
    again = mixed(llm)
    assert all(result.num_cached_tokens for result in again)
    assert token_ids(again) == token_ids(results)
    tight = {"max_model_len": 200, "kv_cache_memory": "104KiB", "page_size": "4KiB", "max_num_batched_tokens": 16}
    with LLM(wordy, device="cpu", **SMALL | tight) as small:
        assert token_ids(mixed(small)) == token_ids(results)
        assert small.stats().preemptions


def test_two_ranks_draw_what_one_does(llm, wordy):
    with split(wordy, backend="mp", **SMALL) as two:
        assert token_ids(mixed(two)) == token_ids(mixed(llm))


@pytest.mark.parametrize("vocab_size", [256, 320])
def test_the_model_may_have_fewer_or_more_tokens_than_its_tokenizer(tmp_path, vocab_size):
    known = save_byte_level(tmp_path).get_vocab_size()
    with LLM(save_random_llama(tmp_path, vocab_size=vocab_size), device="cpu", **SMALL) as llm:
        outputs = llm.generate("go", held_to(n=8, regex="[^a]{9}"))[0].outputs
    assert all(len(output.text) == 9 and max(output.token_ids) < known for output in outputs)


def test_only_a_step_with_a_constrained_request_gets_a_second_message(llm, monkeypatch):
    sent, send = [], LocalExecutor.send
    monkeypatch.setattr(LocalExecutor, "send", lambda self, command: (sent.append(command), send(self, command)))
    llm.generate("go", greedy(5))
    assert not any(each.step.masked or each.masks.bits for each in sent)
    llm.generate("go", replace(held_to(regex="[0-9]+x{9}"), max_tokens=5))
    assert [each.WhichOneof("kind") for each in sent if each.step.masked or each.masks.bits] == ["step", "masks"] * 5


def test_a_dead_end_fails_its_own_request_alone(llm):
    stuck = held_to(grammar='start: "1" "2" endless\nendless: endless "x"')
    failed, other = (result.outputs[0] for result in llm.generate(["a", "b"], [stuck, greedy(20)]))
    assert (failed.text, failed.finish_reason) == ("12", "error")
    assert "No token can continue" in failed.stop_reason
    assert len(other.token_ids) == 20


def test_a_dropped_stream_leaves_the_engine_working(llm):
    stream = llm.stream("go", held_to(regex="[0-9]{100}"))
    assert next(stream).outputs[0].text.isdigit()
    stream.close()
    assert llm.generate("go", held_to(choice=["ok"]))[0].outputs[0].text == "ok"


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"regexp": "a"}, "not 'regexp'"),
        ("a+", "must be an object"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[" * 100_000}, "not valid JSON"),
        ({"json": {"const": "\ud800"}}, "not valid JSON"),
        ({"json": [1]}, "must be a JSON object"),
        ({"json": {"type": "text"}}, "cannot be enforced.*text"),
        ({"json": {"type": "array", "contains": {"const": 1}}}, "contains"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"json": {"description": "x" * 2**20}}, "the most is 1048576"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": 5}, "must be text"),
        ({"choice": []}, "at least one"),
        ({"choice": "yes"}, "must be a list"),
        ({"grammar": "what"}, "not valid GBNF"),
        ({"grammar": "start: missing"}, "missing"),
        (
            {"grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(20_000)) + 'r20000: "a"'},
            "too deeply",
        ),
    ],
)
def test_a_bad_constraint_is_refused(llm, constraint, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate("go", SamplingParams(structured_outputs=constraint))


@pytest.mark.parametrize("setting", [{"ignore_eos": True}, {"min_tokens": 3}])
def test_a_constraint_cannot_be_made_to_run_on(llm, setting):
    with pytest.raises(InvalidRequestError, match="decides where the output ends"):
        llm.generate("go", replace(held_to(regex="a"), **setting))


def test_a_constraint_needs_a_tokenizer(tiny):
    with LLM(tiny, device="cpu") as llm, pytest.raises(InvalidRequestError, match="needs a tokenizer"):
        llm.generate([1], held_to(regex="a"))
