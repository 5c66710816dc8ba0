"""A preference pair as two ordinary rows, one for each answer."""

import itertools
import os
import unicodedata
from typing import Any

from recipes.common.rows.cells import as_text, is_filled, parsed
from recipes.common.rows.columns import Kind, Row
from recipes.common.rows.formats import (
    CHAT_ONLY_PARTS,
    QUESTION_PARTS,
    Cells,
    as_turns,
    dialogue_row,
    instruction_row,
    take_history,
    take_question,
)
from recipes.common.rows.messages import Message, as_context, holds_messages, read_messages


def build_pair(kind: Kind, cells: Cells, place: str) -> dict[str, Row]:
    """A row for the chosen answer and one for the rejected, with the same context. Only the answers are learned."""
    if kind == "chat":  # ms-swift's format: the chat ends in the chosen answer
        *cells["messages"], last = read_messages(cells["messages"], "messages", place) or [{}]
        cells["chosen"] = [last] if last.get("role") == "assistant" else []
    chosen = next(cells.pop(part) for part in ("chosen", "completion", "output") if part in cells)
    answers = {"chosen": chosen, "rejected": cells.pop("rejected", None)}
    _unwrap_openai_input(cells, place)

    has_turns = any(map(holds_messages, [*answers.values(), *map(cells.get, QUESTION_PARTS)]))
    if has_turns or any(is_filled(cells.get(part)) for part in ("messages", "history", *CHAT_ONLY_PARTS)):
        return _chat_pair(cells, place, answers)

    texts = {name: as_text(answer, name, place) for name, answer in answers.items()}
    is_instruction = any(is_filled(cells.get(part)) for part in ("system", "instruction", "input", "context"))
    prompt = take_question(cells, place)
    if not prompt:
        prompt = _shared_words(*texts.values())
        texts = {name: text[len(prompt) :] for name, text in texts.items()}
    if not is_instruction:
        return {name: {"prompt": prompt, "completion": text} for name, text in texts.items()}
    system = cells.pop("system", None)
    return {
        name: instruction_row({"system": system, "instruction": prompt, "output": text}, place)
        for name, text in texts.items()
    }


def _unwrap_openai_input(cells: Cells, place: str) -> None:
    """OpenAI's preference files keep the chat and its tools in one object, under `input`."""
    value = cells.get("instruction")
    if isinstance(value, str) and value.lstrip().startswith("{") and '"messages"' in value:
        value = parsed(value, "input", place)
    if isinstance(value, dict) and "messages" in value:
        del cells["instruction"]
        cells.update({part: value[part] for part in value.keys() & {"messages", "tools"}})


def _shared_words(chosen: str, rejected: str) -> str:
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (text, not paths)
    if shared and unicodedata.east_asian_width(shared[-1]) in ("W", "F"):  # these scripts put no spaces between words
        return shared
    return shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]


def _take_context(cells: Cells, place: str, chosen: list[Message]) -> list[Message]:
    """The turns that a pair's other columns put before its answers."""
    turns = take_history(cells, place)
    for part in ("messages", *QUESTION_PARTS):
        if is_filled(cells.get(part)) and (part == "messages" or holds_messages(cells[part])):
            listed = read_messages(cells.pop(part), part, place)
            # UltraFeedback's `messages` is a copy of the chosen chat.
            turns += listed[:-1] if part == "messages" and listed[-1:] == chosen[-1:] else listed
            break
    if any(holds_messages(cells.get(part)) for part in QUESTION_PARTS):
        return turns  # a second list of turns is reported as left out

    # A column of text asks the next question, or repeats a turn of a list that asks it already.
    question = take_question(cells, place)
    is_asked = bool(turns) and turns[-1]["role"] != "assistant"
    if question and not (is_asked and any(question.strip() in turn["content"] for turn in turns)):
        turns.append({"role": "user", "content": question})
    return turns


def _chat_pair(cells: Cells, place: str, answers: dict[str, Any]) -> dict[str, Row]:
    turns = {name: as_turns(answer, "assistant", name, place) for name, answer in answers.items()}
    asked = _take_context(cells, place, turns["chosen"])
    # Turns that both sides share are context. Each side keeps at least its last.
    other = turns["rejected" if is_filled(answers["rejected"]) else "chosen"]
    both = zip(turns["chosen"][:-1], other[:-1], strict=False)
    num_shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], both)))
    unused = dict(cells)
    pair = {}
    for name, answered in turns.items():
        cells.update(unused)  # both sides take the same system prompt and tools
        pair[name] = dialogue_row(cells, place, asked, as_context(answered[:num_shared]) + answered[num_shared:])
    return pair
