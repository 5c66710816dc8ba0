"""Measures the device and the links at hand, in about a second. It trains nothing, and draws no random number."""

import math
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from strategies.costs import Device, Link
from strategies.mesh.collectives import Group
from strategies.ops.matmul import matmul
from trainer_ext.planner.devices import DEVICES, host_memory

_NUM_ROUNDS = 5


def calibrate(device: torch.device, half: torch.dtype | None = None) -> Device:
    """Collective, where a process group exists. All ranks measure at once, as they train, and get one answer."""
    world = Group(dist.group.WORLD if dist.is_initialized() else None)
    is_gpu = device.type != "cpu"
    stopwatch = _Stopwatch(device, world)
    ranks_per_node = world.broadcast_object(int(os.environ.get("LOCAL_WORLD_SIZE", world.size)), 0)
    size = 4096 if is_gpu else 512

    @torch.no_grad()
    def flops(dtype: torch.dtype) -> float:
        matrix = torch.ones(size, size, dtype=dtype, device=device)
        return 2 * size**3 / stopwatch.seconds(lambda: matmul(matrix, matrix.T))

    rates = flops(torch.float32), flops(half or torch.float32)
    vector = torch.ones(2**26 if is_gpu else 2**21, device=device)
    others = vector.clone(), vector.clone()
    bytes_per_second = 3 * vector.nbytes / stopwatch.seconds(lambda: torch.mul(vector, others[0], out=others[1]))
    # A sine is one call in forward and two in backward.
    operation_seconds = stopwatch.seconds(lambda: _small_operations(device, 100)) / 300

    assumed = DEVICES["h100" if is_gpu else "cpu"]
    inside = assumed.inside
    between = assumed.between
    if ranks_per_node > 1 and world.size % ranks_per_node == 0:
        first = world.rank - world.rank % ranks_per_node
        place = world.rank % ranks_per_node
        inside = stopwatch.link(*(first + (place + step) % ranks_per_node for step in (1, -1)))
    if world.size > ranks_per_node:
        between = stopwatch.link(*((world.rank + step * ranks_per_node) % world.size for step in (1, -1)))

    memory = torch.accelerator.get_memory_info(device)[1] if is_gpu else host_memory() / ranks_per_node
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    memory = min(world.all_gather_object(memory))
    return Device(name, is_gpu, memory, *rates, bytes_per_second, operation_seconds, inside, between, ranks_per_node)


class _Stopwatch:
    def __init__(self, device: torch.device, world: Group) -> None:
        self.device = device
        self.world = world

    def seconds(self, function: Callable[[], object], num_rounds: int = _NUM_ROUNDS) -> float:
        """The best round of the slowest rank. The first round warms up."""
        rounds = []
        for _ in range(num_rounds + 1):
            self.world.all_reduce(torch.zeros(1, device=self.device)).wait().item()
            started = time.perf_counter()
            function()
            if self.device.type != "cpu":
                torch.accelerator.synchronize(self.device)
            rounds.append(time.perf_counter() - started)
        slowest = self.world.all_reduce(torch.tensor(rounds[1:], device=self.device), dist.ReduceOp.MAX).wait()
        return slowest.min().item()

    def link(self, ahead: int, behind: int) -> Link:
        """Every rank sends to one neighbour and receives from another, as in a ring."""

        def exchange(tensors: Tensor, meanwhile: Callable[[], object] = lambda: None) -> None:
            works = self.world.exchange({ahead: tensors[0]}, {behind: tensors[1]})
            meanwhile()
            for work in works:
                work.wait()

        is_gpu = self.device.type != "cpu"
        small, large = (torch.zeros(2, size, device=self.device) for size in (1, 2**25 if is_gpu else 2**20))
        latency = self.seconds(lambda: exchange(small))
        alone = self.seconds(lambda: exchange(large), 3)
        rate = large[0].nbytes / max(alone - latency, alone / 2)
        if is_gpu:
            return Link(rate, latency)

        matrix = torch.ones(256, 256)
        count = math.ceil(alone / self.seconds(lambda: matrix @ matrix))

        def compute() -> None:
            for _ in range(count):
                torch.mm(matrix, matrix)

        computing = self.seconds(compute, 3)
        together = self.seconds(lambda: exchange(large, compute), 3)
        return Link(rate, latency, min(max((alone + computing - together) / alone, 0), 1))


@torch.enable_grad()
def _small_operations(device: torch.device, count: int) -> None:
    value = torch.ones(1, device=device, requires_grad=True)
    for _ in range(count):
        value = value.sin()
    value.backward()
