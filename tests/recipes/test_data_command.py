"""`trainer-ext data` shows what is learned, and lets no escape sequence from a row reach the terminal."""

import json
import sys

import pytest
from recipe_models import byte_tokenizer

from recipes.common.commands import show_rows
from recipes.common.mistakes import plain_errors

HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e"
SPELT = r"\u001b]0;title\u0007\u009b2J\u000d\u202e"
CHAT = [{"role": "user", "content": f"⟦q⟧{HOSTILE}"}, {"role": "assistant", "content": "né"}]


@pytest.fixture
def data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    byte_tokenizer().save_pretrained("model")

    def data(record, *flags):
        (tmp_path / "a.jsonl").write_text(json.dumps(record))
        monkeypatch.setattr(sys, "argv", ["trainer-ext", "a.jsonl", *flags])
        with plain_errors():
            show_rows.main()
        return capsys.readouterr().out

    return data


def test_learned_text_is_bracketed_in_a_pipe_and_coloured_on_a_terminal(data, monkeypatch):
    question = f"--- a.jsonl, line 1\n[user]\\u27e6q\\u27e7{SPELT}</s>\n[assistant]"
    assert data({"messages": CHAT}, "--tokenizer=model").endswith(f"{question}⟦né</s>⟧\n\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert data({"messages": CHAT}, "--tokenizer=model").endswith(f"{question}\x1b[4;32mné</s>\x1b[0m\n\n")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in data({"messages": CHAT}, "--tokenizer=model")


def test_both_answers_of_a_pair_are_shown(data):
    shown = data({"prompt": "q", "chosen": " a", "rejected": " bad"}, "--tokenizer=model", "--pairs", "--max_length=5")
    assert shown.splitlines()[1:] == [
        *("--- a.jsonl, line 1, chosen", "<s>q⟦ a</s>⟧"),
        *("--- a.jsonl, line 1, rejected", "<s>q⟦ ba⟧"),
    ]


def test_json_and_errors_spell_control_characters_out(data, tmp_path):
    shown = data({"text": HOSTILE})
    assert shown.rstrip("\n").isprintable() and json.loads(shown) == {"text": HOSTILE}
    (tmp_path / "echo.jinja").write_text("{{ raise_exception(messages[0].content) }}")
    with pytest.raises(SystemExit) as stop:
        data({"messages": CHAT}, "--tokenizer=model", "--chat_template=echo.jinja")
    assert stop.value.code.endswith(f"refuses this chat: ⟦q⟧{SPELT}")


def test_a_flag_for_the_tokenizer_needs_one(data):
    with pytest.raises(SystemExit, match="need a --tokenizer"):
        data({"text": "a"}, "--max_length=9")
