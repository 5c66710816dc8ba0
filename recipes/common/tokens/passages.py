"""A row as the text that the model sees, and the stretches of it that are learned."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from recipes.common.mistakes import Mistake
from recipes.common.rows.columns import Row
from recipes.common.rows.messages import Message, is_answer
from recipes.common.tally import Tally

_END_OF_REASONING = "</think>"


class Passage(NamedTuple):
    place: str
    text: str
    answers: list[range] | None  # the characters to learn; None for all
    is_chat: bool = False  # a chat template writes its own special tokens


def passages(place: str, row: Row, tokenizer: PreTrainedTokenizerBase, tally: Tally) -> Iterator[Passage]:
    if "instruction" in row and tokenizer.chat_template:
        roles = {"system": "system", "instruction": "user", "output": "assistant"}
        row = {"messages": [{"role": roles[part], "content": text} for part, text in row.items()]}
    elif "instruction" in row:
        prompt = "".join(f"{text}\n\n" for part, text in row.items() if part != "output")
        row = {"prompt": prompt, "completion": row["output"]}

    if "text" in row:
        yield Passage(place, row["text"], None)
    elif "prompt" in row:
        text = row["prompt"] + row["completion"]
        yield Passage(place, text, [range(len(row["prompt"]), len(text))])
    elif tokenizer.chat_template:
        yield from _Chat(place, row["messages"], row.get("tools"), tokenizer, tally).passages()
    else:
        raise Mistake(
            f"{place}: this is a chat, and {tokenizer.name_or_path} has no chat template. Use a model that "
            "has one (often named Instruct or Chat), set chat_template, or give prompt and completion rows."
        )


class _Chat(NamedTuple):
    place: str
    messages: list[Message]
    tools: list[dict] | None
    tokenizer: PreTrainedTokenizerBase
    tally: Tally

    def passages(self) -> Iterator[Passage]:
        """An answer is what the template adds for an assistant's turn, beyond the prompt that asks for it."""
        text = ""
        num_checked = 0
        answers: list[range] = []
        dropped: set[str] = set()
        for turn, message in enumerate(self.messages):
            if turn == 0 or not is_answer(message):
                continue
            asked, answered = self._render(self.messages[:turn], asking=True), self._render(self.messages[: turn + 1])
            if (
                not num_checked
                and self.tools
                and answered == self._replace(tools=None)._render(self.messages[: turn + 1])
            ):
                dropped.add("the list of tools")
            dropped |= self._dropped(num_checked, turn)
            num_checked = turn + 1
            if not answered.startswith(text):
                # The template rewrote the past, as those do that drop old reasoning. Learn both versions.
                yield Passage(self.place, text, answers, is_chat=True)
                answers = []
            text = answered.rstrip()
            shared = os.path.commonprefix([asked, answered])  # noqa: RUF071 (text, not paths)
            answers.append(range(len(shared), len(text)))
        for what in sorted(dropped):
            self.tally.add(f"with {what} left out by the chat template", self.place)
        yield Passage(self.place, text, answers, is_chat=True)

    def _render(self, messages: list[Message], asking: bool = False) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tools=self.tools,  # type: ignore[arg-type]
                    tokenize=False,
                    add_generation_prompt=asking,
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Mistake(f"{self.place}: the model's chat template refuses this chat: {error}") from None

    def _dropped(self, first: int, last: int) -> set[str]:
        """What the template leaves out of these turns. To drop a tool call or the answer in `last` is an error.

        Templates trim, escape and reorder what they write, so we render a copy with a mark in each part.
        """
        marks: dict[str, tuple[int, str]] = {}

        def mark(turn: int, what: str) -> str:
            marks[name := f"TrainerExtMark{len(marks)}x"] = (turn, what)
            return name

        marked = [dict(message) for message in self.messages[: last + 1]]
        for turn, message in enumerate(marked[first:], first):
            if message["content"].strip():
                message["content"] += mark(turn, "the answer" if turn == last else f"a turn of the {message['role']}")
            for index, call in enumerate(calls := list(message.get("tool_calls", ()))):
                arguments = call["function"]["arguments"] | {"mark": mark(turn, "a tool call")}
                calls[index] = call | {"function": call["function"] | {"arguments": arguments}}
                message["tool_calls"] = calls
        answer = marked[last]
        if _END_OF_REASONING in answer["content"]:
            answer["content"] = answer["content"].replace(
                _END_OF_REASONING, mark(last, "reasoning") + _END_OF_REASONING
            )
        for key in answer.keys() & {"reasoning", "reasoning_content", "thinking"}:
            answer[key] = answer[key] and f"{answer[key]}{mark(last, 'reasoning')}"

        text = self._render(marked)
        dropped = [each for name, each in marks.items() if name not in text]
        for turn, what in dropped:
            if what in ("the answer", "a tool call"):
                raise Mistake(
                    f"{self.place}, message {turn + 1}: the chat template of {self.tokenizer.name_or_path} leaves out "
                    f"{what}, so the model would never see it. Use a model whose template writes such turns, or "
                    "remove them from the data."
                )
        return {what for _, what in dropped}
