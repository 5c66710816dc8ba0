"""The formats that a row can have, and the columns that fill each."""

import functools
import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from recipes.common.mistakes import Mistake

Row = dict[str, Any]
PlacedRow = tuple[str, Row]  # where it is, such as "train.csv, line 7", and what is there
Kind = Literal["chat", "completion", "instruction", "preference", "text", "tokens"]

# Each part of a row, such as its prompt, and the names that its column may have.
_ColumnNames = dict[str, tuple[str, ...]]


class _Format(NamedTuple):
    kind: Kind
    required: _ColumnNames


class ColumnMatch(NamedTuple):
    """A format that a record fills, with the record's own name for the column of each part."""

    kind: Kind
    required: dict[str, str]
    optional: dict[str, str]


_CHAT = ("messages", "conversations", "conversation")
_QUESTION = ("instruction", "question", "query", "problem")
_CHOSEN = ("chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output", "response_j")
_REJECTED = (
    *("rejected", "rejected_response", "response_rejected"),
    *("rejected_messages", "non_preferred_output", "response_k"),
)
_FORMATS = (  # best first
    _Format("preference", {"messages": _CHAT, "chosen": _CHOSEN}),
    _Format("chat", {"messages": _CHAT}),
    _Format("completion", {"prompt": ("prompt",), "completion": ("completion",)}),
    _Format("preference", {"prompt": ("prompt",), "chosen": _CHOSEN}),
    _Format("instruction", {"instruction": ("instruction",), "output": ("output", "response")}),
    _Format("preference", {"instruction": (*_QUESTION, "input"), "chosen": _CHOSEN}),
    _Format("preference", {"chosen": _CHOSEN, "rejected": _REJECTED}),
    _Format("text", {"text": ("text",)}),
    _Format("tokens", {"input_ids": ("input_ids",)}),
)

_CHAT_PARTS: _ColumnNames = {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "rejected": _REJECTED,
}
_INSTRUCTION_PARTS: _ColumnNames = {"input": ("input",), "context": ("context",), "history": ("history",)}
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_OPTIONAL: dict[Kind, _ColumnNames] = {
    "chat": _CHAT_PARTS,
    "completion": _CHAT_PARTS,
    "instruction": _CHAT_PARTS | _INSTRUCTION_PARTS,
    "preference": _CHAT_PARTS | _INSTRUCTION_PARTS | {"prompt": ("prompt",), "instruction": _QUESTION},
    "text": {},
    "tokens": {name: (name,) for name in ("labels", "attention_mask", "position_ids", *TOKEN_MASKS)},
}


@dataclass
class Columns:
    text_column: str | None = field(default=None, metadata={"help": "the column of plain text"})
    prompt_column: str | None = field(default=None, metadata={"help": "the column of prompts"})
    completion_column: str | None = field(default=None, metadata={"help": "the column of answers"})
    messages_column: str | None = field(default=None, metadata={"help": "the column of chat messages"})

    @property
    def are_named(self) -> bool:
        return any((self.text_column, self.prompt_column, self.completion_column, self.messages_column))

    def find(self, names: Iterable[str], place: str) -> list[ColumnMatch]:
        """The formats that `names` can fill, best first."""
        spellings: dict[str, list[str]] = {}
        for name in names:
            spellings.setdefault(normalised(name), []).append(name)

        matches: list[ColumnMatch] = []
        for kind, wanted in self._formats():
            present = [[name for name in known if name in spellings] for known in wanted.values()]
            for found in itertools.product(*present):
                required = dict(zip(wanted, found, strict=True))
                optional: dict[str, str] = {}
                for part, known in _OPTIONAL[kind].items():
                    unused = [name for name in known if name in spellings and name not in found]
                    if unused and part not in required:
                        optional[part] = unused[0]
                for name in (*found, *optional.values()):
                    if len(spellings[name]) > 1 and not matches:
                        raise Mistake(f"{place}: the columns {spellings[name]} have the same name. Rename all but one.")
                as_spelt = ({part: spellings[name][0] for part, name in each.items()} for each in (required, optional))
                matches.append(ColumnMatch(kind, *as_spelt))
        return matches

    def missing(self, names: Iterable[str], place: str) -> Mistake:
        wanted = ", or ".join(
            " and ".join(repr(known[0]) for known in each.required.values())
            for each in self._formats()
            if each.kind != "preference" or "rejected" in each.required
        )
        found = ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"
        return Mistake(
            f"{place}: a row needs the columns {wanted}. Found: {found}. Rename them, or say which to use "
            "with --text_column, --prompt_column and --completion_column, or --messages_column."
        )

    def _formats(self) -> Sequence[_Format]:
        formats: list[list[_Format]] = []
        if self.messages_column:
            messages = {"messages": (normalised(self.messages_column),)}
            formats.append([_Format("preference", {**messages, "chosen": _CHOSEN}), _Format("chat", {**messages})])
        if self.prompt_column or self.completion_column:
            formats.append(self._prompt_formats())
        if self.text_column:
            formats.append([_Format("text", {"text": (normalised(self.text_column),)})])
        if len(formats) > 1:
            names = ("messages_column", "prompt_column", "completion_column", "text_column")
            flags = " and ".join(f"--{name}" for name in names if getattr(self, name))
            raise Mistake(f"{flags} describe different kinds of row. Keep the flags of one kind.")
        return formats[0] if formats else _FORMATS

    def _prompt_formats(self) -> list[_Format]:
        prompt = (normalised(self.prompt_column or "prompt"),)
        answer = (normalised(self.completion_column or "completion"),)
        if prompt == ("instruction",):  # Alpaca, whose `input` belongs to the prompt
            question_part = "instruction"
            named = _Format("instruction", {"instruction": prompt, "output": answer})
        else:
            question_part = "prompt"
            named = _Format("completion", {"prompt": prompt, "completion": answer})
        if self.completion_column:
            return [named]
        return [named, _Format("preference", {question_part: prompt, "chosen": _CHOSEN})]


@functools.lru_cache(maxsize=1024)
def normalised(name: str) -> str:
    """Names match in any letter case, however their accents are stored."""
    return unicodedata.normalize("NFC", name).strip().casefold()
