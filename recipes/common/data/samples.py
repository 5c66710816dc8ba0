"""Data that every Python ships: the language reference as text, and the built-ins' docstrings as chat."""

import builtins
import inspect
import itertools
import pydoc_data.topics
from collections.abc import Iterator

from recipes.common.rows.columns import PlacedRow

_ROW_CHARACTERS = 1000


def reference_texts() -> Iterator[PlacedRow]:
    # Topics quote each other whole, and a repeat would leak held-out text into training.
    seen: set[str] = set()
    for topic, text in sorted(pydoc_data.topics.topics.items()):
        excerpt = ""
        for paragraph in text.strip().split("\n\n"):
            if paragraph in seen:
                continue
            seen.add(paragraph)
            excerpt += paragraph + "\n\n"
            if len(excerpt) >= _ROW_CHARACTERS:
                yield f"topic {topic}", {"text": excerpt.strip()}
                excerpt = ""
        if excerpt.strip():
            yield f"topic {topic}", {"text": excerpt.strip()}


def docstring_chats() -> Iterator[PlacedRow]:
    added_by_site = {"copyright", "credits", "exit", "help", "license", "quit"}
    subjects = {name: value for name, value in vars(builtins).items() if name not in added_by_site}
    for kind in (str, list, dict, set, int, float):
        subjects |= {f"{kind.__name__}.{name}": getattr(kind, name) for name in vars(kind) if name[0] != "_"}
    for name, subject in sorted(subjects.items()):
        answer = inspect.getdoc(subject)
        if answer and callable(subject) and not name.startswith("_"):
            question = {"role": "user", "content": f"What is `{name}` in Python?"}
            yield f"docstring of {name}", {"messages": [question, {"role": "assistant", "content": answer}]}


def docstring_pairs() -> Iterator[PlacedRow]:
    """The rejected answer is that to another question."""
    chats = list(docstring_chats())
    for index, (place, chat) in enumerate(chats):
        question, answer = chat["messages"]
        other = chats[index - len(chats) // 2][1]["messages"][1]
        yield place, {"prompt": [question], "chosen": [answer], "rejected": [other]}


def sums() -> Iterator[PlacedRow]:
    for first, second in itertools.product(range(5, 20), repeat=2):
        yield f"{first} + {second}", {"prompt": f"{first} + {second} =", "completion": f" {first + second}"}
