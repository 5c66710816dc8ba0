"""Expert parallelism on a mixture that is mostly experts: a step's time, and a rank's share of their state."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch.distributed as dist
from transformers import PreTrainedModel, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig
from transformers.utils import logging

from benchmarks.device import backend
from benchmarks.layouts import Layout, ours
from benchmarks.meter import Meter
from benchmarks.race import Race, add_options, print_losers
from benchmarks.report import Report, build_parser, mebibytes
from benchmarks.run import Contender, Run
from benchmarks.trainers import train_upstream
from benchmarks.workload import Workload

STATE_BYTES = 16  # of a parameter: its weight, its gradient and AdamW's two moments


@dataclass(frozen=True)
class Mixture(Workload):
    """Qwen3's, on workload W's batches. `intermediate_size` is an expert's."""

    intermediate_size: int = 256
    num_layers: int = 4
    vocab_size: int = 4096
    num_experts: int = 32
    top_k: int = 4

    def _build_base(self) -> PreTrainedModel:
        config = Qwen3MoeConfig(
            hidden_size=self.hidden_size,
            moe_intermediate_size=self.intermediate_size,
            num_hidden_layers=self.num_layers,
            num_attention_heads=self.num_heads,
            num_key_value_heads=self.num_kv_heads,
            vocab_size=self.vocab_size,
            num_experts=self.num_experts,
            num_experts_per_tok=self.top_k,
            norm_topk_prob=True,
            use_cache=False,
        )
        return Qwen3MoeForCausalLM(config)

    def count_in_experts(self) -> int:
        return self.num_layers * self.num_experts * 3 * self.hidden_size * self.intermediate_size


@dataclass(frozen=True)
class SplitByTransformers(Mixture):
    """transformers splits a model as it loads it. Its expert parallelism needs FSDP2 for the other weights."""

    def build_model(self) -> Any:
        logging.disable_progress_bar()
        folder = os.path.join(os.environ["BENCHMARK_SCRATCH"], "model")
        model = super().build_model()
        if os.environ["RANK"] == "0":
            model.save_pretrained(folder)
        del model
        if not dist.is_initialized():
            dist.init_process_group(backend())
        dist.barrier()
        size = dist.get_world_size()
        split = DistributedConfig(fsdp_size=size, ep_size=size)
        return Qwen3MoeForCausalLM.from_pretrained(folder, distributed_config=split)


def train_transformers(workload: Workload, num_steps: int, meter: Meter) -> None:
    train_upstream(SplitByTransformers(**vars(workload)), num_steps, meter)


M = Mixture()
EXPERTS = [ours("expert 2", expert_parallel_degree=2)]
RACES = {
    "stage3": Layout(EXPERTS, [ours("our stage 3", sharding="stage3")], M),
    "transformers": Layout(EXPERTS, [Contender("transformers' expert parallelism", train_transformers)], M),
}


def held_bytes(workload: Mixture, degree: int) -> int:
    """Of the experts' state, on the fullest rank. Every rank has all of the other weights' state."""
    contender = ours(f"expert {degree}", degree, expert_parallel_degree=degree)
    with Run(contender, workload, 2, "default", partial(Meter, take_census=True)) as run:
        state = run.advance(2)[-1].model_state
    return sum(state) - STATE_BYTES * (workload.count_parameters() - workload.count_in_experts())


def main() -> None:
    parser = build_parser(__doc__, [*RACES, "state"])
    add_options(parser)
    options = parser.parse_args()
    report, workload = Report(options), M.shrunk() if options.tiny else M
    total, races = workload.count_in_experts(), []
    if names := [name for name in RACES if name in options.only]:
        columns = ["ours", "peer", "tokens/s", "peer's tokens/s", "ratio (min-max)", "peak MiB", "peer's peak MiB"]
        size = f"{workload.count_parameters() / 1e6:.0f}M parameters, {total / workload.count_parameters():.0%} of them"
        report.start_table(f"{size} in experts; medians of {options.repeats} turns.", columns)
    for name in names:
        with report.surviving_failure(name):
            races.append(race := Race(name, RACES[name], options, report))
            race.run()
            race.add_row([run.name for run in race.speeds])
    print_losers(races)
    if "state" in options.only:
        caption = (
            f"Weights, gradients and AdamW's state of a layer's {workload.num_experts} experts, on the fullest rank."
        )
        report.start_table(caption, ["degree", "MiB", "share of all, times the degree"])
        for degree in (2, 3, 4):
            with report.surviving_failure("state"):
                held = held_bytes(replace(workload, num_micro_batches=degree, sequence_length=16), degree)
                cells = [str(degree), mebibytes(held), f"{held * degree / (STATE_BYTES * total):.3f}"]
                report.add_row(cells, degree=degree, held_bytes=held)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
