"""Evaluation under a pipeline. The upstream loop asks for one batch's result at a time, so the loader reads ahead:
while the last chunk works on that batch, each chunk before it works on a later one."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from strategies.pipeline.executor import Executor, Outgoing
from strategies.pipeline.record import MicroBatchRecord
from strategies.pipeline.schedule.jobs import Job
from strategies.pipeline.schedule.program import forward_tick
from trainer_ext.runtime.rng import RngScope, RngState
from trainer_ext.training.data.dataloader import ReplicaLoader
from trainer_ext.training.pipeline.all_stages import ForwardWork
from trainer_ext.training.pipeline.chunk_runner import ChunkRunner
from trainer_ext.training.pipeline.training import Findings
from trainer_ext.training.state import BatchInfo


@dataclass
class EvalBatch:
    inputs: Any
    info: BatchInfo | None
    rng_state: RngState | None = None  # as its first chunk began


class EvalQueue:
    """Batches on their way through the chunks. `batches` holds the one that is due, and then those read ahead."""

    def __init__(self, batches: list[EvalBatch]) -> None:
        self.batches = batches
        self._due = 0  # the number of the batch that the loop asks for
        self._executor: Executor | None = None
        self._tick = 0

    @property
    def is_started(self) -> bool:
        return self._due > 0

    @property
    def is_served(self) -> bool:
        """Whether the batch that is due has passed the last chunk."""
        return self._executor is not None and self._tick == self._due + len(self._executor.rank_of)

    def run_due(
        self, runner: ChunkRunner, function: Callable[[EvalBatch], Any], rng: RngScope, key: object
    ) -> tuple[Any, Findings]:
        """What `function` returns for the batch that is due, on the last stage. Collective."""
        topology = runner.parallel.topology
        stage_of = runner.parallel.pipeline.stage_of
        result = None
        findings = Findings()

        def forward(
            job: Job, record: MicroBatchRecord | None, received: dict[Any, Tensor]
        ) -> tuple[MicroBatchRecord, Outgoing]:
            nonlocal result
            batch = self.batches[job.micro_batch - self._due]
            if record is None:
                batch.rng_state = rng.state
                record = MicroBatchRecord(rng.state)
            chunk_pass, output = runner.run(
                job.chunk, lambda: function(batch), record, received, lambda n: (key, job.micro_batch, n)
            )
            if job.chunk == 0 and record.calls:
                rng.state = record.calls[-1].rng_state or rng.state
            if job.chunk == chunk_pass.last_chunk:
                record.discovered.skips = frozenset()  # `forward_tick` has no skip connections
                findings.add(record)
                result = output
            return record, chunk_pass.outgoing

        if self._executor is None:
            self._executor = Executor(stage_of, topology, ForwardWork(forward), has_backward=False)
            self._tick = self._due
        self._executor.worker = ForwardWork(forward)
        known = range(self._due, self._due + len(self.batches))
        while self._tick < self._due + len(stage_of):
            self._executor.run(forward_tick(stage_of, topology.pipeline.rank, self._tick, known))
            self._tick += 1
        return result, findings

    def restart(self, rng: RngScope) -> None:
        """Drop what is on its way, so that the batch that is due runs again."""
        if self._executor is not None:
            self._executor.drop_inputs()
            rng.state = self.batches[0].rng_state or rng.state
        self._executor = None

    def advance(self) -> None:
        """Drops the batch that was due, whether or not its result was asked for."""
        if self._executor is not None and not self.is_served:
            self._executor.drop_inputs()
            self._executor = None
        del self.batches[0]
        self._due += 1


class ReadAheadLoader:
    """A loader that keeps `depth` batches in an `EvalQueue`, and yields the oldest."""

    def __init__(self, loader: ReplicaLoader, depth: int, on_queue: Callable[[EvalQueue | None], None]) -> None:
        self._loader = loader
        self._depth = depth
        self._on_queue = on_queue

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        loader = self._loader
        iterator = iter(self._loader)
        queue = EvalQueue([])
        self._on_queue(queue)
        try:
            while True:
                # The loader ends its pass if it is asked beyond its last batch.
                while len(queue.batches) < self._depth and not (iterator.info and iterator.info.is_last):
                    if not (read := list(itertools.islice(iterator, 1))):
                        break
                    queue.batches.append(EvalBatch(read[0], iterator.info))
                if not queue.batches:
                    yield from iterator
                    return
                loader.step_state.batch = info = queue.batches[0].info
                loader.end_of_dataloader = info is not None and info.is_last
                yield queue.batches[0].inputs
                queue.advance()
        finally:
            self._on_queue(None)
