"""FSDP2, set to behave as each of ZeRO's stages."""

import torch
from torch.distributed.fsdp import fully_shard

from benchmarks.device import local_device
from benchmarks.meter import Meter
from benchmarks.peers.common import (
    count_targets,
    fused_adamw,
    input_ids,
    mean_over_ranks,
    own_micro_batches,
    start_mesh,
    summed_loss,
)
from benchmarks.workload import MAX_GRAD_NORM, Workload


def train(workload: Workload, num_steps: int, meter: Meter, stage: int) -> None:
    mesh = start_mesh()
    model = workload.build_model()
    for module in (model.model.embed_tokens, *model.model.layers):
        fully_shard(module, mesh=mesh, reshard_after_forward=stage == 3)
    # The root holds the head, whose backward follows its forward at once.
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    optimizer = fused_adamw(model.parameters())
    tokens = workload.build_tokens(num_steps)

    meter.begin()
    for step_tokens in tokens:
        micro_batches, share = own_micro_batches(step_tokens), count_targets(step_tokens) / mesh.size()
        step_loss = torch.zeros((), device=local_device())
        for number, batch in enumerate(micro_batches, start=1):
            is_last = number == len(micro_batches)
            model.set_requires_gradient_sync(is_last or stage >= 2)
            model.set_reshard_after_backward(is_last or stage == 3)
            loss = summed_loss(model(input_ids(batch)).logits, batch) / share
            loss.backward()
            step_loss += loss.detach()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        meter.end_step(mean_over_ranks(step_loss), grad_norm.full_tensor().item())
