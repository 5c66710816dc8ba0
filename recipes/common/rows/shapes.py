"""Records to rows: text, a prompt and its completion, an instruction and its output, a chat, or tokens."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from recipes.common.mistakes import Mistake
from recipes.common.rows.cells import as_text, is_filled, parsed, texts_in
from recipes.common.rows.columns import Columns, Kind, Match, Placed, Row
from recipes.common.rows.limits import MAX_ROW_CHARACTERS, too_long
from recipes.common.rows.messages import Message, as_context, holds_messages, is_answer, read_messages, read_tools
from recipes.common.tally import Tally

IGNORED = -100

_INVISIBLE = re.compile("[\x00\x1b\xa0]")
_LETTER = re.compile(r"[^\W\d_]")
_MAX_NOTES = 20

# A row's cells by their part. A builder takes out those that it uses.
_Cells = dict[str, Any]
# Makes rows of records, as `shaped` does.
Shape = Callable[[Iterable[Placed], Columns, Tally], Iterator[Placed]]


def shaped(records: Iterable[Placed], columns: Columns, tally: Tally) -> Iterator[Placed]:
    """Rows from raw records. Those with nothing to learn are skipped, and what is left out is counted."""
    names: list[str] = []
    matches: list[Match] = []
    for place, record in records:
        if list(record) != names:
            names = list(record)
            matches = columns.find(record, place)
        if not matches:
            raise columns.missing(record, place)
        match = _best(matches, record)
        tally.num_rows += 1
        sources = match.parts | match.extras
        cells = {part: record[name] for part, name in sources.items()}
        is_unwanted = str(cells.get("label")).lower() == "false"  # as KTO marks a bad completion
        row = _BUILDERS[match.kind](cells, place)
        said = [[each["content"], each.get("tool_calls")] for each in row.get("messages", ())]
        texts = [] if "input_ids" in row else list(texts_in(said or row))
        if sum(map(len, texts)) > MAX_ROW_CHARACTERS:
            raise too_long(place)
        if lack := "its label is false" if is_unwanted else _lack(row):
            tally.add(f"skipped: {lack}", place)
            continue
        _note_left_out(record, {name for part, name in sources.items() if part not in cells}, place, tally)
        if any(map(_INVISIBLE.search, texts)):
            tally.add("kept with no-break spaces or control characters", place)
        yield place, row


def _best(matches: list[Match], record: Mapping[str, Any]) -> Match:
    """In a table of mixed shapes, the cells of the other shapes are empty."""

    def fullness(match: Match) -> tuple[bool, bool]:
        filled = [is_filled(record[name]) for name in match.parts.values()]
        return all(filled), any(filled)

    return max(matches, key=fullness)


def _lack(row: Row) -> str | None:
    if "messages" in row:
        return None if any(map(is_answer, row["messages"][1:])) else "no answer from the assistant"
    if "input_ids" in row:
        has_label = any(label != IGNORED for label in (row.get("labels") or row["input_ids"])[1:])
        return None if has_label else "no token to learn"
    return next((f"empty {part}" for part, text in row.items() if not text.strip()), None)


def _note_left_out(record: Mapping[str, Any], used: set[str], place: str, tally: Tally) -> None:
    notes: dict[str, None] = {}
    for name, value in record.items():
        if name not in used and (any(map(_LETTER.search, texts_in(value))) or (name == "input_ids" and value)):
            note = f"with the column {name[:40]!r} left out"
            has_room = note in tally.counts or len(tally.counts) + len(notes) < _MAX_NOTES
            notes[note if has_room else "with further columns left out"] = None
    for note in notes:
        tally.add(note, place)


def _texts(cells: _Cells, place: str, *parts: str) -> Row:
    return {part: as_text(cells.pop(part, None), part, place) for part in parts}


def _chat(cells: _Cells, place: str, messages: list[Message] | None = None) -> Row:
    if messages is None:
        messages = read_messages(cells.pop("messages"), "messages", place)
    has_system = messages and messages[0]["role"] in ("system", "developer")
    if not has_system or cells.get("system") == messages[0]["content"]:
        system = _texts(cells, place, "system")["system"]
        messages = [{"role": "system", "content": system}, *messages] if system.strip() and not has_system else messages
    tools = read_tools(cells.pop("tools", None), place)
    return {"messages": messages} | ({"tools": tools} if tools else {})


def _turns(value: Any, role: str, name: str, place: str) -> list[Message]:
    if holds_messages(value):
        return read_messages(value, name, place)
    return [{"role": role, "content": as_text(value, name, place)}] if is_filled(value) else []


def _dialogue(cells: _Cells, place: str, asked: list[Message], answered: list[Message]) -> Row:
    """Only the completion is learned. Some files repeat the prompt at its start."""
    if answered[: len(asked)] == asked:
        answered = answered[len(asked) :]
    elif answered and answered[0]["role"] != "assistant" and asked[-1]["role"] != "assistant":
        asked = answered[:-1]
        answered = answered[-1:]
    return _chat(cells, place, as_context(asked) + answered)


def _completion(cells: _Cells, place: str) -> Row:
    if str(cells.get("label")).lower() in ("true", "false"):
        del cells["label"]
    if not (holds_messages(cells["prompt"]) or isinstance(cells["completion"], list | dict)):
        return _texts(cells, place, "prompt", "completion")
    asked = _turns(cells.pop("prompt"), "user", "prompt", place)
    return _dialogue(cells, place, asked, _turns(cells.pop("completion"), "assistant", "completion", place))


def _preference(cells: _Cells, place: str) -> Row:
    """The chosen answer is learned. Without a prompt, the start that both answers share is the prompt."""
    chosen = cells["completion"]
    if "history" in cells:
        cells["prompt"] = read_messages(cells.pop("history"), "conversations", place)
    elif "prompt" not in cells and holds_messages(chosen):
        pairs = zip(*(read_messages(each, "chosen", place) for each in (chosen, cells["rejected"])), strict=False)
        num_shared = next((index for index, (good, bad) in enumerate(pairs) if good != bad), -1)
        cells["prompt"] = read_messages(chosen, "chosen", place)[:num_shared]
    elif "prompt" not in cells:
        chosen, rejected = (as_text(each, "chosen", place) for each in (chosen, cells["rejected"]))
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (text, not paths)
        prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]  # whole words
        if not prompt.strip():
            del cells["completion"]
            return {"text": chosen}
        cells.update(prompt=prompt, completion=chosen[len(prompt) :])
    if holds_messages(chosen):
        cells["completion"] = read_messages(chosen, "chosen", place)
    return _completion(cells, place)


def _instruction(cells: _Cells, place: str) -> Row:
    asked = _texts(cells, place, "instruction", "input", "context")
    instruction = "\n\n".join(text for text in asked.values() if text.strip())
    history = parsed(cells.pop("history", None), "history", place) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Mistake(f'{place}: \'history\' must be a list of pairs such as [["Hi", "Hello"]].')
    if history or is_filled(cells.get("tools")) or holds_messages(cells["output"]):
        roles = ("user", "assistant") * (len(history) + 1)
        earlier = zip([*(text for pair in history for text in pair), instruction], roles, strict=False)
        turns = [turn for text, role in earlier for turn in _turns(text, role, "history", place)]
        answered = _turns(cells.pop("output"), "assistant", "output", place)
        return _chat(cells, place, turns + answered if answered[:1] != turns[:1] else answered)
    row = _texts(cells, place, "system", "output") | {"instruction": instruction}
    return {part: row[part] for part in ("system", "instruction", "output") if part != "system" or row[part].strip()}


def _tokens(cells: _Cells, place: str) -> Row:
    lists = {part: parsed(cells.pop(part), part, place) for part in list(cells)}
    ids = lists["input_ids"] = lists["input_ids"] or []
    lists = {part: values for part, values in lists.items() if values is not None}
    for part, values in lists.items():
        if not isinstance(values, list) or len(values) != len(ids) or not all(isinstance(x, int) for x in values):
            raise Mistake(f"{place}: {part!r} must be a list of whole numbers, one for each token.")
    kept = [index for index, is_real in enumerate(lists.get("attention_mask", [1] * len(ids))) if is_real]
    if "position_ids" in lists and any(lists["position_ids"][index] == 0 for index in kept[1:]):
        raise Mistake(f"{place}: its position_ids restart, so it is packed already. Give one document a row.")
    row = {"input_ids": [ids[index] for index in kept]}
    masks = [lists[part] for part in ("completion_mask", "assistant_masks") if part in lists]
    labels = [lists.get("labels", ids)[index] if all(mask[index] for mask in masks) else IGNORED for index in kept]
    return row if labels[1:] == row["input_ids"][1:] else row | {"labels": labels}


_BUILDERS: dict[Kind, Callable[[_Cells, str], Row]] = {
    "chat": _chat,
    "completion": _completion,
    "instruction": _instruction,
    "preference": _preference,
    "text": lambda cells, place: _texts(cells, place, "text"),
    "tokens": _tokens,
}
