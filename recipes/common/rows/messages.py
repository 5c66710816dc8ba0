"""Chat messages and tools, from the spellings of OpenAI, ShareGPT and others to the one that chat templates take.

A message that comes out has a `role` and a `content` that is a string. An assistant's may also have `tool_calls`,
`reasoning_content`, and `"weight": 0` if it is not to be learned.
"""

import json
import re
from typing import Any

from recipes.common.mistakes import Mistake
from recipes.common.rows.cells import as_text, is_filled, parsed
from recipes.common.rows.columns import normalised
from recipes.common.rows.loss_marks import is_about_the_loss, is_learned

Message = dict[str, Any]

KNOWN_KEYS = frozenset(("role", "content", "tool_calls", "reasoning_content", "weight", "name", "tool_call_id"))
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    "system": (),
    "developer": (),
    "user": ("human",),
    "assistant": ("gpt", "model", "bot", "function_call", "tool_call"),
    "tool": ("function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {name: role for role, others in _ROLES.items() for name in (role, *others)}
_PYTHON_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': ")  # as pandas writes a list into a CSV file
_CONTENT_KEYS = ("content", "value")
_CALL_KEYS = ("tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def is_empty(message: Message) -> bool:
    return not (message["content"].strip() or message.get("tool_calls"))


def is_answer(message: Message) -> bool:
    """A turn of the assistant's that has something to learn."""
    return message["role"] == "assistant" and message.get("weight") != 0 and not is_empty(message)


def as_context(messages: list[Message]) -> list[Message]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]


def holds_messages(value: Any) -> bool:
    """Whether a prompt or a completion is conversational. Text that merely is JSON stays text."""
    if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
        return True  # so that it is refused as invalid JSON, and not learned as it stands
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            objects = _objects(value, "", "", "")
        except Mistake:
            return False
        return bool(objects) and all(_role_name(_fields(each)) in _ROLE_OF for each in objects)
    return isinstance(value, list | dict)


def read_messages(value: Any, name: str, place: str) -> list[Message]:
    objects = _objects(value, name, place, '[{"role": "user", "content": "Hi"}]')
    messages = [_message(each, f"{place}, message {number}") for number, each in enumerate(objects, 1)]
    return _with_calls_joined(messages)


def read_tools(value: Any, place: str) -> list[dict[str, Any]]:
    tools = []
    for tool in _objects(value, "tools", place, '[{"type": "function", "function": {"name": "add"}}]'):
        if "function" not in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: each for key, each in tool.items() if key != "type"}}
        tools.append(tool)
    return tools


def _objects(value: Any, name: str, place: str, example: str) -> list[dict[str, Any]]:
    value = parsed(value, name, place) or []
    items = value if isinstance(value, list) else [value]
    objects = [parsed(each, name, place) if isinstance(each, str) and each.startswith("{") else each for each in items]
    if not all(isinstance(each, dict) for each in objects):
        raise Mistake(f"{place}: {name!r} must be a list such as {example}.")
    return objects


def _fields(raw: dict[str, Any]) -> dict[str, Any]:
    return {normalised(key): value for key, value in raw.items() if value is not None}


def _role_name(fields: dict[str, Any]) -> str:
    return normalised(str(fields.get("role") or fields.get("from", ""))).replace("-", "_")


def _take(fields: dict[str, Any], keys: tuple[str, ...], place: str) -> Any:
    """Removes the keys, which are spellings of one thing, and returns that thing."""
    values = [fields.pop(key) for key in keys if key in fields]
    filled = [value for value in values if is_filled(value)]
    if any(value != filled[0] for value in filled):
        raise Mistake(f"{place}: {' and '.join(map(repr, keys))} mean the same, and differ here. Keep one.")
    return next(iter(filled or values), None)


def _message(raw: dict[str, Any], place: str) -> Message:
    fields = _fields(raw)
    role_name = _role_name(fields)
    fields.pop("role" if fields.get("role") else "from", None)
    has_content = fields.keys() & {*_CONTENT_KEYS, *_CALL_KEYS, *REASONING_KEYS}
    is_wanted = _take_loss_marks(fields, place)
    if not role_name or (not has_content and fields.keys() - KNOWN_KEYS):
        raise Mistake(f"{place}: a message needs a 'role' and a 'content'. Found: {list(raw)}.")
    if role_name not in _ROLE_OF:
        raise Mistake(f"{place}: the role {role_name!r} is unknown. Use one of: {', '.join(_ROLES)}.")
    if is_filled(fields.get("tool_responses")):
        raise Mistake(f"{place}: it holds 'tool_responses'. Give each result a message with the role 'tool'.")
    role = _ROLE_OF[role_name]

    content = _take(fields, _CONTENT_KEYS, place)
    calls = _take(fields, _CALL_KEYS, place)
    reasoning = as_text(_take(fields, REASONING_KEYS, place), "reasoning", place)
    if role_name.endswith("_call") and not calls:
        calls = content
        content = None
    calls = _calls(calls, place)
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, dict | list):
        content, reasoning_parts, call_parts = _split_parts(content, place)
        reasoning += reasoning_parts
        calls += call_parts

    message = {"role": role, "content": as_text(content, "content", place), **fields}
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        message["reasoning_content"] = reasoning
    if role == "assistant" and not is_wanted:
        message["weight"] = 0
    return message


def _take_loss_marks(fields: dict[str, Any], place: str) -> bool:
    """Removes the marks, and says whether they all allow learning."""
    is_wanted = True
    for key, value in list(fields.items()):
        if (verdict := is_learned(key, value)) is not None:
            is_wanted &= verdict
            del fields[key]
        elif is_about_the_loss(key) and is_filled(value):
            raise Mistake(
                f"{place}: the {key} is {value!r:.40}, and a turn is learned whole or not at all. "
                'In its place write "weight": 1 to learn the turn, or 0 for context.'
            )
    return is_wanted


def _are_parts(content: dict | list) -> bool:
    """Whether a tool's result is a list of content parts, and not data of its own."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in ("text", "image", "image_url") for part in content)
    )


def _split_parts(content: dict | list, place: str) -> tuple[str, str, list[dict[str, Any]]]:
    """The text, the reasoning and the tool calls of a list of content parts."""
    text = ""
    reasoning = ""
    calls = []
    for part in content if isinstance(content, list) else [content]:
        fields = _fields(part) if isinstance(part, dict) else {"text": part}
        if not _take_loss_marks(fields, place):
            raise Mistake(f"{place}: a part of the content is marked as not to be learned. Mark the whole turn.")
        kind = fields.get("type", "text")
        value = next((fields[key] for key in ("text", *_CONTENT_KEYS, *REASONING_KEYS) if key in fields), None)
        if kind in ("tool_call", "tool_use", "function_call"):
            calls += _calls(value or part, place)
        elif kind in REASONING_KEYS and isinstance(value, str):
            reasoning += as_text(value, "reasoning", place)
        elif kind in ("text", "input_text", "output_text") and isinstance(value, str):
            text += value
        else:
            raise Mistake(f"{place}: the content has a part that is not text: {part!r:.60}. Keep the text parts alone.")
    return text, reasoning, calls


def _calls(value: Any, place: str) -> list[dict[str, Any]]:
    """Arguments become an object, however they are spelt. `ChatTemplate` respells them if its template needs that."""
    calls = []
    for raw in _objects(value, "tool_calls", place, '[{"function": {"name": "add", "arguments": {"a": 1}}}]'):
        function = raw.get("function", raw)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Mistake(f"{place}: a tool call needs the function's 'name'. Found: {raw!r:.80}.")
        if unknown := function.keys() - {"name", "id", "type", "index", "call_id", "description", *_ARGUMENT_KEYS}:
            raise Mistake(f"{place}: the call of {function['name']!r} has {sorted(unknown)}. Put them in 'arguments'.")
        arguments = parsed(_take(dict(function), _ARGUMENT_KEYS, place), "arguments", place) or {}
        if not isinstance(arguments, dict):
            raise Mistake(f"{place}: the arguments of {function['name']!r} must be an object, not {arguments!r:.40}.")
        identity = {"id": raw["id"]} if raw.get("id") is not None else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _with_calls_joined(messages: list[Message]) -> list[Message]:
    """Some files give a remark and each of its tool calls a turn. Left apart, they teach a model to stop early."""
    joined: list[Message] = []
    for index, message in enumerate(messages):
        last = joined[-1] if joined else {}
        is_before_result = [each["role"] for each in messages[index + 1 : index + 2]] == ["tool"]
        has_calls = "tool_calls" in message or ("tool_calls" in last and is_before_result)
        is_same_speaker = last.get("role") == message["role"] == "assistant"
        if not (is_same_speaker and has_calls and last.get("weight") == message.get("weight")):
            joined.append(message)
            continue
        joined[-1] = last | message | {"tool_calls": last.get("tool_calls", []) + message.get("tool_calls", [])}
        for key in joined[-1].keys() & {"content", "reasoning_content"}:
            joined[-1][key] = "\n".join(filter(None, (last.get(key), message.get(key))))
    return joined
