"""The bytes of a token, also of one that holds only a part of a character."""

import re

from vattn.runtime.text.tokenizer import Tokenizer

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + nth): byte for nth, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


def token_bytes(tokenizer: Tokenizer, token: int, text: str) -> bytes:
    """`text` is the decoded token. A part of a character decodes as U+FFFD, but the vocabulary spells its bytes."""
    if "\ufffd" in text:
        spelling = tokenizer.backend.id_to_token(token)
        if byte_fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte_fallback[1])
        if all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
    return text.encode()
