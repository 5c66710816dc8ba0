"""The shapes that a row can have, and the columns that fill each."""

import functools
import itertools
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from recipes.common.mistakes import Mistake

Row = dict[str, Any]
Placed = tuple[str, Any]  # where it is, such as "train.csv, line 7", and what is there
Kind = Literal["chat", "completion", "instruction", "preference", "text", "tokens"]


class _Shape(NamedTuple):
    kind: Kind
    parts: dict[str, tuple[str, ...]]  # each part that a row needs, and the names that its column may have


class Match(NamedTuple):
    """A shape's columns, as a record spells them."""

    kind: Kind
    parts: dict[str, str]
    extras: dict[str, str]


_CHAT = ("messages", "conversations", "conversation")
_SHAPES = (  # best first
    _Shape("preference", {"history": _CHAT[1:], "completion": ("chosen",)}),
    _Shape("chat", {"messages": _CHAT}),
    _Shape("completion", {"prompt": ("prompt",), "completion": ("completion",)}),
    _Shape("preference", {"prompt": ("prompt",), "completion": ("chosen",)}),
    _Shape("instruction", {"instruction": ("instruction",), "output": ("output", "response")}),
    _Shape("instruction", {"instruction": ("instruction", "question", "input"), "output": ("chosen",)}),
    _Shape("preference", {"completion": ("chosen",), "rejected": ("rejected",)}),
    _Shape("text", {"text": ("text",)}),
    _Shape("tokens", {"input_ids": ("input_ids",)}),
)
_CHAT_EXTRAS: dict[str, tuple[str, ...]] = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}
_EXTRAS: dict[Kind, dict[str, tuple[str, ...]]] = {
    "chat": _CHAT_EXTRAS,
    "completion": _CHAT_EXTRAS | {"label": ("label",)},
    "instruction": _CHAT_EXTRAS | {"input": ("input",), "context": ("context",), "history": ("history",)},
    "preference": _CHAT_EXTRAS,
    "text": {},
    "tokens": {
        name: (name,) for name in ("labels", "attention_mask", "completion_mask", "assistant_masks", "position_ids")
    },
}


@dataclass
class Columns:
    text_column: str | None = field(default=None, metadata={"help": "the column of plain text"})
    prompt_column: str | None = field(default=None, metadata={"help": "the column of prompts"})
    completion_column: str | None = field(default=None, metadata={"help": "the column of answers"})
    messages_column: str | None = field(default=None, metadata={"help": "the column of chat messages"})

    def find(self, names: Iterable[str], place: str) -> list[Match]:
        """The shapes that `names` can fill, best first."""
        spellings: dict[str, list[str]] = {}
        for name in names:
            spellings.setdefault(folded(name), []).append(name)

        def present(known: tuple[str, ...]) -> list[list[str]]:
            return [spellings[name] for name in known if name in spellings]

        matches: list[Match] = []
        for kind, wanted in self._shapes():
            for found in itertools.product(*map(present, wanted.values())):
                parts = dict(zip(wanted, found, strict=True))
                extras = {part: each for part, known in _EXTRAS[kind].items() for each in present(known)[:1]}
                extras = {part: each for part, each in extras.items() if each not in found}
                for same in (*found, *extras.values()):
                    if len(same) > 1 and not matches:
                        raise Mistake(f"{place}: the columns {same} have the same name. Rename all but one.")
                matches.append(Match(kind, *({part: same[0] for part, same in x.items()} for x in (parts, extras))))
        return matches

    def missing(self, names: Iterable[str], place: str) -> Mistake:
        wanted = ", or ".join(
            " and ".join(repr(known[0]) for known in shape.parts.values())
            for shape in self._shapes()
            if ("chosen",) not in shape.parts.values() or self.completion_column or "rejected" in shape.parts
        )
        found = ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"
        return Mistake(
            f"{place}: a row needs the columns {wanted}. Found: {found}. Rename them, or say which to use "
            "with --text_column, --prompt_column and --completion_column, or --messages_column."
        )

    def _shapes(self) -> list[_Shape] | tuple[_Shape, ...]:
        shapes = []
        if self.messages_column:
            shapes.append(_Shape("chat", {"messages": (folded(self.messages_column),)}))
        if self.prompt_column or self.completion_column:
            prompt, answer = folded(self.prompt_column or "prompt"), folded(self.completion_column or "completion")
            if prompt == "instruction":  # Alpaca, whose `input` belongs to the prompt
                shapes.append(_Shape("instruction", {"instruction": (prompt,), "output": (answer,)}))
            else:
                shapes.append(_Shape("completion", {"prompt": (prompt,), "completion": (answer,)}))
        if self.text_column:
            shapes.append(_Shape("text", {"text": (folded(self.text_column),)}))
        if len(shapes) > 1:
            names = ("messages_column", "prompt_column", "completion_column", "text_column")
            flags = " and ".join(f"--{name}" for name in names if getattr(self, name))
            raise Mistake(f"{flags} describe different kinds of row. Keep the flags of one kind.")
        return shapes or _SHAPES


@functools.lru_cache(maxsize=1024)
def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
