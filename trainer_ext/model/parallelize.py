"""Applies a plan to a model."""

import zlib

import torch
from transformers import TrainingArguments

from strategies.ops.dropouts import Dropouts
from strategies.ops.fused_modules import use_fused_modules
from strategies.ops.head import local_head
from strategies.ops.linear import split_layer_of, use_local_layers
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import WeightGradients
from strategies.placements import Placements
from strategies.strategy import Autocast, Chunk, SplitModel
from strategies.topology import Topology
from trainer_ext.model import patches
from trainer_ext.model.compiling import compile_layers
from trainer_ext.model.linear_trial import try_linear_layers
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.model.plan import ParallelPlan
from trainer_ext.model.quantization import (
    pack_weights,
    place_whole_weights,
    prevent_repacking,
    quantized_layers,
    use_packed_layers,
)
from trainer_ext.model.recomputation import recompute_selectively
from trainer_ext.model.shortcuts import Shortcuts, autocast_dtype, judge_tokens
from trainer_ext.weights.lazy import UnreadWeights


def parallelize(plan: ParallelPlan, args: TrainingArguments, topology: Topology) -> ParallelModel:
    """Cut into stages, split within layers, compile, then shard. Collective, and it changes the model in place."""
    structure, model, options = plan.structure, plan.structure.model, plan.options
    patches.drop_hub_kernels(model)  # while no weight is a meta tensor, which transformers would trip over
    verdict = judge_tokens(structure, options.skip_padding, args)
    dtype = autocast_dtype(args) if plan.data_parallel.is_sharded else None
    linears = try_linear_layers(structure)
    placements = Placements(model, topology)
    if topology.layout.splits_model:
        pack_weights(model, placements)
    elif not getattr(model, "hf_device_map", None):
        place_whole_weights(model, topology.device)
    prevent_repacking(model)
    unread = UnreadWeights(placements)
    _broadcast_weights(placements)

    state = LayerState(WeightGradients(options.fused_grad_accumulation), uses_operators=bool(options.recompute))
    chunks = [Chunk(range(len(structure.layers)), list(placements))]
    split = SplitModel(structure, placements, state, chunks, Dropouts(structure.layers or [model]))
    for strategy in plan.model_parallel:
        strategy.apply(split)

    use_packed_layers(model, state)
    split.head = split.head or local_head(structure.embedding_and_head[1], state)
    if state.gradients.is_fused or state.gradients.may_defer:
        use_local_layers(model, state, () if args.torch_compile else linears.siblings)
    if dtype:  # our layers cast back for a call outside autocast
        split.autocast = Autocast(dtype, set(filter(split_layer_of, linears.always_cast)))
    if options.recompute:
        recompute_selectively(split)
    if args.torch_compile:
        compile_layers(split, args)
    elif not args.use_liger_kernel:
        use_fused_modules(model, state)

    unread.allocate()
    _move_to_device(split, plan.data_parallel.is_sharded)
    plan.data_parallel.apply(split)
    unread.read()
    for strategy in plan.model_parallel:
        strategy.finish(split)

    if topology.layout.splits_model:
        patches.mark_as_split(model, placements)
    return ParallelModel(plan, split, Shortcuts(split, verdict, plan, args))


def _move_to_device(split: SplitModel, is_sharded: bool) -> None:
    """Sharding moves a layer at a time itself, so that a device never holds more than its share."""
    model, device = split.structure.model, split.placements.topology.device
    if getattr(model, "hf_device_map", None) or (getattr(model, "is_quantized", False) and not quantized_layers(model)):
        return
    for module in model.modules():
        module._buffers.update(
            {name: b.to(device) for name, b in module._buffers.items() if b is not None and not b.is_meta}
        )
    for tensor in (placement.tensor for placement in split.placements.parameters):
        if not tensor.is_meta:  # another stage's, or a dry run's
            tensor.data = tensor.data.contiguous() if is_sharded else tensor.data.to(device)


def _broadcast_weights(placements: Placements) -> None:
    """Give all ranks rank 0's weights. Checksums spare a pretrained model the transfer."""
    cpu_group, tensors = placements.topology.cpu_world, [p.tensor.detach() for p in placements if not p.tensor.is_meta]
    if cpu_group.size == 1:
        return
    sums = [zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data) for tensor in tensors]
    first = cpu_group.broadcast_object(sums, 0)
    for tensor, differs in zip(tensors, cpu_group.any([a != b for a, b in zip(sums, first, strict=True)]), strict=True):
        if differs:
            tensor.copy_(cpu_group.broadcast(tensor.cpu().contiguous(), 0))
