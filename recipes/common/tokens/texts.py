"""A row as the text that the model sees, and the ranges of it that are learned."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from recipes.common.mistakes import Mistake
from recipes.common.rows.columns import Row
from recipes.common.rows.messages import Message, is_answer
from recipes.common.tally import Tally
from recipes.common.tokens.templates import ChatTemplate, TemplateRefusal, TurnEnd

_END_OF_REASONING = "</think>"


class LabelledText(NamedTuple):
    place: str
    text: str
    answers: list[range] | None  # the characters to learn; None for all
    is_chat: bool = False  # a chat template writes its own special tokens


def labelled_texts(
    place: str, row: Row, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate | None, tally: Tally
) -> Iterator[LabelledText]:
    if "instruction" in row and template:
        roles = {"system": "system", "instruction": "user", "output": "assistant"}
        row = {"messages": [{"role": roles[part], "content": text} for part, text in row.items()]}
    elif "instruction" in row:
        prompt = "".join(f"{text}\n\n" for part, text in row.items() if part != "output")
        row = {"prompt": prompt, "completion": row["output"]}

    if "text" in row:
        yield LabelledText(place, row["text"], None)
    elif "prompt" in row:
        text = row["prompt"] + row["completion"]
        yield LabelledText(place, text, [range(len(row["prompt"]), len(text))])
    elif template:
        options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
        yield from _Chat(place, row["messages"], options, template, tally).texts()
    else:
        raise Mistake(
            f"{place}: this is a chat, and {tokenizer.name_or_path} has no chat template. Use a model that "
            "has one (often named Instruct or Chat), set chat_template, or give prompt and completion rows."
        )


class _Tag(NamedTuple):
    """A word that we add to one part of a message, to find that part in the template's output.

    Searching for the part itself would fail, since templates trim, escape and reorder what they write.
    """

    word: str
    turn: int
    part: str


class _Chat(NamedTuple):
    place: str
    messages: list[Message]
    options: dict[str, Any]
    template: ChatTemplate
    tally: Tally

    def texts(self) -> Iterator[LabelledText]:
        """An answer is what the template adds for an assistant's turn, beyond the prompt that asks for it.

        So each answer is learned after the text that the model will have when it generates.
        """
        text = ""
        answers: list[range] = []
        turn_end = TurnEnd()
        num_checked = 0
        dropped: set[str] = set()
        for turn, message in enumerate(self.messages):
            if turn == 0 or not is_answer(message):
                continue
            answered = self._render(self.messages[: turn + 1])
            dropped |= self._dropped_parts(num_checked, turn, answered)
            num_checked = turn + 1
            start = self._answer_start(turn, answered)
            if answers and not answered.startswith(text[: answers[-1].stop], 0, start):
                # The template rewrote the past, as those do that drop old reasoning. Learn both versions.
                yield self._finished(text, answers, turn_end)
                answers = []
            turn_end = self.template.turn_end(message)
            text = answered + turn_end.missing
            answers.append(range(start, len(text.removesuffix(turn_end.surplus).rstrip())))
        for part in sorted(dropped):
            self.tally.add(f"with {part} left out by the chat template", self.place)
        yield self._finished(text, answers, turn_end)

    def _finished(self, text: str, answers: list[range], turn_end: TurnEnd) -> LabelledText:
        """The last answer also takes in the tokenizer's end token, where the template writes it or we have to."""
        end_token = self.template.tokenizer.eos_token
        last = answers[-1]
        rest = text[last.stop :]
        if end_token and rest.strip() == end_token:
            last = range(last.start, len(text.rstrip()))
        elif end_token and not self.template.is_token(turn_end.marker) and not text.endswith(end_token, 0, last.stop):
            # `generate` stops only at a single token, and this tokenizer spells the template's marker out.
            text = text[: last.stop] + (rest if rest.isspace() else "") + end_token
            last = range(last.start, len(text))
        return LabelledText(self.place, text, [*answers[:-1], last], is_chat=True)

    def _render(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.template.render(messages, **self.options | options)
        except TemplateRefusal as error:
            raise Mistake(f"{self.place}: the model's chat template refuses this chat: {error}") from None

    def _answer_start(self, turn: int, answered: str) -> int:
        asked = self._render(self.messages[:turn], add_generation_prompt=True)
        if answered.startswith(asked):
            return len(asked)

        # The two may part ways in an earlier turn, so compare only what follows the last thing that was said.
        context, tags = _tagged(self.messages[:turn], 0, turn)
        tagged_asked = self._render(context, add_generation_prompt=True)
        tagged_answered = self._render([*context, self.messages[turn]])
        last_word = max((tag.word for tag in tags), key=tagged_answered.rfind, default="")
        header = tagged_asked.rpartition(last_word)[2]
        ending = tagged_answered.rpartition(last_word)[2]
        answer = ending[len(os.path.commonprefix([header, ending])) :]  # noqa: RUF071 (text, not paths)
        if last_word not in tagged_asked or last_word not in tagged_answered or not answered.endswith(answer):
            raise Mistake(
                f"{self.place}, message {turn + 1}: the chat template mixes this answer with the turns before it, so "
                "it cannot be learned alone. Set chat_template to another."
            )
        start = len(answered) - len(answer)
        # `<think>` and `</think>` part ways after their first character.
        marker = self.template.marker_pattern.match(answered, max(answered.rfind("<", 0, start), 0))
        return marker.start() if marker and marker.start() < start < marker.end() else start

    def _dropped_parts(self, first: int, last: int, answered: str) -> set[str]:
        """What the template leaves out of these turns. To drop a tool call or the answer in `last` is an error."""
        messages = self.messages[: last + 1]
        tagged, tags = _tagged(messages, first, last)
        text = self._render(tagged)
        dropped = set()
        for tag in tags:
            is_blank = tag.part.startswith("a turn") and not messages[tag.turn]["content"].strip()
            is_old_reasoning = tag.part == "reasoning" and tag.turn != last  # which many templates drop by design
            if tag.word in text or is_blank or is_old_reasoning:
                continue
            if tag.part in ("the answer", "a tool call"):
                raise Mistake(
                    f"{self.place}, message {tag.turn + 1}: the chat template of "
                    f"{self.template.tokenizer.name_or_path} leaves out {tag.part}, so the model would never see it. "
                    "Use a model whose template writes such turns, or remove them from the data."
                )
            dropped.add(tag.part)
        if first == 0 and self.options["tools"] and answered == self._render(messages, tools=None):
            dropped.add("the list of tools")
        return dropped


def _tagged(messages: list[Message], first: int, answer_turn: int) -> tuple[list[Message], list[_Tag]]:
    """A copy with a tag at the end of each part, from the turn `first` on."""
    tags: list[_Tag] = []

    def new_tag(turn: int, part: str) -> str:
        tags.append(_Tag(f"TrainerExtTag{len(tags)}x", turn, part))
        return tags[-1].word

    copies = [dict(message) for message in messages]
    for turn, message in enumerate(copies[first:], first):
        if _END_OF_REASONING in message["content"] and message["role"] == "assistant":
            tagged_end = new_tag(turn, "reasoning") + _END_OF_REASONING
            message["content"] = message["content"].replace(_END_OF_REASONING, tagged_end)
        if "reasoning_content" in message:
            message["reasoning_content"] += new_tag(turn, "reasoning")
        # A remark beside a tool call may change how the call is written, so we add none.
        if message["content"].strip() or "tool_calls" not in message:
            part = "the answer" if turn == answer_turn else f"a turn of the {message['role']}"
            message["content"] += new_tag(turn, part)
        for index, call in enumerate(calls := list(message.get("tool_calls", ()))):
            # Last, whether or not the template sorts the arguments.
            arguments = call["function"]["arguments"] | {"zzz_tag": new_tag(turn, "a tool call")}
            calls[index] = call | {"function": call["function"] | {"arguments": arguments}}
            message["tool_calls"] = calls
    return copies, tags
