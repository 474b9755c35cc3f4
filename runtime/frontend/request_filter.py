"""Turns a request's `bad_words` and `allowed_token_ids` into its token filter."""

from collections.abc import Iterator

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend.token_ids import checked_ids
from vattn.runtime.sampling_params import SamplingParams, brief
from vattn.runtime.text.tokenizer import Tokenizer
from vattn.runtime.token_filter import TokenFilter, ban


def build_token_filter(
    params: SamplingParams, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: frozenset[int]
) -> TokenFilter | None:
    """Refuses a request that could not sample even its first token. Bad words need a tokenizer."""
    if not (params.bad_words or params.allowed_token_ids):
        return None
    allowed = params.allowed_token_ids and checked_ids("allowed_token_ids", params.allowed_token_ids, vocab_size)
    spellings = [ids for word in set(params.bad_words or ()) if tokenizer for ids in _spellings(word, tokenizer)]
    # A tokenizer may have more tokens than its model, which can never write a word that needs one of those.
    token_filter = TokenFilter(vocab_size, allowed, [ids for ids in spellings if max(ids) < vocab_size])
    if not (mask := token_filter.base_mask()).any():
        raise InvalidRequestError("No token is left to sample: bad_words bans every token that is allowed.")
    if params.min_tokens:
        ban(mask, params.stop_ids(eos_token_ids))
        if not mask.any():
            raise InvalidRequestError("min_tokens cannot be reached: every token that is allowed is a stop token.")
    return token_filter


def _spellings(word: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """A word's tokens at the start of a text, and after a space."""
    bare = word.lstrip() or word
    if not (token_ids := tokenizer.encode(bare, add_special_tokens=False)):
        raise InvalidRequestError(f"bad_words has {brief(word)}, for which the tokenizer gives no token.")
    yield token_ids
    yield tokenizer.encode(" " + bare, add_special_tokens=False) or token_ids
