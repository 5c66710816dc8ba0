"""The undocumented functions and classes in `parts.py`, as attributes of this module.

`internals.WeightConverter` is imported on first use. So where one has moved, only the features that need it fail.
"""

import pkgutil
from typing import Any

from trainer_ext.upstream.parts import PARTS

_PATHS = {part.path.partition(":")[2]: part.path for parts in PARTS.values() for part in parts}


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"{name} is not listed in trainer_ext/upstream/parts.py")
    globals()[name] = value = pkgutil.resolve_name(_PATHS[name])
    return value
