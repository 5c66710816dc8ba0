"""The hooks on a model's layers, and the order in which they run, whichever was registered first."""

import enum
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class Party(enum.Enum):
    """Who has a hook on a layer."""

    TOKEN_MAP = enum.auto()
    SHARDING_ORDER = enum.auto()
    FSDP2 = enum.auto()
    CONTEXT = enum.auto()
    SEQUENCE = enum.auto()
    WHOLE_WEIGHTS = enum.auto()
    WRITE_BACK = enum.auto()
    WITHIN_LAYER = enum.auto()
    USER = enum.auto()  # and any library that we don't list
    OFFLOAD = enum.auto()
    WEIGHT_GUARD = enum.auto()


BEFORE_LAYER = (
    Party.TOKEN_MAP,  # drops the padding, before anybody divides the tokens among ranks
    Party.SHARDING_ORDER,  # catches up with the collectives of layers that this rank skipped
    Party.FSDP2,  # gathers the weights
    Party.CONTEXT,  # keeps this rank's run of each row
    Party.WHOLE_WEIGHTS,  # undoes the tensor split of a layer that has a user's code
    Party.USER,
    Party.SEQUENCE,  # keeps this rank's share of that run
    Party.WITHIN_LAYER,  # tensor and context parallelism's work on the layer's own arguments and dropout
    Party.WEIGHT_GUARD,  # pauses, for the layer's own code
)
AFTER_LAYER = (
    Party.WEIGHT_GUARD,
    Party.USER,
    Party.WITHIN_LAYER,
    Party.WHOLE_WEIGHTS,
    Party.WRITE_BACK,  # copies a user's changes to the shards, before the gathered weights are freed
    Party.FSDP2,  # must see the real output, to hook its backward. Those below may return a lazy stand-in
    Party.SEQUENCE,
    Party.CONTEXT,
    Party.TOKEN_MAP,
    Party.OFFLOAD,
)


_parties: weakref.WeakKeyDictionary[nn.Module, dict[int, Party]] = weakref.WeakKeyDictionary()  # by hook id


def before_layer(layer: nn.Module, party: Party, hook: Callable[..., Any], **settings: bool) -> RemovableHandle:
    """`settings` are those of `register_forward_pre_hook`."""
    handle = layer.register_forward_pre_hook(hook, **settings)
    _sort(layer, layer._forward_pre_hooks, BEFORE_LAYER, {handle.id: party})
    return handle


def after_layer(layer: nn.Module, party: Party, hook: Callable[..., Any], **settings: bool) -> RemovableHandle:
    """`settings` are those of `register_forward_hook`."""
    handle = layer.register_forward_hook(hook, **settings)
    _sort(layer, layer._forward_hooks, AFTER_LAYER, {handle.id: party})
    return handle


def restore_order(layers: list[nn.Module]) -> None:
    """For once FSDP2 or a user has added hooks, which go to either end of the list."""
    for layer in layers:
        _sort(layer, layer._forward_pre_hooks, BEFORE_LAYER, {})
        _sort(layer, layer._forward_hooks, AFTER_LAYER, {})


def _sort(layer: nn.Module, hooks: dict[int, Any], order: tuple[Party, ...], new: dict[int, Party]) -> None:
    """The hooks of one party keep their order."""
    parties = _parties.setdefault(layer, {})
    for key in parties.keys() - layer._forward_pre_hooks.keys() - layer._forward_hooks.keys():
        del parties[key]  # of hooks that were removed
    parties.update(new)
    if len(hooks) < 2:
        return
    for key in hooks.keys() - parties.keys():
        is_fsdp = str(getattr(hooks[key], "__module__", "")).startswith("torch.distributed.fsdp")
        parties[key] = Party.FSDP2 if is_fsdp else Party.USER
    places = {key: order.index(parties[key]) for key in hooks}
    # Inserted anew, since torch 2.11's compiler takes the order of insertion for the order of the calls.
    for key in sorted(hooks, key=places.__getitem__):
        hooks[key] = hooks.pop(key)
