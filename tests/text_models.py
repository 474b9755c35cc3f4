"""Two small tokenizers, one of each kind that Llamas come with, and a random model for the first."""

import json
import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support import save_random_llama

BOS, EOS = 1, 2
SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}\n"
    "[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}[{{ speaker | default('assistant') }}]{% endif %}"
)
POSITIONS = 1 << 17  # more than a test could generate, so a request with no limit runs until it is stopped


def save_sentencepiece_style(folder):
    """Like Llama 2's: ▁ for a space, one put before the text, and bytes for all that is not a small letter."""
    merges = [("▁", letter) for letter in string.ascii_lowercase] + [("a", "b"), ("▁a", "b"), ("▁", "▁")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE(_numbered(pieces), merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _save(tokenizer, folder)


def save_byte_level(folder):
    """Like Llama 3's. Some tokens end inside a character: "Ã" is the first byte of "é", and "©" its second."""
    merges = [("a", "Ã"), ("©", "b"), ("a", "b"), ("Ġ", "a"), ("Ġ", "ð")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE(_numbered(pieces), merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _save(tokenizer, folder)


def save_text_model(folder):
    size = save_sentencepiece_style(folder).get_vocab_size()
    return save_random_llama(folder, vocab_size=size, max_position_embeddings=POSITIONS)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(SPECIAL + pieces)}


def _save(tokenizer, folder):
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer
