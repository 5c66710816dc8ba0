"""What context parallelism needs from the library that the model comes from."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn

from strategies.modules.patches import Patches

Kernel = Callable[..., tuple[Tensor, Any]]  # (module, query, key, value, mask, **settings)


class AttentionOverride(Protocol):
    """Takes the place of a module's attention kernel while `is_on`."""

    @property
    def is_on(self) -> bool: ...

    def __call__(
        self, kernel: Kernel, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any
    ) -> tuple[Tensor, Any]: ...


class Access(Protocol):
    hosts: list[nn.Module]  # the models around the layers, outermost first

    def route_attention(self, module: nn.Module, route: AttentionOverride, patches: Patches) -> None:
        """Sends the module's calls of its attention kernel to `route`. Does nothing to a module that makes none."""

    def deferring_masks(self, tile_elements: int) -> AbstractContextManager[None]:
        """Inside, a mask that is larger than a tile is a `DeferredMask`."""

    def output_of_whole_rows(self, host: nn.Module, kwargs: dict[str, Any]) -> str | None:
        """The flag by which this call asks for something of each token from inside the layers."""

    def has_cache(self, arguments: Iterable[Any]) -> bool: ...
