"""Finds what a user's hooks and modules keep as a layer runs, so that later pipeline stages can be given it too.

They keep it in something that their code can reach: an attribute, a list, a dict, a variable of a closure, a global
of their own file or of another. Every stage runs the same script, so the path from the module to that place is
the same on all. Of what another installed package keeps, only tensors count: the rest may be a logger's own affairs.
"""

import contextlib
import functools
import operator
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from strategies import compat
from strategies.modules.known_code import (
    closure_of,
    hooks_of,
    is_known_file,
    is_known_function,
    names_in,
    unknown_modules,
)
from strategies.refusal import PipelineRefusal

_MAX_DEPTH = 7
_MAX_ENTRIES = 10_000  # a larger mapping is data, such as a vocabulary
_MAX_SEARCHED = 256  # entries of a list that may hold further state, such as one for each layer
_MAX_FOREIGN = 200  # holders inside other packages, the nearest first
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_PLAIN = (Tensor, bool, int, float, str, type(None), np.ndarray, np.generic)
_HOLDERS = (list, tuple, deque, dict, SimpleNamespace, MethodType, functools.partial, nn.Module)
_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers"}
MISSING: Any = object()


class Kept(NamedTuple):
    """Names a place that was written to. Its first key is a module's name."""

    path: tuple[Any, ...]
    is_list: bool  # the writes are appended


@dataclass(frozen=True)
class _ModuleKey:
    """Stands for a module that is a key in a user's mapping."""

    name: str


@dataclass
class _Snapshot:
    path: tuple[Any, ...]
    holder: Any
    before: Any  # its entries
    versions: dict[Any, int | None]  # of the entries, since a tensor may be added to in place
    is_foreign: bool  # it lies inside another package

    def changes(self) -> Iterator[tuple[Any, Any, bool]]:
        holder, before = self.holder, self.before
        if isinstance(before, list):
            num_old = _num_old_entries(holder, before)
            yield from ((index, holder[index], True) for index in range(num_old, len(holder)))
            if isinstance(holder, deque):
                return
            before = dict(enumerate(before[:_MAX_SEARCHED]))
        for key, value in entries_of(holder).items():
            is_same = value is before.get(key, MISSING) and _version(value) == self.versions.get(key)
            was_listed = key in self.versions or not isinstance(holder, list)
            if not is_same and was_listed and not callable(value):
                yield key, value, False


class UserState:
    """All that the code of `modules` can reach, as it is now. `names` has those of the model's modules."""

    def __init__(self, modules: Iterable[nn.Module], names: Mapping[nn.Module, str]) -> None:
        self._names = names
        self._snapshots: list[_Snapshot] = []
        queue: list[tuple[tuple[Any, ...], Any]] = [((names[module],), module) for module in modules]
        packages = {package_of(each) for _, module in queue for each in (module, *_own_hooks(module))}
        foreign: list[tuple[tuple[Any, ...], Any]] = []
        seen: set[int] = set()
        for path, each in self._walk(queue, seen, is_foreign=False):
            if may_hold(each, packages):
                queue.append((path, each))
            elif _is_unknown_object(each):
                foreign.append((path, each))
        for path, each in self._walk(foreign, seen, is_foreign=True):
            if len(foreign) < _MAX_FOREIGN and (isinstance(each, _HOLDERS) or _is_unknown_object(each)):
                foreign.append((path, each))

    def _walk(
        self, queue: list[tuple[tuple[Any, ...], Any]], seen: set[int], is_foreign: bool
    ) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Takes a snapshot of each holder, and yields its entries. The caller adds to `queue` on the way."""
        for path, holder in queue:
            if id(holder) in seen:
                continue
            seen.add(id(holder))
            entries = entries_of(holder)
            versions = {key: _version(each) for key, each in entries.items()}
            before = list(holder) if isinstance(holder, list | deque) else entries
            self._snapshots.append(_Snapshot(path, holder, before, versions, is_foreign))
            if len(path) < _MAX_DEPTH:
                yield from (((*path, key), each) for key, each in entries.items())

    def writes(self) -> dict[Kept, dict[Any, Any]]:
        """What has changed since, in a form that can be sent."""
        writes: dict[Kept, dict[Any, Any]] = {}
        for snapshot, key, value, is_appended in self._changes():
            path = tuple(map(self._portable, (*snapshot.path, key)))
            if all(isinstance(leaf, (*_PLAIN, _ModuleKey)) for leaf in compat.tree_leaves((path, value))):
                writes.setdefault(Kept(path[:-1], is_appended), {})[path[-1]] = value
            elif _has_graph(_leaves_inside(value)):
                raise PipelineRefusal(
                    f"Your code in {snapshot.path[0]} keeps a tensor in a {type(value).__name__}, which cannot be sent "
                    "to the stage that runs the loss. Keep it in a list or in a dict with string keys."
                )
        return writes

    def take_back(self, *, everything: bool = False, appends: bool = False) -> None:
        """Undoes the writes that are part of a micro-batch's graph, for a stage on which the loss never clears them."""
        for snapshot, key, value, is_appended in reversed(list(self._changes())):
            holder, before = snapshot.holder, snapshot.before
            if is_appended:
                if everything or appends or _has_graph(value):
                    del holder[key]
            elif everything or _has_graph(value):
                assign(holder, key, before[key] if isinstance(before, list) else before.get(key, MISSING))

    def _changes(self) -> Iterator[tuple[_Snapshot, Any, Any, bool]]:
        """Each with its key, its value, and whether that was appended."""
        for snapshot in self._snapshots:
            for key, value, is_appended in snapshot.changes():
                if not snapshot.is_foreign or any(isinstance(leaf, Tensor) for leaf in _leaves_inside(value)):
                    yield snapshot, key, value, is_appended

    def _portable(self, key: Any) -> Any:
        return _ModuleKey(self._names[key]) if isinstance(key, nn.Module) and key in self._names else key


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """For a trial that runs the user's code, whose loss would otherwise find the trial's tensors."""
    state = UserState(unknown_modules(model), {module: name for name, module in model.named_modules()})
    try:
        yield
    finally:
        state.take_back(everything=True)


def repeat_write(place: Kept, entries: dict[Any, Any], names: Mapping[nn.Module, str]) -> None:
    """Does nothing where this rank lacks the hook that wrote."""
    if not names:
        return
    modules = {name: module for module, name in names.items()}
    name, *path = place.path
    keys = [modules[key.name] if isinstance(key, _ModuleKey) else key for key in path]
    holder: Any = modules[name]
    for depth, key in enumerate(keys, 1):
        if isinstance(holder, dict) and key not in holder:  # the loss has emptied it
            holder[key] = [] if place.is_list and depth == len(keys) else {}
        holder = entries_of(holder).get(key)
        if holder is None:
            return
    for key, value in entries.items():
        if place.is_list or (isinstance(holder, list) and key >= len(holder)):
            holder.append(value)
        else:
            assign(holder, modules[key.name] if isinstance(key, _ModuleKey) else key, value)


def entries_of(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder) if len(holder) < _MAX_ENTRIES else {}
    if isinstance(holder, list | tuple | deque):
        return dict(enumerate(holder)) if len(holder) <= _MAX_SEARCHED else {}
    if isinstance(holder, MethodType):
        return {"__self__": holder.__self__, "__func__": holder.__func__}
    if isinstance(holder, functools.partial):
        return {"func": holder.func, **dict(enumerate(holder.args)), **holder.keywords}
    if isinstance(holder, FunctionType):
        names = sorted(names_in(holder.__code__) & holder.__globals__.keys())
        named = {name: holder.__globals__[name] for name in names} | closure_of(holder)
        dotted = {key: vars(file)[key.rpartition(".")[2]] for key, file in _globals_elsewhere(holder).items()}
        return {**dict(enumerate(holder.__defaults__ or ())), **named, **dotted}
    entries: dict[Any, Any] = dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, nn.Module):
        entries = {key: each for key, each in entries.items() if key not in _TORCHS_OWN}
        entries |= dict(enumerate([type(holder).forward, *_own_hooks(holder)]))
    return entries if isinstance(holder, type) else entries | {"__class__": type(holder)}


def assign(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, type):
        delattr(holder, key) if value is MISSING else setattr(holder, key, value)
        return
    if isinstance(holder, list | deque):
        holder[key] = value
        return
    if isinstance(holder, FunctionType) and "." in str(key):
        holder = _globals_elsewhere(holder, with_unset=True)[key]
        key = key.rpartition(".")[2]
    if isinstance(holder, FunctionType) and key in holder.__code__.co_freevars:
        cell: Any = (holder.__closure__ or ())[holder.__code__.co_freevars.index(key)]
        cell.cell_contents = None if value is MISSING else value
        return
    entries = holder.__globals__ if isinstance(holder, FunctionType) else holder
    entries = entries if isinstance(entries, dict) else vars(entries)
    if value is MISSING:
        del entries[key]
    else:
        entries[key] = value


def _globals_elsewhere(function: FunctionType, with_unset: bool = False) -> dict[str, ModuleType]:
    """What the function may name in other files than our libraries', such as `stats.losses`, each with its file."""
    names = sorted(names_in(function.__code__))
    imported = {name: function.__globals__.get(name, sys.modules.get(name)) for name in names} | closure_of(function)
    queue = list(imported.items())
    found: dict[str, ModuleType] = {}
    for path, file in queue:  # it grows on the way
        if isinstance(file, ModuleType) and path.count(".") < 3 and not is_known_file(file.__name__):
            inside = {f"{path}.{name}": vars(file)[name] for name in names if name in vars(file)}
            found |= dict.fromkeys([f"{path}.{name}" for name in names] if with_unset else inside, file)
            queue += inside.items()
    return found


def _num_old_entries(now: list[Any] | deque[Any], before: list[Any]) -> int:
    """A full deque drops its oldest entries as it grows."""
    if isinstance(now, list) or now.maxlen is None:
        return len(before)
    kept = (before[dropped:] for dropped in range(len(before) + 1))
    return next(len(each) for each in kept if len(each) <= len(now) and all(map(operator.is_, each, now)))


def _own_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in hooks_of(module) if not is_known_function(hook)]


def may_hold(value: Any, packages: set[str]) -> bool:
    """Whether it is a container, or an object of the user's own files or of `packages`."""
    if isinstance(value, _HOLDERS):
        return True
    if not _is_unknown_object(value):
        return False
    file = getattr(sys.modules.get(package_of(value)), "__file__", None) or ""
    return package_of(value) in packages or not file.startswith(_INSTALLED)


def _is_unknown_object(value: Any) -> bool:
    code = value if isinstance(value, FunctionType | type) else type(value)
    return not (isinstance(value, _PLAIN) or is_known_function(code))


def _leaves_inside(value: Any) -> list[Any]:
    """With the attributes of any objects among them."""
    leaves = compat.tree_leaves(value)
    return compat.tree_leaves(
        [leaf if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", leaf) for leaf in leaves]
    )


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _version(value: Any) -> int | None:
    return compat.version_of(value) if compat.is_plain_tensor(value) and not value.is_inference() else None


def _has_graph(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in compat.tree_leaves(value))
