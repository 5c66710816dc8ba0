"""Finds by trial the linear layers whose weights autocast casts at every use. Those may as well travel cast."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from strategies import compat
from strategies.ops.linear import is_plain_linear
from strategies.stack import ModelStructure
from trainer_ext.model.light_copy import light_copy
from trainer_ext.model.own_code import holders_of_own_code
from trainer_ext.model.trial import portable_attention, tiny_forward


def always_cast(structure: ModelStructure) -> set[nn.Module]:
    """A router, for one, may turn autocast off or multiply by its weight itself."""
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            names = _try(light_copy(structure.core, torch.device("cpu")))
    except Exception:  # the model's own code may raise anything
        return set()
    own_code = holders_of_own_code(structure.model)
    layers = [layer for layer in structure.layers if layer not in own_code]
    return {each for layer in layers for name, each in layer.named_modules() if name in names and is_plain_linear(each)}


def _try(light: nn.Module) -> set[str]:
    """By their names within a layer. The copy's linear layers read no weight, so whoever does is someone else."""
    names = {each: name for layer in ModelStructure.of(light).layers for name, each in layer.named_modules()}
    called: dict[bool, set[str]] = {False: set(), True: set()}  # by whether autocast was on
    for module in names:
        module.register_forward_pre_hook(lambda each, _: called[torch.is_autocast_enabled("cpu")].add(names[each]))
    forward = tiny_forward(light, light)
    with portable_attention(light), torch.autocast("cpu", torch.bfloat16), _Reads() as reads:
        forward()
    read = {name for each, name in names.items() if any(id(weight) in reads.ids for weight in each.parameters(False))}
    return called[True] - called[False] - read


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.called_name(func) not in ("dtype", "device", "shape"):
            self.ids.update(id(each) for each in compat.tree_leaves((args, kwargs)) if isinstance(each, nn.Parameter))
        return func(*args, **kwargs or {})
