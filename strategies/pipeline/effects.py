"""What a module leaves behind besides its output: entries in the lists and mappings that it shares with others."""

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

Shared = dict[Any, Any]  # containers, by where a module finds them
Writes = dict[Any, dict[Any, Any]]


class Collected(NamedTuple):
    """Names a list of outputs that the model's caller has asked for."""

    name: str


def shared_containers(args: tuple[Any, ...], kwargs: dict[str, Any], collected: Mapping[str, list[Any]]) -> Shared:
    given = (*enumerate(args), *kwargs.items(), *((Collected(name), each) for name, each in collected.items()))
    return {place: each for place, each in given if isinstance(each, list | MutableMapping)}


def entries(shared: Shared) -> Writes:
    return {place: dict(enumerate(each) if isinstance(each, list) else each) for place, each in shared.items()}


def writes_since(before: Writes, shared: Shared) -> Writes:
    changed = {
        place: {key: value for key, value in now.items() if before[place].get(key, before) is not value}
        for place, now in entries(shared).items()
    }
    return {place: each for place, each in changed.items() if each}


def write(shared: Shared, writes: Writes) -> None:
    for place, changed in writes.items():
        container = shared[place]
        for key, value in changed.items():
            if isinstance(container, list) and key == len(container):
                container.append(value)
            else:
                container[key] = value
