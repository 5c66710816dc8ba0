"""The rows of the tables: each layout of ours, and the peers that it has to beat."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.peers import dtensor, fsdp2, pipelining, zero
from benchmarks.run import Contender
from benchmarks.trainers import train_ours, train_upstream
from benchmarks.workload import DISTILGPT2, W, Workload


@dataclass(frozen=True)
class Layout:
    """Where a side has several contenders, its fastest counts. The first peer is PyTorch's own."""

    ours: list[Contender]
    peers: list[Contender]
    workload: Workload = W


def ours(name: str, num_ranks: int = 2, **arguments: Any) -> Contender:
    return Contender(name, partial(train_ours, **arguments), num_ranks)


def _sharding(stage: int) -> Layout:
    peers = [Contender(f"FSDP2 as stage {stage}", partial(fsdp2.train, stage=stage))]
    if zero.is_installed():
        peers.append(Contender(f"DeepSpeed stage {stage}", partial(zero.train, stage=stage)))
    return Layout([ours(f"stage {stage}", sharding=f"stage{stage}")], peers)


def _tensor(sequence_parallel: bool) -> Layout:
    suffix = " with sequence" if sequence_parallel else ""
    return Layout(
        [ours(f"tensor{suffix}", tensor_parallel_degree=2, sequence_parallel=sequence_parallel)],
        [Contender(f"DTensor{suffix}", partial(dtensor.train, sequence_parallel=sequence_parallel))],
    )


def _our_pipeline(schedule: str, num_chunks: int = 1) -> Contender:
    return ours(
        f"pipeline {schedule}",
        pipeline_parallel_degree=2,
        pipeline_schedule_mode=schedule,
        virtual_pp_degree=num_chunks,
    )


def _torch_pipeline(schedule: str) -> Contender:
    return Contender(f"torch {schedule}", partial(pipelining.train, schedule_name=schedule))


UPSTREAM_TRAINER = Contender("upstream Trainer", train_upstream, num_ranks=1)

LAYOUTS = {
    "single": Layout([ours("one process", num_ranks=1)], [UPSTREAM_TRAINER]),
    "data": Layout([ours("data parallel")], [Contender("upstream Trainer with DDP", train_upstream)]),
    "stage1": _sharding(1),
    "stage2": _sharding(2),
    "stage3": _sharding(3),
    "tensor": _tensor(sequence_parallel=False),
    "sequence": _tensor(sequence_parallel=True),
    "1f1b": Layout([_our_pipeline("1F1B")], [_torch_pipeline("1F1B")]),
    "best-schedule": Layout(
        [_our_pipeline("ZBH1"), *(_our_pipeline(name, num_chunks=2) for name in ("ZBVPP", "ZBV", "DualPipeV"))],
        [_torch_pipeline(name) for name in pipelining.PLACEMENTS],
    ),
    "distilgpt2": Layout(
        [ours("pipeline 1F1B, distilgpt2's shape", pipeline_parallel_degree=2)],
        [_torch_pipeline("1F1B")],
        DISTILGPT2,
    ),
    "distilgpt2-v": Layout(
        [replace(_our_pipeline("ZBV", num_chunks=2), name="pipeline ZBV, distilgpt2's shape")],
        [_torch_pipeline("1F1B"), _torch_pipeline("ZBVZeroBubble")],
        DISTILGPT2,
    ),
}
