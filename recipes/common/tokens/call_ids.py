"""Ids for tool calls. ShareGPT's files have none, and some templates need them to tell whose result is whose."""

import itertools
from typing import Any

from recipes.common.rows.messages import Message


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine letters and digits


def with_call_ids(messages: list[Message]) -> list[Message]:
    """A result with no id answers the first open call: of its own function, if it names one."""
    new_ids = map(call_id, itertools.count(1))
    open_calls: list[dict[str, Any]] = []
    linked = []
    for message in messages:
        if "tool_calls" in message:
            open_calls = [{"id": next(new_ids), **call} for call in message["tool_calls"]]
            message = message | {"tool_calls": list(open_calls)}
        elif message["role"] == "tool":
            call = next((call for call in open_calls if _may_answer(message, call)), None)
            if call:
                open_calls.remove(call)
                message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        linked.append(message)
    return linked


def _may_answer(result: Message, call: dict[str, Any]) -> bool:
    if "tool_call_id" in result:
        return result["tool_call_id"] == call["id"]
    return result.get("name") in (None, call["function"]["name"])
