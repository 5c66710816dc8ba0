"""Chat messages and tools, from the spellings of OpenAI and ShareGPT to the one that chat templates take."""

from typing import Any

from recipes.common.mistakes import Mistake
from recipes.common.rows.cells import as_text, is_filled, parsed
from recipes.common.rows.columns import folded

Message = dict[str, Any]

_ROLES = {
    "system": (),
    "developer": (),
    "user": ("human",),
    "assistant": ("gpt", "model", "bot", "function_call", "tool_call"),
    "tool": ("function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {name: role for role, others in _ROLES.items() for name in (role, *others)}


def is_answer(message: Message) -> bool:
    """A turn of the assistant's that has something to learn."""
    is_empty = not (message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and message.get("weight") != 0 and not is_empty


def as_context(messages: list[Message]) -> list[Message]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]


def holds_messages(value: Any) -> bool:
    """Whether a prompt or a completion is conversational. Text that merely is JSON stays text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return bool(read_messages(value, "", ""))
        except Mistake:
            return False
    return isinstance(value, list | dict)


def read_messages(value: Any, name: str, place: str) -> list[Message]:
    messages = _objects(value, name, place, '[{"role": "user", "content": "Hi"}]')
    return [_message(message, f"{place}, message {number}") for number, message in enumerate(messages, 1)]


def read_tools(value: Any, place: str) -> list[dict[str, Any]]:
    tools = _objects(value, "tools", place, '[{"type": "function", "function": {"name": "add"}}]')
    return [tool if tool.keys() & {"type", "function"} else {"type": "function", "function": tool} for tool in tools]


def _objects(value: Any, name: str, place: str, example: str) -> list[dict[str, Any]]:
    value = parsed(value, name, place) or []
    objects = [value] if isinstance(value, dict) else value
    if not isinstance(objects, list) or not all(isinstance(each, dict) for each in objects):
        raise Mistake(f"{place}: {name!r} must be a list such as {example}.")
    return objects


def _message(raw: dict[str, Any], place: str) -> Message:
    fields = {folded(key): value for key, value in raw.items()}
    spelt = folded(str(fields.pop("role", None) or fields.pop("from", ""))).replace("-", "_")
    has_content = fields.keys() & {"content", "value", "tool_calls", "function_call"}
    if not spelt or (not has_content and fields.keys() - {"name", "weight", "tool_call_id"}):
        raise Mistake(f"{place}: a message needs a 'role' and a 'content'. Found: {list(raw)}.")
    if spelt not in _ROLE_OF:
        raise Mistake(f"{place}: the role {spelt!r} is unknown. Use one of: {', '.join(_ROLES)}.")
    role = _ROLE_OF[spelt]
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if spelt.endswith("_call") and not calls:
        content, calls = None, content
    if is_filled(calls):
        example = '[{"function": {"name": "add", "arguments": {"a": 1}}}]'
        fields["tool_calls"] = [_call(each, place) for each in _objects(calls, "tool_calls", place, example)]
    if fields.get("weight") is not None:
        if fields["weight"] not in (0, 1, "0", "1"):
            raise Mistake(f"{place}: the weight is {fields['weight']!r}. Use 1 to learn a turn, or 0 for context.")
        fields["weight"] = int(fields["weight"])
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise Mistake(f"{place}: the content has a part that is not text. Keep the text parts alone.")
        content = "".join(part["text"] for part in content)
    extras = {key: value for key, value in fields.items() if value is not None}
    return {"role": role, "content": as_text(content, "content", place), **extras}


def _call(raw: dict[str, Any], place: str) -> dict[str, Any]:
    """Arguments become an object. A template would write a JSON string out as one, with its escapes."""
    call = raw if "function" in raw else {"function": {key: raw[key] for key in raw.keys() & {"name", "arguments"}}}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Mistake(f"{place}: a tool call needs the function's 'name'. Found: {raw!r:.80}.")
    arguments = parsed(function.get("arguments", raw.get("parameters")), "arguments", place) or {}
    if not isinstance(arguments, dict):
        raise Mistake(f"{place}: the arguments of {function['name']} must be an object, not {arguments!r:.40}.")
    identity = {"id": raw["id"]} if "id" in raw else {}
    return {**identity, "type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}
