"""An optimizer's state under the parameters' names, where torch numbers them by their place on one rank.

A tensor of its parameter's shape, such as Adam's moments, is cut as the parameter is. Anything else, such as
a step count, is the same on all ranks that hold the parameter, and is stored once. So is all the state of a matrix
that one rank updates whole.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from strategies.parameters.placements import Placement, Placements, local_part
from strategies.refusal import Refusal
from trainer_ext.runtime.logs import logger
from trainer_ext.training.optimizers.bucketed_step import is_wrapper, turns_of
from trainer_ext.weights.index import Boxes
from trainer_ext.weights.state import TensorSource, held_boxes, primary_boxes

_NESTING = "::"
_WRAPPER = "__wrapper__"  # the module, name and settings of a tensor subclass, beside the tensors that it wraps
_MEMBERS = ("params", "param_names")
_KERNEL_CHOICES = ("fused", "foreach", "capturable")  # they suit the device that a run is on now


@dataclass
class _Member:
    number: int
    name: str
    parameter: Tensor
    placement: Placement | None  # one process may also optimize tensors that aren't the model's


class NamedOptimizer:
    def __init__(self, optimizer: optim.Optimizer, placements: Placements) -> None:
        while isinstance(inner := getattr(optimizer, "optimizer", None), optim.Optimizer):  # accelerate wraps it
            optimizer = inner
        self.optimizer = optimizer
        self.placements = placements
        self._turns = turns_of(optimizer)
        self._owners = self._turns.owners if self._turns else None
        self._members = list(self._find_members())
        names = iter(member.name for member in self._members)
        held = [[next(names) for _ in group["params"]] for group in self.optimizer.param_groups]
        self.groups: list[list[str]] = getattr(self.optimizer, "names_in_one_process", held)

    def settings(self) -> dict[str, Any]:
        groups = [
            {key: value for key, value in group.items() if key not in _MEMBERS} | {"params": names}
            for group, names in zip(self.optimizer.state_dict()["param_groups"], self.groups, strict=True)
        ]
        return {"class": type(self.optimizer).__name__, "groups": groups}

    def own_share(self) -> tuple[dict[str, Boxes], dict[str, Any]]:
        """The tensors that this rank writes, and the other values. Both are keyed `parameter/key`."""
        states = self.optimizer.state_dict()["state"]
        tensors = {}
        values = {}
        rank = self.placements.topology.rank
        for member in self._members:
            placement = member.placement
            is_first_holder = rank == (self.placements.first_holder(placement) if placement else 0)
            shape: torch.Size | None = (local_part(member.parameter) if self._turns else member.parameter).shape
            if self._owners and placement and placement in self._owners:
                shape = None
                is_first_holder = self._owners.writes(placement)
            for key, value in flatten(states.get(member.number, {})):
                if placement and isinstance(value, Tensor) and value.ndim and value.shape == shape:
                    tensors[f"{member.name}/{key}"] = primary_boxes(self.placements, placement, value)
                elif is_first_holder and isinstance(value, Tensor) and value.numel():
                    tensors[f"{member.name}/{key}"] = Boxes.full(value)
                elif is_first_holder:
                    values[f"{member.name}/{key}"] = value
        return tensors, values

    def load(self, settings: dict[str, Any], source: TensorSource, values: dict[str, Any], where: object) -> None:
        self._check(settings, where)
        self.optimizer.state.clear()  # so that two copies are never held
        entries: dict[str, dict[str, Any]] = defaultdict(dict)
        for full_key, value in (values | source.meta_state_dict).items():
            name, _, key = full_key.rpartition("/")
            entries[name][key] = value
        states = {}
        wanted = {}
        for member in filter(lambda member: member.name in entries, self._members):
            is_whole = self._owners is not None and member.placement in self._owners
            if self._owners and not self._owners.keeps(member.placement):
                continue
            states[member.number] = state = entries[member.name]
            for key, like in state.items():
                if (full_key := f"{member.name}/{key}") not in source.meta_state_dict:
                    continue
                if member.placement and not is_whole and like.ndim and like.shape == member.placement.shape:
                    state[key] = self._room_for_part(member.parameter, like.dtype)
                    wanted[full_key] = held_boxes(self.placements, member.placement, state[key])
                else:
                    state[key] = torch.empty_like(like, device="cpu")
                    wanted[full_key] = Boxes.full(state[key])
        source.read_into(wanted)
        self._say_what_is_overruled(settings, where)
        groups = [
            own | {key: value for key, value in saved.items() if key not in _MEMBERS + _KERNEL_CHOICES}
            for own, saved in zip(self.optimizer.state_dict()["param_groups"], settings["groups"], strict=True)
        ]
        states = {number: _unflatten(state) for number, state in states.items()}
        (self._turns or self.optimizer).load_state_dict({"state": states, "param_groups": groups})

    def _room_for_part(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        if self._turns is None:
            return torch.zeros_like(parameter, dtype=dtype)
        return torch.zeros_like(local_part(parameter), dtype=dtype, device="cpu")

    def _check(self, settings: dict[str, Any], where: object) -> None:
        own_class = type(self.optimizer).__name__
        saved = [set(group["params"]) for group in settings["groups"]]
        if settings["class"] != own_class:
            raise Refusal(f"{where} holds the state of {settings['class']}, and this run uses {own_class}. Use that.")
        if saved != [set(names) for names in self.groups]:
            raise Refusal(
                f"The optimizer in {where} has groups of {[len(names) for names in saved]} parameters, and this "
                f"run's has other ones, of {[len(names) for names in self.groups]}. Freeze and group them as before."
            )

    def _say_what_is_overruled(self, settings: dict[str, Any], where: object) -> None:
        changes = {
            f"{'learning_rate' if key == 'initial_lr' else key} is {saved[key]}, not {value}": None
            for own, saved in zip(self.optimizer.param_groups, settings["groups"], strict=True)
            for key, value in own.items()
            if key not in _MEMBERS + _KERNEL_CHOICES and not (key == "lr" and "initial_lr" in own)
            if isinstance(value, float | int | tuple) and saved.get(key, value) != value
        }
        if changes and self.placements.topology.rank == 0:
            logger.warning(
                f"The optimizer goes on with its settings in {where}, as the upstream Trainer's does: "
                f"{'; '.join(changes)}. To change them, start a new run from what `trainer-ext export` writes."
            )

    def _find_members(self) -> Iterator[_Member]:
        by_id = {id(placement.tensor): placement for placement in self.placements.parameters}
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for number, parameter in enumerate(parameters):
            placement = by_id.get(id(parameter))
            yield _Member(number, placement.name if placement else f"#{number}", parameter, placement)


def flatten(state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Some optimizers, such as the 8-bit ones, keep their large tensors in a nested dict or a tensor subclass."""
    for key, value in state.items():
        if is_wrapper(value):
            names, settings = value.__tensor_flatten__()
            cls = type(value)
            value = {name: getattr(value, name) for name in names} | {
                _WRAPPER: [cls.__module__, cls.__name__, settings]
            }
        if isinstance(value, dict) and value and all(isinstance(inner, str) for inner in value):
            yield from ((f"{key}{_NESTING}{inner}", item) for inner, item in flatten(value))
        else:
            yield key, value


def _unflatten(flat: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for path, value in flat.items():
        *outer, key = path.split(_NESTING)
        functools.reduce(lambda level, name: level.setdefault(name, {}), outer, state)[key] = value
    return {
        key: _wrap(value) if isinstance(value, dict) and _WRAPPER in value else value for key, value in state.items()
    }


def _wrap(inner: dict[str, Any]) -> Tensor:
    """A checkpoint imports nothing, and names no code but a tensor class's way to put itself together."""
    module, name, settings = inner.pop(_WRAPPER)
    cls: Any = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(cls, type) and issubclass(cls, Tensor) and hasattr(cls, "__tensor_unflatten__")):
        raise Refusal(f"The optimizer's state holds a {module}.{name}, which this run lacks. Use the same optimizer.")
    return cls.__tensor_unflatten__(inner, settings, None, None)
