"""Fits an optimizer that was built for the full model to the part that this rank holds."""

import inspect
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor, optim

from strategies import compat
from strategies.mesh.topology import Topology
from strategies.parameters.placements import Placements, local_part
from strategies.refusal import refuse
from trainer_ext.training.optimizers.bucketed_step import BucketedOptimizerStep, turns_of
from trainer_ext.training.optimizers.whole_matrices import WholeMatrices

_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.Adagrad,
    optim.Adadelta,
    optim.RMSprop,
    optim.Rprop,
    optim.ASGD,
)


def _name_of_step(cls: type) -> str:
    step = inspect.unwrap(getattr(cls, "step", object))
    return f"{step.__module__}.{step.__qualname__}"


# By the step that a class runs, since a subclass's own may do anything.
_PER_PARAMETER_STEPS = {
    *map(_name_of_step, (*_ELEMENTWISE, optim.Adafactor, optim.Muon)),
    "transformers.optimization.Adafactor.step",
    "bitsandbytes.optim.optimizer.Optimizer8bit.step",
    "torchao.optim.adam._AdamBase.step",
}
_OPT_IN = "updates each parameter by itself and skips those without a gradient, set `is_per_parameter = True`"


def fit_optimizer(optimizer: optim.Optimizer, placements: Placements, offloaded: Collection[str] = ()) -> None:
    """In place, so that a scheduler built on it still works. Collective."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    earlier = turns_of(optimizer)
    is_offloaded = not {"optimizer", "parameters"}.isdisjoint(offloaded)
    if earlier is not None and earlier.placements is placements:
        return
    needs_whole = not is_elementwise(optimizer) and any(map(placements.cut_axes, placements))
    refuse(_problems(optimizer, placements, needs_whole, is_offloaded))
    if not placements.topology.layout.is_plain:
        _keep_own_parts(optimizer, placements, cuts_state=not needs_whole)
    if earlier is not None:
        earlier.patches.undo()
    if needs_whole or is_offloaded or earlier is not None:
        whole_matrices = WholeMatrices(placements, optimizer) if needs_whole else None
        BucketedOptimizerStep(optimizer, placements, whole_matrices, offloads_state="optimizer" in offloaded)


def _keep_own_parts(optimizer: optim.Optimizer, placements: Placements, cuts_state: bool) -> None:
    placement_of = {id(tensor): p for p in placements.parameters for tensor in (p.original(), p.tensor)}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # Our checkpoints find a state by these names, and the upstream Trainer's by their order.
    names = [[placement_of[id(p)].name for p in group["params"]] for group in optimizer.param_groups]
    vars(optimizer).setdefault("names_in_one_process", names)
    for group in optimizer.param_groups:
        held = [index for index, p in enumerate(group["params"]) if placements.is_held(placement_of[id(p)])]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][index] for index in held]
        group["params"] = [placement_of[id(group["params"][index])].tensor for index in held]
    for parameter in parameters:
        placement = placement_of[id(parameter)]
        state = optimizer.state.pop(parameter, None)
        if state and placements.is_held(placement):
            is_full = cuts_state and parameter is not placement.tensor
            optimizer.state[placement.tensor] = {
                key: placements.localize(placement, value)
                if is_full and isinstance(value, Tensor) and value.shape == placement.shape
                else value
                for key, value in state.items()
            }


def is_elementwise(optimizer: object) -> bool:
    """Of an optimizer or its class."""
    cls = optimizer if isinstance(optimizer, type) else type(optimizer)
    return getattr(optimizer, "is_elementwise", issubclass(cls, _ELEMENTWISE))


def is_per_parameter(optimizer: object) -> bool:
    """Whether it may be stepped for a few parameters at a time. Of an optimizer or its class."""
    step = _name_of_step(optimizer if isinstance(optimizer, type) else type(optimizer))
    return getattr(optimizer, "is_per_parameter", step in _PER_PARAMETER_STEPS)


def suits_cut_weights(optimizer: object) -> bool:
    return is_elementwise(optimizer) or is_per_parameter(optimizer)


def _problems(optimizer: optim.Optimizer, placements: Placements, needs_whole: bool, is_offloaded: bool) -> list[str]:
    layout = placements.topology.layout
    name = type(optimizer).__name__
    problems = []
    known = {id(tensor) for p in placements.parameters for tensor in (p.original(), p.tensor)}
    num_foreign = sum(id(p) not in known for group in optimizer.param_groups for p in group["params"])
    if num_foreign and not layout.is_plain:
        problems.append(
            f"The optimizer has {num_foreign} parameters that are not the model's, and nothing would sum their "
            "gradients over the ranks. Register them on the model before you build the trainer."
        )
    if needs_whole and not is_per_parameter(optimizer):
        problems.append(
            f"{name} may need whole matrices, and on this layout a rank holds parts. Use AdamW "
            f"or SGD, or plain data parallelism. If {name} updates each element by itself, set "
            f"`is_elementwise = True` on its class. If it {_OPT_IN}."
        )
    elif is_offloaded and not is_per_parameter(optimizer):
        problems.append(
            f"With offload, an optimizer is stepped for a few parameters at a time, and {name} may need all at once. "
            f"Use AdamW, or offload activations alone. If {name} {_OPT_IN} on its class."
        )
    if needs_whole and getattr(optimizer, "bf16_stochastic_round", False):
        problems.append(
            "With bf16_stochastic_round, ranks that update different matrices would lose their common random state. "
            "Leave it out, or use a pipeline or plain data parallelism."
        )
    if layout.pipeline > 1 and isinstance(optimizer, torch.optim.LBFGS):
        problems.append("LBFGS needs all parameters at once, and a pipeline stage holds some. Use AdamW.")
    return problems


class SharedGradScaler(torch.amp.GradScaler):
    """One fp16 loss scale, and one decision to skip a step, for all ranks."""

    def __init__(self, topology: Topology) -> None:
        super().__init__(topology.device.type)
        self._world = topology.world
        self.scale(torch.zeros((), device=topology.device))  # creates the scale on stages that see no loss

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        gradients = [
            local_part(p.grad) for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        if not allow_fp16 and any(gradient.dtype == torch.float16 for gradient in gradients):
            raise ValueError("fp16=True needs fp32 master weights. Load the model in float32.")
        for dtype, device in {(gradient.dtype, gradient.device) for gradient in gradients}:
            alike = [gradient for gradient in gradients if (gradient.dtype, gradient.device) == (dtype, device)]
            found_there = found_inf.to(device)  # offloaded weights have their gradients on the host
            compat.unscale_and_find_overflow_(alike, found_there, inv_scale.to(device))
            found_inf.copy_(found_there)
        return {found_inf.device: self._world.all_reduce(found_inf, dist.ReduceOp.MAX).wait()}
