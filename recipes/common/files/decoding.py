"""Text from a file in bounded memory, whatever its encoding and line ends."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from recipes.common.mistakes import Mistake
from recipes.common.rows.limits import MAX_ROW_CHARACTERS, least_size, too_long

_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"%PDF-", b"{\\rtf", b"PAR1\x15")
_UNDECODED = re.compile("[\udc80-\udcff]")
# Other code pages as Windows-1252: runs of accented letters, or a symbol inside a word. The library's own rating
# cannot serve, as it marks short French and Spanish down more than Polish or Chinese.
_NOT_WESTERN = re.compile(r"[\xc0-\xff\xa1-\xaa\xac-\xba\xbc-\xbfƒ]{4}|[a-z][¹³¿¥£¼¾±¶][a-z]")
_PIECE_CHARACTERS = 1 << 20
_BLOCK_BYTES = 1 << 14
_BYTES_SEARCHED = 1 << 28
_FIX = "Save the file as UTF-8, or name its encoding, as in --encoding cp1252, cp1251 or shift_jis."


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise Mistake(f"There is no encoding named {encoding!r}. Try utf-8, cp1252 or gbk.") from None
        match = _detect(_sample(path))
        if encoding and not (match and match.bom):
            self.encoding = encoding
            self.is_guess = False
        elif match:
            self.encoding = match.encoding
            self.is_guess = not match.bom and match.encoding != "utf_8"
        else:
            raise Mistake(f"{path}: the text is not UTF-8, UTF-16 or Windows-1252. {_FIX}")

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def pieces(self) -> Iterator[tuple[int, str]]:
        """The lines and their numbers. A long one comes in parts, as a JSON array may be one line."""
        line = 1
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            try:
                while piece := file.readline(_PIECE_CHARACTERS):
                    while piece[-1].isalpha() and len(piece) < _PIECE_CHARACTERS + 8 and (more := file.read(1)):
                        piece += more  # so that NaN and Infinity stay whole
                    if not piece.isascii():
                        self._check(piece, line)
                    yield line, piece.removeprefix("\ufeff")  # files that were joined keep their marks
                    line += piece.endswith("\n")
            except UnicodeError as error:
                raise Mistake(f"{self.place(line)} or soon after: {error}. {_FIX}") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        text = ""
        size = 0
        for line, piece in self.pieces():
            text, size = text + piece, size + least_size(piece)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(self.place(line))
            if piece.endswith("\n"):
                yield line, text
                text = ""
                size = 0
        if text:
            yield line, text

    def _check(self, piece: str, line: int) -> None:
        if bad := _UNDECODED.search(piece):
            raise Mistake(f"{self.place(line)}: the byte {ord(bad[0]) & 0xFF:#x} is not valid {self.encoding}. {_FIX}")
        if self.is_guess and self.encoding == "cp1252":
            # One stray byte makes UTF-8 pass for Windows-1252, which would garble all its other accents.
            as_utf8 = piece.encode("cp1252").decode(errors="replace")
            if len(piece) - len(as_utf8) > as_utf8.count("\ufffd"):
                raise Mistake(f"{self.place(line)}: the file mixes UTF-8, as here, with other bytes. {_FIX}")
            if _NOT_WESTERN.search(piece):
                raise Mistake(f"{self.place(line)}: the text is neither UTF-8 nor Windows-1252. {_FIX}")


def _detect(sample: bytes) -> charset_normalizer.CharsetMatch | None:
    """Left to itself, the library takes short text for other code pages, or for UTF-16 that has no NULs."""
    unmarked = ["utf_16_le", "utf_16_be"] if sample.count(0) > max(len(sample) // 20, 1) else ["utf_8", "cp1252"]
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=["utf_16", "utf_32", *unmarked], threshold=math.inf, preemptive_behaviour=False
    )
    return min(matches, key=lambda match: match.encoding != "utf_8", default=None)  # valid UTF-8 is no accident


def _sample(path: Path) -> bytes:
    """The first bytes beyond ASCII, with those around them. The library's own reader would load the whole file."""
    with path.open("rb") as file:
        sample = file.read(_BLOCK_BYTES)
        if sample.startswith(_NOT_TEXT):
            raise Mistake(f"{path}: this is an archive, a workbook or the like, not plain text. Unpack or export it.")
        while sample and sample.isascii() and b"\0" not in sample and file.tell() < _BYTES_SEARCHED:
            sample = file.read(_BLOCK_BYTES)
        sample += file.read(_BLOCK_BYTES)
        end = len(sample)
        while end and file.peek(1) and not sample[end - 2 : end].isascii():
            end -= 4  # so that no character is cut in two
        return sample[:end]
