"""The registry of plug-ins: schedules, tensor plans, layers and sharding policies, each found by name."""

import functools
import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

ENTRY_POINT_GROUP = "trainer_ext.strategies"

# Imported when their kind is first used; a schedule must not cost the import of torch.
_BUILT_IN = {
    "schedule": ["strategies.pipeline.schedule.builtin"],
    "tensor_plan": ["strategies.tensor.families"],
    "layer": ["strategies.layers.linear", "strategies.tensor.layers", "strategies.conv.layers"],
    "sharding": ["strategies.sharding.replicated", "strategies.sharding.sharded"],
}
_entries: dict[str, dict[str, tuple[str, Any]]] = {kind: {} for kind in _BUILT_IN}
_inherited: set[tuple[str, str]] = set()


def register(kind: str, name: str, *, replace: bool = False) -> Callable[[T], T]:
    """A decorator that files a plug-in under `name`. Use it before you build the arguments.

    An installed package adds its own by naming a module in the entry-point group `trainer_ext.strategies`.

    | kind | the plug-in |
    | --- | --- |
    | `schedule` | A function from (stages, micro-batches, chunks on a rank) to each rank's list of `Job`s. |
    | `tensor_plan` | A function from a configuration to {pattern: style}, named after the model type. |
    | `layer` | A class whose instance replaces one module's `forward`. |
    | `sharding` | A subclass of `strategies.sharding.base.DataParallel`. That interface is not yet stable. |

    A layer that subclasses `ColumnLinear` or `RowLinear` becomes a style. For sequence parallelism, also register a
    subclass of it with `splits_tokens = True`, as `sequence_` and its name. The layer named `conv` splits convolutions,
    and is built as `cls(module, ranks)`.

    Args:
        kind: One of the above.
        name: It matches in any letter case.
        replace: Take the place of a plug-in of that name, which is otherwise an error.
    """

    def add(plug_in: T) -> T:
        is_built_in = getattr(plug_in, "__module__", None) in _BUILT_IN.get(kind, ())  # and so being imported
        entries = _entries[kind] if is_built_in else _entries_of(kind)
        if (kind, name.lower()) in _inherited and not replace:
            # The module that registered it in the launching process is being imported here too.
            _inherited.remove((kind, name.lower()))
            return plug_in
        if name.lower() in entries and not replace:
            raise ValueError(f"A {kind} named {name!r} is registered already. Pick another name, or pass replace=True.")
        entries[name.lower()] = (name, plug_in)
        return plug_in

    return add


def names(kind: str) -> list[str]:
    _load_installed()
    return [name for name, _ in _entries_of(kind).values()]


def find(kind: str, name: str) -> Any | None:
    _load_installed()
    return _entries_of(kind).get(name.lower(), (name, None))[1]


def lookup(kind: str, name: str) -> Any:
    plug_in = find(kind, name)
    if plug_in is None:
        raise ValueError(f"There is no {kind} named {name!r}. Known: {', '.join(names(kind))}.")
    return plug_in


def snapshot() -> list[tuple[str, str, Any]]:
    """The kind, name and value of each plug-in registered so far, for another process to `inherit`."""
    return [(kind, *entry) for kind, entries in _entries.items() for entry in entries.values()]


def inherit(plug_ins: list[tuple[str, str, Any]]) -> None:
    for kind, name, plug_in in plug_ins:
        entries = _entries_of(kind)
        if name.lower() not in entries:
            _inherited.add((kind, name.lower()))
        entries[name.lower()] = (name, plug_in)


def _entries_of(kind: str) -> dict[str, tuple[str, Any]]:
    if kind not in _BUILT_IN:
        raise ValueError(f"There is no kind of plug-in named {kind!r}. Known: {', '.join(_BUILT_IN)}.")
    for module in _BUILT_IN[kind]:
        importlib.import_module(module)
    return _entries[kind]


@functools.cache
def _load_installed() -> None:
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()
