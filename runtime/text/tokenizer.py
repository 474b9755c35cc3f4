"""Text and conversations to token ids, through transformers."""

import functools
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, InvalidRequestError
from vattn.runtime.prompts import Chat
from vattn.runtime.sampling_params import brief, checked_text
from vattn.runtime.text.literals import Literals
from vattn.runtime.text.tools.dialect import Dialect, find_dialect
from vattn.runtime.text.tools.reply import END_THINK, THINK, Reply
from vattn.workers.spec.files import in_plain_utf8, read_json, read_text
from vattn.workers.spec.remote_code import locate_code

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
ERROR_CHARACTERS = 500
PIECE_CHARACTERS = 2**16
LONG_TOKEN_CHARACTERS = 8  # about twice the average


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, folder: Path, chat_template: str | None = None, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        try:
            with in_plain_utf8(folder) as plain:
                self._tokenizer: Any = AutoTokenizer.from_pretrained(plain, trust_remote_code=trust_remote_code)
            self.backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # each tokenizer format fails in its own way
            for path in folder.glob("*.json"):
                read_json(path)  # unlike transformers, it names a file that is broken
            cause = " ".join(str(error).split())
            if "trust_remote_code" in cause and not trust_remote_code:
                cause = "it needs its own Python code. If you trust that, pass --trust-remote-code."
            raise ConfigError(f"The tokenizer in {folder} did not load: {cause}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        if chat_template is not None:
            self._set_chat_template(chat_template)
        self._reserved = {
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
            "messages",
            "conversations",
        }
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self.eos_token_id: int | None = self._tokenizer.eos_token_id
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.added_tokens = {token.content: token_id for token_id, token in added.items()}
        self._literals = Literals(self.backend, self._tokenizer.unk_token_id)
        self._reasons = END_THINK in str(self._tokenizer.chat_template)
        # Some decoders drop a text's leading space. Put before other tokens, this word stands for any earlier text.
        self.anchor = next(([token] for token in range(self.backend.get_vocab_size()) if self._is_word(token)), [])
        self._anchor_length = len(self.decode(self.anchor))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._literals.has_marks(checked_text("The prompt", text)):
            return self._literals.encode(text)
        # Unlike encode(), the batch form lets other threads run meanwhile.
        batch = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = batch[0].ids
        return ids

    def overlong_suffix(self, text: str, count: int) -> str | None:
        """An end of the text that has far more than `count` tokens, found without tokenizing the rest.

        None if there is none, or if the text is so short that it is as quick to tokenize all of it.
        """
        if len(text) <= count * LONG_TOKEN_CHARACTERS + PIECE_CHARACTERS:
            return None
        checked_text("The prompt", text)
        found = 0
        for start in range(len(text) - PIECE_CHARACTERS, 0, -PIECE_CHARACTERS):
            found += len(self.encode(text[start : start + PIECE_CHARACTERS], add_special_tokens=False))
            if found > 2 * count + 64:  # each cut may add a few tokens
                return text[start:]
        return None

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def decode_inside(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        """The tokens' text as it reads after other text."""
        return self.decode(self.anchor + token_ids, skip_special_tokens)[self._anchor_length :]

    def token_text(self, token_id: int) -> str:
        return self.decode_inside([token_id])

    def render(self, chat: Chat) -> str:
        """The conversation as text, for `encode` (without adding special tokens) or for `plain`."""
        if not self.has_chat_template:
            raise InvalidRequestError("The model has no chat template. Send a prompt, or start with --chat-template.")
        if not isinstance(chat.chat_template_kwargs, Mapping):
            raise InvalidRequestError(f"chat_template_kwargs must be a dict, not {brief(chat.chat_template_kwargs)}.")
        if reserved := sorted(self._reserved.intersection(chat.chat_template_kwargs)):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {', '.join(reserved)}.")
        try:
            messages, tools = self._dialect.arrange(
                chat.checked_messages(), chat.tool_config().tools, self._literals.marked
            )
            variables = self._literals.marked(chat.chat_template_kwargs)
        except RecursionError:
            raise InvalidRequestError("The conversation is nested too deeply.") from None
        add_prompt = chat.add_generation_prompt
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=not chat.continue_final_message if add_prompt is None else add_prompt,
                continue_final_message=chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # a template may raise anything about messages that it dislikes
            cause = self.plain(str(error))[:ERROR_CHARACTERS]
            raise InvalidRequestError(f"The chat template refused the messages: {cause}") from None
        return str(text)

    def plain(self, rendered: str) -> str:
        """As people are to see it, without the marks that keep a message's text from becoming special tokens."""
        return self._literals.plain(rendered)

    def reply_to(self, chat: Chat, text: str) -> Reply | None:
        """What may follow the conversation, whose rendering is `text`. None if only plain text can."""
        offer, end = chat.tool_config(), text.rstrip()
        is_thinking = self._reasons and end.endswith(THINK)
        may_think = is_thinking or (self._reasons and not end.endswith(END_THINK) and not chat.continue_final_message)
        format = self._dialect.format if offer.tools else None
        return Reply(offer, format, may_think, is_thinking) if format or may_think else None

    @functools.cached_property
    def _dialect(self) -> Dialect:
        apply = self._tokenizer.apply_chat_template
        return find_dialect(lambda messages, tools: apply(messages, tools=tools, tokenize=False))

    def _is_word(self, token_id: int) -> bool:
        """Not a byte token, such as <0x41>, which would join the bytes after it."""
        text = self.decode([token_id], skip_special_tokens=True)
        return text.isalnum() and not self.backend.id_to_token(token_id).startswith("<")

    def _set_chat_template(self, given: str) -> None:
        template = given if _is_jinja(given) else read_text(Path(os.path.expanduser(given)))
        if not _is_jinja(template):
            raise ConfigError(f"--chat-template {given} holds no Jinja template.")
        self._tokenizer.chat_template = template
        try:
            self._tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except TemplateSyntaxError as error:
            raise ConfigError(f"--chat-template is not valid Jinja at line {error.lineno}: {error.message}") from error
        except Exception:  # it may want other messages than this one
            pass


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    """None if it is to be skipped, or the model comes without one."""
    if config.skip_tokenizer_init:
        return None
    revision = None if config.tokenizer else config.revision
    folder = locate_code(config.tokenizer or config.model, revision, config.trust_remote_code)
    if any((folder / name).exists() for name in TOKENIZER_FILES):
        return Tokenizer(folder, config.chat_template, config.trust_remote_code)
    if config.tokenizer:
        raise ConfigError(f"--tokenizer {config.tokenizer} has none of {', '.join(TOKENIZER_FILES)}.")
    if config.chat_template:
        raise ConfigError(f"--chat-template needs a tokenizer, and {config.model} has none. See --tokenizer.")
    return None
