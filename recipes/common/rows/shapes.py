"""The three shapes of a row (text, prompt and completion, chat messages) and the columns that fill them."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from recipes.common.files.decoding import MAX_ROW_CHARACTERS, too_long
from recipes.common.mistakes import Mistake
from recipes.common.tally import Tally

Row = dict[str, Any]
Placed = tuple[str, Any]  # where it is, such as "train.csv, line 7", and what is there

_SHAPES = (("messages",), ("prompt", "completion"), ("text",))
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_INVISIBLE = re.compile("[\x00\x1b\xa0]")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass
class Columns:
    text_column: str | None = field(default=None, metadata={"help": "the column of plain text"})
    prompt_column: str | None = field(default=None, metadata={"help": "the column of prompts"})
    completion_column: str | None = field(default=None, metadata={"help": "the column of answers"})
    messages_column: str | None = field(default=None, metadata={"help": "the column of chat messages"})

    def shapes(self) -> list[dict[str, str]]:
        """Each acceptable shape, best first, as the column that fills each of its parts."""
        named = {part: getattr(self, f"{part}_column") for shape in _SHAPES for part in shape}
        chosen = [shape for shape in _SHAPES if any(named[part] for part in shape)]
        if len(chosen) > 1:
            flags = " and ".join(f"--{part}_column" for part, name in named.items() if name)
            raise Mistake(f"{flags} describe different kinds of row. Keep the flags of one kind.")
        return [{part: named[part] or part for part in shape} for shape in chosen or _SHAPES]

    def find(self, names: Iterable[str], place: str) -> dict[str, str] | None:
        """The first shape that `names` can fill, in their own spelling."""
        spellings: dict[str, list[str]] = {}
        for name in names:
            spellings.setdefault(_folded(name), []).append(name)
        for shape in self.shapes():
            matches = {part: spellings.get(_folded(name), []) for part, name in shape.items()}
            if all(matches.values()):
                for same in matches.values():
                    if len(same) > 1:
                        raise Mistake(f"{place}: the columns {same} have the same name. Rename all but one.")
                return {part: same[0] for part, same in matches.items()}
        return None

    def missing(self, names: Iterable[str], place: str) -> Mistake:
        wanted = ", or ".join(" and ".join(map(repr, shape.values())) for shape in self.shapes())
        found = ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"
        return Mistake(
            f"{place}: a row needs the columns {wanted}. Found: {found}. Rename them, or say which to use "
            "with --text_column, --prompt_column and --completion_column, or --messages_column."
        )


def shaped(records: Iterable[Placed], columns: Columns, tally: Tally) -> Iterator[Placed]:
    """Rows from raw records. Other columns are dropped; rows with nothing to learn are skipped."""
    for place, record in records:
        if not isinstance(record, Mapping):
            raise Mistake(f'{place}: a row must be an object such as {{"text": "..."}}, not {record!r:.40}.')
        # A table of mixed shapes has nulls in the columns of the other shapes.
        filled = [name for name, value in record.items() if value is not None]
        sources = columns.find(filled, place) or columns.find(record, place)
        if sources is None:
            raise columns.missing(record, place)
        tally.num_rows += 1
        if "messages" in sources:
            row: Row = {"messages": _messages(record[sources["messages"]], place)}
            if record.get("tools"):
                row["tools"] = _parsed(record["tools"], "tools", place)
            texts = [message["content"] for message in row["messages"]]
            lack = None if any(map(_is_answer, row["messages"][1:])) else "no answer from the assistant"
        else:
            row = {part: _text(record[name], name, place) for part, name in sources.items()}
            texts = list(row.values())
            lack = next((f"empty {part}" for part, text in row.items() if not text.strip()), None)
        if sum(map(len, texts)) > MAX_ROW_CHARACTERS:
            raise too_long(place)
        if lack:
            tally.add(f"skipped: {lack}", place)
            continue
        if any(map(_INVISIBLE.search, texts)):
            tally.add("kept with no-break spaces or control characters", place)
        yield place, row


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _is_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def _text(value: Any, name: str, place: str) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or isinstance(value, int | float):
        return "" if value is None else str(value)
    if not isinstance(value, str):
        raise Mistake(f"{place}: {name!r} holds a {type(value).__name__}, not text. Chat goes in a 'messages' column.")
    if half := _HALF_A_CHARACTER.search(value):
        raise Mistake(f"{place}: {name!r} has {half[0]!a}, which is half of a character. Remove it.")
    return unicodedata.normalize("NFC", value)


def _parsed(value: Any, name: str, place: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise Mistake(f"{place}: {name!r} must be a list in JSON, and is not ({error.msg}).") from None


def _messages(value: Any, place: str) -> list[dict[str, Any]]:
    messages = _parsed(value or [], "messages", place)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise Mistake(f'{place}: messages must be a list such as [{{"role": "user", "content": "Hi"}}].')
    return [_message(message, f"{place}, message {number}") for number, message in enumerate(messages, 1)]


def _message(raw: dict[str, Any], place: str) -> dict[str, Any]:
    fields = {_folded(key): value for key, value in raw.items()}
    if not {"content", "value", "tool_calls"} & fields.keys():
        raise Mistake(f"{place}: a message needs a 'role' and a 'content'. Found: {list(raw)}.")
    role = _folded(str(fields.pop("role", None) or fields.pop("from", "")))
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise Mistake(f"{place}: the role {role!r} is unknown. Use one of: {', '.join(_KNOWN_ROLES)}.")
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise Mistake(f"{place}: the content has a part that is not text. Keep the text parts alone.")
        content = "".join(part["text"] for part in content)
    extras = {key: value for key, value in fields.items() if value is not None}
    return {"role": role, "content": _text(content, "content", place), **extras}
