"""Replays the ranks' calls under NCCL's rules at their strictest: no buffering, no tags, and every call blocks."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

_OTHER_END = {"send": "recv", "recv": "send"}


@dataclass(frozen=True)
class Call:
    name: str
    communicator: Any
    peers: tuple[int, ...]  # the other end of a transfer, or all ranks of a collective
    payload: Any  # what they must agree on, such as a size
    place: str = field(default="", compare=False)


def deadlock(ranks):
    """The calls at which each rank is stuck for ever, or {} if all finish.

    A rank is a list of batches, in its host's order. The calls of one batch may finish in any order.
    """
    queues = [deque(list(batch) for batch in batches if batch) for batches in ranks]
    while any(_finish_a_call(queues, rank) for rank in range(len(queues))):
        pass
    return {rank: queue[0] for rank, queue in enumerate(queues) if queue}


def _finish_a_call(queues, rank):
    for call in queues[rank][0] if queues[rank] else ():
        answer = replace(call, name=_OTHER_END[call.name], peers=(rank,)) if call.name in _OTHER_END else call
        needed = dict.fromkeys(call.peers, answer) | {rank: call}
        if all(queues[peer] and each in queues[peer][0] for peer, each in needed.items()):
            for peer, each in needed.items():
                queues[peer][0].remove(each)
                if not queues[peer][0]:
                    queues[peer].popleft()
            return True
    return False
