"""Lets a lazy tensor say that it is about to be gathered, since whoever reads it may not know that ranks must join."""

from collections.abc import Callable
from typing import ClassVar


class SharedReads:
    current: ClassVar["SharedReads | None"] = None  # set only while a user's code runs in a step

    def offer(self, action: str, gather: Callable[[], object] | None = None) -> Callable[[], None]:
        """All ranks make the same offers. Call the result before a read: ranks that don't read then run `gather`."""
        raise NotImplementedError
