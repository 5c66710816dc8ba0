"""Keeps the replicas' collectives in one order, whichever layers each of them runs.

A batch without images skips cross-attention layers, and its backward pass may end above a frozen layer. The other
replicas still need this rank's shards and its term of their sums. So a pass visits every layer in turn, and a rank
that skipped one does that layer's communication alone, at the point where the others do theirs. Nothing is sent
to agree on this.

A user's code may run backward passes of its own, before ours or inside it. Each is a pass like any other.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from strategies import compat
from strategies.modules.layer_hooks import Party, after_layer, before_layer
from strategies.modules.patches import Patches
from strategies.sharding.base import Part
from strategies.sharding.side_doors import SideDoors

_WHY = "a skipped layer still joins its collectives"


class LayerCursor:
    """A position in a run through `layers`. `skip` does a layer's communication without its computing."""

    def __init__(self, layers: Sequence[nn.Module], skip: Callable[[nn.Module], None]) -> None:
        self._layers = layers
        self._skip = skip
        self._index = {layer: index for index, layer in enumerate(layers)}
        self.reset()

    def reset(self) -> None:
        self._num_visited = 0

    def is_ahead(self, layer: nn.Module) -> bool:
        return self._index[layer] >= self._num_visited

    def visit(self, layer: nn.Module) -> None:
        """A layer that is behind us begins the next pass, as when a loss calls the model twice."""
        if not self.is_ahead(layer):
            self.finish()
        self._skip_to(self._index[layer])
        self._num_visited += 1

    def finish(self) -> None:
        self._skip_to(len(self._layers))
        self.reset()

    def _skip_to(self, index: int) -> None:
        for layer in self._layers[self._num_visited : index]:
            self._skip(layer)
        self._num_visited = index


class LayerOrder:
    """For one part whose layers are FSDP2 units. `while_gathered` is called for a skipped layer, as it is gathered."""

    def __init__(self, part: Part, while_gathered: Callable[[nn.Module], None]) -> None:
        self._while_gathered = while_gathered
        self._following = dict(itertools.pairwise(part.layers))
        self._prefetches: dict[nn.Module, bool] = {}  # whether each layer is set to prefetch the next
        # Forward goes by stack, since generation runs an encoder once and its decoder many times.
        self._forward: dict[nn.Module, LayerCursor] = {}
        self._running: LayerCursor | None = None
        self._backward = LayerCursor(part.layers[::-1], compat.run_fsdp_backward)
        self._open_layer: nn.Module | None = None  # the layer that backward is in, whose gradients are not reduced yet
        self._layers = part.layers
        self._watched: set[int] = set()  # the backward passes that end in `_finish_backward`
        self._recomputed: nn.Module | None = None  # reentrant checkpointing gives it a nested pass, within ours
        self._is_in_nested_call = False
        self.side_doors = SideDoors(part, self._enter_by_side_door)
        for owner, layers in part.stacks:
            forward = LayerCursor(layers, self._skip_forward)
            self._forward |= dict.fromkeys(layers, forward)
            if owner is not None:
                part.patches.keep(owner.register_forward_pre_hook(functools.partial(self._switch_to, forward)), _WHY)
                part.patches.keep(owner.register_forward_hook(functools.partial(self._switch_to, None)), _WHY)
        for layer in part.layers:
            part.patches.keep(before_layer(layer, Party.SHARDING_ORDER, self._before_forward), _WHY)
            compat.before_fsdp_pre_backward(layer, functools.partial(self._before_backward, layer))
            compat.before_fsdp_post_backward(layer, functools.partial(self._note_reduced, layer))

    def reset(self) -> None:
        """Forget a pass that an error broke off."""
        for each in filter(None, (self._running, self._backward)):
            each.reset()
        self._running = self._open_layer = None
        self._watched = set()

    def skip_forward(self) -> None:
        for forward in dict.fromkeys(self._forward.values()):
            forward.finish()

    @contextlib.contextmanager
    def nested_call(self, reshards: bool) -> Iterator[None]:
        """Inside a backward pass, FSDP2 takes a forward for a recomputation. Inside this, it is a new one."""
        self._is_in_nested_call = True
        try:
            with Patches() as patches:
                for layer in (each for each in self._layers if each is not self._open_layer):
                    compat.leave_fsdp_backward(layer)
                    if reshards:
                        patches.keep(after_layer(layer, Party.FSDP2, _reshard), "FSDP2 would keep it gathered")
                yield
                self._switch_to(None)
        finally:
            self._is_in_nested_call = False

    def watch_backward(self, output: Tensor) -> Tensor:
        """Queues the skipped layers' collectives ahead of FSDP2's final callback, which reduces the root weights."""
        if not (self._forward and output.requires_grad):
            return output
        self._switch_to(None)
        output = output.view_as(output)
        output.register_hook(self._begin_backward)
        return output

    def _switch_to(self, forward: LayerCursor | None, *_: Any) -> None:
        if forward is not self._running and (self._is_in_nested_call or not compat.is_in_backward()):
            if self._running is not None:
                self._running.finish()
            self._running = forward

    def _before_forward(self, layer: nn.Module, _: Any) -> None:
        is_recomputed = not self._is_in_nested_call and compat.is_in_backward()
        self._recomputed = layer if is_recomputed else None
        if not is_recomputed:
            self._switch_to(self._forward[layer])
            self._forward[layer].visit(layer)
        elif self._open_layer is None and self._backward.is_ahead(layer):  # reentrant checkpointing gathers here first
            self._before_backward(layer)
        self._prefetch_after(layer, not is_recomputed)

    def _skip_forward(self, layer: nn.Module) -> None:
        self._prefetch_after(layer, True)
        compat.run_fsdp_forward(layer, functools.partial(self._while_gathered, layer))

    def _prefetch_after(self, layer: Any, is_wanted: bool) -> None:
        if self._prefetches.get(layer) != is_wanted:
            self._prefetches[layer] = is_wanted
            following = self._following.get(layer)
            layer.set_modules_to_forward_prefetch([following] if is_wanted and following is not None else [])

    def _begin_backward(self, _: Any = None) -> None:
        self._watched.add(compat.running_backward())
        compat.after_this_backward(self._finish_backward)
        if self.side_doors.is_watching:
            self.side_doors.before_backward()

    def _before_backward(self, layer: nn.Module) -> None:
        if compat.running_backward() not in self._watched and layer is not self._recomputed:  # a user's own pass
            self._begin_backward()
        if layer is not self._open_layer:  # this hook runs once for each of a layer's outputs
            self._reduce_open_layer()
            self._backward.visit(layer)
            self._open_layer = layer

    def _enter_by_side_door(self, layer: nn.Module) -> None:
        if layer is not self._open_layer:
            self._before_backward(layer)
            compat.run_fsdp_pre_backward(layer)

    def _finish_backward(self) -> None:
        self._reduce_open_layer()
        self._backward.finish()

    def _reduce_open_layer(self) -> None:
        """FSDP2 learns that a layer's backward is over from its inputs' gradient. Without one, we tell it."""
        layer = self._open_layer
        self._open_layer = None
        if layer is not None:
            compat.run_fsdp_post_backward(layer)

    def _note_reduced(self, layer: nn.Module) -> None:
        if layer is self._open_layer:
            self._open_layer = None


def _reshard(layer: Any, *_: Any) -> None:
    layer.reshard()
