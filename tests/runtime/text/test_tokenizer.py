"""Loading a tokenizer, and applying chat templates."""

import shutil
from pathlib import Path

import pytest

from tests.text_models import TEMPLATE
from vattn import ConfigError, InvalidRequestError
from vattn.runtime.config import EngineConfig
from vattn.runtime.prompts import Chat
from vattn.runtime.text.tokenizer import load_tokenizer

HI = [{"role": "user", "content": "hi"}]
RENDERED = "<s>[user] hi</s>[assistant]"


def load(model, **settings):
    return load_tokenizer(EngineConfig(model, **settings))


@pytest.fixture(scope="module")
def tokenizer(wordy):
    return load(wordy)


@pytest.mark.parametrize(
    ("chat", "text"),
    [
        (Chat(HI), RENDERED),
        (Chat(HI, add_generation_prompt=False), "<s>[user] hi</s>"),
        (Chat([*HI, {"role": "assistant", "content": "ho"}], continue_final_message=True), RENDERED + " ho"),
        (Chat(HI, chat_template_kwargs={"speaker": "bot"}), "<s>[user] hi</s>[bot]"),
        (Chat([{"role": "user", "content": [{"type": "text", "text": "hi"}]}]), RENDERED),
    ],
)
def test_a_conversation_is_rendered_as_asked(tokenizer, chat, text):
    assert tokenizer.render(chat) == text


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (Chat([]), "at least one message"),
        (Chat("hi"), "at least one message"),
        (Chat([{"content": "hi"}]), r"messages\[0\] must be an object with a role"),
        (Chat([*HI, {"role": "user", "content": 5}]), r"messages\[1\].content must be text"),
        (Chat([{"role": "user", "content": [{"type": "image_url"}]}]), "image_url.*only text"),
        (Chat([{"role": "tool", "content": "4"}]), "no tools here"),
        (Chat(HI, chat_template_kwargs={"tokenize": True}), "cannot set tokenize"),
        (Chat(HI, chat_template_kwargs=5), "must be a dict"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(tokenizer, chat, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        tokenizer.render(chat)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_file_that_windows_saved_reads_the_same(wordy, tokenizer, tmp_path, name, encoding):
    path = shutil.copytree(wordy, tmp_path / "model") / name
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    loaded = load(path.parent)
    assert loaded.render(Chat(HI)) == RENDERED
    assert loaded.encode("a é") == tokenizer.encode("a é")


def test_a_chat_template_is_given_as_text_or_as_a_file(wordy, tmp_path):
    template = "say " + TEMPLATE
    (tmp_path / "mine.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    for given in (template, tmp_path / "mine.jinja"):
        assert load(wordy, chat_template=given).render(Chat(HI)) == "say " + RENDERED


def test_a_chat_template_that_cannot_work_is_refused_at_the_start(wordy, tiny):
    for model, template, cause in [
        (wordy, "\n{% for m in messages %}", "not valid Jinja at line 2"),
        (wordy, "missing.jinja", "Cannot read missing.jinja"),
        (wordy, Path(wordy, "generation_config.json"), "holds no Jinja template"),
        (tiny, TEMPLATE, "needs a tokenizer"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            load(model, chat_template=template)


def test_a_tokenizer_may_come_from_another_folder(wordy, tiny, tokenizer):
    assert load(tiny) is None
    assert load(tiny, tokenizer=wordy).encode("ab") == tokenizer.encode("ab")
    with pytest.raises(ConfigError, match=r"has none of tokenizer\.json"):
        load(wordy, tokenizer=tiny)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tokenizer.json", "{", "tokenizer.json is not valid JSON"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not valid JSON"),
        ("tokenizer.json", "{}", "The tokenizer in .* did not load"),
    ],
)
def test_a_broken_tokenizer_is_refused(wordy, tmp_path, name, text, cause):
    path = shutil.copytree(wordy, tmp_path / "model") / name
    path.write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load(path.parent)
