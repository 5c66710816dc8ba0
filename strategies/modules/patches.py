"""Every change that we make to an object of the user's goes through here, so that it can be listed and undone."""

import contextlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from torch.utils.hooks import RemovableHandle

_UNSET: Any = object()


@dataclass(slots=True)
class _Patch:
    target: Any
    name: str
    value: Any
    before: Any  # `_UNSET` where the instance had no such attribute
    why: str
    rewrap: Callable[[Any], None] | None = None


@dataclass
class Suspendable:
    attributes: list[_Patch]
    hooks: list[Any]  # the handles

    @contextlib.contextmanager
    def without_attributes(self) -> Iterator[None]:
        """Inside, they are as they were before. Later patches over them are off too."""
        present = [vars(patch.target).get(patch.name, _UNSET) for patch in self.attributes]
        for patch in reversed(self.attributes):
            _assign(patch, patch.before)
        try:
            yield
        finally:
            for patch, value in zip(self.attributes, present, strict=True):
                _assign(patch, value)

    @contextlib.contextmanager
    def without_hooks(self, is_chosen: Callable[[dict[int, Any]], bool]) -> Iterator[None]:
        """Those in the tables for which `is_chosen` holds do nothing inside. They keep their places."""
        places = [(hook.hooks_dict_ref(), hook.id) for hook in self.hooks]
        idle = [(table, key, table[key]) for table, key in places if is_chosen(table)]
        for table, key, _ in idle:
            table[key] = _do_nothing
        try:
            yield
        finally:
            for table, key, hook in idle:
                table[key] = hook


class Patches:
    """Attributes and hooks that we have set. As a context manager, it undoes them on the way out."""

    def __init__(self) -> None:
        self._attributes: list[_Patch] = []  # those that are in place
        self._lifted: list[_Patch] | None = None
        self._classes: list[_Patch] = []
        self._hooks: list[tuple[RemovableHandle, str]] = []

    @contextlib.contextmanager
    def noted(self) -> Iterator["Suspendable"]:
        """The attributes and hooks that are set inside can be suspended later."""
        num_attributes = len(self._attributes)
        num_hooks = len(self._hooks)
        suspendable = Suspendable([], [])
        yield suspendable
        suspendable.attributes += self._attributes[num_attributes:]
        suspendable.hooks += [hook for hook, _ in self._hooks[num_hooks:]]

    def set(self, target: Any, name: str, value: Any, why: str, rewrap: Callable[[Any], None] | None = None) -> None:
        """On the instance, past any `__setattr__`: a module would register the value, and a config would save it.

        `rewrap` is for a value that calls the one below it. It is told if that changes while the patch is lifted.
        """
        if name == "__class__":
            self._classes.append(_Patch(target, name, value, type(target), why))
            target.__class__ = value
        else:
            self._attributes.append(_Patch(target, name, value, vars(target).get(name, _UNSET), why, rewrap))
            vars(target)[name] = value

    def keep(self, hook: RemovableHandle, why: str) -> None:
        """Takes what `register_forward_hook` and its kin return."""
        self._hooks.append((hook, why))

    @contextlib.contextmanager
    def recording(self, targets: Iterable[Any], why: str) -> Iterator[None]:
        """For the attributes that another library sets at our request."""
        before = [(target, dict(vars(target))) for target in targets]
        yield
        for target, old in before:
            changed = {name: value for name, value in vars(target).items() if old.get(name, _UNSET) is not value}
            self._attributes += [_Patch(target, name, changed[name], old.get(name, _UNSET), why) for name in changed]

    def undo(self) -> None:
        """Last first. Whatever the user has set over a patch stays."""
        self.lift()
        self._lifted = None
        while self._hooks:
            self._hooks.pop()[0].remove()
        while self._classes:
            patch = self._classes.pop()
            if type(patch.target) is patch.value:
                patch.target.__class__ = patch.before

    def lift(self, skipped: Iterable[_Patch] = ()) -> None:
        """Takes the attributes off, until `applied` puts them on again."""
        lifted = []
        while self._attributes:
            patch = self._attributes.pop()
            attributes = vars(patch.target)
            if attributes.get(patch.name, _UNSET) is not patch.value:
                continue  # the user has set another, and may have wrapped ours in it
            lifted.append(patch)
            if patch.before is _UNSET:
                del attributes[patch.name]
            else:
                attributes[patch.name] = patch.before
        self._lifted = [*skipped, *reversed(lifted)]

    @contextlib.contextmanager
    def applied(self, except_on: Container[Any] = ()) -> Iterator[None]:
        """Inside, lifted attributes are back, unless the user has set their own meanwhile. It runs in every step."""
        if self._lifted is None:
            yield
            return
        skipped = []
        for patch in self._lifted:
            attributes = vars(patch.target)
            present = attributes.get(patch.name, _UNSET)
            if patch.rewrap is not None and present is not patch.before:
                patch.before = present
                patch.rewrap(None if present is _UNSET else present)
            if present is patch.before and (patch.rewrap is not None or patch.target not in except_on):
                attributes[patch.name] = patch.value
                self._attributes.append(patch)
            else:
                skipped.append(patch)
        self._lifted = None
        try:
            yield
        finally:
            self.lift(skipped)

    def table(self) -> str:
        """What was set on which kind of object, over whose code, and why."""
        patches = [*self._attributes, *(self._lifted or ()), *self._classes]
        rows = Counter((type(each.target).__name__, each.name, _origin(each.before), each.why) for each in patches)
        rows.update(("", "a hook", "", why) for _, why in self._hooks)
        lines = [("count", "object", "attribute", "over", "why"), *((str(count), *row) for row, count in rows.items())]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _assign(patch: _Patch, value: Any) -> None:
    if value is _UNSET:
        vars(patch.target).pop(patch.name, None)
    else:
        vars(patch.target)[patch.name] = value


def _do_nothing(*_: Any) -> None:
    pass


def _origin(value: Any) -> str:
    return "" if value is _UNSET else getattr(value, "__qualname__", type(value).__name__)
