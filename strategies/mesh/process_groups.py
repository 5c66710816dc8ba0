"""Makes process groups: each once in a process, and ready for use.

NCCL allocates a communicator at its first use, outside torch's cache. By then that cache could fill the device.
"""

import contextlib
import weakref
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from strategies.mesh.collectives import GlooGroup, Group

Partition = tuple[tuple[int, ...], ...]  # the ranks of each group; together, the world

# By default group, so that they go with it. None stands for that group itself.
_made: weakref.WeakKeyDictionary[object, dict[object, dist.ProcessGroup | None]] = weakref.WeakKeyDictionary()


def join_group(partition: Partition, device: torch.device, timeout: timedelta | None, thread: str = "main") -> Group:
    """This rank's group, for tensors on `device`. Collective. Two threads cannot share a group, so each has its own."""
    world = dist.group.WORLD
    assert world is not None
    backend = "gloo" if device.type == "cpu" and dist.get_backend() != "fake" else dist.get_backend()
    made = _made.setdefault(world, {})
    key = (partition, backend, thread)
    is_new = key not in made
    if is_new and len(partition) == 1 and backend == dist.get_backend() and thread == "main":
        made[key] = None
    elif is_new:
        with explaining_gloo_failures():
            made[key] = dist.new_subgroups_by_enumeration(list(map(list, partition)), timeout, backend)[0]
    process_group = made[key] or world
    if timeout is not None:
        process_group.set_timeout(timeout)
    group = GlooGroup(process_group) if device.type == "cpu" and backend == "gloo" else Group(process_group)
    if is_new and device.type != "cpu":  # these two make NCCL allocate its communicator and buffers now
        group.all_reduce(group.all_gather(torch.zeros(1, device=device)).wait()).wait()
    return group


def group_of_one(device: torch.device) -> dist.ProcessGroup | None:
    """For FSDP2 in a process that no launcher started."""
    if not dist.is_initialized():
        dist.init_process_group(
            dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1
        )
    return dist.group.WORLD


@contextlib.contextmanager
def explaining_gloo_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise RuntimeError(
            f"The ranks could not connect over gloo: {error}\nSet GLOO_SOCKET_IFNAME to the exact name of a network "
            "interface on which the machines reach each other, such as eth0. Gloo ignores NCCL_SOCKET_IFNAME."
        ) from error
