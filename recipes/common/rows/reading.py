"""Records to rows. Those with nothing to learn are skipped, and whatever is left out is counted."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from recipes.common.mistakes import Mistake
from recipes.common.rows.cells import is_filled, texts_in
from recipes.common.rows.columns import ColumnMatch, Columns, Kind, PlacedRow, Row, normalised
from recipes.common.rows.formats import IGNORED, ROW_BUILDERS
from recipes.common.rows.limits import MAX_ROW_CHARACTERS, too_long
from recipes.common.rows.loss_marks import is_learned
from recipes.common.rows.messages import KNOWN_KEYS, is_answer, is_empty
from recipes.common.rows.preferences import build_pair
from recipes.common.rows.unused_columns import note_unused, only_repeats
from recipes.common.tally import Tally

_INVISIBLE = re.compile("[\x00\x1b\xa0]")
_MAX_KEY_NOTES = 40


def read_rows(
    records: Iterable[PlacedRow], columns: Columns, tally: Tally, as_pairs: bool = False
) -> Iterator[PlacedRow]:
    """With `as_pairs`, each result holds two rows, under "chosen" and "rejected"."""
    names: list[str] = []
    matches: list[ColumnMatch] = []
    for place, record in records:
        if list(record) != names or not matches:
            names = list(record)
            matches = _find_formats(names, columns, place, as_pairs)
        match = _fullest(matches, record)
        tally.num_rows += 1
        sources = match.required | match.optional
        unused = {name: value for name, value in record.items() if name not in sources.values()}
        if mark := _take_loss_marks(unused, match.kind):
            tally.add(f"skipped: {mark}", place)
            continue

        cells = {part: record[name] for part, name in sources.items()}
        rows = _build(match.kind, cells, place, as_pairs)
        unused |= {sources[part]: value for part, value in cells.items() if part in sources}
        texts = [text for row in rows.values() for text in _texts(row)]
        if sum(map(len, texts)) > len(rows) * MAX_ROW_CHARACTERS:
            raise too_long(place)
        if _has_lost_its_question(match, rows, unused):
            raise Mistake(
                f"{place}: this pair has no prompt, and its answers start differently. If one of the columns "
                f"{list(unused)[:12]} holds the question, name it with --prompt_column."
            )
        if reason := next(filter(None, map(_reason_to_skip, rows.values())), None):
            tally.add(f"skipped: {reason}", place)
            continue

        first, *_ = rows.values()
        if "input_ids" not in first:
            _drop_repeats(unused, first, texts, place, columns)
        note_unused(unused, place, tally)
        for note in dict.fromkeys(note for row in rows.values() for note in _message_notes(row)):
            if note in tally.counts or len(tally.counts) < _MAX_KEY_NOTES:
                tally.add(note, place)
        if any(map(_INVISIBLE.search, texts)):
            tally.add("kept with no-break spaces or control characters", place)
        yield place, rows if as_pairs else first


def _find_formats(names: list[str], columns: Columns, place: str, as_pairs: bool) -> list[ColumnMatch]:
    matches = columns.find(names, place)
    if as_pairs:
        matches = [match for match in matches if "rejected" in match.required | match.optional]
        # `chosen` is the better answer even beside an `output` or a `completion`.
        matches.sort(key=lambda match: match.kind != "preference")
        if not matches:
            raise Mistake(f"{place}: a pair needs the columns 'chosen' and 'rejected'. Found: {names[:12]}.")
    if not matches:
        raise columns.missing(names, place)
    return matches


def _fullest(matches: list[ColumnMatch], record: Mapping[str, Any]) -> ColumnMatch:
    """In a table of mixed formats, the cells of the other formats are empty."""

    def fullness(match: ColumnMatch) -> tuple[bool, bool]:
        filled = [is_filled(record[name]) for name in match.required.values()]
        return all(filled), any(filled)

    return max(matches, key=fullness)


def _take_loss_marks(unused: dict[str, Any], kind: Kind) -> str | None:
    """Removes the columns that say whether to learn the row, and describes one that says no."""
    for name, value in list(unused.items()):
        key = normalised(name)
        # Beside plain text, a label of 0 or "no" is the text's class, as in a set of reviews.
        is_class = (
            key in ("label", "labels") and kind in ("text", "tokens") and str(value).lower() not in ("true", "false")
        )
        verdict = None if is_class else is_learned(key, value)
        if verdict is False:
            return f"its {key} is {str(value).strip().lower()}"
        if verdict:
            del unused[name]
    return None


def _build(kind: Kind, cells: dict[str, Any], place: str, as_pairs: bool) -> dict[str, Row]:
    if as_pairs:
        return build_pair(kind, cells, place)
    if kind != "preference":
        return {"row": ROW_BUILDERS[kind](cells, place)}
    rejected = cells.get("rejected")
    row = build_pair(kind, cells, place)["chosen"]
    cells["rejected"] = rejected  # it only showed where the prompt ends, so it counts as left out
    is_all_answer = row.get("prompt") == ""
    return {"row": {"text": row["completion"]} if is_all_answer else row}


def _has_lost_its_question(match: ColumnMatch, rows: dict[str, Row], unused: dict[str, Any]) -> bool:
    """Whether a pair came out with no prompt, though it has text in a column that we don't know."""
    if match.required.keys() != {"chosen", "rejected"}:
        return False
    first, *_ = rows.values()
    has_question = first.get("prompt") or any(each["role"] == "user" for each in first.get("messages", ()))
    others = [value for name, value in unused.items() if name not in match.required.values()]
    return not has_question and any(map(str.strip, texts_in(others)))


def _texts(row: Row) -> list[str]:
    if "input_ids" in row:
        return []
    said = [
        [each["content"], each.get("reasoning_content"), each.get("tool_calls")] for each in row.get("messages", ())
    ]
    return list(texts_in(said or row))


def _reason_to_skip(row: Row) -> str | None:
    if "messages" in row:
        if any(each["role"] == "user" and is_empty(each) for each in row["messages"]):
            return "a turn of the user has no content"
        if not any(map(is_answer, row["messages"][1:])):
            return "no answer from the assistant"
        has_question = any(each["role"] != "assistant" for each in row["messages"])
        return None if has_question else "no question"
    if "input_ids" in row:
        has_label = any(label != IGNORED for label in (row.get("labels") or row["input_ids"])[1:])
        return None if has_label else "no token to learn"
    return next((f"empty {part}" for part, text in row.items() if not text.strip()), None)


def _drop_repeats(unused: dict[str, Any], row: Row, texts: list[str], place: str, columns: Columns) -> None:
    """A column that only repeats the row needs no note. A `text` that adds to it is too important for one."""
    questions = [each["content"] for each in row.get("messages", ()) if each["role"] == "user"]
    questions += [row[part] for part in ("prompt", "instruction") if part in row]
    for name, value in list(unused.items()):
        key = normalised(name)
        if key not in ("text", "prompt", "system", "system_prompt") or not (isinstance(value, str) and value.strip()):
            continue
        if only_repeats(value, questions, texts):
            del unused[name]
        elif key == "text" and not columns.are_named:
            raise Mistake(
                f"{place}: the column {name!r} says more than the others do: {value[:40]!r}. If it belongs to an "
                "instruction, rename it to 'input'. Otherwise remove it, or say which columns to use with "
                "--text_column, --prompt_column and --completion_column, or --messages_column."
            )


def _message_notes(row: Row) -> Iterator[str]:
    for message in row.get("messages", ()):
        if is_empty(message):
            yield f"kept with a turn of the {message['role']} that has no content"
        for key in sorted(message.keys() - KNOWN_KEYS):
            yield f"with the unknown key {key[:40]!r} in a message, which only the chat template may read"
