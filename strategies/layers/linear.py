"""Layers that take the place of one module's `forward`, and those of them that leave the module unsplit."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strategies import compat, registry
from strategies.mesh.collectives import Group
from strategies.modules.known_code import has_known_forward
from strategies.modules.patches import Patches
from strategies.modules.stack import has_users_hooks
from strategies.ops.casts import compute_dtype
from strategies.ops.functions import LookUp
from strategies.ops.multiply import multiply
from strategies.ops.products import LayerState, Products, is_transposed
from strategies.ops.quantized import planned_packing
from strategies.parameters.placements import is_plain_parameter
from strategies.registry import register


def is_plain_linear(module: nn.Module) -> bool:
    """Whether `forward` is a matrix product and nothing else."""
    return (
        (type(module).forward is nn.Linear.forward or is_transposed(module))
        and "forward" not in vars(module)
        and not planned_packing(module)
        and is_plain_parameter(module._parameters.get("weight"))
        and has_known_forward(module)
    )


def is_plain_embedding(module: nn.Module) -> bool:
    return (
        type(module).forward is nn.Embedding.forward
        and "forward" not in vars(module)
        and is_plain_parameter(module._parameters.get("weight"))
        and not (module.max_norm or module.scale_grad_by_freq or module.sparse)
        and has_known_forward(module)
    )


def linear_shape(module: nn.Module) -> tuple[int, int]:
    """(out, in)"""
    if packing := planned_packing(module):
        return packing.shape
    rows, columns = parameters_of(module)[0].shape
    return (columns, rows) if is_transposed(module) else (rows, columns)


def parameters_of(module: nn.Module) -> tuple[Any, Any]:
    """The local weight and bias. As attributes, those of a split head would be gathered."""
    return module._parameters["weight"], module._parameters.get("bias")


class SplitLayer:
    """The base of `layer` plug-ins. Subclasses implement `__call__`."""

    def __init__(self, module: nn.Module, state: LayerState) -> None:
        self.module = module
        self.state = state


class Siblings:
    """Linear layers that the model calls with one input, such as q, k and v. The first call multiplies for all.

    The products then add up the input's gradient themselves, and a group gathers or reduces once.
    """

    def __init__(self, products: Products) -> None:
        self.products = products
        self._ready: list[Any] = [None] * len(products.modules)  # by place, an input and the output for it

    def take(self, place: int, inputs: Tensor) -> Tensor | None:
        """The output that a sibling's call has left for this input, if any."""
        ready = self._ready[place]
        self._ready[place] = None
        return ready[1] if ready is not None and ready[0] is inputs else None

    def multiply(self, place: int, inputs: Tensor, num_tokens: int | None = None) -> Tensor:
        """Returns the output at `place`, and leaves the others to be taken."""
        products = self.products
        weights, biases = zip(*map(parameters_of, products.modules), strict=True)
        outputs = multiply(products, products.cast_input(inputs), weights, biases, num_tokens)
        if products.is_packed:
            outputs = [products.cast_output(index, output, inputs) for index, output in enumerate(outputs)]
        for index, output in enumerate(outputs):
            if index != place:
                self._ready[index] = inputs, output
        return outputs[place]


@register("layer", "local")
class LocalLinear(SplitLayer):
    """An unsplit linear layer, for its weight gradient: added in place, or deferred."""

    siblings: Siblings | None = None
    place = 0  # among them

    def __init__(self, module: nn.Module, state: LayerState) -> None:
        super().__init__(module, state)
        self.products = Products(state, [module], Group())

    def __call__(self, inputs: Tensor) -> Tensor:
        siblings = self.siblings
        is_ours = torch.is_grad_enabled() and (compat.is_plain_tensor(inputs) or torch.compiler.is_compiling())
        if is_ours and siblings is not None:
            if (output := siblings.take(self.place, inputs)) is not None:
                return output
            if _may_multiply_ahead(siblings):
                return siblings.multiply(self.place, inputs)
        weight, bias = parameters_of(self.module)
        if is_ours:
            inputs = self.state.casts.input(inputs)
            if weight.requires_grad or weight.dtype != inputs.dtype:
                return multiply(self.products, inputs, [weight], [bias])[0]
        if weight.dtype.itemsize < compute_dtype(inputs).itemsize:  # gathered for autocast, and called without it
            weight = weight.to(inputs.dtype)
            bias = None if bias is None else bias.to(inputs.dtype)
        return compat.linear(inputs, weight.T if self.products.is_transposed[0] else weight, bias)


def _may_multiply_ahead(siblings: Siblings) -> bool:
    """A hook may change a weight or an input between two calls."""
    modules: list[Any] = siblings.products.modules
    for module in modules:
        if not module._parameters["weight"].requires_grad:
            return False
    is_watched = siblings.products.state.has_user_code or has_users_hooks(modules)
    return not is_watched and not torch.compiler.is_compiling()


class PackedLinear(LocalLinear):
    """An unsplit quantized layer. It unpacks its matrix for each product, and keeps none."""

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = parameters_of(self.module)
        (output,) = multiply(self.products, self.products.cast_input(inputs), [weight], [bias])
        return self.products.cast_output(0, output, inputs)


@register("layer", "local_embedding")
class LocalEmbedding(SplitLayer):
    """An embedding's own look-up, with its gradient added in place."""

    def __call__(self, ids: Tensor) -> Tensor:
        weight = parameters_of(self.module)[0]
        padding_id = self.module.padding_idx
        if weight.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return LookUp.apply(self.state, ids, weight, padding_id)
        return F.embedding(ids, weight, padding_id)  # type: ignore[arg-type]


def use_local_layers(
    model: nn.Module, state: LayerState, patches: Patches, siblings: Iterable[list[nn.Module]] = ()
) -> None:
    """Let unsplit linear layers and embeddings add their gradients in place, or defer them, like the split ones."""
    for name, is_plain in (("local", is_plain_linear), ("local_embedding", is_plain_embedding)):
        for module in filter(is_plain, model.modules()):
            patches.set(module, "forward", registry.lookup("layer", name)(module, state), "gradients add up in place")
    for modules in siblings:
        layers = [layer for layer in map(split_layer_of, modules) if type(layer) is LocalLinear]
        shared = Siblings(Products(state, modules, Group())) if len(layers) == len(modules) else None
        for place, layer in enumerate(layers):
            layer.siblings = shared
            layer.place = place


def split_layer_of(module: nn.Module) -> SplitLayer | None:
    forward = vars(module).get("forward")
    layer = getattr(forward, "__self__", forward)
    return layer if isinstance(layer, SplitLayer) else None
