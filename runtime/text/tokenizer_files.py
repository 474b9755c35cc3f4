"""Loads a tokenizer and its chat template from the files that checkpoints come with."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from vattn.runtime.errors import ConfigError
from vattn.workers.spec.files import in_plain_utf8, read_json, read_text

if TYPE_CHECKING:
    from transformers import TokenizersBackend

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt")


def read_tokenizer(folder: Path, chat_template: str | None, trust_remote_code: bool) -> "TokenizersBackend":
    """`chat_template` is the value of --chat-template."""
    try:
        with in_plain_utf8(folder) as plain_folder:
            tokenizer = _from_pretrained(plain_folder, trust_remote_code)
    except Exception as error:  # Each tokenizer format fails in its own way.
        for path in folder.glob("*.json"):
            read_json(path)  # Unlike transformers, this names a file that is broken.
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause and not trust_remote_code:
            cause = "it needs its own Python code. If you trust that, pass --trust-remote-code."
        raise ConfigError(f"The tokenizer in {folder} did not load: {cause}") from error
    if chat_template is not None:
        _set_chat_template(tokenizer, chat_template)
    elif not tokenizer.chat_template and (path := folder / "chat_template.json").exists():
        # transformers reads this file only for a multimodal model's processor.
        if not isinstance(template := read_json(path).get("chat_template"), str):
            raise ConfigError(f'{path} must hold {{"chat_template": "a Jinja template"}}.')
        tokenizer.chat_template = template
    return tokenizer


def _from_pretrained(folder: Path, trust_remote_code: bool) -> "TokenizersBackend":
    from transformers import AutoTokenizer, TokenizersBackend

    # Where mistral-common is installed, transformers would prefer its tokenizer, which has no Jinja template.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, mistral_format=False)
    if not isinstance(tokenizer, TokenizersBackend):
        raise TypeError(f"{type(tokenizer).__name__} is not built on the tokenizers library.")
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "vocab.txt")):
        _complete_bare_vocabulary(tokenizer)
    return tokenizer


def _complete_bare_vocabulary(tokenizer: "TokenizersBackend") -> None:
    """A tokenizer.model or tekken.json does not say that a prompt begins with BOS, though its own library adds one."""
    for role, usual in (("bos_token", "<s>"), ("eos_token", "</s>")):
        if getattr(tokenizer, role) is None and tokenizer.backend_tokenizer.token_to_id(usual) is not None:
            setattr(tokenizer, role, usual)
    if "add_bos_token" not in tokenizer.init_kwargs:
        tokenizer.add_bos_token = True


def _set_chat_template(tokenizer: "TokenizersBackend", given: str) -> None:
    template = given if _is_jinja(given) else read_text(Path(os.path.expanduser(given)))
    if not _is_jinja(template):
        raise ConfigError(f"--chat-template {given} holds no Jinja template.")
    tokenizer.chat_template = template
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"--chat-template is not valid Jinja at line {error.lineno}: {error.message}") from error
    except Exception:  # The template may just need other messages than this one.
        pass


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
