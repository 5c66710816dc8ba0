"""Text from a file in bounded memory, whatever its encoding and line ends."""

import functools
from collections.abc import Iterator
from pathlib import Path

import chardet

from recipes.common.mistakes import Mistake
from recipes.common.rows.limits import MAX_ROW_CHARACTERS, least_size, too_long

_CHUNK_CHARACTERS = 1 << 20
_FIX = "Save the file as UTF-8, or name its encoding, as in --encoding cp1252, cp1251 or shift_jis."


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise Mistake(f"There is no encoding named {encoding!r}. Try utf-8, cp1252 or gbk.") from None
        self.path = path
        self.encoding = encoding or _detect_encoding(path)
        self.is_guess = not encoding and not self.encoding.startswith("utf")

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def chunks(self) -> Iterator[tuple[int, str]]:
        """The lines and their numbers. A long one comes in several chunks, as a JSON array may be one line."""
        line = 1
        # Python decodes ahead of the line that it returns. Escaping a bad byte delays the error until its line.
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            try:
                while chunk := file.readline(_CHUNK_CHARACTERS):
                    while chunk[-1].isalpha() and len(chunk) < _CHUNK_CHARACTERS + 8 and (more := file.read(1)):
                        chunk += more  # so that NaN and Infinity stay whole
                    chunk.encode()  # raises at an escaped byte
                    yield line, chunk.removeprefix("\ufeff")  # files that were joined keep their byte-order marks
                    line += chunk.endswith("\n")
            except UnicodeEncodeError as error:
                byte = ord(error.object[error.start]) & 0xFF
                raise Mistake(f"{self.place(line)}: the byte {byte:#x} is not valid {self.encoding}. {_FIX}") from None
            except UnicodeError as error:
                raise Mistake(f"{self.place(line)} or soon after: {error}. {_FIX}") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        text = ""
        size = 0
        for line, chunk in self.chunks():
            text += chunk
            size += least_size(chunk)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(self.place(line))
            if chunk.endswith("\n"):
                yield line, text
                text = ""
                size = 0
        if text:
            yield line, text


def _detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        found = chardet.detect(
            file.read(chardet.DEFAULT_MAX_BYTES + 1),  # the extra byte tells it that the file goes on
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            compat_names=False,
            prefer_superset=False,
        )
    if found["encoding"] is None and found["mime_type"] != "application/octet-stream":
        raise Mistake(f"{path}: this is {found['mime_type']}, not plain text. Unpack or export it.")
    # A file that starts as ASCII may have accents further on. One with colour codes gets no encoding at all.
    encoding = found["encoding"] or "ascii"
    if encoding == "ascii" or (not encoding.startswith("utf") and _is_damaged_utf8(path)):
        return "utf-8"
    return encoding


def _is_damaged_utf8(path: Path) -> bool:
    """One bad byte makes chardet take UTF-8 for a code page, which would garble every other accent in silence."""
    num_utf8_lines = 0
    num_other_lines = 0
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in iter(functools.partial(file.readline, _CHUNK_CHARACTERS), ""):
            num_invalid = line.count("\ufffd")
            num_valid = len(line) - len(line.encode("ascii", "ignore")) - num_invalid
            num_utf8_lines += num_valid >= max(num_invalid, 1)
            num_other_lines += num_valid < num_invalid
    # A few short lines of Chinese or Thai are valid UTF-8 by chance.
    return num_utf8_lines > num_other_lines / 20
