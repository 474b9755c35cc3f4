"""Text and conversations to token ids, through transformers."""

import inspect
from pathlib import Path
from typing import Any

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, InvalidRequestError
from vattn.runtime.prompts import Chat
from vattn.runtime.sampling_params import checked_text
from vattn.workers.models.files import SMALL_FILES, locate, read_text

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # each tokenizer format fails in its own way
            raise ConfigError(f"The tokenizer in {folder} did not load: {' '.join(str(error).split())}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        if chat_template is not None:
            is_text = "{{" in chat_template or "{%" in chat_template
            self._tokenizer.chat_template = chat_template if is_text else read_text(Path(chat_template).expanduser())
        self._reserved = {
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
            "messages",
            "conversations",
        }
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self.eos_token_id: int | None = self._tokenizer.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike encode(), the batch form lets other threads run meanwhile.
        batch = self.backend.encode_batch_fast(
            [checked_text("The prompt", text)], add_special_tokens=add_special_tokens
        )
        ids: list[int] = batch[0].ids
        return ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def piece(self, token_id: int) -> str:
        """One token's text as it reads inside a text. Alone, some tokenizers would drop its leading space."""
        alone, twice = self.decode([token_id]), self.decode([token_id, token_id])
        return " " + alone if twice == f"{alone} {alone}" else alone

    def render(self, chat: Chat) -> str:
        """The conversation as text. It has its special tokens, so encode it without adding any."""
        if not self.has_chat_template:
            raise InvalidRequestError("The model has no chat template. Send a prompt, or start with --chat-template.")
        if reserved := sorted(self._reserved.intersection(chat.chat_template_kwargs)):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {', '.join(reserved)}.")
        messages, add_prompt = chat.plain_messages(), chat.add_generation_prompt
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not chat.continue_final_message if add_prompt is None else add_prompt,
                continue_final_message=chat.continue_final_message,
                **chat.chat_template_kwargs,
            )
        except Exception as error:  # a template may raise anything about messages that it dislikes
            raise InvalidRequestError(f"The chat template refused the messages: {error}") from error
        return str(text)


def load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    """None if it is to be skipped, or the model comes without one."""
    if config.skip_tokenizer_init:
        return None
    folder = locate(config.tokenizer or config.model, None if config.tokenizer else config.revision, SMALL_FILES)
    if any((folder / name).exists() for name in TOKENIZER_FILES):
        return Tokenizer(folder, config.chat_template)
    if config.tokenizer:
        raise ConfigError(f"--tokenizer {config.tokenizer} has none of {', '.join(TOKENIZER_FILES)}.")
    return None
