"""Splits the embedding and the head by vocabulary. The ranks sum their looked-up rows, and share the softmax."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat, registry
from strategies.layers.head import Head
from strategies.layers.linear import is_plain_embedding, is_plain_linear
from strategies.mesh.layout import split_evenly
from strategies.modules.known_code import has_known_forward
from strategies.modules.patches import Patches
from strategies.ops.functions import JoinAlong
from strategies.ops.products import LayerState
from strategies.parameters.placements import Placements, Slot, Span, is_placeholder
from strategies.tensor.split import cut_linear
from strategies.tensors.shared_reads import SharedReads


class GatherOnRead:
    """While active, `module.weight` and `module.bias` gather: losses and tied heads read them directly."""

    def __init__(self, state: LayerState) -> None:
        self.state = state
        self.is_active = False
        self._reads: list[tuple[Tensor, Tensor]] = []  # this rank's rows, and the same rows of a gathered copy

    @contextlib.contextmanager
    def active(self, is_active: bool = True) -> Iterator[None]:
        before = self.is_active
        self.is_active = is_active
        self._write_back()
        try:
            yield
        finally:
            self.is_active = before
            self._write_back()

    def _write_back(self) -> None:
        """The reader may have changed its copy in place."""
        while self._reads:
            own, gathered = self._reads.pop(0)
            with compat.without_torch_function():
                if own.untyped_storage().size():  # or sharding has freed it
                    own.data.copy_(gathered)

    def watch(self, module: nn.Module, size: int, patches: Patches) -> None:
        group = self.state.group
        layer = module.forward
        runs = split_evenly(size, group.size)

        def read(owner: nn.Module, name: str) -> Any:
            value: Any = nn.Module.__getattr__(owner, name)
            if not self.is_active or name not in ("weight", "bias") or value is None or is_placeholder(value):
                return value
            if getattr(compat.current_function_mode(), "shows_whole_weights", False):  # and their gradients too
                return value
            if SharedReads.current is not None:
                SharedReads.current.offer(f"reads the {name} of {type(owner).__name__}")()
            with compat.without_torch_function():  # this read of the local part is ours, not the user's
                whole = JoinAlong.apply(group, value, 0, runs)
                self._reads.append((value, whole.data[runs[group.rank].start : runs[group.rank].stop]))
            return whole

        def forward(*args: Any, **kwargs: Any) -> Any:
            with self.active(False):
                return layer(*args, **kwargs)

        gathering = type(type(module).__name__, (type(module),), {"__getattr__": read})
        patches.set(module, "__class__", gathering, "reading `weight` gathers it")
        patches.set(module, "forward", torch.compiler.disable(forward), "its own forward reads this rank's rows")


def split_vocabulary(
    embedding: nn.Module | None, head: nn.Module | None, state: LayerState, placements: Placements, patches: Patches
) -> tuple[Head | None, GatherOnRead]:
    """Split whichever of the two is plain. One that is adapted, or tied to anything else, stays unsplit."""
    group = state.group
    reader = GatherOnRead(state)
    head_layer = None
    modules: list[nn.Module] = []
    if isinstance(head, nn.Linear) and is_plain_linear(head):
        modules.append(head)
    if embedding is not None and (is_plain_embedding(embedding) or _only_scales(embedding)):
        modules.insert(0, embedding)
        # An encoder and a decoder may each have a module for the one table.
        tied = (slot.module for slot in placements[Slot(embedding, "weight")].slots)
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
            layer = head_layer = Head(module, state, size)
        else:
            layer = registry.lookup("layer", "vocabulary")(module, state, ids)
            _shift_padding_index(module, ids, patches)
        patches.set(module, "forward", layer, "it holds this rank's part of the vocabulary")
        reader.watch(module, size, patches)
    return head_layer, reader


def _shift_padding_index(embedding: Any, ids: range, patches: Patches) -> None:
    index = embedding.padding_idx
    if index is not None:
        patches.set(embedding, "padding_idx", index - ids.start if index in ids else None, "it counts this rank's rows")


def _only_scales(embedding: nn.Module) -> bool:
    """Ranks sum their rows after the module's forward, which is right only if that is linear in them."""
    is_named = isinstance(embedding, nn.Embedding) and type(embedding).__name__.endswith("ScaledWordEmbedding")
    return is_named and has_known_forward(embedding)
