"""Point-to-point transfers between pipeline stages: activations go forward, and their gradients back.

Micro-batches differ in shape, and in which tensors cross a boundary. So a header goes ahead of them, over the CPU
group. A gradient needs none: it has the shape of the tensor that went the other way.
"""

import pickle
from collections import deque
from typing import Any

import torch
from torch import Tensor

from strategies.mesh.collectives import Pending
from strategies.mesh.topology import Topology

MAX_UNCONFIRMED = 8  # transfers in flight, headers included; each keeps its tensors alive


class P2PCommunicator:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._sends: deque[list[Pending]] = deque()

    def send_header(self, header: Any, stage: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(header)), dtype=torch.uint8)
        group = self.topology.cpu_world
        peer = self.topology.rank_beside(pipeline=stage)
        self._keep([group.send(torch.tensor([len(data)], device="cpu"), peer), group.send(data, peer)])

    def recv_header(self, stage: int) -> Any:
        group = self.topology.cpu_world
        peer = self.topology.rank_beside(pipeline=stage)
        length = int(group.recv(torch.empty(1, dtype=torch.int64, device="cpu"), peer).wait())
        data = group.recv(torch.empty(length, dtype=torch.uint8, device="cpu"), peer).wait()
        return pickle.loads(data.numpy().data)

    def send(self, tensors: list[Tensor], stage: int) -> None:
        if sent := [tensor.detach().contiguous() for tensor in tensors if tensor.numel()]:
            self._keep([self.topology.pipeline.send(tensor, stage) for tensor in sent])

    def recv(self, shape: tuple[int, ...], dtype: torch.dtype, stage: int) -> Pending:
        buffer = torch.empty(shape, dtype=dtype, device=self.topology.device)
        return self.topology.pipeline.recv(buffer, stage) if buffer.numel() else Pending(buffer)

    def flush(self, num_left: int = 0) -> None:
        """Waits for all sends but the newest `num_left`."""
        while len(self._sends) > num_left:
            for send in self._sends.popleft():
                send.wait()

    def _keep(self, sends: list[Pending]) -> None:
        self._sends.append(sends)
        self.flush(MAX_UNCONFIRMED)
