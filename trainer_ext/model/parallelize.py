"""Applies a plan to a model."""

from transformers import TrainingArguments

from strategies.layers.fused_modules import use_fused_modules
from strategies.layers.head import local_head
from strategies.layers.linear import split_layer_of, use_local_layers
from strategies.mesh.topology import Topology
from strategies.modules.dropouts import Dropouts
from strategies.modules.known_code import unknown_modules
from strategies.modules.patches import Patches
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import WeightGradients
from strategies.parameters.placements import Placements
from strategies.strategy import Autocast, Chunk, SplitModel
from strategies.tensors.checksum import tensor_checksum
from trainer_ext.model.fast_paths.compiling import compile_layers
from trainer_ext.model.fast_paths.linear_trial import try_linear_layers
from trainer_ext.model.fast_paths.recomputation import recompute_selectively
from trainer_ext.model.fast_paths.selection import FastPaths, autocast_dtype, judge_tokens
from trainer_ext.model.fast_paths.user_code import UserCode
from trainer_ext.model.fast_paths.whole_regions import WholeRegions
from trainer_ext.model.guards import refusals
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.model.planning.plan import ParallelPlan
from trainer_ext.model.quantization import (
    pack_weights,
    place_whole_weights,
    prevent_repacking,
    quantized_layers,
    use_packed_layers,
)
from trainer_ext.model.running_state import RunningState
from trainer_ext.model.trials.unknown_stack import modules_tried
from trainer_ext.upstream import activation_checkpointing
from trainer_ext.weights.lazy import UnreadWeights


def parallelize(plan: ParallelPlan, args: TrainingArguments, topology: Topology) -> ParallelModel:
    """Cut into stages, split within layers, compile, then shard. Collective, and it changes the model in place."""
    structure = plan.structure
    model = plan.structure.model
    options = plan.options
    refusals.drop_hub_kernels(model)  # while no weight is a meta tensor, which transformers would trip over
    unknown = unknown_modules(model)
    tried = modules_tried(structure) if plan.model_parallel else set()
    if any(strategy.suits_any_class for strategy in plan.model_parallel):
        tried = set(model.modules())
    verdict = judge_tokens(structure, options, args)
    dtype = autocast_dtype(args) if plan.data_parallel.is_sharded else None
    linears = try_linear_layers(structure)
    placements = Placements(model, topology)
    patches = Patches()
    activation_checkpointing.keep_hooks_outside(model, patches)
    if topology.layout.splits_model:
        pack_weights(model, placements)
    elif not getattr(model, "hf_device_map", None):
        place_whole_weights(model, topology.device)
    prevent_repacking(model)
    unread = UnreadWeights(placements)
    _broadcast_weights(placements)

    state = LayerState(WeightGradients(options.fused_grad_accumulation), uses_operators=bool(options.recompute))
    chunks = [Chunk(range(len(structure.layers)), list(placements))]
    split = SplitModel(structure, placements, state, chunks, Dropouts(structure.layers or [model]), patches)
    for strategy in plan.model_parallel:
        strategy.apply(split)

    use_packed_layers(model, state, patches)
    split.head = split.head or local_head(structure.embedding_and_head[1], state, patches)
    if state.gradients.is_fused or state.gradients.may_defer:
        use_local_layers(model, state, patches, () if args.torch_compile else linears.siblings)
    if dtype:  # our layers cast back for a call outside autocast
        split.autocast = Autocast(dtype, set(filter(split_layer_of, linears.always_cast)))
    if options.recompute:
        recompute_selectively(split)
    if args.torch_compile:
        compile_layers(split, args)
    elif not args.use_liger_kernel:
        use_fused_modules(model, state, patches)

    unread.allocate()
    _move_to_device(split, plan.data_parallel.is_sharded)
    plan.data_parallel.apply(split)
    unread.read()
    for strategy in plan.model_parallel:
        strategy.finish(split)

    if topology.layout.splits_model:
        refusals.mark_as_split(model, placements, patches)
    else:  # it is an ordinary model, except during our steps
        patches.lift()
    code = UserCode(split, unknown)
    regions = WholeRegions(split, plan.model_parallel, plan.strategies, code, tried)
    fast_paths = FastPaths(split, verdict, code, regions, options, plan.data_parallel.is_sharded, args)
    return ParallelModel(plan, split, fast_paths, RunningState(split, args.ddp_broadcast_buffers is None))


def _move_to_device(split: SplitModel, is_sharded: bool) -> None:
    """Sharding moves a layer at a time itself, so that a device never holds more than its share."""
    model = split.structure.model
    device = split.placements.topology.device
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
    cpu_group = placements.topology.cpu_world
    tensors = [p.tensor.detach() for p in placements if not p.tensor.is_meta]
    if cpu_group.size == 1:
        return
    sums = [tensor_checksum(tensor) for tensor in tensors]
    first = cpu_group.broadcast_object(sums, 0)
    for tensor, differs in zip(tensors, cpu_group.any([a != b for a, b in zip(sums, first, strict=True)]), strict=True):
        if differs:
            tensor.copy_(cpu_group.broadcast(tensor.cpu().contiguous(), 0))
