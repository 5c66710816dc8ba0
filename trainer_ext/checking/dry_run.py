"""Builds a few ranks of a full-size run in this process: no weights, and PyTorch's fake process group."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedConfig

from strategies import compat
from strategies.collectives import Group
from strategies.layout import Layout
from strategies.pipeline.jobs import COMPUTE_KINDS
from strategies.pipeline.probe import Anatomy
from strategies.placements import Slot, local_part, named_slots
from strategies.refusal import Refusal
from strategies.topology import Topology
from trainer_ext.blueprint import Blueprint, cut_layers, draw_blueprint
from trainer_ext.options import ParallelOptions
from trainer_ext.parallel_model import ParallelModel
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.devices import GIB
from trainer_ext.planner.memory import peak_memory
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.report import in_words, text_table
from trainer_ext.planner.usage import AUTOCAST, Setting
from trainer_ext.stock_fields import refused_fields


class _Weightless(ParallelModel):
    def _check_gradient_path(self, reduction: Any) -> None:
        """A fake group sums nothing."""

    def _move_to_device(self) -> None:
        """Everything stays on the meta device."""


def dry_run(
    small: nn.Module,
    config: PreTrainedConfig,
    args: Any,
    world_size: int,
    seq_len: int,
    styles: Mapping[str, str] | None,
    subclass_problems: Callable[[int], list[str]],
) -> str:
    """`small` is the model as the script built it, from a shrunk `config`. Trial forwards run on that."""
    options, count = ParallelOptions.of(args), args.gradient_accumulation_steps
    if options.auto_parallel:
        raise Refusal("auto_parallel needs the real ranks. For a dry run, give the flags from `trainer-ext plan`.")
    layout = options.resolve(world_size, count, refused_fields(args, world_size))
    trial = draw_blueprint(small, options, layout, styles, subclass_problems(layout.pipeline))
    middle = layout.rank_at(**{axis: getattr(layout, axis) // 2 for axis in layout.axes})
    rows = [["rank", *layout.axes, "layers", "parameters", "trained", "weights", "jobs", "transfers"]]
    for rank in sorted({0, middle, world_size - 1}):
        model = _full_size(small, trial.core, config)
        blueprint = draw_blueprint(model, options, dataclasses.replace(layout, pipeline=1), styles)
        if trial.anatomy is not None:
            blueprint.anatomy = _transfer_anatomy(trial.anatomy, small, model, blueprint)
            blueprint.cut = cut_layers(blueprint.anatomy, options, layout)
        rows.append(_build_rank(rank, model, blueprint, args, options, layout))

    choice = Choice.of(options, layout, args.per_device_train_batch_size, count, bool(args.activation_checkpointing))
    model = _full_size(small, trial.core, config)
    lines = [
        f"{type(trial.core).__name__}, {sum(p.numel() for p in model.parameters()):,} parameters, on {world_size} "
        f"ranks: {in_words(choice)}",
        "",
        *text_table(rows),
        "",
    ]
    if layout.pipeline > 1:
        lines.append(f"With {count} micro-batches, {choice.schedule} is complete and free of deadlock.")
    profile = Profile(model, Setting(seq_len, True, AUTOCAST.get(args.mixed_precision), has_masks=True), styles)
    if profile.is_traced:
        peak = peak_memory(profile.chunks_of(choice), choice, profile.setting).total / GIB
        lines.append(
            f"With AdamW and packed rows of {seq_len} tokens, the fullest GPU is predicted to hold {peak:.3g} GiB."
        )
    return "\n".join(lines)


def _build_rank(
    rank: int, model: nn.Module, blueprint: Blueprint, args: Any, options: ParallelOptions, layout: Layout
) -> list[str]:
    compat.join_fake_world(rank, layout.world_size)
    try:
        topology = Topology(layout, torch.device("cpu"))
        topology.host = Group()  # a fake group would answer the ranks' agreements with rubbish
        parallel = _Weightless(model, blueprint, args, options, topology)
        held = [p.tensor for p in parallel.placements.parameters if parallel.placements.is_held(p)]
        sizes = [(local_part(tensor), tensor.requires_grad) for tensor in held]
        cut = blueprint.cut or [range(sum(map(len, blueprint.stacks)))]
        spans = [f"{cut[i].start}-{cut[i].stop - 1}" if cut[i] else "head" for i in parallel.chunks]
        jobs = parallel.program(args.gradient_accumulation_steps)[topology.pipeline.rank] if blueprint.cut else []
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
        model = type(core)._from_config(copy.deepcopy(config), dtype=core.dtype)
        if small is not core:
            import peft

            model = peft.get_peft_model(model, copy.deepcopy(small.active_peft_config))
    frozen = {name for name, parameter in small.named_parameters() if not parameter.requires_grad}
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= name not in frozen
    return model


def _transfer_anatomy(anatomy: Anatomy, small: nn.Module, model: nn.Module, blueprint: Blueprint) -> Anatomy:
    name_of, slot_of = {slot: name for name, slot in named_slots(small)}, dict(named_slots(model))

    def same(slots: list[Slot]) -> list[Slot]:
        return [slot_of[name_of[slot]] for slot in slots]

    return dataclasses.replace(anatomy, stack=blueprint.stacks[0], first=same(anatomy.first), last=same(anatomy.last))
