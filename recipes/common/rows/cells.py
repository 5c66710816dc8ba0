"""One cell's value: as text, as a list, and without the nulls that Arrow pads it with."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from recipes.common.mistakes import Mistake

_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def as_text(value: Any, name: str, place: str) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or isinstance(value, int | float):
        return "" if value is None else str(value)
    if not isinstance(value, str):
        raise Mistake(f"{place}: {name!r} holds a {type(value).__name__}, not text. Chat goes in a 'messages' column.")
    if half := _HALF_A_CHARACTER.search(value):
        raise Mistake(f"{place}: {name!r} has {half[0]!a}, which is half of a character. Remove it.")
    return unicodedata.normalize("NFC", value)


def parsed(value: Any, name: str, place: str) -> Any:
    """A table's cell holds a list or an object as JSON. Some exports encode it twice. An empty one gives None."""
    try:
        while isinstance(value, str):
            value = json.loads(value.strip() or "null")
        return value
    except (ValueError, RecursionError) as error:
        raise Mistake(f"{place}: {name!r} must be JSON, and {value[:40]!r} is not ({error}).") from None


def is_filled(value: Any) -> bool:
    return value.strip() not in ("", "[]") if isinstance(value, str) else value not in (None, [], {})


def texts_in(value: Any) -> Iterator[str]:
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            stack += value.values() if isinstance(value, dict) else value


def without_padding(record: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object the keys of all others in its column, as nulls. A template would write them out."""

    def unpadded(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: unpadded(each) for key, each in value.items() if each is not None}
        return [unpadded(each) for each in value] if isinstance(value, list) else value

    return {name: unpadded(value) for name, value in record.items()}
