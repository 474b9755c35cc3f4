"""Loading a tokenizer, and applying chat templates."""

import base64
import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece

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
    assert tokenizer.chat_template.render(chat) == text


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (Chat([]), "at least one message"),
        (Chat("hi"), "at least one message"),
        (Chat([{"content": "hi"}]), r"messages\[0\] must be an object with a role"),
        (Chat([*HI, {"role": "user", "content": 5}]), r"messages\[1\].content must be text"),
        (Chat([{"role": "user", "content": [{"type": "video_url"}]}]), "video_url.*only text"),
        (Chat([{"role": "tool", "content": "4"}]), "no tools here"),
        (Chat(HI, chat_template_kwargs={"tokenize": True}), "cannot set tokenize"),
        (Chat(HI, chat_template_kwargs=5), "must be a dict"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(tokenizer, chat, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        tokenizer.chat_template.render(chat)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_file_that_windows_saved_reads_the_same(wordy, tokenizer, tmp_path, name, encoding):
    path = shutil.copytree(wordy, tmp_path / "model") / name
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    loaded = load(path.parent)
    assert loaded.chat_template.render(Chat(HI)) == RENDERED
    assert loaded.encode("a é") == tokenizer.encode("a é")


def test_a_chat_template_is_given_as_text_or_as_a_file(wordy, tmp_path):
    template = "say " + TEMPLATE
    (tmp_path / "mine.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    for given in (template, tmp_path / "mine.jinja"):
        assert load(wordy, chat_template=given).chat_template.render(Chat(HI)) == "say " + RENDERED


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


def folder_with_config(tmp_path, wordy, model_type, tokenizer_config):
    config = json.loads(Path(wordy, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    if tokenizer_config:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return tmp_path


LLAMA_2_CONFIG = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
SENTENCES = ["the cat sat on the mat", "then the rat ate the hat, né?", "two  spaces\nand a line"]


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("tokenizer_config", [None, LLAMA_2_CONFIG])
def test_a_tokenizer_model_alone_tokenizes_as_sentencepiece_does(tmp_path, wordy, model_type, tokenizer_config):
    like_llama_2 = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES[:1] * 5),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=280,
        minloglevel=2,
        **like_llama_2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    ours = load(folder_with_config(tmp_path, wordy, model_type, tokenizer_config))
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert ours.eos_token_id == reference.eos_id()
    for text in SENTENCES:
        assert ours.encode(text) == reference.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("tokenizer_config", [None, LLAMA_2_CONFIG])
def test_a_tekken_file_alone_is_a_tokenizer(tmp_path, wordy, model_type, tokenizer_config):
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b" ab"]
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\s+|.", "default_vocab_size": 268, "default_num_special_tokens": 10},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    ours = load(folder_with_config(tmp_path, wordy, model_type, tokenizer_config), chat_template=TEMPLATE)
    assert ours.encode("[INST]ab abé") == [1, 3, 266, 267, 10 + 0xC3, 10 + 0xA9]
    assert (ours.eos_token_id, ours.chat_template.render(Chat(HI))) == (2, RENDERED)
    assert ours.decode([1, 3, 266, 267], skip_special_tokens=True) == "ab ab"


def test_a_template_may_be_only_in_chat_template_json(wordy, tmp_path):
    folder = shutil.copytree(wordy, tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "say " + TEMPLATE}), "utf-8-sig")
    assert load(folder).chat_template.render(Chat(HI)) == RENDERED
    (folder / "chat_template.jinja").unlink()
    assert load(folder).chat_template.render(Chat(HI)) == "say " + RENDERED
    (folder / "chat_template.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"chat_template\.json must hold"):
        load(folder)


def test_template_variables_come_from_the_request_then_its_effort_then_the_defaults(wordy):
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ mood }}" + TEMPLATE
    defaults = {"enable_thinking": False, "mood": "calm"}
    render = load(wordy, chat_template=template, default_chat_template_kwargs=defaults).chat_template.render
    assert render(Chat(HI)) == " False calm" + RENDERED
    assert render(Chat(HI, reasoning_effort="high")) == "high True calm" + RENDERED
    own = {"enable_thinking": 1, "mood": "glad"}
    assert render(Chat(HI, chat_template_kwargs=own, reasoning_effort="none")) == "none 1 glad" + RENDERED


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tool_call_parser": "pythonic"}, "--tool-call-parser pythonic is not supported.*hermes"),
        ({"reasoning_parser": "granite"}, "--reasoning-parser granite is not supported.*qwen3"),
        ({"default_chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
    ],
)
def test_a_chat_setting_that_cannot_work_is_refused_at_the_start(wordy, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        load(wordy, **settings)
