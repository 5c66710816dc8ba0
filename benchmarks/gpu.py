"""Tokens a second on one GPU, beside the upstream Trainer and the ways to speed that up.

It needs about 130 GiB on the device, and liger-kernel.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.layouts import UPSTREAM_TRAINER, Layout, ours
from benchmarks.meter import Meter
from benchmarks.race import Race, add_options, print_losers
from benchmarks.report import Report, build_parser
from benchmarks.run import Contender
from benchmarks.trainers import train_ours, train_trl, train_upstream
from benchmarks.workload import G1, G2, G3, LLAMA_8B, Workload
from strategies import compat

NUM_SIMULATED_RANKS = 8


def _own_block(output: torch.Tensor, input: torch.Tensor, *_: Any, **__: Any) -> None:
    output.copy_(input.view(-1, output.numel())[0].view_as(output))


def _as_rank_0(train: Callable[..., None], workload: Workload, num_steps: int, meter: Meter, **settings: Any) -> None:
    """Its work and its memory, on a group that sends nothing."""
    os.environ.update(WORLD_SIZE=str(NUM_SIMULATED_RANKS), LOCAL_WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    compat.join_fake_world(0, NUM_SIMULATED_RANKS)
    # The fake group would leave the gradients unwritten, and has no timeout and nobody to compare anything with.
    with (
        patch.multiple(dist, create=True, reduce_scatter_tensor=_own_block, reduce_scatter_single=_own_block),
        patch.object(dist.ProcessGroup, "set_timeout"),
        patch("trainer_ext.model.parallelize._broadcast_weights"),
        patch("trainer_ext.trainer.check_gradient_path"),
    ):
        train(workload, num_steps, meter, **settings)


def _simulated(name: str, train: Callable[..., None], **settings: Any) -> Contender:
    return Contender(name, partial(_as_rank_0, train, **settings), num_ranks=1)


DEFAULTS, COMPILED = ours("defaults", 1), ours("compiled", 1, torch_compile=True)
RECOMPUTING = partial(ours, num_ranks=1, activation_checkpointing=True)
PEERS = [
    UPSTREAM_TRAINER,
    Contender("upstream with Liger", partial(train_upstream, use_liger_kernel=True), 1),
    Contender("TRL's SFTTrainer", train_trl, 1),
    Contender("upstream compiled", partial(train_upstream, torch_compile=True), 1),
]
FSDP2 = [_simulated("upstream with FSDP2", train_upstream, fsdp=True)]
STAGE3 = partial(_simulated, train=train_ours, sharding="stage3")
ROWS = {
    "G1": Layout([DEFAULTS], [UPSTREAM_TRAINER], G1),
    "G1-best": Layout([COMPILED], PEERS[1:], G1),
    "G1-ragged": Layout([DEFAULTS, COMPILED], PEERS, G1.ragged()),
    "G1-offload": Layout(
        [RECOMPUTING("activations offloaded", offload="activations")], [RECOMPUTING("ours without")], G1
    ),
    "G2": Layout([DEFAULTS, COMPILED], PEERS, G2),
    "G3": Layout([DEFAULTS], [UPSTREAM_TRAINER], G3),
    "8B-stage3": Layout([STAGE3("defaults"), STAGE3("compiled", torch_compile=True)], FSDP2, LLAMA_8B, True),
}


def main() -> None:
    parser = build_parser(__doc__, ROWS)
    add_options(parser)
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.tiny):
        parser.error("there is no GPU. With --tiny it runs on a CPU, as a check")

    report = Report(options)
    report.start_table(
        f"Medians of {options.repeats} turns of {options.steps} step(s). The peak is allocated memory.",
        ["workload", "ours", "peer", "tokens/s", "peer's tokens/s", "ratio (min-max)", "peak MiB", "peer's peak MiB"],
    )
    races = [Race(row, ROWS[row], options, report) for row in options.only]
    for race in races:
        with report.surviving_failure(race.row):
            race.run()
            race.add_row([race.row, *(run.name for run in race.speeds)])
    print_losers(races)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
