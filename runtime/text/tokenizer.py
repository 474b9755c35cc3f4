"""Turns text into token ids and back, through transformers."""

import copy
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError
from vattn.runtime.sampling_params import checked_text
from vattn.runtime.text.chat.template import ChatSettings, ChatTemplate
from vattn.runtime.text.special_tokens import SpecialTokenEscaper
from vattn.runtime.text.tokenizer_files import TOKENIZER_FILES, read_tokenizer
from vattn.workers.spec.remote_code import locate_code

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHUNK_CHARACTERS = 2**16
LONG_TOKEN_CHARACTERS = 8  # about twice the length of an average token


class Tokenizer:
    """Any thread may use it."""

    def __init__(
        self,
        folder: Path,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
        chat_settings: ChatSettings | None = None,
    ) -> None:
        self._tokenizer = read_tokenizer(folder, chat_template, trust_remote_code)
        self.backend = self._tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self.eos_token_id: int | None = self._tokenizer.eos_token_id
        self.truncation_side: str = self._tokenizer.truncation_side
        self.gives_token_types = "token_type_ids" in self._tokenizer.model_input_names
        added = self.backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_tokens: dict[int, str] = {i: token.content for i, token in added.items() if token.special}
        self.special_ids = frozenset(self.special_tokens)
        self._escaper = SpecialTokenEscaper(self.backend, self._tokenizer.unk_token_id)
        settings = chat_settings or ChatSettings()
        self.chat_template = ChatTemplate(self._tokenizer, self._escaper, self.added_tokens, settings)
        # Some decoders drop the leading space of a text. Decoding after this one-word context keeps the space.
        self.context_ids = next(([i] for i in range(self.backend.get_vocab_size()) if self._is_word(i)), [])
        self._context_length = len(self.decode(self.context_ids))
        self._token_texts: dict[int, str] = {}

    @functools.cached_property
    def transformers_copy(self) -> "PreTrainedTokenizerBase":
        """A copy for callers. Ours is not shared, because a call with padding or truncation changes its state."""
        return copy.deepcopy(self._tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._escaper.is_escaped(checked_text("The prompt", text)):
            return self._escaper.encode(text)
        # Unlike encode(), the batch form releases the GIL.
        batch = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = batch[0].ids
        return ids

    def unescape(self, rendered: str) -> str:
        """Return a rendered chat as people should see it. `encode` needs the escaped form."""
        return self._escaper.unescape(rendered)

    def overlong_suffix(self, text: str, count: int) -> str | None:
        """Return a suffix of the text that has far more than `count` tokens, without tokenizing the rest.

        Return None if there is none, or if the text is so short that tokenizing all of it is as fast.
        """
        if len(text) <= count * LONG_TOKEN_CHARACTERS + CHUNK_CHARACTERS:
            return None
        checked_text("The prompt", text)
        found = 0
        for start in range(len(text) - CHUNK_CHARACTERS, 0, -CHUNK_CHARACTERS):
            found += len(self.encode(text[start : start + CHUNK_CHARACTERS], add_special_tokens=False))
            if found > 2 * count + 64:  # Each cut between chunks may add a few tokens.
                return text[start:]
        return None

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def decode_continuation(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        """Return the tokens' text as it reads after other text, with any leading space."""
        return self.decode(self.context_ids + token_ids, skip_special_tokens)[self._context_length :]

    def token_text(self, token_id: int) -> str:
        """Return one token's text. It is cached, because a response may have millions of log-probabilities."""
        if (text := self._token_texts.get(token_id)) is None:
            text = self._token_texts[token_id] = self.decode_continuation([token_id])
        return text

    def _is_word(self, token_id: int) -> bool:
        """A byte token such as <0x41> does not count, because it would be decoded together with the bytes after it."""
        text = self.decode([token_id], skip_special_tokens=True)
        return text.isalnum() and not self.backend.id_to_token(token_id).startswith("<")


def load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    """Return None if the settings skip the tokenizer, or if the model comes without one."""
    settings = ChatSettings(config.tool_call_parser, config.reasoning_parser, config.default_chat_template_kwargs or {})
    if config.skip_tokenizer_init:
        return None
    revision = None if config.tokenizer else config.revision
    folder = locate_code(config.tokenizer or config.model, revision, config.trust_remote_code)
    if any((folder / name).exists() for name in TOKENIZER_FILES):
        return Tokenizer(folder, config.chat_template, config.trust_remote_code, settings)
    if config.tokenizer:
        raise ConfigError(f"--tokenizer {config.tokenizer} has none of {', '.join(TOKENIZER_FILES)}.")
    if config.chat_template:
        raise ConfigError(f"--chat-template needs a tokenizer, and {config.model} has none. See --tokenizer.")
    return None
