"""Makes sure that all ranks join a collective which a user's code starts without knowing it.

Outside a step, the ranks meet at the watchdog first. Inside one that would be too slow, so they vote over a gloo
group: before each call of the model, before each read of a lazy tensor, and as they leave the user's code. Equal votes
go ahead. If some ranks want to read a lazy tensor, the others gather it with them. Any other difference is refused.
"""

import contextlib
import functools
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from strategies import compat
from strategies.mesh.collectives import Group
from strategies.mesh.topology import CPU, Topology
from strategies.refusal import Refusal
from strategies.tensors.checksum import tensor_checksum
from strategies.tensors.shared_reads import SharedReads
from trainer_ext.runtime.callers import users_line
from trainer_ext.runtime.watchdog import Watchdog

LAYER_AXES = ("tensor", "context")  # their ranks run each layer together
_ON_ALL_RANKS = "Each rank does a part of that, so take it out of any `if rank == 0`, and only print or write there."
_EQUALLY_OFTEN = (
    "On this layout each call of the model needs all replicas, so they must call it equally often. Make the call for "
    "every batch, and multiply by zero what a batch doesn't need. Or use sharding='stage1' without expert parallelism."
)


class _Vote(NamedTuple):
    action: str  # what this rank does next
    offer: int | None = None  # which lazy tensor it reads


class Lockstep(SharedReads):
    """One for all models of a trainer."""

    _by_topology: ClassVar[weakref.WeakKeyDictionary[Topology, "Lockstep"]] = weakref.WeakKeyDictionary()

    def __init__(self, topology: Topology) -> None:
        self.watchdog: Watchdog | None = None  # the trainer sets it
        self.is_voting = False
        self._topology = weakref.proxy(topology)
        self._layer_ranks = self._replicas = Group()
        self._ranks_along: dict[tuple[str, ...], tuple[int, ...]] = {}
        self._replicas_vote = False
        self._num_passes = 0  # that backward will make through the layers
        self._offers: dict[int, Callable[[], object]] = {}
        self._numbers = itertools.count()
        self._is_serving = False

    @classmethod
    def of(cls, topology: Topology) -> "Lockstep":
        if topology not in cls._by_topology:
            cls._by_topology[topology] = cls(topology)
        return cls._by_topology[topology]

    def meet(self, action: str, axes: tuple[str, ...] | None = None, advice: str = "") -> None:
        """Waits for the ranks along `axes`, or for all, to get here too. A refusal adds `advice` to its own."""
        if axes is not None and axes not in self._ranks_along:
            self._ranks_along[axes] = self._topology.ranks_along(axes)
        if self.watchdog is not None:
            self.watchdog.meet(action, None if axes is None else self._ranks_along[axes], advice)

    @contextlib.contextmanager
    def voting(self, replicas_vote: bool) -> Iterator[None]:
        """Around a user's code in a step. `replicas_vote`: some model's layers need all replicas. Collective."""
        # The groups are the votes' own, so that no vote can pair with another transfer.
        layout = self._topology.layout
        if self._layer_ranks.size < layout.size(LAYER_AXES):
            self._layer_ranks = self._topology.along(LAYER_AXES, CPU, thread="votes")
        if replicas_vote and self._replicas.size < layout.num_replicas:
            self._replicas = self._topology.along(layout.batch_axes, CPU, thread="votes")
        outer = self.is_voting, self._replicas_vote, SharedReads.current
        self.is_voting, self._replicas_vote = True, replicas_vote
        SharedReads.current = self if self._layer_ranks.size > 1 else None
        self._num_passes = 0
        try:
            yield
        finally:
            self.is_voting, self._replicas_vote, SharedReads.current = outer
            self._offers = {}

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For our own code, which keeps the ranks together by itself."""
        outer = self.is_voting, SharedReads.current
        self.is_voting, SharedReads.current = False, None
        try:
            yield
        finally:
            self.is_voting, SharedReads.current = outer

    def before_call(self, action: str, *, needs_replicas: bool = False, adds_pass: bool = False) -> None:
        """`adds_pass`: it is the call's backward that needs the replicas."""
        self._vote(self._layer_ranks, _Vote(action), _ON_ALL_RANKS)
        self._num_passes += adds_pass
        if needs_replicas:  # their batches differ in shape
            self._vote(self._replicas, _Vote("calls the model"), _EQUALLY_OFTEN)

    def leave(self, action: str) -> None:
        """Before the ranks go on to our own collectives."""
        if not self.is_voting:
            return
        self._vote(self._layer_ranks, _Vote(action), _ON_ALL_RANKS)
        self._offers = {}
        if self._replicas_vote:
            passes = f", after {self._num_passes} calls of the model with gradients" if self._num_passes else ""
            self._num_passes = 0
            self._vote(self._replicas, _Vote(action + passes), _EQUALLY_OFTEN)

    def offer(self, action: str, gather: Callable[[], object] | None = None) -> Callable[[], None]:
        number = next(self._numbers)
        if gather is not None:
            self._offers[number] = gather
        return functools.partial(self._before_read, _Vote(action, number if gather else None))

    def _before_read(self, vote: _Vote) -> None:
        if self._is_serving:
            return
        if self.is_voting:
            self._vote(self._layer_ranks, vote, _ON_ALL_RANKS)
        else:  # the tensor was kept until after the step
            self.meet(vote.action, LAYER_AXES)

    def _vote(self, group: Group, own: _Vote, advice: str) -> None:
        while group.size > 1 and not self._is_unanimous(group, own, advice):
            everyones = group.all_gather_object((own, self._topology.rank, users_line()))
            wanted = [vote.offer for vote, _, _ in everyones if vote.offer in self._offers]
            if not wanted:
                ranks = {vote: f"rank {rank} {vote.action}{_at(vote, line)}" for vote, rank, line in everyones[::-1]}
                raise Refusal(f"The ranks have parted ways: {'; '.join(sorted(ranks.values()))}. {advice}")
            if own.offer == min(wanted):
                return
            self._serve(min(wanted))

    def _is_unanimous(self, group: Group, own: _Vote, advice: str) -> bool:
        code = zlib.crc32(repr(own).encode())
        extremes = group.all_reduce(torch.tensor([code, -code], device="cpu"), dist.ReduceOp.MAX)
        # A rank that has gone on to a collective of the user's will never vote.
        while self.watchdog is not None and not extremes.ends_within(self.watchdog.timeout):
            if self.watchdog.are_all_stuck() and not extremes.ends_within(0.5):
                raise Refusal(
                    f"Rank {self._topology.rank} {own.action}{_at(own, users_line())}, and other ranks wait for it "
                    f"elsewhere. {advice}"
                )
        return extremes.wait().tolist() == [code, -code]

    def _serve(self, offer: int) -> None:
        self._is_serving = True
        try:
            with torch.no_grad():
                self._offers[offer]()
        finally:
            self._is_serving = False


def refuse_unequal_inputs(group: Group, inputs: Any) -> None:
    """Outside the steps, where the user's code chooses them. `group` runs the call together. Collective."""
    if group.size > 1 and len(set(group.all_gather_object(tuple(_checksums(inputs))))) > 1:
        raise Refusal(
            f"At {users_line()}, ranks that hold one model between them give it different inputs. Give them the same, "
            "or split the work with trainer.accelerator.split_between_processes, which counts replicas."
        )


def _checksums(inputs: Any) -> Iterator[int]:
    for leaf in compat.tree_leaves(inputs):
        if isinstance(leaf, Mapping):  # such as a tokenizer's result
            yield from _checksums(dict(leaf))
        elif compat.is_plain_tensor(leaf) and not leaf.is_meta:
            yield tensor_checksum(leaf)


def _at(vote: _Vote, line: str) -> str:
    """A rank that is leaving the user's code is at no line of it."""
    return f" at {line}" if vote.action.startswith(("calls", "reads")) else ""
