"""Every change that we make to an object of the user's goes through here, so that it can be listed and undone."""

from collections import Counter
from typing import Any, NamedTuple, Self

from torch.utils.hooks import RemovableHandle

_UNSET: Any = object()


class _Patch(NamedTuple):
    target: Any
    name: str
    value: Any
    before: Any  # `_UNSET` where the instance had no such attribute
    why: str


class Patches:
    """Attributes and hooks that we have set. As a context manager, it undoes them on the way out."""

    def __init__(self) -> None:
        self._patches: list[_Patch] = []
        self._hooks: list[tuple[RemovableHandle, str]] = []

    def set(self, target: Any, name: str, value: Any, why: str) -> None:
        """On the instance, past any `__setattr__`: a module would register the value, and a config would save it."""
        before = type(target) if name == "__class__" else vars(target).get(name, _UNSET)
        self._patches.append(_Patch(target, name, value, before, why))
        _write(target, name, value)

    def keep(self, hook: RemovableHandle, why: str) -> None:
        """Takes what `register_forward_hook` and its kin return."""
        self._hooks.append((hook, why))

    def undo(self) -> None:
        """Last first. Whatever the user has set over a patch stays."""
        while self._hooks:
            self._hooks.pop()[0].remove()
        while self._patches:
            target, name, value, before, _ = self._patches.pop()
            if (type(target) if name == "__class__" else vars(target).get(name, _UNSET)) is value:
                _write(target, name, before)

    def table(self) -> str:
        """What was set on which kind of object, over whose code, and why."""
        rows = Counter(
            (type(each.target).__name__, each.name, _origin(each.before), each.why) for each in self._patches
        )
        rows.update(("", "a hook", "", why) for _, why in self._hooks)
        lines = [("count", "object", "attribute", "over", "why"), *((str(count), *row) for row, count in rows.items())]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _write(target: Any, name: str, value: Any) -> None:
    if name == "__class__":
        target.__class__ = value
    elif value is _UNSET:
        del vars(target)[name]
    else:
        vars(target)[name] = value


def _origin(value: Any) -> str:
    return "" if value is _UNSET else getattr(value, "__qualname__", type(value).__name__)
