"""The embedding and the head, split by vocabulary."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from strategies import compat, registry
from strategies.layers.head import Head
from strategies.layers.linear import is_plain_embedding, is_plain_linear
from strategies.mesh.layout import split_evenly
from strategies.ops.functions import JoinAlong
from strategies.ops.products import LayerState
from strategies.parameters.placements import Placements, Slot, Span, is_placeholder
from strategies.tensor.split import cut_linear


class GatherOnRead:
    """While active, `module.weight` and `module.bias` gather: losses and tied heads read them directly."""

    def __init__(self, state: LayerState) -> None:
        self.state = state
        self.is_active = False

    @contextlib.contextmanager
    def active(self, is_active: bool = True) -> Iterator[None]:
        before = self.is_active
        self.is_active = is_active
        try:
            yield
        finally:
            self.is_active = before

    def watch(self, module: nn.Module, size: int) -> None:
        group = self.state.group
        layer = module.forward

        def read(owner: nn.Module, name: str) -> Any:
            value: Any = nn.Module.__getattr__(owner, name)
            if not self.is_active or name not in ("weight", "bias") or value is None or is_placeholder(value):
                return value
            with compat.without_torch_function():  # this read of the local part is ours, not the user's
                return JoinAlong.apply(group, value, 0, split_evenly(size, group.size))

        def forward(*args: Any, **kwargs: Any) -> Any:
            with self.active(False):
                return layer(*args, **kwargs)

        module.__class__ = type(type(module).__name__, (type(module),), {"__getattr__": read})
        module.forward = torch.compiler.disable(forward)


def split_vocabulary(
    embedding: nn.Module | None, head: nn.Module | None, state: LayerState, placements: Placements
) -> tuple[Head | None, GatherOnRead]:
    """Split whichever of the two is plain. One that is adapted, or tied to anything else, stays unsplit."""
    group = state.group
    reader = GatherOnRead(state)
    head_layer = None
    is_linear_in_rows = embedding is not None and (is_plain_embedding(embedding) or _only_scales(embedding))
    plain = [embedding] * is_linear_in_rows + [head] * (isinstance(head, nn.Linear) and is_plain_linear(head))
    modules = [module for module in plain if module is not None]
    if embedding in modules:  # an encoder and a decoder may each have a module for the one table
        tied = (slot.module for slot in placements[Slot(embedding, "weight")].slots)  # type: ignore[arg-type]
        modules += [each for each in dict.fromkeys(tied) if each not in modules and type(each) is type(embedding)]

    def is_tied_elsewhere(module: nn.Module) -> bool:
        placement = placements[Slot(module, "weight")]
        return bool(placement.aliases) or any(slot.module not in modules for slot in placement.slots)

    for module in [module for module in modules if not is_tied_elsewhere(module)]:
        size = placements[Slot(module, "weight")].shape[0]
        if size < group.size:
            continue
        ids = split_evenly(size, group.size)[group.rank]
        cut_linear(module, (Span(ids.start, len(ids)),), placements, by_output=True)
        if module is head:
            module.forward = head_layer = Head(module, state, size)
        else:
            module.forward = registry.lookup("layer", "vocabulary")(module, state, ids)
        reader.watch(module, size)
    return head_layer, reader


def _only_scales(embedding: nn.Module) -> bool:
    """Ranks sum their rows after the module's forward, which is right only if that is linear in them."""
    return isinstance(embedding, nn.Embedding) and type(embedding).__name__.endswith("ScaledWordEmbedding")
