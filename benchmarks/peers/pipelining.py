"""torch.distributed.pipelining, with the layers split evenly and the stages written by hand."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class
from transformers import PreTrainedModel

from benchmarks.device import local_device
from benchmarks.meter import Meter
from benchmarks.peers.common import count_targets, fused_adamw, input_ids, start_mesh, summed_loss
from benchmarks.workload import MAX_GRAD_NORM, Workload

# For each schedule, the stages of each of two ranks.
PLACEMENTS = {
    "1F1B": ((0,), (1,)),
    "Interleaved1F1B": ((0, 2), (1, 3)),
    "InterleavedZeroBubble": ((0, 2), (1, 3)),
    "ZBVZeroBubble": ((0, 3), (1, 2)),
    "DualPipeV": ((0, 3), (1, 2)),
}


def _even_share(layers: nn.ModuleList, index: int, num_stages: int) -> nn.ModuleList:
    return layers[len(layers) * index // num_stages : len(layers) * (index + 1) // num_stages]


class LlamaStage(nn.Module):
    def __init__(self, model: PreTrainedModel, index: int, num_stages: int) -> None:
        super().__init__()
        self.embed = model.model.embed_tokens if index == 0 else nn.Identity()
        self.rotary = model.model.rotary_emb
        self.layers = _even_share(model.model.layers, index, num_stages)
        self.head = nn.Sequential(model.model.norm, model.lm_head) if index == num_stages - 1 else nn.Identity()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(inputs)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device).unsqueeze(0))
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        return self.head(hidden)


class GPT2Stage(nn.Module):
    def __init__(self, model: PreTrainedModel, index: int, num_stages: int) -> None:
        super().__init__()
        body = model.transformer
        self.embed = nn.ModuleList([body.wte, body.wpe] if index == 0 else [])
        self.layers = _even_share(body.h, index, num_stages)
        self.head = nn.Sequential(body.ln_f, model.lm_head) if index == num_stages - 1 else nn.Identity()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.embed:
            words, positions = self.embed
            hidden = words(hidden) + positions(torch.arange(hidden.shape[1], device=hidden.device))
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def _build_stages(workload: Workload, schedule_name: str) -> tuple[list[PipelineStage], nn.Parameter | None]:
    """This rank's stages, and the weight that is tied across the two ranks, if any."""
    model = workload.build_model()
    placement = PLACEMENTS[schedule_name]
    num_stages = sum(map(len, placement))
    stage_class = {"llama": LlamaStage, "gpt2": GPT2Stage}[workload.family]
    device = local_device()
    stages = [
        PipelineStage(stage_class(model, index, num_stages).to(device), index, num_stages, device)
        for index in placement[dist.get_rank()]
    ]
    is_tied_across_ranks = model.config.tie_word_embeddings and num_stages - 1 not in placement[0]
    return stages, model.lm_head.weight if is_tied_across_ranks else None


def train(workload: Workload, num_steps: int, meter: Meter, schedule_name: str) -> None:
    start_mesh()
    stages, tied = _build_stages(workload, schedule_name)
    num_targets = 1  # of the step in work
    schedule = get_schedule_class(schedule_name)(
        stages if len(stages) > 1 else stages[0],
        workload.num_micro_batches,
        loss_fn=lambda logits, batch: summed_loss(logits, batch) / num_targets,
        scale_grads=False,  # spares a pass over the gradients
    )
    weights = list(nn.ModuleList(stage.submod for stage in stages).parameters())
    counted_in_norm = [weight for weight in weights if weight is not tied or dist.get_rank() == 0]
    optimizer = fused_adamw(weights)
    tokens = workload.build_tokens(num_steps)

    meter.begin()
    for step_tokens in tokens:
        batch, num_targets = step_tokens.flatten(0, 1).to(local_device()), count_targets(step_tokens)
        losses: list[torch.Tensor] = []
        inputs = [input_ids(batch)] if stages[0].is_first else []
        schedule.step(*inputs, target=batch, losses=losses, return_outputs=False)
        if tied is not None:
            dist.all_reduce(tied.grad)
        own_norm = nn.utils.get_total_norm([weight.grad for weight in counted_in_norm])
        totals = torch.stack([sum(losses, torch.zeros_like(own_norm)).detach(), own_norm.square()])
        dist.all_reduce(totals)
        loss, grad_norm = totals[0], totals[1].sqrt()
        nn.utils.clip_grads_with_norm_(weights, MAX_GRAD_NORM, grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        meter.end_step(loss.item(), grad_norm.item())
