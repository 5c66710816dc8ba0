"""Makes process groups: each once in a process, and ready for use.

NCCL would allocate a communicator at its first use, outside torch's cache and after that has taken the device.
"""

import contextlib
import weakref
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from strategies.collectives import GlooGroup, Group

Partition = tuple[tuple[int, ...], ...]  # the ranks of each group; together, the world

# By default group, so that they go with it.
_made: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, dist.ProcessGroup]] = weakref.WeakKeyDictionary()


def join_group(partition: Partition, device: torch.device, timeout: timedelta | None, thread: str = "main") -> Group:
    """This rank's group, for tensors on `device`. Collective. Two threads cannot share a group, so each has its own."""
    world = dist.group.WORLD
    assert world is not None
    backend = "gloo" if device.type == "cpu" and dist.get_backend() != "fake" else dist.get_backend()
    made, key = _made.setdefault(world, {}), (partition, backend, thread)
    is_world = len(partition) == 1 and backend == dist.get_backend() and thread == "main"
    if not is_world and key not in made:
        with explaining_gloo_failures():
            made[key] = dist.new_subgroups_by_enumeration(list(map(list, partition)), timeout, backend)[0]
    process_group = world if is_world else made[key]
    if timeout is not None:
        process_group.set_timeout(timeout)
    if device.type == "cpu":
        return GlooGroup(process_group) if backend == "gloo" else Group(process_group)
    group = Group(process_group)
    group.all_reduce(group.all_gather(torch.zeros(1, device=device)).wait()).wait()
    return group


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
