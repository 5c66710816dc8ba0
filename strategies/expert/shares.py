"""Which experts each rank holds, and what that leaves of their weights and adapters."""

import functools
import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from strategies.mesh.layout import split_evenly
from strategies.modules.experts import find_experts, stacked_parameters, wrappers_of
from strategies.parameters.placements import Slot, Span, Split


def share_experts(num_experts: int, degree: int, turn: int) -> list[range]:
    """By rank. Where they don't come out even, the ranks take turns at the longer runs from layer to layer."""
    sizes = [len(run) for run in split_evenly(num_experts, degree)]
    first = turn * (num_experts % degree)
    edges = itertools.accumulate((sizes[(rank - first) % degree] for rank in range(degree)), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(edges)))


@dataclass
class Experts:
    """One layer's, with the LoRA wrappers around them, outermost first."""

    module: Any
    wrappers: list[Any]
    is_routed: bool = True  # they are told each token's experts

    @property
    def called(self) -> nn.Module:
        """By the model."""
        return [*self.wrappers, self.module][0]

    def splits(self, own: range) -> dict[Slot, Split]:
        """What is kept of each weight, for the experts `own`."""
        count = self.module.num_experts

        def run_of(size: int) -> Split:
            return Split(0, (Span(own.start * size // count, len(own) * size // count),))

        splits = {}
        for path, weight in stacked_parameters(self.module).items():
            owner, _, name = path.rpartition(".")
            splits[Slot(self.module.get_submodule(owner), name)] = run_of(len(weight))
        for wrapper in self.wrappers:  # A is (experts x rank, in), and B is (out, rank x experts)
            for a, b in zip(wrapper.lora_A.values(), wrapper.lora_B.values(), strict=True):
                columns = tuple(Span(start, len(own)) for start in range(own.start, len(a.weight), count))
                splits |= {Slot(a, "weight"): run_of(len(a.weight)), Slot(b, "weight"): Split(1, columns)}
        return splits

    def keep(self, own: range) -> list[Slot]:
        """Cut a copy of the experts, of which no placement knows. Returns the slots that changed."""
        splits = self.splits(own)
        for slot, (dim, spans) in splits.items():
            kept = [slot.get().detach().narrow(dim, span.start, span.length) for span in spans]
            slot.set(nn.Parameter(torch.cat(kept, dim) if len(kept) > 1 else kept[0], slot.get().requires_grad))
        self.recount(len(own))
        return list(splits)

    def recount(self, num_experts: int) -> None:
        """Once the weights are cut."""
        for module in (self.module, *self.wrappers):
            module.num_experts = num_experts
        for wrapper in self.wrappers if num_experts == 1 else ():
            wrapper.get_delta_weight = functools.partial(_delta_weight, wrapper)


def experts_of(layer: nn.Module) -> Experts | None:
    """Every batch must reach them. A layer's second module serves some tokens, such as an image's, and stays whole."""
    routed = list(find_experts(layer).values())
    module = next(iter(routed or filter(_takes_blocks, layer.modules())), None)
    return None if module is None else Experts(module, wrappers_of(module, layer), is_routed=bool(routed))


def _takes_blocks(module: nn.Module) -> bool:
    """It has nothing but stacks of matrices, and one argument."""
    shapes = {(each.ndim, len(each)) for each in module.parameters() if each.ndim}
    is_stack = shapes == {(3, getattr(module, "num_experts", None))} and bool(module._parameters)
    return is_stack and len(inspect.signature(type(module).forward).parameters) == 2


def _delta_weight(wrapper: Any, adapter: str) -> Tensor:
    """peft would take a stack of one for a linear layer's matrix, which is (out, in) whatever the experts' is."""
    left, right, scaling = wrapper.get_delta_factors(adapter)
    return scaling * (left @ right)
