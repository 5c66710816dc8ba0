"""Sends a known gradient through data parallelism before training, since it relies on private parts of torch."""

import copy

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.layers.linear import use_local_layers
from strategies.mesh.topology import Topology
from strategies.modules.known_code import unknown_modules
from strategies.modules.patches import Patches
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import Deferred, WeightGradients
from strategies.parameters.placements import Slot, local_part
from strategies.refusal import Refusal
from strategies.sharding.at_rest import Wrap
from strategies.sharding.base import SHARD_AXES, Part, Reduction
from trainer_ext.model.planning.plan import ParallelPlan

_WIDTH = 4


def check_gradient_path(plan: ParallelPlan, topology: Topology, compiles: bool) -> None:
    """Refuses on all ranks unless the plan's policy gives a tiny model the gradients that autograd does. Collective."""
    policy = plan.data_parallel.policy
    reduction = plan.data_parallel.reduction
    dtype = next((p.dtype for p in plan.structure.model.parameters() if p.requires_grad), torch.float32)
    failure = None
    # A patch on `F.linear`, or a hook on all modules, would change the known gradient.
    if topology.cpu_world.any([bool(unknown_modules(_tiny_model()))])[0]:
        return
    try:
        with torch.enable_grad():
            is_right = _Trial(policy, topology, reduction, dtype, compiles).is_right()
            if topology.layout.expert > 1:
                wrap, _ = plan.data_parallel.policy_for_experts(topology, of_experts := topology.of_experts())
                is_right &= _Trial(wrap, of_experts, reduction, dtype, compiles).is_right()
    except Exception as error:  # a private part of torch may have changed in any way; the refusal quotes it
        is_right = False
        failure = error
    if topology.cpu_world.any([not is_right])[0]:
        outcome = "came out wrong" if failure is None else f"raised {failure!r}"
        raise Refusal(
            f"On torch {torch.__version__}, a known gradient that was sent through {policy.__name__} {outcome}, so "
            f"training would too. trainer-ext works with torch {compat.TESTED_VERSIONS}. Install one of those, or "
            "upgrade trainer-ext."
        ) from failure


def _tiny_model() -> nn.Sequential:
    with torch.device("meta"):  # draws no random number
        return nn.Sequential(nn.Embedding(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH))


class _Trial:
    """All values are small whole numbers and at most two replicas add to a sum, so it is exact in any dtype."""

    def __init__(self, policy: Wrap, topology: Topology, reduction: Reduction, dtype: torch.dtype, compiles: bool):
        self.topology = topology
        model = _tiny_model()
        self.model = model.to(dtype).to_empty(device=topology.device)
        for offset, parameter in enumerate(model.parameters()):
            parameter.detach().copy_((torch.arange(parameter.numel()).view_as(parameter) + offset) % 3 - 1)
        self.reference = copy.deepcopy(model)
        self.gradients = WeightGradients(is_fused=True)
        use_local_layers(model, LayerState(self.gradients), Patches())
        self.gradients.stays_out_of_graphs = compiles
        if compiles:  # a graph that returns no gradient must still set off the weight's hooks
            model[2].forward = torch.compile(model[2].forward, backend="aot_eager")
        self.wrapper = policy(Part([Slot(model[0], "weight"), model[1], model[2]]), topology, reduction)

    def is_right(self) -> bool:
        """One step ends on a deferred gradient and one on a full backward. A stale weight shows in the second."""
        results = []
        for deferrals in ((False, True), (True, False)):
            reached = self._step(deferrals)
            for parameter, full in zip(self.model.parameters(), self.reference.parameters(), strict=True):
                results.append(parameter in reached and self._is_share_of(parameter.grad, full.grad))
                for each in (parameter, full):
                    each.grad = None
                    local_part(each).neg_()
        return all(results)

    def _step(self, deferrals: tuple[bool, ...]) -> set[Tensor]:
        replicas = self.topology.gradient
        wrapper = self.wrapper
        wrapper.begin_step()
        for index, is_deferred in enumerate(deferrals):
            ids = {
                replica: torch.tensor([index, 2 + bool(replica)], device=self.topology.device)
                for replica in (0, replicas.size - 1)
            }
            for each in ids.values():
                self.reference(each).sum().backward()
            deferred: Deferred | None = [] if is_deferred else None
            is_last = index == len(deferrals) - 1
            wrapper.before_forward()
            loss = self.model(ids.get(replicas.rank, ids[0])).sum() * (replicas.rank in ids)
            loss = wrapper.before_backward(loss, is_complete=not is_deferred, is_last=is_last and not is_deferred)
            with self.gradients.accumulating(deferred):
                loss.backward()
            if deferred is not None:
                wrapper.run_deferred(deferred, is_last=is_last)
        return wrapper.finish_step()

    def _is_share_of(self, got: Tensor | None, full: Tensor | None) -> bool:
        assert full is not None
        if self.wrapper.shards_parameters:
            group = self.topology.along(SHARD_AXES)
            num_rows = -(-len(full) // group.size)
            full = full[group.rank * num_rows :][:num_rows]
        return got is not None and local_part(got).flatten().tolist() == full.flatten().tolist()
