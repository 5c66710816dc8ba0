"""The whole state dict of a split model."""

import os

import psutil
from torch import nn

from strategies.mesh.collectives import Group
from strategies.parameters.placements import named_slots
from strategies.refusal import Refusal
from trainer_ext.model.guards.refusals import Gathered
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.model.quantization import quantized_layers
from trainer_ext.model.whole_weights import whole_tensors
from trainer_ext.weights.state import extra_states


def full_state_dict(model: nn.Module, parallel: ParallelModel) -> Gathered:
    """Of the trainer's model or a module in it: on every rank, in host memory, with its ties. Collective."""
    if model not in set(parallel.model.modules()):
        raise Refusal("This model is split, and is not the one that this trainer trains. Load it anew from its files.")
    placements = parallel.placements
    cpu_group = parallel.topology.cpu_world
    wanted = placements.within(model)
    if quantized_layers(model):
        raise Refusal(
            "A quantized model that is split has no state dict. Call trainer.save_model(folder) on all ranks, which "
            "saves its adapters."
        )
    refuse_unless_it_fits(sum(each.shape.numel() * each.tensor.element_size() for each in wanted), cpu_group)
    stream = whole_tensors(parallel, [[each] for each in wanted])
    whole = {each: tensors[each].cpu() for each, tensors in zip(wanted, stream, strict=True)}
    state = Gathered({name: whole[placements[slot]] for name, slot in named_slots(model)})
    state.update({f"{name}._extra_state".lstrip("."): value for name, value in extra_states(model).items()})
    return state


def refuse_unless_it_fits(num_bytes: int, cpu_group: Group) -> None:
    """Running out of memory here would lose the weights that the user is about to save."""
    needed = num_bytes * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if cpu_group.any([needed > 0.75 * psutil.virtual_memory().total])[0]:
        raise Refusal(
            f"The whole model takes {num_bytes / 2**30:.0f} GiB on each rank, and a machine lacks the memory. "
            "Call trainer.save_model(folder) on all ranks, which holds one tensor at a time."
        )
