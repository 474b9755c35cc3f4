from dataclasses import fields, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vattn import CompletionOutput, Logprob, RequestOutput, SamplingParams, ToolCall
from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.common.auth import authorized
from vattn.runtime.api.grpc.requests import read_params, read_prompt, write_prompt
from vattn.runtime.api.grpc.results import read_piece, read_prompt_fields, write_piece, write_prompt_fields
from vattn.runtime.prompts import Chat

counts, texts = st.integers(0, 2**31 - 1), st.text(max_size=5)
ids = st.lists(counts, max_size=4)
sampling = st.fixed_dictionaries(
    {},
    optional={
        "n": st.integers(1, 9),
        "temperature": st.floats(0, 5),
        "top_p": st.floats(0, 1, exclude_min=True),
        "top_k": st.integers(-1, 99),
        "min_p": st.floats(0, 1),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "repetition_penalty": st.floats(0.1, 2),
        "logit_bias": st.dictionaries(counts, st.floats(-100, 100), min_size=1, max_size=3),
        "seed": st.integers(-(2**63), 2**64 - 1),
        "max_tokens": st.none() | st.integers(9, 2**31 - 1),
        "priority": st.integers(-(2**63), 2**63 - 1),
        "min_tokens": st.integers(0, 9),
        "stop": st.lists(st.text(min_size=1, max_size=3), max_size=2),
        "stop_token_ids": ids,
        "bad_words": st.lists(st.text(min_size=1, max_size=3), max_size=2),
        "allowed_token_ids": st.lists(counts, min_size=1, max_size=3),
        "logprobs": st.integers(0, 3),
        "prompt_logprobs": st.integers(0, 3),
        "cache_salt": texts,
        "structured_outputs": st.sampled_from(
            [
                {"json": {"b": 1, "a": 1.0}},
                {"regex": ""},
                {"choice": ["", "é"]},
                {"grammar": "g"},
                {"json_object": True},
            ]
        ),
    }
    | dict.fromkeys(["ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"], st.booleans()),
).filter(lambda values: values.get("detokenize", True) or not values.get("stop"))
keys = st.text("abc", max_size=2)
objects = st.dictionaries(keys, st.none() | st.integers() | texts | st.lists(st.booleans(), max_size=2), max_size=3)
messages = st.builds(lambda role, text, more: {"role": "r" + role, "content": text, **more}, keys, texts, objects)
TOOL = {"type": "function", "function": {"name": "f"}}
options = (st.none() | st.booleans(), st.booleans(), objects)
offers = (st.just([TOOL]), st.sampled_from([None, "none", "required", TOOL]), st.booleans())
chats = st.one_of(st.builds(Chat, st.lists(messages, min_size=1, max_size=3), *options, *more) for more in ((), offers))

logprob = st.builds(Logprob, st.floats(max_value=0), counts, st.none() | texts)
scores = st.lists(st.dictionaries(counts, logprob, min_size=1, max_size=3), max_size=2)
endings = st.just((None, None)) | st.tuples(st.sampled_from(["stop", "length"]), st.none() | texts | st.integers(0, 2))


def sent(message):
    return type(message).FromString(message.SerializeToString())


def test_the_message_has_every_sampling_parameter():
    names = {each.name for each in fields(SamplingParams)} - {"lora_request"} | {"lora_name"}  # A path is never sent.
    assert set(pb.SamplingParams.DESCRIPTOR.fields_by_name) == names


@given(texts | ids | chats, sampling)
def test_a_prompt_arrives_as_it_was_sent(prompt, values):
    params = SamplingParams(**values)
    message = sent(write_prompt(prompt, params))
    assert message.HasField("sampling_params")  # or the call's would hold
    arrived, arrived_params = read_prompt(message), read_params(message.sampling_params, {"temperature": 0.125})
    assert repr(arrived) == repr(prompt)  # a template sees the order of keys, and tells 1 from 1.0
    assert arrived_params == replace(params, seed=params.seed and params.seed % 2**64)


@given(st.data(), st.booleans())
def test_a_result_arrives_as_it_was_sent(data, with_logprobs):
    choice = st.builds(
        lambda *parts, **more: CompletionOutput(*parts[:-1], *parts[-1], **more),
        *(counts, texts, ids, scores if with_logprobs else st.none(), endings),
        reasoning=texts,
        tool_calls=st.lists(st.builds(ToolCall, texts, texts, texts), max_size=2),
    )
    prompt_scores = st.none() | scores.map(lambda rest: [None, *rest])
    parts = (texts, st.none() | texts, ids, st.lists(choice, max_size=2), prompt_scores, counts, st.booleans())
    result, message = data.draw(st.builds(RequestOutput, *parts)), pb.RequestOutput()
    write_prompt_fields(message, 3, result)
    write_piece(message, 3, result)
    message = sent(message)
    assert repr(read_piece(message, read_prompt_fields(message), with_logprobs)) == repr(result)


@pytest.mark.parametrize("header", ["Bearer key", "bearer key", "BEARER  key"])
def test_the_key_is_taken(header):
    assert authorized(header, ("other", "key"))


@pytest.mark.parametrize(
    "header", [None, "", "key", "Bearer", "Bearer ke", "Bearer keys", "Basic key", "Bearer \ud800"]
)
def test_anything_else_is_not(header):
    assert not authorized(header, ("other", "key"))
    assert authorized(header, ())
