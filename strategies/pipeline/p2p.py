"""Carries activations forward and their gradients back.

Micro-batches differ in shape, so a header goes ahead of each activation, over the CPU group. A gradient
needs none: it has the shape of the activation that went the other way.
"""

from collections import deque

import torch
from torch import Tensor

from strategies.collectives import Pending
from strategies.topology import Topology

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_HEADER_LENGTH = 12  # is present, dtype, requires grad, number of dims, sizes
MAX_UNCONFIRMED = 8  # sends in flight, headers included; each keeps its tensor alive


class P2PCommunicator:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._sends: deque[Pending] = deque()

    def send_activation(self, activation: Tensor | None, stage: int) -> None:
        """None tells the next stage that this micro-batch was refused."""
        fields = []
        if activation is not None:
            fields = [
                1,
                _DTYPES.index(activation.dtype),
                activation.requires_grad,
                activation.ndim,
                *activation.shape,
            ]
        header = torch.tensor(fields + [0] * (_HEADER_LENGTH - len(fields)), dtype=torch.int64, device="cpu")
        self._keep(self.topology.cpu_world.send(header, self.topology.rank_beside(pipeline=stage)))
        if activation is not None:
            self.send(activation, stage)

    def recv_activation(self, stage: int) -> Pending | None:
        header = torch.empty(_HEADER_LENGTH, dtype=torch.int64, device="cpu")
        self.topology.cpu_world.recv(header, self.topology.rank_beside(pipeline=stage)).wait()
        is_present, dtype, requires_grad, num_dims, *sizes = header.tolist()
        if not is_present:
            return None
        buffer = torch.empty(sizes[:num_dims], dtype=_DTYPES[dtype], device=self.topology.device)
        pending = self.topology.pipeline.recv(buffer, stage)
        pending.finish = lambda: buffer.requires_grad_(bool(requires_grad))
        return pending

    def send(self, tensor: Tensor, stage: int) -> None:
        self._keep(self.topology.pipeline.send(tensor.detach().contiguous(), stage))

    def recv_like(self, tensor: Tensor, stage: int) -> Pending:
        return self.topology.pipeline.recv(tensor.new_empty(tensor.shape), stage)

    def flush(self) -> None:
        while self._sends:
            self._sends.popleft().wait()

    def _keep(self, send: Pending) -> None:
        self._sends.append(send)
        if len(self._sends) > MAX_UNCONFIRMED:
            self._sends.popleft().wait()
