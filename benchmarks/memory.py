"""Peak memory on a rank for each layout and its PyTorch peer, split by kind, beside ZeRO's formula.

The peak is that of the second step, the first with optimizer state. On a GPU it comes from the CUDA
allocator. On a CPU it is resident memory, with malloc set to hand each tensor back as it is freed.
Weights, gradients and optimizer state are counted storage by storage when their sum is largest. The rest
of the peak is activations, communication buffers and temporaries.
"""

import os
from functools import partial

from benchmarks.layouts import LAYOUTS
from benchmarks.meter import Meter
from benchmarks.report import Report, build_parser, mebibytes
from benchmarks.run import Run
from benchmarks.workload import Workload

# 304M parameters. Two micro-batches for each replica, so that gradients are held across a forward.
LLAMA_300M = Workload(
    hidden_size=1024,
    intermediate_size=2816,
    num_layers=24,
    num_heads=16,
    num_kv_heads=8,
    vocab_size=10240,
    sequence_length=64,
    micro_batch_size=1,
    num_micro_batches=4,
)

# Of the 16 bytes that a parameter costs in fp32 (weight 4, gradient 4, AdamW 8), those split over ranks.
SPLIT_BYTES = {
    "single": 0,
    "data": 0,
    "stage1": 8,
    "stage2": 12,
    "stage3": 16,
    "tensor": 16,
    "sequence": 16,
    "1f1b": 16,
}

COLUMNS = [
    "layout",
    "weights",
    "gradients",
    "optimizer",
    "model state",
    "ZeRO's formula",
    "activations and buffers",
    "peak",
]


def measure(row: str, workload: Workload, report: Report) -> None:
    runs = []
    for contender in (LAYOUTS[row].ours[0], LAYOUTS[row].peers[0]):
        split = SPLIT_BYTES[row]
        formula = workload.count_parameters() * (16 - split + split / contender.num_ranks)
        with (
            report.surviving_failure(row),
            Run(contender, workload, 2, "exact", partial(Meter, take_census=True)) as run,
        ):
            step = run.advance(2)[-1]
            runs.append(run)
            state = sum(step.model_state)
            sizes = [*step.model_state, state, formula, step.peak_bytes - state, step.peak_bytes]
            report.add_row(
                [run.name, *map(mebibytes, sizes)],
                row=row,
                name=run.name,
                bytes=dict(zip(COLUMNS[1:], sizes, strict=True)),
            )
    if len(runs) == 2:
        runs[0].check_agrees_with(runs[1])


def main() -> None:
    options = build_parser(__doc__, SPLIT_BYTES).parse_args()
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages: the same peak, with far fewer page faults
    workload = LLAMA_300M.shrunk() if options.tiny else LLAMA_300M
    report = Report(options)
    report.start_table(
        f"MiB on the fullest rank: a Llama of {workload.count_parameters() / 1e6:.0f}M parameters in fp32, "
        f"{workload.num_micro_batches} micro-batches of {workload.sequence_length} tokens a step. "
        "Each layout is followed by its peer.",
        COLUMNS,
    )
    for row in options.only:
        with report.surviving_failure(row):
            measure(row, workload, report)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
