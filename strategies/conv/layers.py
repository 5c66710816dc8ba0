"""Splits a convolutional model by width. Weights stay unsplit, and every rank gets the full batch.

A convolution that meets a full, wide map keeps this rank's columns of it. From there the `Strip` finds its
own way through the model's code, and whatever the model returns is gathered.
"""

from typing import Any

from torch import Tensor, nn

from strategies import registry
from strategies.conv import columnwise, convolution, normalization, resampling  # noqa: F401  (their rules)
from strategies.conv.columns import WidthGroup
from strategies.conv.strip import Strip, full_views, make_full
from strategies.modules.patches import Patches
from strategies.parameters.placements import Placements

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@registry.register("layer", "conv")
class SplitConv:
    """Takes the place of a convolution's `forward`. It takes a strip or a full map, and returns either."""

    def __init__(self, module: Any, ranks: WidthGroup) -> None:
        self.module = module
        self.ranks = ranks
        self.forward = module.forward

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_full_batch = not isinstance(input, Strip) and input.ndim == len(self.module.kernel_size) + 2
        stride = 1 if self.module.transposed else self.module.stride[-1]
        if is_full_batch and self.ranks.can_split(input.shape[-1] // stride):
            input = Strip.of(input, self.ranks)
        return self.forward(input, *args, **kwargs)


def is_convolutional(model: nn.Module) -> bool:
    """A transformer with a convolutional stem is not; a U-Net with a little attention is."""
    convolutions = [module for module in model.modules() if isinstance(module, _CONVOLUTIONS)]
    if not any(isinstance(m, nn.Embedding) or "Attention" in type(m).__name__ for m in model.modules()):
        return bool(convolutions)
    num_weights = sum(parameter.numel() for module in convolutions for parameter in module.parameters())
    return 2 * num_weights > sum(parameter.numel() for parameter in model.parameters())


def split_width(model: nn.Module, placements: Placements, patches: Patches, overlaps: bool = True) -> WidthGroup:
    """Collective over the tensor group."""
    topology = placements.topology
    ranks = WidthGroup(topology.tensor, lambda: (p.tensor for p in placements.parameters), overlaps)
    for placement in placements.parameters:
        placement.averaged_over.add("tensor")
    for module in model.modules():
        if isinstance(module, _CONVOLUTIONS):
            layer = registry.lookup("layer", "conv")(module, ranks)
            patches.set(module, "forward", layer, "it splits a wide feature map by width")
    patches.keep(model.register_forward_hook(_gather_output), "gathers the feature maps that the model returns")
    return ranks


def full_maps_around(module: nn.Module) -> Patches:
    """Until the result is undone, the module's hooks get gathered maps."""
    patches = Patches()
    why = "a user's hook reads full maps"
    patches.keep(module.register_forward_pre_hook(_gather_inputs, prepend=True, with_kwargs=True), why)
    patches.keep(module.register_forward_hook(lambda _, __, output: full_views(output), prepend=True), why)
    return patches


def _gather_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return full_views((args, kwargs))


def _gather_output(_: nn.Module, __: Any, output: Any) -> Any:
    return make_full(output)
