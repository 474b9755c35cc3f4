"""Which fields are read, ignored and refused."""

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from vattn import InvalidRequestError
from vattn.runtime.api.calls import validation
from vattn.runtime.api.calls.validation import validate
from vattn.runtime.api.openai.chat import ChatBody
from vattn.runtime.api.openai.completions import CompletionBody
from vattn.runtime.api.openai.fields import SAMPLING_FIELDS, GenerationBody, StreamOptions


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(validation, "_logged_names", set())
    return lambda: [record.getMessage() for record in caplog.records if record.name == validation.__name__]


@pytest.mark.parametrize(
    ("official", "ours"),
    [
        (chat_create_params.CompletionCreateParamsStreaming, ChatBody),
        (completion_create_params.CompletionCreateParamsStreaming, CompletionBody),
        (chat_create_params.ChatCompletionStreamOptionsParam, StreamOptions),
    ],
)
def test_every_field_of_the_openai_package_is_read_ignored_or_refused(official, ours):
    assert official.__annotations__.keys() - {*ours.model_fields, *ours.ignored, *ours.unsupported} == set()


def test_a_body_has_every_sampling_parameter():
    assert SAMPLING_FIELDS - GenerationBody.model_fields.keys() == set()


def test_an_unknown_field_is_logged_once_with_a_hint(warnings):
    for _ in range(2):
        body = {"prompt": "Hi", "temprature": 0, "\ud800\n": 1, "store": True, "stream_options": {"include_usag": True}}
        assert validate(CompletionBody, body).temperature == 1
    assert warnings() == [
        "Ignoring the unknown request field 'temprature'. Did you mean temperature?",
        r"Ignoring the unknown request field '\ud800\n'.",
        "Ignoring the unknown request field 'include_usag'. Did you mean include_usage?",
    ]


def test_clients_cannot_fill_the_log_with_names(warnings):
    body = {"prompt": "Hi"} | {f"{number}{'x' * 1000}": 1 for number in range(1000)}
    validate(CompletionBody, body)
    assert len(warnings()) == validation.MAX_LOGGED_NAMES
    assert max(map(len, warnings())) < 200
    assert "No more" in warnings()[-1]
    with pytest.raises(InvalidRequestError, match="guided_json is not supported"):
        validate(CompletionBody, body | {"guided_json": {}})


def test_token_ids_and_messages_are_passed_on_without_a_copy():
    ids, messages = [1, 2], [{"content": "Hi", "role": "user", "extra": None}]
    assert validate(CompletionBody, {"prompt": ids}).prompt is ids
    assert validate(ChatBody, {"messages": messages}).messages is messages
