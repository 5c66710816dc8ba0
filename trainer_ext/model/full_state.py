"""The whole state dict of a split model."""

import os

import psutil
import torch
from torch import nn

from strategies.mesh.collectives import Group
from strategies.parameters.placements import Placement, local_part, named_slots
from strategies.refusal import Refusal
from trainer_ext.model.guards.refusals import Gathered
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.model.quantization import quantized_layers
from trainer_ext.weights.state import extra_states


def full_state_dict(model: nn.Module, parallel: ParallelModel) -> Gathered:
    """Of the trainer's model or a module in it: on every rank, in host memory, with its ties. Collective."""
    if model not in set(parallel.model.modules()):
        raise Refusal("This model is split, and is not the one that this trainer trains. Load it anew from its files.")
    placements = parallel.placements
    cpu_group = parallel.topology.cpu_world
    whole = {}
    wanted = placements.within(model)
    if quantized_layers(model):
        raise Refusal(
            "A quantized model that is split has no state dict. Call trainer.save_model(folder) on all ranks, which "
            "saves its adapters."
        )
    _refuse_unless_it_fits(wanted, cpu_group)
    parallel.release()
    everyones = cpu_group.all_gather_object([[p for p in placements.pieces(each) if p.is_primary] for each in wanted])
    for placement, *pieces_by_rank in zip(wanted, *everyones, strict=True):
        whole[placement] = full = torch.empty(placement.shape, dtype=placement.tensor.dtype, device="cpu")
        for rank, pieces in enumerate(pieces_by_rank):
            for piece in pieces:
                part = full.new_empty(full[piece.full].shape)
                if rank == cpu_group.rank:
                    part.copy_(local_part(placement.tensor)[piece.local])
                if part.numel():
                    cpu_group.broadcast(part.view(-1).view(torch.uint8), rank)  # gloo knows few dtypes
                    full[piece.full] = part
    state = Gathered({name: whole[placements[slot]] for name, slot in named_slots(model)})
    state.update({f"{name}._extra_state".lstrip("."): value for name, value in extra_states(model).items()})
    return state


def _refuse_unless_it_fits(placements: list[Placement], cpu_group: Group) -> None:
    """Running out of memory here would lose the weights that the user is about to save."""
    num_bytes = sum(placement.shape.numel() * placement.tensor.element_size() for placement in placements)
    needed = num_bytes * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if cpu_group.any([needed > 0.75 * psutil.virtual_memory().total])[0]:
        raise Refusal(
            f"The whole state dict takes {num_bytes / 2**30:.0f} GiB on each rank, and a machine lacks the memory. "
            "Call trainer.save_model(folder) on all ranks, which holds one tensor at a time."
        )
