"""Follows each tutorial: saves its scripts, makes its edits, runs its commands, and compares what they print."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from doc_blocks import TUTORIALS, assert_shown, blocks_of
from ranks import run_ranks
from recipe_models import save_tiny_model

each_tutorial = pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)


def edit(source, diff):
    for hunk in diff.split("\n\n"):
        before, after = ("".join(f"{line[1:]}\n" for line in hunk.splitlines() if line[0] != sign) for sign in "+-")
        assert source.count(before) == 1, hunk
        source = source.replace(before, after)
    return source


def follow(page, folder):
    """Yields each command and the lines below it, once the files are as the page has them by then."""
    for block in blocks_of(page):
        if block.language == "python":
            (folder / block.file).write_text(block.text)
        elif block.language == "diff":
            (folder / block.file).write_text(edit((folder / block.file).read_text(), block.text))
        elif block.language == "console":
            yield from ((shlex.split(command), shown.splitlines()) for command, shown in block.commands())


def run_script(folder, script):
    os.chdir(folder)
    with open("printed", "a") as file:
        os.dup2(file.fileno(), 1)
    runpy.run_path(script, run_name="__main__")
    sys.stdout.flush()


@each_tutorial
def test_with_a_tiny_model(page, tmp_path):
    for name in set(re.findall(r'"(HuggingFaceTB/[^"]+)"', page.read_text())):  # a folder wins over the hub
        save_tiny_model(tmp_path / name, num_hidden_layers=4, vocab_size=260)
    runs = []
    for words, shown in follow(page, tmp_path):
        num_ranks = int(words[2]) if words[:2] == ["torchrun", "--nproc-per-node"] else 1
        run_ranks(num_ranks, run_script, tmp_path, words[-1])
        printed = (tmp_path / "printed").read_text()
        (tmp_path / "printed").unlink()
        assert printed.strip()
        assert_shown([line for line in shown if line.startswith("global batch")], printed, rel=0)
        assert_shown([line for line in shown if line.startswith("{")], printed, rel=None)
        runs += filter(None, [list(map(float, re.findall(r"'loss': '(.*?)'", printed)))])
    stock, *ours = runs
    assert ours
    for losses in ours:  # which are printed with four digits
        assert losses == pytest.approx(stock[-len(losses) :], rel=1e-3)


@pytest.mark.wide
@pytest.mark.timeout(1800)
@each_tutorial
def test_word_for_word(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for words, shown in follow(page, tmp_path):
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert_shown(shown, done.stdout, rel=0.01)
