"""Looks at the parts that `parts.py` lists, and refuses the features that need one that has moved."""

import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from strategies.refusal import refuse
from trainer_ext.upstream import versions
from trainer_ext.upstream.parts import PARTS, Feature, Part, Use

_OPTIONAL_LIBRARIES = ("peft", "trl")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def require(*features: Feature) -> None:
    refuse(problems(features))


def is_available(feature: Feature) -> bool:
    """For a fast path, which is left out where it isn't. Too slow to ask in a step."""
    return not problems([feature])


def problems(features: Iterable[Feature]) -> list[str]:
    found = []
    for feature in features:
        if changes := [change for part in PARTS[feature] if (change := _change_in(part))]:
            found.append(
                f"With {versions.installed()}, {feature} is not available: {'; '.join(changes)}. {versions.advice()}"
            )
    return found


def _change_in(part: Part) -> str | None:
    """In words. None if the part is as we know it."""
    library = part.path.partition(".")[0]
    if library in _OPTIONAL_LIBRARIES and library not in sys.modules:
        return None
    name = part.path.replace(":", ".")
    owner_path = part.path.rpartition(".")[0]
    try:
        found = pkgutil.resolve_name(owner_path if part.use is Use.ATTRIBUTE else part.path)
    except (ImportError, AttributeError):
        return f"{name} is gone"
    if part.use is Use.ATTRIBUTE:
        return None if _is_used_by(found, part.name) else f"{name} is gone"
    if part.use is Use.OVERRIDE and not _is_used_by(pkgutil.resolve_name(owner_path), part.name):
        return f"{name} is no longer called"
    if part.use is Use.IMPORT:
        return None
    parameters = [each for each in inspect.signature(found).parameters.values() if each.name != "self"]
    if _fits(part, parameters):
        return None
    return f"{name} takes ({', '.join(each.name for each in parameters)}), and took ({', '.join(part.parameters)})"


def _fits(part: Part, parameters: list[inspect.Parameter]) -> bool:
    if tuple(each.kind for each in parameters) == _VARIADIC:
        return True  # another library has wrapped it, and passes on whatever it gets
    names = tuple(each.name for each in parameters)
    if part.use is Use.OVERRIDE:
        return names == part.parameters
    if part.use is Use.REPLACED:
        return names == part.parameters[: len(names)]
    if part.use is Use.KEYWORDS:
        return set(part.parameters) <= set(names)
    count = len(part.parameters)
    are_optional = (each.default is not each.empty or each.kind in _VARIADIC for each in parameters[count:])
    return names[:count] == part.parameters and (part.use is Use.LEADING or all(are_optional))


def _is_used_by(owner: Any, name: str) -> bool:
    """In the source of its module, or of a base class from the same library."""
    library = owner.__module__.partition(".")[0]
    modules = {each.__module__ for each in getattr(owner, "__mro__", [owner])}
    return any(name in _attributes_in(sys.modules[each]) for each in modules if each.startswith(f"{library}."))


@functools.cache
def _attributes_in(module: ModuleType) -> frozenset[str]:
    """What follows a dot, or a quote as in `getattr`. A mere definition does neither."""
    return frozenset(re.findall(r"""[."'](\w+)""", inspect.getsource(module)))
