"""Runs one rank's jobs, exactly in the order that the verifier proved."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from strategies.collectives import Pending
from strategies.pipeline.jobs import COMPUTE_KINDS, Job, Schedule, chunk_ranks
from strategies.pipeline.p2p import P2PCommunicator
from strategies.pipeline.timeline import TimedJob
from strategies.topology import Topology


class Worker(Protocol):
    """The computing behind the jobs."""

    def forward(self, job: Job, received: Tensor | None) -> Tensor | None:
        """The chunk's output, which on the last chunk is the loss. None gives the micro-batch up."""

    def backward(self, job: Job, output: Tensor, gradient: Tensor | None) -> None: ...

    def backward_weight(self, job: Job) -> None: ...


class Executor:
    """One step of one rank. Every table is keyed by (micro-batch, chunk), and emptied as it is used."""

    def __init__(self, program: Schedule, topology: Topology, worker: Worker) -> None:
        self.jobs: Sequence[Job] = program[topology.pipeline.rank]
        self.rank_of = chunk_ranks(program)
        self.topology, self.worker, self.p2p = topology, worker, P2PCommunicator(topology)
        self.inputs: dict[tuple[int, int], Tensor | None] = {}
        self.outputs: dict[tuple[int, int], Tensor | None] = {}
        self.arriving_inputs: dict[tuple[int, int], Pending | None] = {}
        self.arriving_gradients: dict[tuple[int, int], Pending] = {}
        self.leaving_gradients: dict[tuple[int, int], Tensor] = {}
        self._marks: list[tuple[Job, Any, Any]] = []

    def run(self) -> None:
        self._origin = self._mark()
        for job in self.jobs:
            handle: Callable[[Job, tuple[int, int]], None] = getattr(self, f"_{job.kind}")
            self._started = self._mark() if job.kind == "backward_weight" else None
            handle(job, (job.micro_batch, job.chunk))
            if job.kind in COMPUTE_KINDS:
                self._marks.append((job, self._started, self._mark()))
        self.p2p.flush()

    def timed_jobs(self) -> list[TimedJob]:
        """In seconds from the start of `run`. Waiting for an input counts as idle."""
        if self.topology.device.type == "cpu":
            return [TimedJob(job, start - self._origin, end - self._origin) for job, start, end in self._marks]
        torch.accelerator.synchronize()
        since = self._origin.elapsed_time
        return [TimedJob(job, since(start) / 1e3, since(end) / 1e3) for job, start, end in self._marks]

    def _forward(self, job: Job, key: tuple[int, int]) -> None:
        arriving = self.arriving_inputs.pop(key, None)
        self.inputs[key] = received = arriving.wait() if arriving else None
        self._started = self._mark()
        is_given_up = job.chunk > 0 and received is None
        self.outputs[key] = output = None if is_given_up else self.worker.forward(job, received)
        if output is not None and self._is_local(job.chunk + 1):
            handed_over = output.detach().requires_grad_(output.requires_grad)
            self.arriving_inputs[job.micro_batch, job.chunk + 1] = Pending(handed_over)

    def _backward(self, job: Job, key: tuple[int, int]) -> None:
        received, output = self.inputs.pop(key), self.outputs.pop(key)
        arriving = self.arriving_gradients.pop(key, None)
        gradient = arriving.wait() if arriving else None
        self._started = self._mark()
        if output is not None and output.requires_grad:
            self.worker.backward(job, output, gradient)
        if received is not None and received.requires_grad:
            gradient = torch.zeros_like(received) if received.grad is None else received.grad
            if self._is_local(job.chunk - 1):
                self.arriving_gradients[job.micro_batch, job.chunk - 1] = Pending(gradient)
            else:
                self.leaving_gradients[key] = gradient

    _backward_input = _backward

    def _backward_weight(self, job: Job, key: tuple[int, int]) -> None:
        self.worker.backward_weight(job)

    def _send_forward(self, job: Job, key: tuple[int, int]) -> None:
        self.p2p.send_activation(self.outputs[key], self.rank_of[job.chunk + 1])

    def _recv_forward(self, job: Job, key: tuple[int, int]) -> None:
        self.arriving_inputs[key] = self.p2p.recv_activation(self.rank_of[job.chunk - 1])

    # An activation that only frozen weights made needs no gradient. Its header said so; both ends skip the transfer.
    def _send_backward(self, job: Job, key: tuple[int, int]) -> None:
        if key in self.leaving_gradients:
            self.p2p.send(self.leaving_gradients.pop(key), self.rank_of[job.chunk - 1])

    def _recv_backward(self, job: Job, key: tuple[int, int]) -> None:
        if (output := self.outputs[key]) is not None and output.requires_grad:
            self.arriving_gradients[key] = self.p2p.recv_like(output, self.rank_of[job.chunk + 1])

    def _is_local(self, chunk: int) -> bool:
        return self.rank_of.get(chunk) == self.topology.pipeline.rank

    def _mark(self) -> Any:
        if self.topology.device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self.topology.device, enable_timing=True)
        event.record()
        return event
