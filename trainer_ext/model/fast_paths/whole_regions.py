"""Has the parts of a split model that hold a user's code run as in one process, for as long as that code is there.

A *region* is what a strategy can run whole: a layer, a layer's experts, all that follows the last layer, or one
module of a convolutional model.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from strategies.mesh.collectives import Group
from strategies.mesh.topology import CPU
from strategies.modules.known_code import Kind, UnknownCode, reading_hook
from strategies.modules.layer_hooks import restore_order
from strategies.refusal import Refusal
from strategies.strategy import SplitModel, Strategy
from trainer_ext.model.fast_paths.user_code import UserCode
from trainer_ext.upstream import activation_checkpointing


class WholeRegions:
    """`strategies` split the model, and `watchers` are told which modules hold a user's code.

    `tried` are the modules whose unknown classes the trials vouch for.
    """

    def __init__(
        self,
        split: SplitModel,
        strategies: Sequence[Strategy],
        watchers: Sequence[Strategy],
        code: UserCode,
        tried: set[nn.Module],
    ) -> None:
        self.split = split
        self.strategies = strategies
        self._watchers = watchers
        self.code = code
        self.tried = tried
        self.is_settled = False  # no code of the user's runs between `update` and the calls of the model
        self._parts: dict[nn.Module, set[nn.Module]] = {}
        for region, modules in itertools.chain(*(strategy.regions().items() for strategy in strategies)):
            self._parts.setdefault(region, set()).update(modules)
        structure = split.structure
        self._owners = [structure.owner_of(stack) for stack in structure.stacks]
        self._layers = set(structure.layers)
        self._in_layers = {module for layer in structure.layers for module in layer.modules()}
        self._entered: dict[nn.Module, contextlib.ExitStack] = {}
        self._judged: dict[nn.Module, UnknownCode] | None = None
        self._needed: dict[nn.Module, str] = {}  # by this rank, with the name of some code in each
        self._may_recompute = False  # a call since `update` may be run again in backward
        self._is_in_step = False
        self._has_experts = split.placements.topology.layout.expert > 1
        if strategies:
            topology = split.placements.topology
            self._tensor_ranks = topology.along(["tensor"], CPU)
            self._stage_ranks = topology.along(["tensor", "context"], CPU)
            split.call_contexts.append(self._in_step)
            for owner in self._owners:
                hook = owner.register_forward_pre_hook(self._before_layers, prepend=True)
                split.patches.keep(hook, "looks for hooks that were added since the step began")

    def update(self, group: Group | None) -> None:
        """While no backward is pending. Collective over `group`; without one, what other ranks needed stays."""
        self._may_recompute = False
        if not self.strategies:
            self._judge()
            return
        wanted = self._wanted_by(group) if group else self._wanted_by(Group()) | self._entered.keys()
        for region in self._entered.keys() - wanted:
            self.split.state.whole.remove(region)
            self._entered.pop(region).close()
        self._enter(wanted)

    def describe(self) -> str | None:
        layers = self.split.structure.layers
        needed = set(self._needed)
        numbers = [str(number) for number, layer in enumerate(layers) if not needed.isdisjoint(layer.modules())]
        if not numbers:
            return None
        which = "all layers" if len(numbers) == len(layers) else f"layer {', '.join(numbers)}"
        return f"{which}, as {next(iter(self._needed.values()))} may read whole values"

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        before = self._is_in_step
        self._is_in_step = True
        try:
            yield
        finally:
            self._is_in_step = before

    def _before_layers(self, *_: Any) -> None:
        """A loss may add a hook just for its call. Only a stage's ranks are sure to make that call together."""
        if self.is_settled:
            return
        self.code.refresh()
        new = self._wanted_by(self._stage_ranks if self._is_in_step else self._tensor_ranks) - self._entered.keys()
        if self._has_experts and new - self._layers - set(self._owners):
            raise Refusal(
                "A hook was added within a layer's experts in the middle of a step, and all replicas must know of it "
                "beforehand. Add it before train(), or from a callback."
            )
        if new and self._may_recompute:
            raise Refusal(
                "A hook was added between two calls of the model in one step, so activation checkpointing would "
                "recompute the first in another way. Add it before the first call."
            )
        self._enter(new)
        is_checkpointed = activation_checkpointing.is_on(self.split.structure.core) and torch.is_grad_enabled()
        self._may_recompute |= is_checkpointed and self._is_in_step and len(self._owners) == 1

    def _wanted_by(self, group: Group) -> set[nn.Module]:
        self._judge()
        if not self._parts or (group.size == 1 and not self._needed):
            return set()
        flags = [region in self._needed for region in self._parts]
        return set(itertools.compress(self._parts, group.any(flags) if group.size > 1 else flags))

    def _judge(self) -> None:
        if self._judged is self.code.readers:
            return
        self._judged = self.code.readers
        restore_order(self.split.structure.layers)
        for strategy in self._watchers:
            strategy.watch(list(self.code.modules))
        self._needed = {}
        for module, code in self.code.readers.items():
            if code.kind is Kind.CLASS and module in self.tried:
                if (hook := reading_hook(module)) is None:  # no trial has run that
                    continue
                code = hook
            # A `forward` sees what its children return, and the loop over the layers what each of them does.
            is_loop = module in self._owners and self.split.state.tokens.are_split
            sees_children = not code.is_hook and (is_loop or module in self._in_layers)
            seen = set(module.modules()) if sees_children else {module}
            self._needed |= {region: code.name for region, parts in self._parts.items() if not seen.isdisjoint(parts)}

    def _enter(self, regions: set[nn.Module]) -> None:
        for region in regions - self._entered.keys():
            with contextlib.ExitStack() as stack:
                for strategy in self.strategies:
                    stack.enter_context(strategy.running_whole(region))
                self._entered[region] = stack.pop_all()
            self.split.state.whole.add(region)
        if self._entered:  # a gathered weight passes its gradient on through the graph
            self.split.state.gradients.stays_out_of_graphs = False
