"""The tokens of a long text, one chunk at a time. One call of a tokenizer takes some 200 bytes for each character."""

import bisect
import itertools
from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

Token = tuple[int, int, int]  # its id, and where it starts and ends in the text

CHUNK_CHARACTERS = 100_000


def tokens_in_chunks(text: str, tokenizer: PreTrainedTokenizerBase, add_special_tokens: bool) -> Iterator[Token]:
    """The tokens of one call on the whole text.

    Near its edges a chunk is tokenised as the whole is not: a word is cut, or a space is put in front. So
    neighbours overlap, and are joined at a token that lies well inside both.
    """
    probe = tokenizer(
        text[:CHUNK_CHARACTERS], add_special_tokens=add_special_tokens, return_special_tokens_mask=True, verbose=False
    )
    specials = [(token, 0, 0) for token in itertools.compress(probe["input_ids"], probe["special_tokens_mask"])]
    num_leading = [*probe["special_tokens_mask"], 0].index(0)
    margin = CHUNK_CHARACTERS // 20

    def encode(start: int) -> list[Token]:
        chunk = text[start : start + CHUNK_CHARACTERS]
        encoded = tokenizer(chunk, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return [(token, start + first, start + last) for token, (first, last) in spans]

    def index_at(tokens: list[Token], position: int) -> int:
        return bisect.bisect_left(tokens, position, key=lambda token: token[1])

    yield from specials[:num_leading]
    start = 0
    tokens = encode(0)
    while (end := start + CHUNK_CHARACTERS) < len(text):
        seam = index_at(tokens, end - margin)
        yield from tokens[:seam]
        start = end - 2 * margin
        following = []
        if seam < len(tokens):
            # Starting at a token keeps the two in step inside a long run of one character.
            start = tokens[index_at(tokens, start)][1]
            following = encode(start)
            following = following[index_at(following, tokens[seam][1]) :]
        if not following or following[0] != tokens[seam]:  # no token is common to both, so go on without context
            start = max(tokens[seam - 1][2] if seam else 0, end - 2 * margin)
            following = encode(start)
        tokens = following
    yield from tokens
    yield from specials[num_leading:]
