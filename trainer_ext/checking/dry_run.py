"""Builds a few ranks of a full-size run in this process: no weights, and PyTorch's fake process group."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedConfig

from strategies import compat
from strategies.costs import Device
from strategies.mesh.collectives import Group
from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.parameters.placements import local_part
from strategies.pipeline.schedule.jobs import COMPUTE_KINDS
from strategies.refusal import Refusal
from trainer_ext.config.global_batch import fit_accumulation
from trainer_ext.config.options import ParallelOptions
from trainer_ext.config.unsupported import refused_fields
from trainer_ext.model.parallelize import parallelize
from trainer_ext.model.planning.plan import ParallelPlan, plan_model
from trainer_ext.model.quantization import quantized_layers
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.devices import GIB
from trainer_ext.planner.memory import peak_memory
from trainer_ext.planner.models import count_parameters, quantize
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.report import in_words, method_notes, text_table
from trainer_ext.planner.search import USABLE_SHARE
from trainer_ext.planner.usage import AUTOCAST, Method, Setting
from trainer_ext.training.overrides import UserOverrides
from trainer_ext.upstream import activation_checkpointing, loading


class Target(NamedTuple):
    """The run that a dry run stands for."""

    world_size: int
    device: Device
    seq_len: int
    method: Method


def dry_run(
    small: nn.Module,
    config: PreTrainedConfig,
    args: Any,
    target: Target,
    styles: Mapping[str, str] | None,
    overrides: UserOverrides,
) -> str:
    """`small` is the model as the script built it, from a shrunk `config`. Trial forwards run on that."""
    world_size = target.world_size
    options = ParallelOptions.of(args)
    if options.auto_parallel:
        raise Refusal("auto_parallel needs the real ranks. For a dry run, give the flags from `trainer-ext plan`.")
    problems = refused_fields(args, world_size) + fit_accumulation(args, world_size)
    count = args.gradient_accumulation_steps
    layout = options.resolve(world_size, count, problems)
    trial = plan_model(small, options, layout, styles, overrides.problems(layout), args, overrides.may_refuse)
    middle = layout.rank_at(None, **{axis: getattr(layout, axis) // 2 for axis in layout.axes})
    rows = [["rank", *layout.axes, "layers", "parameters", "trained", "weights", "jobs", "transfers"]]
    for rank in sorted({0, middle, world_size - 1}):
        model = _full_size(small, trial.structure.core, config)
        plan = plan_model(model, options, dataclasses.replace(layout, pipeline=1), styles, args=args)
        if trial.pipeline is not None:
            plan.model_parallel.insert(0, trial.pipeline.transferred_to(plan.structure))
        rows.append(_build_rank(rank, plan, args, layout))

    choice = Choice.of(
        options, layout, args.per_device_train_batch_size, count, activation_checkpointing.is_asked_for(args)
    )
    model = _full_size(small, trial.structure.core, config)
    name = type(trial.structure.core).__name__
    lines = [
        f"{name}, {count_parameters(model)[0]:,} parameters, on {world_size} ranks: {in_words(choice)}",
        "",
        *text_table(rows),
        "",
    ]
    if layout.pipeline > 1:
        lines.append(f"With {count} micro-batches, {choice.schedule} is complete and free of deadlock.")
    autocast = AUTOCAST.get(args.mixed_precision)
    setting = Setting(target.seq_len, True, autocast, True, overrides.has_own_loss, method=target.method)
    return "\n".join(lines + _prediction(Profile(model, setting, styles), choice, target.device))


def _prediction(profile: Profile, choice: Choice, device: Device) -> list[str]:
    """Whether the run fits. Of a model that cannot be traced, only the weights and their state are known."""
    setting = profile.setting
    peak = peak_memory(profile.chunks_of(choice), choice, setting).total / GIB
    limit = device.memory_bytes * USABLE_SHARE / GIB
    batches = f"packed rows of {setting.seq_len} tokens" if profile.is_traced else "before any activations"
    usable = f"the {limit:.3g} GiB that are usable of {device.memory_bytes / GIB:.3g} ({device.name})"
    verdict = f"That fits in {usable}."
    if peak > limit:
        verdict = f"That WILL NOT FIT in {usable}. `trainer-ext plan` finds the layouts that do."
    held = f"With AdamW and {batches}, the fullest GPU is predicted to hold {peak:.3g} GiB."
    return [held, *[verdict] * (profile.is_traced or peak > limit), *method_notes(setting.method)]


def _build_rank(rank: int, plan: ParallelPlan, args: Any, layout: Layout) -> list[str]:
    compat.join_fake_world(rank, layout.world_size)
    try:
        topology = Topology(layout, torch.device("cpu"))
        topology.cpu_world = Group()  # a fake group would answer the ranks' agreements with rubbish
        parallel = parallelize(plan, args, topology)
        held = [p.tensor for p in parallel.placements.parameters if parallel.placements.is_held(p)]
        sizes = [(local_part(tensor), tensor.requires_grad) for tensor in held]
        cut = [chunk.layers for chunk in parallel.chunks.values()]
        spans = [f"{layers.start}-{layers.stop - 1}" if layers else "head" for layers in cut]
        count = args.gradient_accumulation_steps
        stage = topology.pipeline.rank
        jobs = plan.pipeline.program(count)[stage] if plan.pipeline else []
    finally:
        dist.destroy_process_group()
    num_compute = sum(job.kind in COMPUTE_KINDS for job in jobs)
    return [
        *map(str, (rank, *(layout.coordinates(rank)[axis] for axis in layout.axes))),
        ",".join(spans),
        f"{sum(local.numel() for local, _ in sizes):,}",
        f"{sum(local.numel() for local, is_trained in sizes if is_trained):,}",
        f"{sum(local.nbytes for local, _ in sizes) / GIB:.2f} GiB",
        *(str(number) if jobs else "-" for number in (num_compute, len(jobs) - num_compute)),
    ]


def _full_size(small: Any, core: Any, config: PreTrainedConfig) -> nn.Module:
    """With the class, dtype, adapters and frozen weights that the script gave the small one."""
    with torch.device("meta"):
        model = loading.from_config(type(core), copy.deepcopy(config), dtype=core.dtype)
        if small is not core:
            import peft

            model = peft.get_peft_model(model, copy.deepcopy(small.active_peft_config))
    frozen = {name for name, parameter in small.named_parameters() if not parameter.requires_grad}
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= name not in frozen
    return quantize(model, next((packing.kind for packing in quantized_layers(small).values()), None))
