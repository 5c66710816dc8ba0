"""The code blocks of the docs, and a way to compare what a command prints with what a page shows."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from ranks import ROOT

TUTORIALS = sorted((ROOT / "docs").glob("tutorial*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
NUMBER = r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"


class Block(NamedTuple):
    page: Path
    line: int
    language: str  # the first word after the fence, so that no word after it can hide a block
    file: str | None  # that it is saved as, or changes
    text: str

    @property
    def place(self):
        return f"{self.page.name}:{self.line}"

    def commands(self):
        """Each command, with the output that is shown below it."""
        text = self.text.replace("\\\n", " ")
        steps = re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if self.language == "console" else text.splitlines()
        return [(command, shown) for command, _, shown in (step.partition("\n") for step in steps)]


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(r"^ *```(.*?)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
        title = re.search(r'title="(.*)"', match[1])
        line = text.count("\n", 0, match.start()) + 1
        yield Block(page, line, match[1].partition(" ")[0], title and title[1], textwrap.dedent(match[2]))


def assert_shown(lines, printed, rel):
    """Each line was printed, in order. `...` stands for any text, and numbers agree to `rel`, unless it is None."""
    rest = iter(printed.splitlines())
    for line in filter(str.strip, lines):
        words = re.split(NUMBER, " ".join(line.split()))
        pattern = NUMBER.join(re.escape(text).replace(re.escape("..."), ".*?") for text in words[::2])
        match = next(filter(None, (re.fullmatch(pattern, " ".join(each.split())) for each in rest)), None)
        assert match, f"The docs show\n{line}\nand the command printed\n{printed}"
        if rel is not None:
            assert list(map(float, match.groups())) == pytest.approx(list(map(float, words[1::2])), rel=rel), printed
