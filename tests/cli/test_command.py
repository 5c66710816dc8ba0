import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = str(Path(sys.executable).with_name("trainer-ext"))


def run(*words, **environment):
    environment = os.environ | environment
    return subprocess.run([COMMAND, *words], capture_output=True, encoding="utf-8", env=environment, timeout=60)


@pytest.mark.parametrize("words", [[], ["--help"], ["train", "--help"], ["data", "--help"], ["recipes"]])
def test_help_and_listings_do_not_import_torch(words):
    done = run(*words, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "trainer-ext" in done.stdout or "llama3-70b" in done.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "datasets"}


def test_data_prints_utf8_rows_in_any_locale(tmp_path):
    (tmp_path / "a.csv").write_text("Q;A\nné?;007\n;x\n", encoding="utf-16")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = run("data", str(tmp_path / "a.csv"), "--prompt_column", "q", "--completion-column=a", **ascii_locale)
    assert list(map(json.loads, done.stdout.splitlines())) == [{"prompt": "né?", "completion": "007"}]
    assert "1 skipped: empty prompt" in done.stderr


def test_a_printed_recipe_is_its_settings_file():
    assert "model_name_or_path: distilbert/distilgpt2\n" in run("recipes", "gpt2").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data", "missing.csv"], "missing.csv doesn't exist"),
        (["train", "gtp2"], "Did you mean gpt2?"),
        (["train", "missing.yaml", "--nproc", "2"], "missing.yaml doesn't exist"),
        (["train", "gpt2", "--nproc", "0"], "Pass 1 or more"),
        (["train", "gpt2", "--nproc", "8000000"], "up to 256"),
        (["schedule", "1F1B", "--stages", "8000000", "--micro-batches", "4"], "Lower them"),
        (["trian"], "invalid choice"),
    ],
)
def test_a_mistake_gives_one_message(words, message):
    done = run(*words)
    assert done.returncode != 0
    assert done.stderr.count(message) == 1
    assert "Traceback" not in done.stderr
