"""Text from a file in one pass and bounded memory, whatever its encoding and line ends."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from recipes.common.mistakes import Mistake

MAX_ROW_CHARACTERS = 10_000_000

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an old Office file",
    b"\x1f\x8b": "compressed with gzip",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"PAR1\x15": "Parquet under another name",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# What other code pages look like as Windows-1252: runs of accented letters, or a symbol inside a word.
_NOT_WESTERN = re.compile(r"[\xc0-\xff\xa1-\xaa\xac-\xba\xbc-\xbfƒ]{4}|[a-z][¹³¿¥£¼¾±¶][a-z]|\ufffd")


def too_long(place: str) -> Mistake:
    return Mistake(
        f"{place}: this row is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Split it, or look for a quote that is never closed."
    )


class TextFile:
    """Without a byte-order mark, the first line beyond ASCII decides between UTF-8 and Windows-1252."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self._encoding = _stated_encoding(path, encoding)
        self._first_utf8_line: int | None = None
        self.first_windows_line: int | None = None

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def pieces(self) -> Iterator[str]:
        """The lines, ending in \\n. One over the limit comes in parts, as a JSON array may be one line."""
        line = 1
        with self.path.open(encoding=self._encoding or "utf-8", errors="surrogateescape") as file:
            try:
                while piece := file.readline(MAX_ROW_CHARACTERS + 1):
                    # Files that were joined keep their marks at the start of a line.
                    yield piece if piece.isascii() else self._decoded(piece, line).removeprefix("\ufeff")
                    line += piece.endswith("\n")
            except UnicodeError as error:
                raise Mistake(
                    f"{self.place(line)} or soon after: not valid {self._encoding} ({error}). "
                    "Save the file again as UTF-8."
                ) from None

    def lines(self) -> Iterator[tuple[int, str]]:
        for line, piece in enumerate(self.pieces(), start=1):
            if len(piece.removesuffix("\n")) > MAX_ROW_CHARACTERS:
                raise too_long(self.place(line))
            yield line, piece

    def _decoded(self, piece: str, line: int) -> str:
        undecoded = _UNDECODED.search(piece)
        if not undecoded:
            self._first_utf8_line = self._first_utf8_line or line
        elif self._encoding or self._is_mostly_utf8(piece):
            raise Mistake(
                f"{self.place(line)}: the byte {ord(undecoded[0]) & 0xFF:#x} is not valid "
                f"{self._encoding or 'utf-8'}. Save the file again as UTF-8, or name its encoding with "
                "--encoding."
            )
        else:
            self.first_windows_line = self.first_windows_line or line
            piece = piece.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
            if _NOT_WESTERN.search(piece):
                raise Mistake(
                    f"{self.place(line)}: the text is neither UTF-8 nor Windows-1252. Save the file as "
                    "UTF-8, or name its encoding, as in --encoding cp1251 or --encoding shift_jis."
                )
        if self._first_utf8_line and self.first_windows_line:
            raise Mistake(
                f"{self.place(line)}: the file mixes encodings. Line {self._first_utf8_line} is UTF-8 and "
                f"line {self.first_windows_line} is not. Save all of it as UTF-8."
            )
        return piece

    @staticmethod
    def _is_mostly_utf8(piece: str) -> bool:
        """Windows-1252 forms a valid UTF-8 sequence now and then, as with an É before a closing quote."""
        num_undecoded = len(_UNDECODED.findall(piece))
        return len(piece) - len(piece.encode("ascii", "ignore")) - num_undecoded >= num_undecoded


def _stated_encoding(path: Path, encoding: str | None) -> str | None:
    with path.open("rb") as file:
        start = file.read(4096)
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise Mistake(f"{path}: this file is {kind}, not plain text. Unpack it, or export it as text.")
    if encoding:
        try:
            "".encode(encoding)
        except LookupError:
            raise Mistake(f"There is no encoding named {encoding!r}. Try utf-8, cp1252 or gbk.") from None
    for mark, marked in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return marked
    # In UTF-16 without a mark, spaces, digits and line ends put zeros in every other byte alone.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if not encoding and max(even, odd) > max(len(start) // 20, 4 * min(even, odd), 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return encoding
