"""Collectives over one group of ranks. Each starts at once and returns something to wait on."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from strategies import compat


@dataclass
class Pending:
    """A result that is ready once `wait` returns."""

    result: Tensor
    works: Sequence[Any] = ()
    finish: Callable[[], object] | None = None

    def wait_for_transfers(self) -> None:
        works = self.works
        self.works = ()
        for work in works:
            work.wait()

    def ends_within(self, seconds: float) -> bool:
        """For gloo's own collectives, which go on if this gives up. `wait` raises the error of one that failed."""
        for work in self.works:
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=seconds))
        return all(work.is_completed() for work in self.works)

    def wait(self) -> Tensor:
        self.wait_for_transfers()
        finish = self.finish
        self.finish = None
        if finish is not None:
            finish()
        return self.result


class Group:
    """Ranks that talk to each other. Peers are named by their rank in the group."""

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        self.process_group = process_group
        self.size = process_group.size() if process_group else 1
        self.rank = process_group.rank() if process_group else 0
        self.peers = [peer for peer in range(self.size) if peer != self.rank]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def send(self, tensor: Tensor, peer: int) -> Pending:
        return Pending(tensor, [dist.isend(tensor, group=self.process_group, group_dst=peer)])

    def recv(self, tensor: Tensor, peer: int) -> Pending:
        return Pending(tensor, [dist.irecv(tensor, group=self.process_group, group_src=peer)])

    def exchange(self, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]) -> list[Any]:
        """Start transfers that progress together, so that two peers may send to each other."""
        operations = [
            dist.P2POp(transfer, tensor, group=self.process_group, group_peer=peer)
            for transfer, tensors in ((dist.irecv, recvs), (dist.isend, sends))
            for peer, tensor in tensors.items()
        ]
        return dist.batch_isend_irecv(operations) if operations else []

    def connect(self, pairs: Iterable[tuple[int, int]], device: torch.device) -> None:
        """Have NCCL make the communicator that each pair sends over. All ranks give the same pairs."""
        for low, high in sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}):
            if self.rank in (low, high):
                self.swap(torch.zeros(1, device=device), low + high - self.rank)

    def swap(self, tensor: Tensor, peer: int) -> Tensor:
        """The peer's tensor. The lower rank sends first, as a send may wait for its receive."""
        other = torch.empty_like(tensor)
        transfers = [(self.send, tensor), (self.recv, other)]
        for transfer, buffer in transfers if self.rank < peer else reversed(transfers):
            transfer(buffer, peer).wait()
        return other

    def all_gather(self, part: Tensor, out: Tensor | None = None) -> Pending:
        """Equal parts, joined along dim 0."""
        full = part.new_empty((self.size * len(part), *part.shape[1:])) if out is None else out
        return self._gather_into(full, part.contiguous()) if self.peers else Pending(full.copy_(part))

    def reduce_scatter(self, full: Tensor, out: Tensor | None = None) -> Pending:
        """This rank's block of the sum, along dim 0."""
        part = full.new_empty((len(full) // self.size, *full.shape[1:])) if out is None else out
        return self._scatter_into(part, full) if self.peers else Pending(part.copy_(full))

    def reduce_scatter_blocks(self, blocks: Sequence[Tensor], out: Tensor) -> Pending:
        """As `reduce_scatter`, by send and receive. This rank's own block is read only in `wait`."""
        if not self.peers:
            return Pending(out, finish=lambda: out.copy_(blocks[0]))
        received = {peer: out if peer == self.peers[0] else torch.empty_like(out) for peer in self.peers}
        works = self.exchange({peer: blocks[peer] for peer in self.peers}, received)

        def add_up() -> None:
            for term in (blocks[self.rank], *(received[peer] for peer in self.peers[1:])):
                out.add_(term)

        return Pending(out, works, add_up)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Pending:
        """Sends the next `sent[r]` rows to each rank r, and joins the `received[r]` rows that come from each."""
        rows = rows.contiguous()
        out = rows.new_empty((sum(received), *rows.shape[1:]))
        return Pending(out, [dist.all_to_all_single(out, rows, received, sent, self.process_group, async_op=True)])

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Pending:
        """In place. Every rank ends with the same bits."""
        if self.size == 1:
            return Pending(tensor)
        return Pending(tensor, [dist.all_reduce(tensor, op, self.process_group, async_op=True)])

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, group=self.process_group, group_src=source)
        return tensor

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some rank set it. For CPU groups."""
        counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
        return self.all_reduce(counts).wait().bool().tolist()

    def broadcast_object(self, value: Any, source: int) -> Any:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.process_group, group_src=source)
        return box[0]

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.process_group)
        return values

    def _gather_into(self, full: Tensor, part: Tensor) -> Pending:
        return Pending(full, [compat.all_gather_single(full, part, self.process_group, async_op=True)])

    def _scatter_into(self, part: Tensor, full: Tensor) -> Pending:
        return Pending(part, [compat.reduce_scatter_single(part, full, group=self.process_group, async_op=True)])


class GlooGroup(Group):
    """For CPU tensors. Gloo's own all-gather and reduce-scatter are several times slower than its send and receive."""

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Pending:
        if self.size != 2 or op != dist.ReduceOp.SUM:
            return super().all_reduce(tensor, op)
        # Two ranks swap and add. A sum of two terms has the same bits in either order.
        other = torch.empty_like(tensor)
        (peer,) = self.peers
        return Pending(tensor, self.exchange({peer: tensor}, {peer: other}), lambda: tensor.add_(other))

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Pending:
        out = rows.new_empty((sum(received), *rows.shape[1:]))
        runs = rows.contiguous().split(sent)
        places = out.split(received)
        sends = {peer: runs[peer] for peer in self.peers if sent[peer]}
        recvs = {peer: places[peer] for peer in self.peers if received[peer]}
        works = self.exchange(sends, recvs)
        places[self.rank].copy_(runs[self.rank])
        return Pending(out, works)

    def _gather_into(self, full: Tensor, part: Tensor) -> Pending:
        blocks = full.tensor_split(self.size)
        works = self.exchange(dict.fromkeys(self.peers, part), {peer: blocks[peer] for peer in self.peers})
        if blocks[self.rank].data_ptr() != part.data_ptr():
            blocks[self.rank].copy_(part)
        return Pending(full, works)

    def _scatter_into(self, part: Tensor, full: Tensor) -> Pending:
        return self.reduce_scatter_blocks(full.tensor_split(self.size), part)
