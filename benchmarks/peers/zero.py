"""DeepSpeed's ZeRO. It is optional, and takes part where it can be imported."""

import importlib.util

import torch

from benchmarks.device import backend, local_device
from benchmarks.meter import Meter
from benchmarks.peers.common import (
    count_targets,
    fused_adamw,
    input_ids,
    mean_over_ranks,
    own_micro_batches,
    summed_loss,
)
from benchmarks.workload import MAX_GRAD_NORM, Workload


def is_installed() -> bool:
    return importlib.util.find_spec("deepspeed") is not None


def train(workload: Workload, num_steps: int, meter: Meter, stage: int) -> None:
    import deepspeed

    deepspeed.init_distributed(backend(), auto_mpi_discovery=False)
    model = workload.build_model()
    # The default buckets of 500M elements would dwarf these models, in memory and in time to clear.
    bucket_size = min(model.num_parameters(), 500_000_000)
    config = {
        "train_micro_batch_size_per_gpu": workload.micro_batch_size,
        "train_batch_size": workload.micro_batch_size * workload.num_micro_batches,
        "gradient_clipping": MAX_GRAD_NORM,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": bucket_size},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=fused_adamw(model.parameters()), config=config)
    tokens = workload.build_tokens(num_steps)

    meter.begin()
    for step_tokens in tokens:
        micro_batches, share = own_micro_batches(step_tokens), count_targets(step_tokens) / len(step_tokens)
        step_loss = torch.zeros((), device=local_device())
        for batch in micro_batches:
            loss = summed_loss(engine(input_ids(batch)).logits, batch) / share
            engine.backward(loss)
            engine.step()  # updates after the last micro-batch only
            step_loss += loss.detach() / len(micro_batches)
        meter.end_step(mean_over_ranks(step_loss), float(engine.get_global_grad_norm()))
