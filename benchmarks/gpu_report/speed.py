"""Tokens a second and peak memory, beside the upstream Trainer and the ways to speed that up. One side at a time."""

import contextlib
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_report.cases import Attempt, Case
from benchmarks.meter import Meter, Step
from benchmarks.run import BF16_TOLERANCES
from benchmarks.trainers import train_on_prompts, train_ours, train_trl, train_upstream
from benchmarks.workload import G1, G1_RAGGED, G2, G3, GP, GR, LLAMA_8B, MIXTURE, Workload
from strategies import compat

NUM_WARM_UP_STEPS, NUM_TIMED_STEPS = 3, 5
NUM_SIMULATED_RANKS = 8


@dataclass(frozen=True)
class Side:
    name: str
    train: Callable[[Workload, int, Meter], None]
    needs: tuple[str, ...] = ()
    is_compiled: bool = False


def _ours(name: str, **layout: Any) -> Side:
    return Side(name, partial(train_ours, **layout), is_compiled="torch_compile" in layout)


UPSTREAM = Side("upstream", train_upstream)
LIGER = Side("upstream with Liger", partial(train_upstream, use_liger_kernel=True), ("liger_kernel",))
TRL = Side("TRL", train_trl, ("trl",))
UPSTREAM_COMPILED = Side("upstream compiled", partial(train_upstream, torch_compile=True), is_compiled=True)
FSDP2 = Side("upstream with FSDP2", partial(train_upstream, fsdp=True))
OURS, COMPILED = _ours("ours"), _ours("ours compiled", torch_compile=True)
STAGE3 = _ours("ours at stage 3", sharding="stage3")
SPLIT = [
    _ours("ours with tensor 2", tensor_parallel_degree=2, sequence_parallel=True),
    _ours("ours with context 2", context_parallel_degree=2),
    _ours("ours with pipeline 2", pipeline_parallel_degree=2, virtual_pp_degree=2, pipeline_schedule_mode="ZBV"),
]
_TRL_ON_PROMPTS = partial(train_on_prompts, is_ours=False)
ON_PROMPTS = [
    Side("TRL", _TRL_ON_PROMPTS, ("trl",)),
    Side("ours", partial(train_on_prompts, is_ours=True), ("trl",)),
    Side("TRL with Liger", partial(_TRL_ON_PROMPTS, use_liger_kernel=True), ("trl", "liger_kernel")),
    Side("TRL compiled", partial(_TRL_ON_PROMPTS, torch_compile=True), ("trl",), is_compiled=True),
    Side("ours compiled", partial(train_on_prompts, is_ours=True, torch_compile=True), ("trl",), is_compiled=True),
]


class _Steps(list[Step]):
    """Stands where a meter expects its parent process. It keeps the steps, and profiles the one after the timed."""

    def __init__(self, profiler: profile | None) -> None:
        super().__init__()
        self.profiler = profiler

    send = list.append

    def recv(self) -> None:
        if self.profiler and len(self) == NUM_WARM_UP_STEPS + NUM_TIMED_STEPS:
            self.profiler.start()
        elif self.profiler and len(self) > NUM_WARM_UP_STEPS + NUM_TIMED_STEPS:
            self.profiler.stop()


@contextlib.contextmanager
def _as_rank_0_of_many() -> Iterator[None]:
    """That rank's work and memory, on a group that sends nothing."""

    def own_block(output: torch.Tensor, input: torch.Tensor, *_: Any, **__: Any) -> None:
        output.copy_(input.view(-1, output.numel())[0].view_as(output))

    os.environ.update(WORLD_SIZE=str(NUM_SIMULATED_RANKS), LOCAL_WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    compat.join_fake_world(0, NUM_SIMULATED_RANKS)
    # The fake group would leave the gradients unwritten, and has no timeout and nobody to compare anything with.
    with (
        patch.multiple(dist, create=True, reduce_scatter_tensor=own_block, reduce_scatter_single=own_block),
        patch.object(dist.ProcessGroup, "set_timeout"),
        patch("trainer_ext.model.parallelize._broadcast_weights"),
        patch("trainer_ext.trainer.check_gradient_path"),
    ):
        yield


def _train(side: Side, workload: Workload, num_steps: int, is_simulated: bool) -> tuple[list[Step], Counter[str]]:
    """On each rank. Also returns the milliseconds that each kernel took in the profiled step."""
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    can_profile = ProfilerActivity.CUDA in torch.profiler.supported_activities() and os.environ["TEST_DEVICE"] == "cuda"
    steps = _Steps(profile(activities=[ProfilerActivity.CUDA]) if can_profile else None)
    # The pretend GPU cannot run TRL's Triton kernels, so TRL takes its plain path there.
    lacks_triton = workload.method != "sft" and os.environ["TEST_DEVICE"] == "pretend"
    with (
        tempfile.TemporaryDirectory() as os.environ["BENCHMARK_SCRATCH"],
        patch("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False) if lacks_triton else contextlib.nullcontext(),
        _as_rank_0_of_many() if is_simulated else contextlib.nullcontext(),
    ):
        side.train(workload, num_steps, Meter(steps))
    kernels = Counter()
    if steps.profiler and num_steps > NUM_WARM_UP_STEPS + NUM_TIMED_STEPS:
        for event in steps.profiler.key_averages():
            kernels[event.key[:150]] += event.self_device_time_total / 1000
    return list(steps), kernels


def _measure(
    side: Side, workload: Workload, num_ranks: int, is_simulated: bool, reference: str, attempt: Attempt
) -> dict[str, Any]:
    num_steps = NUM_WARM_UP_STEPS + NUM_TIMED_STEPS + 1
    ranks = attempt.on_ranks(num_ranks, _train, side, workload, num_steps, is_simulated)
    steps, kernels = ranks[0]
    timed = range(NUM_WARM_UP_STEPS, NUM_WARM_UP_STEPS + NUM_TIMED_STEPS)
    num_tokens = (replace(workload, num_micro_batches=1) if is_simulated else workload).count_tokens(num_steps)
    speeds = [num_tokens[index] / max(each[index].seconds for each, _ in ranks) for index in timed]
    figures = {
        "tokens_per_second": speeds,
        "peak_bytes": max(each[index].peak_bytes for each, _ in ranks for index in timed),
        "loss": [step.loss for step in steps],
        "grad_norm": [step.grad_norm for step in steps],
        # The profiler slows the host down, so the kernels' time is set against what that step takes without it.
        "busy_share": kernels.total() / 1000 / (num_tokens[-1] / median(speeds)),
        "kernels_ms": dict(kernels.most_common(20)),
    }
    if reference in attempt.earlier and not is_simulated:
        for name, tolerance in BF16_TOLERANCES.items():
            pairs = list(zip(figures[name], attempt.earlier[reference][name], strict=True))
            assert all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs), f"{name} beside {reference}: {pairs}"
    return figures


def _fill_compiler_cache(side: Side, workload: Workload, attempt: Attempt) -> None:
    attempt.on_ranks(1, _train, side, workload, 1, False)


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    sides: list[Side]  # the others must agree with the first, and are set against it
    num_ranks: int = 1
    is_on_request: bool = False
    is_simulated: bool = False

    def cases(self, is_tiny: bool) -> Iterator[Case]:
        workload = self.workload.shrunk_to_rehearse() if is_tiny else self.workload
        reference = f"speed/{self.name}/{self.sides[0].name}"
        for side in self.sides:
            # The pretend GPU cannot run their kernels.
            if is_tiny and (side.is_compiled or "liger_kernel" in side.needs or side is TRL):
                continue
            yield Case(
                f"speed/{self.name}/{side.name}",
                partial(_measure, side, workload, self.num_ranks, self.is_simulated, reference),
                needs=["datasets", *side.needs, *["peft"] * bool(workload.lora_rank)],
                limit_s=240 if side.is_compiled else 120,
                is_on_request=self.is_on_request,
                prepare=partial(_fill_compiler_cache, side, workload) if side.is_compiled else None,
            )


def cases(is_tiny: bool, num_gpus: int) -> list[Case]:
    """What matters most comes first, in case time runs out."""
    rows = [Row("G1", G1, [UPSTREAM, OURS, LIGER, TRL, COMPILED, UPSTREAM_COMPILED])]
    if num_gpus > 1:
        sides = [UPSTREAM, OURS, FSDP2, STAGE3, *SPLIT * (num_gpus % 2 == 0)]
        workload = replace(G1, num_micro_batches=G1.num_micro_batches * num_gpus)
        rows.append(Row(f"G1 on {num_gpus} GPUs", workload, sides, num_gpus))
    recomputing = _ours("ours recomputing", activation_checkpointing=True)
    offloading = _ours("ours recomputing and offloading", activation_checkpointing=True, offload="activations")
    rows += [
        Row("ragged G1", G1_RAGGED, [UPSTREAM, OURS, LIGER, TRL]),
        Row("G3", G3, [UPSTREAM, OURS]),
        Row("mixture", MIXTURE, [UPSTREAM, OURS]),
        Row("G2", G2, [UPSTREAM, OURS]),
        Row("GP", GP, ON_PROMPTS, is_on_request=True),
        Row("GR", GR, ON_PROMPTS, is_on_request=True),
        Row("G1 offloaded", G1, [recomputing, offloading], is_on_request=True),
        Row("8B as rank 0 of 8", LLAMA_8B, [FSDP2, STAGE3], is_on_request=True, is_simulated=True),
    ]
    return [case for row in rows for case in row.cases(is_tiny)]
