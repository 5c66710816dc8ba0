"""Runs a user's gradient hooks on what they would see in one process: the whole gradient of each micro-batch.

Between steps a user's hooks are on the tensor that the model holds, since whatever replaces a parameter hands them on.
During a step one hook of ours takes their place. It joins the ranks' parts, runs theirs, and keeps this rank's part.
"""

import functools
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.parameters.placements import Placement, cut_pieces, placeholder
from strategies.refusal import refuse
from strategies.strategy import SplitModel
from strategies.trials.harness import calls_foreign_code, run_trial

Hook = Callable[[Tensor], Tensor]


class WholeGradientHooks:
    def __init__(self, split: SplitModel) -> None:
        self.placements = split.placements
        self.topology = split.placements.topology
        self._num_chunks = Counter(placement for chunk in split.chunks for placement in chunk.placements)
        self._set_aside: dict[Tensor, compat.GradientHooks] = {}
        layout = self.topology.layout
        self._sharing = {axis for axis in layout.loss_sharing_axes if layout.size([axis]) > 1}  # each rank has a term
        self._tried: set[tuple[Placement, tuple[object, ...]]] = set()
        self._hooked: set[Placement] = set()  # on any rank, when the ranks last compared

    def agree(self) -> None:
        """A logger may hook a weight on one rank alone, and the others must join in its gradient. Collective."""
        if self.topology.layout.size(["tensor", "context"]) * self.topology.layout.expert > 1:
            placements = self.placements.parameters
            own = [any(compat.gradient_hooks(each.tensor)) for each in placements]
            self._hooked = set(itertools.compress(placements, self.topology.cpu_world.any(own)))

    def begin_step(self) -> None:
        """Must run before data parallelism adds hooks of its own."""
        self.finish_step()
        if self.topology.layout.is_plain:
            return
        for placement in self.placements.parameters:
            tensor = placement.tensor
            hooks = before, after = compat.gradient_hooks(tensor)
            if not (before or after or placement in self._hooked) or not tensor.requires_grad:
                continue
            # Each chunk has a backward pass of its own, and experts get the tokens of several micro-batches at once.
            sees_terms = self._num_chunks[placement] > 1 or placement.unit is not None
            is_reduced = self.topology.gradient.size > 1 or placement.sharded_over
            is_summed_here = not (sees_terms or self._axes_of(placement) or is_reduced)
            moved = {} if is_summed_here else after or {}
            run = functools.partial(_run_hooks, before or {}, moved)
            if (key := (placement, (*(before or ()), *(after or ())))) not in self._tried:
                refuse(self._problems(placement, before if sees_terms else None, moved))
                self._tried.add(key)
            self._set_aside[tensor] = hooks
            ours: dict = OrderedDict({None: functools.partial(self._run_on_whole, placement, run)})
            compat.set_gradient_hooks(tensor, (ours, after if is_summed_here else None))

    def finish_step(self) -> None:
        while self._set_aside:
            compat.set_gradient_hooks(*self._set_aside.popitem())

    def _axes_of(self, placement: Placement) -> list[str]:
        """The axes along which ranks have different parts or terms of one micro-batch's gradient."""
        if placement.unit is not None:  # its hooks are linear, so terms need no joining
            return list(placement.splits)
        axes = {*placement.splits, *placement.partial_over, *placement.averaged_over, *self._sharing}
        return [axis for axis in self.topology.axis if axis in axes]

    def _run_on_whole(self, placement: Placement, run: Hook, gradient: Tensor | None) -> Tensor | None:
        axes = self._axes_of(placement)
        if gradient is None:
            return None
        # The step's sum is divided by this as it ends, and a hook must see the true scale.
        if (num_copies := self.topology.num_loss_copies) > 1:
            run = functools.partial(_at_scale, run, num_copies)
        if not axes:
            return run(gradient)
        groups = {axis: self.placements.topology_of(placement).axis[axis] for axis in axes}
        pieces = cut_pieces(placement.shape, placement.splits.values(), 0, 1)
        has_terms = not placement.partial_over.isdisjoint(placement.splits)
        whole = gradient.new_zeros(placement.shape)
        for piece in pieces:
            if has_terms or piece.is_primary:
                whole[piece.full] = gradient[piece.local]
        for axis, group in groups.items():
            group.all_reduce(whole).wait()
            if axis in placement.averaged_over:
                whole /= group.size
        whole = run(whole)
        result = torch.zeros_like(gradient)
        # Terms are summed again as the step ends, so one of their ranks keeps the result.
        summed = (placement.partial_over | self._sharing) - placement.splits.keys()
        if all(group.rank == 0 for axis, group in groups.items() if axis in summed):
            for piece in pieces:
                if piece.is_primary or not has_terms:
                    result[piece.local] = whole[piece.full]
        return result

    def _problems(self, placement: Placement, before: dict | None, after: dict) -> list[str]:
        """A hook that gets terms in place of their sum is tried on two made-up gradients."""
        problems = []
        if before and not self._suits_terms(placement, functools.partial(_run_hooks, before, {}), is_repeated=False):
            problems.append(
                f"{placement.name} gets the tokens of several micro-batches at once, and its gradient hook is not "
                "linear, as a mask or a factor is. Use sharding in place of expert_parallel_degree."
                if placement.unit is not None
                else f"Several pipeline chunks use {placement.name}, so its gradient hook would see their terms one "
                "by one, and it is not linear, as a mask or a factor is. Use sharding or tensor parallelism in place "
                "of the pipeline."
            )
        if after and not self._suits_terms(placement, functools.partial(_run_hooks, {}, after), is_repeated=True):
            problems.append(
                f"The post-accumulate hook on {placement.name} does more than read or mask its argument's `.grad`, and "
                "on this layout no rank has that sum during a step. Use register_hook for each micro-batch's gradient, "
                "or the callback on_pre_optimizer_step for the step's."
            )
        return problems

    def _suits_terms(self, placement: Placement, run: Hook, is_repeated: bool) -> bool:
        """A hook that raises on a stand-in doesn't, such as one that looks up the parameter's optimizer."""
        trial = functools.partial(self._terms_add_up, placement, run, is_repeated)
        return bool(run_trial(trial, self.topology.device, has_gradients=False))

    def _terms_add_up(self, placement: Placement, run: Hook, is_repeated: bool) -> bool:
        """Whether the results for two terms add up to one process's. `is_repeated`: it runs after each is added."""
        dtype = placement.tensor.dtype

        def made_up() -> Tensor:  # of many magnitudes, to cross any threshold
            magnitudes = torch.empty(placement.shape, device=self.topology.device).uniform_(-9, 9).exp_()
            return magnitudes.mul_(torch.empty_like(magnitudes).uniform_(-1, 1)).to(dtype)

        first = made_up()
        second = made_up()
        terms = run(first.clone()), run(second.clone())
        whole = run((terms[0] if is_repeated else first) + second)
        rounding = 8 * torch.finfo(dtype).eps * (terms[0].abs() + terms[1].abs()) + torch.finfo(dtype).tiny
        return bool(((terms[0] + terms[1] - whole).abs() <= rounding).all())


def _at_scale(run: Hook, scale: int, gradient: Tensor) -> Tensor:
    return run(gradient / scale) * scale


@calls_foreign_code
def _run_hooks(before: dict, after: dict, gradient: Tensor) -> Tensor:
    """`before` are from `register_hook`, and `after` from `register_post_accumulate_grad_hook`."""
    for hook in list(before.values()):
        result = hook(gradient)
        gradient = gradient if result is None else result
    if not after:
        return gradient
    stand_in = nn.Parameter(placeholder(gradient.shape, gradient.dtype, gradient.device))
    stand_in.grad = gradient.clone()
    for hook in list(after.values()):
        hook(stand_in)
    return torch.zeros_like(gradient) if stand_in.grad is None else stand_in.grad
