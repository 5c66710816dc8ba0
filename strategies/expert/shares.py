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
from strategies.modules.patches import Patches
from strategies.parameters.placements import Slot, Span, Split


def share_experts(num_experts: int, degree: int, layer_index: int) -> list[range]:
    """Each rank's experts. Those that are left over go to other ranks in each layer, which evens out the memory."""
    sizes = [len(run) for run in split_evenly(num_experts, degree)]
    first = layer_index * (num_experts % degree)
    edges = itertools.accumulate((sizes[(rank - first) % degree] for rank in range(degree)), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(edges)))


@dataclass
class LayerExperts:
    """One layer's experts, with the LoRA wrappers around them, outermost first."""

    module: Any
    wrappers: list[Any]
    is_routed: bool = True  # they are told each token's experts

    @property
    def called(self) -> nn.Module:
        """The module that the model calls."""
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
        self.recount(len(own), Patches())
        return list(splits)

    def recount(self, num_experts: int, patches: Patches) -> None:
        """Tells the modules how many experts they hold, once the weights are cut."""
        for module in (self.module, *self.wrappers):
            patches.set(module, "num_experts", num_experts, "it holds this rank's experts")
        if num_experts == 1:
            for wrapper in self.wrappers:
                delta = functools.partial(_delta_weight, wrapper)
                patches.set(wrapper, "get_delta_weight", delta, "peft would take one expert for a linear layer")


def experts_of(layer: nn.Module) -> LayerExperts | None:
    """The layer's first module of experts. A second one, such as for images, stays whole: a batch may skip it."""
    routed = list(find_experts(layer).values())
    module = next(iter(routed or filter(_takes_blocks, layer.modules())), None)
    return None if module is None else LayerExperts(module, wrappers_of(module, layer), is_routed=bool(routed))


def _takes_blocks(module: nn.Module) -> bool:
    """It has nothing but stacks of matrices, and one argument."""
    shapes = {(each.ndim, len(each)) for each in module.parameters() if each.ndim}
    is_stack = shapes == {(3, getattr(module, "num_experts", None))} and bool(module._parameters)
    return is_stack and len(inspect.signature(type(module).forward).parameters) == 2


def _delta_weight(wrapper: Any, adapter: str) -> Tensor:
    """peft would take a stack of one for a linear layer's matrix, which is (out, in) whatever the experts' is."""
    left, right, scaling = wrapper.get_delta_factors(adapter)
    return scaling * (left @ right)
