"""A model's tokenizer, with its own chat template or another."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from recipes.common.mistakes import Mistake


def load_tokenizer(name: str, chat_template: str | None, trust_remote_code: bool) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if chat_template:
        tokenizer.chat_template = _read_template(chat_template, trust_remote_code)
    return tokenizer


def _read_template(source: str, trust_remote_code: bool) -> Any:
    if (path := Path(source).expanduser()).is_file():
        return path.read_text(encoding="utf-8")
    try:
        template = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code).chat_template
    except (OSError, ValueError):
        raise Mistake(f"chat_template={source:.80} is neither a file nor a model with a tokenizer.") from None
    if not template:
        raise Mistake(f"chat_template={source} names a model that has no chat template. Name another, or a Jinja file.")
    return template
