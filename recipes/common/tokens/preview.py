"""A sequence as text for a person to read, with the learned parts marked."""

import itertools
import os
from typing import TextIO

from transformers import PreTrainedTokenizerBase

from recipes.common.printing import printable
from recipes.common.rows.formats import IGNORED
from recipes.common.tokens import TokenSequence

_GREEN = ("\x1b[4;32m", "\x1b[0m")  # and underlined, so that spaces show
_BRACKETS = ("⟦", "⟧")
_ASCII_BRACKETS = ("[[", "]]")


class Preview:
    """Marks in colour for a terminal, and with brackets for a file or a pipe."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stream: TextIO) -> None:
        self._tokenizer = tokenizer
        self._encoding = stream.encoding or "utf-8"
        if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            self._marks = _GREEN
        else:
            self._marks = _BRACKETS if self._encoding.lower().startswith("utf") else _ASCII_BRACKETS

    def legend(self) -> str:
        return f"the model learns the text marked {'like this'.join(self._marks)}"

    def text(self, sequence: TokenSequence, max_run_characters: int | None = None) -> str:
        """A run of learned or unlearned text loses its middle if it is over `max_run_characters`."""
        ids = sequence["input_ids"]
        whole = self._decode(ids)
        shown = []
        num_tokens = 0
        start = 0
        for is_learned, labels in itertools.groupby(sequence["labels"], lambda label: label != IGNORED):
            num_tokens += len(list(labels))
            # Decoded by itself, a run might lose its leading space, or begin inside a character.
            stop = len(os.path.commonprefix([whole, self._decode(ids[:num_tokens])]))  # noqa: RUF071 (not paths)
            run = self._escaped(_shortened(whole[start:stop], max_run_characters))
            shown.append(run.join(self._marks) if is_learned else run)
            start = stop
        return "".join(shown)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _escaped(self, text: str) -> str:
        for bracket in _BRACKETS:  # a row's own must not pass for ours
            text = text.replace(bracket, ascii(bracket)[1:-1])
        return printable(text).encode(self._encoding, "backslashreplace").decode(self._encoding)


def _shortened(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    kept = limit // 2
    return f"{text[:kept]} [... {len(text) - 2 * kept:,} characters ...] {text[-kept:]}"
