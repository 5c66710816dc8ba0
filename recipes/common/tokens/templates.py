"""A tokenizer's chat template, with what it expects of a message and how it ends a turn.

Templates declare none of that, so we find it out by rendering a few tiny chats.
"""

import functools
import json
import re
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from recipes.common.rows.messages import REASONING_KEYS, Message
from recipes.common.tokens.call_ids import call_id, with_call_ids

_CALL_ID = call_id(1)
_QUESTION = {"role": "user", "content": "ProbeQuestion"}
_ANSWER = {"role": "assistant", "content": "ProbeAnswer"}
_FOLLOW_UP = {"role": "user", "content": "ProbeFollowUp"}
_ARGUMENTS = {"key": "ProbeArgument"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": {"name": "probe", "arguments": _ARGUMENTS}}],
}
_RESULT = {"role": "tool", "content": "ProbeResult", "name": "probe", "tool_call_id": _CALL_ID}
_TWO_CALLS: list[Message] = [
    _QUESTION,
    _CALL | {"tool_calls": [{"type": "function", "function": {"name": f"probe_{x}", "arguments": {}}} for x in "ab"]},
    *[{"role": "tool", "content": "ProbeResult"}] * 2,
    _ANSWER,
]


class TemplateRefusal(Exception):
    """The template raised an error for these messages."""


class TurnEnd(NamedTuple):
    """How a chat that ends in an assistant's turn is closed."""

    marker: str = ""  # the special token at which the model should stop
    missing: str = ""  # to append, where it is the next role's token that ends a turn, as in GLM
    surplus: str = ""  # what the template writes after the marker, and the model need not learn


class _Spelling(NamedTuple):
    """How a template wants a message's fields."""

    content_as_parts: bool = False
    arguments_as_string: bool = False
    reasoning_key: str = REASONING_KEYS[0]
    needs_call_ids: bool = False


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._added_tokens = {text: index for text, index in tokenizer.get_added_vocab().items() if text.strip()}
        # A template may come from another model, whose special tokens this tokenizer spells out.
        spellings = [
            *map(re.escape, sorted(self._added_tokens, key=len, reverse=True)),
            r"<[^<>\s]+>",
            r"\[/?[A-Z_]+\]",
        ]
        self.marker_pattern = re.compile("|".join(spellings))
        self._spelling = self._find_spelling()

    def render(self, messages: list[Message], add_generation_prompt: bool = False, **options: Any) -> str:
        return self._render(messages, self._spelling, add_generation_prompt=add_generation_prompt, **options)

    def turn_end(self, message: Message) -> TurnEnd:
        return self._call_end if message.get("tool_calls") else self._answer_end

    def is_token(self, marker: str) -> bool:
        return marker in self._added_tokens

    def stop_token_ids(self) -> list[int]:
        markers = dict.fromkeys([self._answer_end.marker, self._call_end.marker])
        return [self._added_tokens[marker] for marker in markers if self.is_token(marker)]

    def _render(self, messages: list[Message], spelling: _Spelling, **options: Any) -> str:
        if spelling.needs_call_ids:
            messages = with_call_ids(messages)
        respelt: Any = [_respelt(message, spelling) for message in messages]
        try:
            return str(self.tokenizer.apply_chat_template(respelt, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(error) from None

    def _probe(self, messages: list[Message], spelling: _Spelling | None = None) -> str:
        """Empty where the template refuses. It will refuse such a row too, and that error has a place to name."""
        try:
            return self._render(messages, spelling or self._spelling)
        except TemplateRefusal:
            return ""

    def _find_spelling(self) -> _Spelling:
        spelling = _Spelling()
        as_parts = spelling._replace(content_as_parts=True)
        if "ProbeAnswer" not in self._probe([_QUESTION, _ANSWER], spelling):
            spelling = as_parts if "ProbeAnswer" in self._probe([_QUESTION, _ANSWER], as_parts) else spelling

        # A template that wants a string fails on an object, or writes Python's repr of it.
        called = self._probe([_QUESTION, _CALL], spelling)
        if "ProbeArgument" not in called or repr(_ARGUMENTS) in called:
            as_string = spelling._replace(arguments_as_string=True)
            spelling = as_string if "ProbeArgument" in self._probe([_QUESTION, _CALL], as_string) else spelling

        # Without ids, some templates refuse a call, and Gemma 4's gives every result the last call's name.
        without_ids = self._probe(_TWO_CALLS, spelling)
        if not without_ids or without_ids.count("probe_b") > without_ids.count("probe_a"):
            with_ids = spelling._replace(needs_call_ids=True)
            spelling = with_ids if self._probe(_TWO_CALLS, with_ids) else spelling

        for key in REASONING_KEYS:
            candidate = spelling._replace(reasoning_key=key)
            for turn in (_ANSWER, _CALL):
                if "ProbeReasoning" in self._probe(
                    [_QUESTION, turn | {"reasoning_content": "ProbeReasoning"}], candidate
                ):
                    return candidate
        return spelling

    @functools.cached_property
    def _answer_end(self) -> TurnEnd:
        before, _, as_last = self._probe([_QUESTION, _ANSWER]).rpartition("ProbeAnswer")
        continued = self._probe([_QUESTION, _ANSWER, _FOLLOW_UP])
        before_user = continued.partition("ProbeAnswer")[2].partition("ProbeFollowUp")[0]
        markers = list(self.marker_pattern.finditer(as_last))
        if not markers:
            return self._ended_by_next_role(before_user.removeprefix(as_last))
        if before.endswith("ProbeQuestion" + as_last):  # it asks for another answer even when told not to
            last = markers[0]
        else:
            # Phi-3 adds a second token to end the whole chat. gpt-oss has one token for the last turn alone.
            in_both = [marker for marker in markers if before_user.startswith(as_last[: marker.end()])]
            last = (in_both or markers)[-1]
        return TurnEnd(last[0], surplus=as_last[last.end() :])

    @functools.cached_property
    def _call_end(self) -> TurnEnd:
        called = self._probe([_QUESTION, _CALL])
        if "ProbeArgument" not in called:
            return self._answer_end
        if self._answer_end.missing:
            continued = self._probe([_QUESTION, _CALL, _RESULT])
            tail = called.rpartition("ProbeArgument")[2]
            before_result = continued.rpartition("ProbeArgument")[2].partition("ProbeResult")[0]
            return self._ended_by_next_role(before_result.removeprefix(tail))
        surplus = self._answer_end.surplus
        ending = called.removesuffix(surplus).rstrip().rpartition("ProbeArgument")[2]
        markers = self.marker_pattern.findall(ending)
        return TurnEnd(markers[-1] if markers and ending.endswith(markers[-1]) else "", surplus=surplus)

    def _ended_by_next_role(self, next_header: str) -> TurnEnd:
        marker = self.marker_pattern.search(next_header)
        if marker is None or next_header[: marker.start()].strip():
            return TurnEnd()
        return TurnEnd(marker[0], missing=next_header[: marker.end()])


def _respelt(message: Message, spelling: _Spelling) -> Message:
    message = {key: value for key, value in message.items() if key != "weight"}
    if "reasoning_content" in message:
        message[spelling.reasoning_key] = message.pop("reasoning_content")
    if spelling.content_as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if spelling.arguments_as_string and "tool_calls" in message:
        message["tool_calls"] = [_with_string_arguments(call) for call in message["tool_calls"]]
    return message


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}
