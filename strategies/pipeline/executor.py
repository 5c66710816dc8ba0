"""Runs one rank's part of a pipeline schedule: its forwards, backwards, sends and receives, in the verified order."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from strategies.mesh.collectives import Pending
from strategies.mesh.topology import Topology
from strategies.pipeline.p2p import P2PCommunicator
from strategies.pipeline.schedule.jobs import COMPUTE_KINDS, Job, SkipTransfer, counterpart
from strategies.pipeline.schedule.timeline import TimedJob

Outgoing = Mapping[Any, tuple[Tensor, int]]  # tensors by name, each with the chunk that is to get it


class Worker(Protocol):
    """The computing behind the jobs."""

    def forward(self, job: Job, record: Any, received: dict[Any, Tensor]) -> tuple[Any, Outgoing]:
        """`record` is what the chunk before returned. It goes to the next chunk as a pickle."""

    def backward(self, job: Job, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        """`outputs` are those of the outgoing tensors that need a gradient."""

    def backward_weight(self, job: Job) -> None: ...


class TensorInTransit(NamedTuple):
    """A tensor on its way. One that only frozen weights made needs no gradient, and both ends skip that transfer."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    source: int
    target: int


@dataclass
class _ChunkState:
    """What a chunk keeps for one micro-batch, from its inputs' arrival to its backward."""

    record: Any = None
    manifest: dict[Hashable, TensorInTransit] = field(default_factory=dict)  # from earlier chunks, to it or past it
    inputs: dict[Hashable, Pending] = field(default_factory=dict)
    header: Any = None  # for the next chunk
    outputs: dict[Hashable, tuple[Tensor, int]] = field(default_factory=dict)
    output_gradients: dict[Hashable, Pending] = field(default_factory=dict)


class _Receive(torch.autograd.Function):
    """Starts a graph at a received tensor. A leaf could not be changed in place, and would stay in memory."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, arrived: Pending, gradients: dict[Hashable, Tensor], name: Hashable) -> Tensor:
        ctx.gradients = gradients
        ctx.key = name
        return arrived.wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.gradients[ctx.key] = gradient
        return None, None, None, None


class Executor:
    """One rank's part in one step. Its tables are keyed by (micro-batch, chunk), and emptied as they are used."""

    def __init__(self, rank_of: dict[int, int], topology: Topology, worker: Worker, has_backward: bool = True) -> None:
        self.rank_of = rank_of
        self.topology = topology
        self.worker = worker
        self.has_backward = has_backward
        self.p2p = P2PCommunicator(topology)
        self._states: dict[tuple[int, int], _ChunkState] = defaultdict(_ChunkState)
        self._input_gradients: dict[tuple[int, int], dict[Hashable, Tensor]] = defaultdict(dict)
        self._leaving_gradients: dict[tuple[int, int, int], list[Tensor]] = defaultdict(list)  # also by their target
        # An autograd function is recorded only if one of its inputs needs a gradient.
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)

    def run(self, jobs: Iterable[Job | SkipTransfer]) -> None:
        self._run_start = self._timestamp()
        self._timestamps = list[tuple[Any, Any, Any]]()
        for job in jobs:
            self._started = self._timestamp() if job.kind == "backward_weight" else None
            getattr(self, f"_{job.kind}")(job, (job.micro_batch, job.chunk))
            if job.kind in COMPUTE_KINDS:
                self._timestamps.append((job, self._started, self._timestamp()))
        self.p2p.flush()

    def drop_inputs(self) -> None:
        """Completes the open receives, and drops what they bring. For use between two runs without backward."""
        while self._states:
            for arriving in self._states.popitem()[1].inputs.values():
                arriving.wait()

    def timed_jobs(self) -> list[TimedJob]:
        """In seconds from the start of `run`. Waiting for an input counts as idle."""
        if self.topology.device.type == "cpu":
            return [
                TimedJob(job, start - self._run_start, end - self._run_start) for job, start, end in self._timestamps
            ]
        torch.accelerator.synchronize()
        since = self._run_start.elapsed_time
        return [TimedJob(job, since(start) / 1e3, since(end) / 1e3) for job, start, end in self._timestamps]

    def _forward(self, job: Job, key: tuple[int, int]) -> None:
        state = self._states[key]
        received = {}
        for name in list(state.inputs):
            arriving = state.inputs.pop(name)
            if self.has_backward and state.manifest[name].requires_grad:
                received[name] = _Receive.apply(self._anchor, arriving, self._input_gradients[key], name)
            else:
                received[name] = arriving.wait()
        self._started = self._timestamp()
        record, outgoing = self.worker.forward(job, state.record, received)
        manifest = {name: item for name, item in state.manifest.items() if item.target > job.chunk}
        for name, (tensor, target) in outgoing.items():
            manifest[name] = TensorInTransit(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, job.chunk, target)
            if self._is_local(target):  # a copy, since its reader may change it in place
                self._states[job.micro_batch, target].inputs[name] = Pending(tensor.detach().clone())
        state.outputs = dict(outgoing)
        state.record = None
        if self._is_local(job.chunk + 1):
            following = self._states[job.micro_batch, job.chunk + 1]
            following.record = record
            following.manifest = manifest
        elif job.chunk + 1 in self.rank_of:
            state.header = record, manifest
        if not self.has_backward and state.header is None:
            del self._states[key]

    def _backward(self, job: Job, key: tuple[int, int]) -> None:
        state = self._states.pop(key)
        gradients = [each.wait() for each in state.output_gradients.values()]
        self._started = self._timestamp()
        self.worker.backward(job, [state.outputs[name][0] for name in state.output_gradients], gradients)
        found = self._input_gradients.pop(key, {})
        for name, item in state.manifest.items():
            if item.target != job.chunk or not item.requires_grad:
                continue
            if (gradient := found.pop(name, None)) is None:  # backward never reached it, but its sender waits
                gradient = torch.zeros(item.shape, dtype=item.dtype, device=self.topology.device)
            if self._is_local(item.source):
                self._states[job.micro_batch, item.source].output_gradients[name] = Pending(gradient)
            else:
                self._leaving_gradients[*key, item.source].append(gradient)

    _backward_input = _backward

    def _backward_weight(self, job: Job, key: tuple[int, int]) -> None:
        self.worker.backward_weight(job)

    def _send_forward(self, job: Job | SkipTransfer, key: tuple[int, int]) -> None:
        state = self._states[key] if self.has_backward else self._states.pop(key)
        peer = counterpart(job).chunk
        if not isinstance(job, SkipTransfer):
            self.p2p.send_header(state.header, self.rank_of[peer])
        self.p2p.send([tensor for tensor, target in state.outputs.values() if target == peer], self.rank_of[peer])

    def _recv_forward(self, job: Job | SkipTransfer, key: tuple[int, int]) -> None:
        state = self._states[key]
        peer = counterpart(job).chunk
        if not isinstance(job, SkipTransfer):
            state.record, state.manifest = self.p2p.recv_header(self.rank_of[peer])
        for name, item in state.manifest.items():
            if (item.source, item.target) == (peer, job.chunk):
                state.inputs[name] = self.p2p.recv(item.shape, item.dtype, self.rank_of[peer])

    def _send_backward(self, job: Job | SkipTransfer, key: tuple[int, int]) -> None:
        peer = counterpart(job).chunk
        self.p2p.send(self._leaving_gradients.pop((*key, peer), []), self.rank_of[peer])

    def _recv_backward(self, job: Job | SkipTransfer, key: tuple[int, int]) -> None:
        state = self._states[key]
        peer = counterpart(job).chunk
        for name, (tensor, target) in state.outputs.items():
            if target == peer and tensor.requires_grad:
                state.output_gradients[name] = self.p2p.recv(tuple(tensor.shape), tensor.dtype, self.rank_of[peer])

    def _is_local(self, chunk: int) -> bool:
        return self.rank_of.get(chunk) == self.topology.pipeline.rank

    def _timestamp(self) -> Any:
        if self.topology.device.type == "cpu":
            return time.perf_counter()
        # An event on the current stream, since the host runs ahead of the device.
        event = torch.Event(self.topology.device, enable_timing=True)
        event.record()
        return event
