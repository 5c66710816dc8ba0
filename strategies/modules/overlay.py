"""An object as one rank must see it, such as a module with that rank's heads."""

from typing import Any


class Overlay:
    """Has `overrides` as attributes, and otherwise those of `target`."""

    def __init__(self, target: Any, **overrides: Any) -> None:
        self._target = target
        for name, value in overrides.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "_target":  # a copy that is being built
            raise AttributeError(name)
        return getattr(self._target, name)
