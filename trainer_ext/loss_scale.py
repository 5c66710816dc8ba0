"""One fp16 loss scale, and one decision to skip a step, for all ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from strategies import compat
from strategies.placements import local_part
from strategies.topology import Topology


class SharedGradScaler(torch.amp.GradScaler):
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
