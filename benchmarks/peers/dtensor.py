"""DTensor's tensor parallelism on Llama, with its parallel loss, without and with sequence parallelism."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from benchmarks.device import local_device
from benchmarks.meter import Meter
from benchmarks.peers.common import count_targets, fused_adamw, input_ids, start_mesh, summed_loss
from benchmarks.workload import MAX_GRAD_NORM, Workload

NORMS = ("model.layers.*.input_layernorm", "model.layers.*.post_attention_layernorm", "model.norm")
COLUMNS = (
    "model.layers.*.self_attn.[qkv]_proj",
    "model.layers.*.mlp.gate_proj",
    "model.layers.*.mlp.up_proj",
)
ROWS = ("model.layers.*.self_attn.o_proj", "model.layers.*.mlp.down_proj")


def _split(model: nn.Module, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    residual = Shard(1) if sequence_parallel else Replicate()
    if sequence_parallel:
        parallelize_module(model, mesh, dict.fromkeys(NORMS, SequenceParallel()))
    # A norm hands on one DTensor, so that q, k and v share a gather and a reduction, as do gate and up.
    gather = PrepareModuleOutput(output_layouts=residual, desired_output_layouts=Replicate(), use_local_output=False)
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=residual),
        **dict.fromkeys(NORMS, gather),
        **dict.fromkeys(COLUMNS, ColwiseParallel()),
        **dict.fromkeys(ROWS, RowwiseParallel(output_layouts=residual)),
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    parallelize_module(model, mesh, plan)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _clip(groups: list[list[nn.Parameter]]) -> torch.Tensor:
    norms = [_whole(nn.utils.get_total_norm([weight.grad for weight in group])) for group in groups]
    grad_norm = torch.stack(norms).norm()
    for group in groups:
        nn.utils.clip_grads_with_norm_(group, MAX_GRAD_NORM, grad_norm)
    return grad_norm


def train(workload: Workload, num_steps: int, meter: Meter, sequence_parallel: bool) -> None:
    mesh = start_mesh()
    model = workload.build_model().to(local_device())
    _split(model, mesh, sequence_parallel)
    # Without sequence parallelism the norms' weights stay plain tensors, which no fused call may mix in.
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    norms = [weight for weight in model.parameters() if weight.ndim == 1]
    optimizer = fused_adamw(matrices, norms)
    tokens = workload.build_tokens(num_steps)
    # The model would count positions on its own slice of the sequence.
    positions = torch.arange(workload.sequence_length, device=local_device()).unsqueeze(0)

    meter.begin()
    for step_tokens in tokens:
        step_loss, num_targets = torch.zeros((), device=local_device()), count_targets(step_tokens)
        for batch in step_tokens.to(local_device()):
            with loss_parallel():
                loss = summed_loss(model(input_ids(batch), position_ids=positions).logits, batch) / num_targets
                loss.backward()
            step_loss += _whole(loss.detach())
        if sequence_parallel:
            for weight in norms:  # summed once here, and not by each operation that reads them
                weight.grad = weight.grad.redistribute(placements=weight.placements)
        grad_norm = _clip([matrices, norms])
        optimizer.step()
        optimizer.zero_grad()
        meter.end_step(step_loss.item(), grad_norm.item())
