"""A record's cells to a row: text, a prompt and its completion, an instruction and its output, a chat, or tokens.

Each function takes the cells by their part, and removes those that it uses. The caller reports the rest.
"""

from collections.abc import Callable
from typing import Any

from recipes.common.mistakes import Mistake
from recipes.common.rows.cells import as_text, is_filled, parsed
from recipes.common.rows.columns import TOKEN_MASKS, Kind, Row
from recipes.common.rows.messages import Message, as_context, holds_messages, read_messages, read_tools

IGNORED = -100  # the label that the loss skips

Cells = dict[str, Any]

_SYSTEM_ROLES = ("system", "developer")
QUESTION_PARTS = ("prompt", "instruction", "input", "context")
CHAT_ONLY_PARTS = ("tools", "chat_template_kwargs")


def _take_text(cells: Cells, part: str, place: str) -> str:
    return as_text(cells.pop(part, None), part, place)


def as_turns(value: Any, role: str, name: str, place: str) -> list[Message]:
    if holds_messages(value):
        return read_messages(value, name, place)
    return [{"role": role, "content": as_text(value, name, place)}]


def _chat_from_messages(cells: Cells, place: str) -> Row:
    return _chat_row(cells, place, read_messages(cells.pop("messages"), "messages", place))


def _chat_row(cells: Cells, place: str, messages: list[Message]) -> Row:
    has_system_turn = messages and messages[0]["role"] in _SYSTEM_ROLES
    if not has_system_turn and (system := _take_text(cells, "system", place)).strip():
        messages = [{"role": "system", "content": system}, *messages]
    row: Row = {"messages": messages}
    if tools := read_tools(cells.pop("tools", None), place):
        row["tools"] = tools
    if options := parsed(cells.pop("chat_template_kwargs", None), "chat_template_kwargs", place):
        if not isinstance(options, dict):
            raise Mistake(f"{place}: 'chat_template_kwargs' must be an object such as {{\"enable_thinking\": false}}.")
        row["chat_template_kwargs"] = options
    return row


def _without_overlap(asked: list[Message], answered: list[Message]) -> tuple[list[Message], list[Message]] | None:
    """The context and the answer, where the answer's column may repeat the prompt's. None if the two disagree."""
    said = [(turn["role"], turn["content"].strip()) for turn in answered]
    if said[: len(asked)] == [(turn["role"], turn["content"].strip()) for turn in asked]:
        return answered[: len(asked)], answered[len(asked) :]
    if not answered or answered[0]["role"] in ("assistant", "tool"):
        return asked, answered

    # The answer is a whole chat, and the prompt may be only some of its turns.
    system = [turn for turn in asked[:1] if turn["role"] in _SYSTEM_ROLES]
    position = 0
    for turn in asked[len(system) :]:
        if (key := (turn["role"], turn["content"].strip())) not in said[position:]:
            is_sequel = position == 0 and asked[-1]["role"] == "assistant"
            return (asked, answered) if is_sequel else None
        position = said.index(key, position) + 1
    if answered[0]["role"] not in _SYSTEM_ROLES:
        return system + answered[:position], answered[position:]
    if system and said[0][1] != system[0]["content"].strip():
        return None
    return answered[:position], answered[position:]


def dialogue_row(cells: Cells, place: str, asked: list[Message], answered: list[Message]) -> Row:
    """A chat in which only `answered` is learned."""
    if (split := _without_overlap(asked, answered)) is None:
        raise Mistake(
            f"{place}: the answer is a whole chat, and its start differs from the prompt, "
            f"{asked[-1]['content'][:40]!r}. Remove the prompt's column, or leave only the answer in the answer's."
        )
    context, answer = split
    return _chat_row(cells, place, as_context(context) + answer)


def _completion_row(cells: Cells, place: str) -> Row:
    is_chat = holds_messages(cells["prompt"]) or isinstance(cells["completion"], list | dict)
    if is_chat or any(is_filled(cells.get(part)) for part in CHAT_ONLY_PARTS):
        asked = as_turns(cells.pop("prompt"), "user", "prompt", place)
        return dialogue_row(cells, place, asked, as_turns(cells.pop("completion"), "assistant", "completion", place))
    prompt = _take_text(cells, "prompt", place)
    completion = _take_text(cells, "completion", place)
    if (system := _take_text(cells, "system", place)).strip():  # only a template has a place for it
        return {"system": system, "instruction": prompt, "output": completion}
    return {"prompt": prompt, "completion": completion}


def take_history(cells: Cells, place: str) -> list[Message]:
    history = parsed(cells.pop("history", None), "history", place) or []
    if isinstance(history, list) and all(isinstance(turn, dict) for turn in history):
        return read_messages(history, "history", place)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Mistake(f'{place}: \'history\' must be a list of pairs such as [["Hi", "Hello"]].')
    return [
        {"role": role, "content": as_text(text, "history", place)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def take_question(cells: Cells, place: str) -> str:
    """The parts of a question, joined by blank lines. One that the prompt contains is not said twice."""
    prompt, *others = (_take_text(cells, part, place) for part in QUESTION_PARTS)
    return "\n\n".join(text for text in (prompt, *(text for text in others if text not in prompt)) if text.strip())


def instruction_row(cells: Cells, place: str) -> Row:
    history = take_history(cells, place)
    question = take_question(cells, place)
    if history or holds_messages(cells["output"]) or any(is_filled(cells.get(part)) for part in CHAT_ONLY_PARTS):
        asked = [{"role": "user", "content": question}]
        answered = as_turns(cells.pop("output"), "assistant", "output", place)
        if history and answered and answered[0]["role"] == "assistant":  # Alpaca's history is learned too
            return _chat_row(cells, place, history + asked + answered)
        return dialogue_row(cells, place, history + asked, answered)
    row = {"instruction": question, "output": _take_text(cells, "output", place)}
    system = _take_text(cells, "system", place)
    return {"system": system, **row} if system.strip() else row


def _tokens_row(cells: Cells, place: str) -> Row:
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
    masks = [lists[part] for part in TOKEN_MASKS if part in lists]
    labels = [lists.get("labels", ids)[index] if all(mask[index] for mask in masks) else IGNORED for index in kept]
    return row if labels[1:] == row["input_ids"][1:] else row | {"labels": labels}


ROW_BUILDERS: dict[Kind, Callable[[Cells, str], Row]] = {
    "chat": _chat_from_messages,
    "completion": _completion_row,
    "instruction": instruction_row,
    "text": lambda cells, place: {"text": _take_text(cells, "text", place)},
    "tokens": _tokens_row,
}
