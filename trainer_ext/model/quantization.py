"""Readies a model that bitsandbytes has quantized for its layout."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strategies.layers.dora import Dora, magnitudes_of, other_variants
from strategies.layers.linear import PackedLinear, split_layer_of
from strategies.modules.patches import Patches
from strategies.ops.products import LayerState
from strategies.ops.quantized import Packing, is_bitsandbytes_weight, packing_of, planned_packing, set_packing
from strategies.parameters.placements import Placements, Slot
from trainer_ext.weights.lazy import LazyParameter
from trainer_ext.weights.lazy_quantized import LazyQuantized, PackingSource

_STATES = {"quant_state", "state"}  # where bitsandbytes' layers keep their scales


def quantized_layers(model: nn.Module) -> dict[Any, Packing]:
    return {module: packing for module in model.modules() if (packing := planned_packing(module))}


def quantization_problems(model: nn.Module) -> list[str]:
    """Why it cannot be split."""
    layers = quantized_layers(model)
    others = [m for m in model.modules() if m not in layers and any(map(is_bitsandbytes_weight, m.parameters(False)))]
    if others or (getattr(model, "is_quantized", False) and not layers) or any("forward" in vars(m) for m in layers):
        return [
            "Quantized weights can be split or offloaded only in bitsandbytes' frozen linear layers of 4 or 8 bits. "
            "Load the model with a BitsAndBytesConfig, or unquantized."
        ]
    adapted = [module for module in model.modules() if module._modules.get("base_layer") in layers]
    return [
        f"A quantized model can be split or offloaded with LoRA or DoRA, not with {name}. Load it unquantized."
        for module in adapted
        for name in (other_variants(module) if hasattr(module, "lora_variant") else [type(module).__module__])
    ]


def pack_weights(model: nn.Module, placements: Placements) -> None:
    """On a split model. A lazy weight stays lazy."""
    for module, packing in quantized_layers(model).items():
        if packing_of(module):  # a dry run's
            continue
        weight = module.weight
        placement = placements[Slot(module, "weight")]
        packed: Tensor
        if isinstance(weight, LazyQuantized):
            source = PackingSource(weight, packing, placements.topology.device)
            packed = LazyParameter.like(packing.packed_like(), source, weight.key)
        else:
            packed = nn.Parameter(packed_weight(module, packing), requires_grad=False)
        module._parameters["weight"] = packed
        placement.shape = packed.shape
        vars(module).update(dict.fromkeys(vars(module).keys() & _STATES))  # no patch, which would keep them alive
        set_packing(module, packing)


def packed_weight(module: Any, packing: Packing) -> Tensor:
    """Of one of bitsandbytes' own layers."""
    state = _state_of(module, packing)  # first, as it may restore the order of the codes
    return packing.pack(module.weight.data, state)


def use_packed_layers(model: nn.Module, state: LayerState, patches: Patches) -> None:
    """For those that tensor parallelism has left."""
    for module in model.modules():
        if packing_of(module) and not split_layer_of(module):
            patches.set(module, "forward", PackedLinear(module, state), "its weight is packed bytes")
    for module in model.modules():
        for magnitude in magnitudes_of(module) if "base_layer" in module._modules else ():
            base: Any = module.base_layer
            if packing_of(base) and not split_layer_of(magnitude):
                patches.set(magnitude, "forward", Dora(magnitude, state, base.forward), "its base is packed bytes")


def place_whole_weights(model: nn.Module, device: torch.device) -> None:
    """On a model that is not split, whose layers stay bitsandbytes' own."""
    for module, packing in quantized_layers(model).items():
        if packing_of(module):  # a dry run's
            continue
        if isinstance(weight := module.weight, LazyQuantized):
            weight.load(device)
        weight.data = weight.data.to(device)
        if packing.kind != "int8":
            weight.quant_state.to(device)
        for holder in (weight, module.state) if packing.kind == "int8" else ():
            holder.CB = None if holder.CB is None else weight.data
            holder.SCB = None if holder.SCB is None else holder.SCB.to(device)


def prevent_repacking(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, an evaluation would repack 4-bit weights for a bf16 kernel that has no backward."""
    for module, packing in quantized_layers(model).items():
        if packing.kind != "int8" and not packing_of(module):
            module.support_avx512bf16_for_cpu = False
            _undo_repacking(module)


@contextlib.contextmanager
def unquantized_stand_ins(model: nn.Module) -> Iterator[None]:
    """For a trial forward, in which bitsandbytes would read lazy weights, and may repack the others."""
    layers = quantized_layers(model)
    weights = {module: module._parameters["weight"] for module in layers}
    size = max((packing.shape[0] * packing.shape[1] for packing in layers.values()), default=0)
    device = next(iter(weights.values())).device if layers else None
    noise = torch.empty(size, device="cpu").uniform_(-0.03, 0.03, generator=torch.Generator().manual_seed(0)).to(device)
    patches = Patches()
    try:
        for module, packing in layers.items():
            rows, columns = packing.shape
            module._parameters["weight"] = nn.Parameter(noise[: rows * columns].view(rows, columns), False)
            patches.set(module, "forward", functools.partial(_multiply, module), "a trial")
        yield
    finally:
        patches.undo()
        for module, weight in weights.items():
            module._parameters["weight"] = weight


def without_quantization_state(layers: Iterable[nn.Module]) -> dict[int, None]:
    """For the memo of a `deepcopy` that leaves out the weights."""
    return {id(state): None for layer in layers for name in _STATES if (state := vars(layer).get(name)) is not None}


def _multiply(module: Any, inputs: Tensor) -> Tensor:
    return F.linear(inputs.float(), module.weight, None if module.bias is None else module.bias.float()).to(
        inputs.dtype
    )


def _state_of(module: Any, packing: Packing) -> Any:
    if packing.kind == "int8":  # its first forward moves the scales
        return module.state.SCB if module.weight.SCB is None else module.weight.SCB
    _undo_repacking(module)
    return module.weight.quant_state


def _undo_repacking(module: nn.Module) -> None:
    module.state_dict()  # for which bitsandbytes restores the stored order
