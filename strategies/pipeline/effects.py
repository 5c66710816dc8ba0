"""A module's side effects: what it writes to the lists and mappings among its arguments, such as shared keys.

A chunk that skips the module repeats these writes.
"""

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

Shared = dict[Any, Any]  # containers, by an argument's position or keyword, or by `Collected`
Writes = dict[Any, dict[Any, Any]]  # for each of those, entries by index or key


class Collected(NamedTuple):
    """Names a list of outputs that the model's caller has asked for."""

    name: str


def shared_containers(args: tuple[Any, ...], kwargs: dict[str, Any], collected: Mapping[str, list[Any]]) -> Shared:
    given = (*enumerate(args), *kwargs.items(), *((Collected(name), each) for name, each in collected.items()))
    return {place: each for place, each in given if isinstance(each, list | MutableMapping)}


def snapshot(shared: Shared) -> Writes:
    return {place: dict(enumerate(each) if isinstance(each, list) else each) for place, each in shared.items()}


def writes_since(before: Writes, shared: Shared) -> Writes:
    writes = {}
    for place, now in snapshot(shared).items():
        old = before[place]
        if changed := {key: value for key, value in now.items() if key not in old or old[key] is not value}:
            writes[place] = changed
    return writes


def apply_writes(shared: Shared, writes: Writes) -> None:
    for place, changed in writes.items():
        container = shared[place]
        for key, value in changed.items():
            if isinstance(container, list) and key == len(container):
                container.append(value)
            else:
                container[key] = value
