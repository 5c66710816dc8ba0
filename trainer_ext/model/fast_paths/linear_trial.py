"""Finds by trial how a model calls its linear layers: which of them autocast always casts, and which share an input."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from strategies import compat
from strategies.layers.fused_modules import kind_of
from strategies.layers.linear import is_plain_linear
from strategies.modules.stack import ModelStructure
from strategies.ops.products import is_transposed
from strategies.trials.harness import Failure, run_trial
from trainer_ext.model.own_code import holders_of_own_code
from trainer_ext.model.trials.light_copy import light_copy
from trainer_ext.model.trials.tiny_forward import portable_attention, tiny_forward


@dataclass
class LinearVerdict:
    """Of the layers that hold none of the user's code."""

    # Their weights may as well travel cast. A router, for one, may turn autocast off or multiply by its weight itself.
    always_cast: set[nn.Module] = field(default_factory=set)
    siblings: list[list[nn.Module]] = field(default_factory=list)  # that one module calls with the same input


def try_linear_layers(structure: ModelStructure) -> LinearVerdict:
    if not structure.layers:
        return LinearVerdict()
    found = run_trial(lambda: _try(light_copy(structure.core, torch.device("cpu"))), has_gradients=False)
    if isinstance(found, Failure):
        return LinearVerdict()
    always_cast, siblings = found
    if len(siblings) != len(structure.layers):  # an adapter has layers of its own
        return LinearVerdict()
    verdict = LinearVerdict()
    own_code = holders_of_own_code(structure.model)
    for layer, groups in zip(structure.layers, siblings, strict=True):
        plain = {name: each for name, each in layer.named_modules() if is_plain_linear(each) and layer not in own_code}
        verdict.always_cast |= {plain[name] for name in always_cast & plain.keys()}
        verdict.siblings += [[plain[name] for name in names] for names in groups if plain.keys() >= set(names)]
    return verdict


def _try(light: nn.Module) -> tuple[set[str], list[list[list[str]]]]:
    """By their names within a layer. The copy's linear layers read no weight, so whoever does is someone else."""
    layers = ModelStructure.of(light).layers
    names = {each: name for layer in layers for name, each in layer.named_modules()}
    kinds = {each: kind for layer in layers for kind in [kind_of(layer)] for each in layer.modules()}
    called: dict[bool, set[str]] = {False: set(), True: set()}  # by whether autocast was on
    inputs: dict[nn.Module, list[tuple[Any, Any]]] = defaultdict(list)  # kept, so that no id is used again

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        called[is_cast := torch.is_autocast_enabled("cpu")].add(names[module])
        inputs[module].append((args, [(id(each), compat.version_of(each), is_cast) for each in args]))

    for module in (each for each in names if isinstance(each, nn.Linear) or is_transposed(each)):
        module.register_forward_pre_hook(note)
    forward = tiny_forward(light, light)
    with portable_attention(light), torch.autocast("cpu", torch.bfloat16), _Reads() as reads:
        forward()
    read = {name for each, name in names.items() if any(id(weight) in reads.ids for weight in each.parameters(False))}
    groups: dict[Any, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for module, calls in inputs.items():
        parent, _, own = names[module].rpartition(".")
        # A pipeline may cut between a layer's own children, or those of a list.
        if len(calls) == 1 and calls[0][0] and parent and not own.isdigit() and names[module] not in read:
            groups[kinds[module]][parent, *calls[0][1]].append(names[module])
    siblings = [[each for each in groups[kinds[layer]].values() if len(each) > 1] for layer in layers]
    return called[True] - called[False] - read, siblings


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.called_name(func) not in ("dtype", "device", "shape"):
            self.ids.update(id(each) for each in compat.tree_leaves((args, kwargs)) if isinstance(each, nn.Parameter))
        return func(*args, **kwargs or {})
