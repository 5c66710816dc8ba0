"""Fits an optimizer that was built for the full model to the part that this rank holds."""

import torch
import torch.distributed as dist
from torch import Tensor, optim

from strategies import compat
from strategies.placements import Placements, local_part
from strategies.refusal import refuse
from strategies.topology import Topology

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


def fit_optimizer(optimizer: optim.Optimizer, placements: Placements) -> None:
    """In place, so that a scheduler built on it still works."""
    if placements.topology.world.size == 1:
        return
    optimizer = getattr(optimizer, "optimizer", optimizer)
    known = {id(tensor): p for p in placements.parameters for tensor in (p.original(), p.tensor)}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    refuse(_problems(optimizer, placements, num_strangers=sum(id(p) not in known for p in parameters)))

    # Checkpoints go by these, and the upstream Trainer's by their order.
    names = [[known[id(p)].name for p in group["params"]] for group in optimizer.param_groups]
    vars(optimizer).setdefault("names_in_one_process", names)
    for group in optimizer.param_groups:
        held = [index for index, p in enumerate(group["params"]) if placements.is_held(known[id(p)])]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][index] for index in held]
        group["params"] = [known[id(group["params"][index])].tensor for index in held]
    for parameter in parameters:
        placement, state = known[id(parameter)], optimizer.state.pop(parameter, None)
        if state and placements.is_held(placement):
            is_full = parameter is not placement.tensor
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


def _problems(optimizer: optim.Optimizer, placements: Placements, num_strangers: int) -> list[str]:
    layout, name, problems = placements.topology.layout, type(optimizer).__name__, []
    if num_strangers:
        problems.append(
            f"The optimizer has {num_strangers} parameters that are not the model's, and nothing would sum their "
            "gradients over the ranks. Register them on the model before you build the trainer."
        )
    cuts_tensors = any(placement.splits or placement.sharded_over for placement in placements)
    if cuts_tensors and not is_elementwise(optimizer):
        problems.append(
            f"{name} may need whole matrices, and with sharding or tensor parallelism a rank holds parts. Use AdamW "
            f"or SGD, or plain data parallelism. If {name} updates each element by itself, set "
            "`is_elementwise = True` on its class."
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
        for dtype in {gradient.dtype for gradient in gradients}:
            alike = [gradient for gradient in gradients if gradient.dtype == dtype]
            compat.unscale_and_find_overflow_(alike, found_inf, inv_scale)
        return {found_inf.device: self._world.all_reduce(found_inf, dist.ReduceOp.MAX).wait()}
