"""The operations that treat each column by itself, and so run on a strip as they are; and sums over columns.

Forward sends nothing, except for such a sum: it gathers one column of partial results from each rank.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.compat import tree_leaves, tree_map_only
from strategies.conv.strip import Strip, rule
from strategies.trials import randomness


def _named(names: str, suffix: str = "") -> list[Any]:
    """Each name as a function of torch, as one of F, and as a method."""
    found = (getattr(home, name + suffix, None) for home in (torch, F, Tensor) for name in names.split())
    return list(filter(callable, found))


_ELEMENTWISE = """
    add sub mul div true_divide neg abs sign pow square sqrt rsqrt reciprocal exp expm1 log log1p log2 sin cos erf
    addcmul addcdiv lerp clamp clamp_min clamp_max clip maximum minimum floor ceil round nan_to_num masked_fill
    relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh hardtanh hardsigmoid hardswish softplus
    eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_not copy zero zeros_like ones_like
    __rsub__ __rdiv__ __rtruediv__ __pow__ __rpow__ __ipow__ __eq__ __and__ __or__ __invert__
"""
_CONVERSIONS = "clone contiguous detach to cpu cuda type type_as float double half bfloat16 long int bool"
_FACTORIES = "new_empty new_zeros new_ones new_full new_tensor"
_ALONG_DIMS = "sum mean amax amin max min argmax argmin var std logsumexp softmax log_softmax cumsum glu"
_STRIDED_VIEWS = "permute transpose swapaxes movedim moveaxis select unbind chunk split __getitem__"
_RESHAPES = "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze"


def _aligned(operands: Any) -> tuple[Strip, Any] | None:
    """One of the strips, and each operand as this rank's columns need it. None if they don't line up."""
    tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, Tensor)]
    lead = next(tensor for tensor in tensors if isinstance(tensor, Strip))
    dim = lead.split_dim - lead.ndim  # from the right, as broadcasting counts

    def width_of(tensor: Tensor) -> int:
        return tensor.shape[dim] if tensor.ndim >= -dim else 1

    def localize(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Strip):
            return tensor.local
        return lead.ranks.share(tensor) if width_of(tensor) == 1 else lead.ranks.take(tensor, dim)

    for tensor in tensors:
        is_split_elsewhere = isinstance(tensor, Strip) and tensor.split_dim - tensor.ndim != dim
        if is_split_elsewhere or width_of(tensor) not in (1, lead.width):
            return None
    return lead, tree_map_only(Tensor, localize, operands)


@rule(*_named(_ELEMENTWISE), *_named(_ELEMENTWISE, "_"), mixes=True)
def _elementwise(func: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    name = func.__name__
    is_in_place = name == "__ipow__" or (name.endswith("_") and not name.endswith("__"))
    if "device" in kwargs or (is_in_place and not isinstance(first, Strip)):
        return NotImplemented
    aligned = _aligned(((first, *args), kwargs))
    if aligned is None:
        return NotImplemented
    lead, (args, kwargs) = aligned
    local = func(*args, **kwargs)
    if local is args[0]:
        lead.after_write()
        return lead
    return local if local is NotImplemented else lead.beside(local, lead.split_dim - lead.ndim)


@rule(torch.where, Tensor.where, mixes=True)
def _where(func: Any, condition: Tensor, first: Any, second: Any) -> Any:
    return _elementwise(func, condition, first, second)


@rule(torch.cat, torch.concat, mixes=True)
def _concatenate(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lead = next(tensor for tensor in tensors if isinstance(tensor, Strip))
    is_alike = all(each.ndim == lead.ndim and each.shape[lead.split_dim] == lead.width for each in tensors)
    aligned = _aligned(tensors) if is_alike and dim % lead.ndim != lead.split_dim else None
    return NotImplemented if aligned is None else lead.beside(func(aligned[1], dim))


@rule(torch.stack, mixes=True)
def _stack(_: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@rule(*_named(_CONVERSIONS), Tensor.data.__get__, mixes=True)  # type: ignore[attr-defined]
def _convert(func: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A strip among the other arguments is there for its dtype and device."""
    args, kwargs = tree_map_only(Strip, lambda strip: strip.local, (args, kwargs))
    if not isinstance(first, Strip):
        return func(first, *args, **kwargs)
    local = func(first.local, *args, **kwargs)
    if not isinstance(local, Tensor):
        return local
    if local.device != first.device:
        return NotImplemented
    return first if local is first.local else first.beside(local)


@rule(*_named(_FACTORIES))
def _make_new(func: Any, strip: Strip, *args: Any, **kwargs: Any) -> Any:
    return func(strip.local, *args, **kwargs)


@rule(Tensor.expand_as, mixes=True)
def _expand_as(_: Any, first: Tensor, other: Tensor) -> Any:
    return NotImplemented if isinstance(first, Strip) else first.expand(other.shape)


@rule(*_named(_STRIDED_VIEWS))
def _strided_view(func: Any, strip: Strip, *args: Any, **kwargs: Any) -> Any:
    """Try it on a tensor that has a stride in the split dim alone, and see where that dim ends up."""
    indices = args[0] if func.__name__ == "__getitem__" else ()
    for index in indices if isinstance(indices, tuple) else (indices,):
        if not (index is None or index is Ellipsis or type(index) in (int, slice)):
            return NotImplemented
    strides = [int(dim == strip.split_dim) for dim in range(strip.ndim)]
    trial = func(torch.empty_strided(strip.shape, strides, device="meta"), *args, **kwargs)
    layouts = [list(zip(view.shape, view.stride(), strict=True)) for view in tree_leaves(trial)]
    if not all((strip.width, 1) in layout for layout in layouts):
        return NotImplemented
    dim = layouts[0].index((strip.width, 1))
    return tree_map_only(Tensor, lambda view: strip.beside(view, dim), func(strip.local, *args, **kwargs))


@rule(*_named(_RESHAPES), mixes=True)
def _reshape(func: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The strips survive if the width stays a dim of its own."""
    operands = tree_map_only(Tensor, lambda each: torch.empty(each.shape, device="meta"), ((first, *args), kwargs))
    if any(isinstance(leaf, torch.dtype) for leaf in tree_leaves(operands)):
        return NotImplemented
    shape = func(*operands[0], **operands[1]).shape
    if not isinstance(first, Strip):
        return first.reshape(shape)
    num_after = math.prod(first.shape[first.split_dim + 1 :])
    for dim, size in enumerate(shape):
        if size == first.width and math.prod(shape[dim + 1 :]) == num_after:
            local = first.local
            return first.beside(local.reshape(*shape[:dim], local.shape[first.split_dim], *shape[dim + 1 :]), dim)
    return NotImplemented


def _dims(dim: Any, ndim: int) -> list[int] | None:
    """None for what is not a dim, such as the second operand of `max`."""
    dims = dim if isinstance(dim, list | tuple) else [dim]
    if dim is None or not dims:
        return list(range(ndim))
    is_valid = all(type(each) is int and -ndim <= each < ndim for each in dims)
    return [each % ndim for each in dims] if is_valid else None


def _after_reduction(strip: Strip, dims: list[int], results: Any) -> Any:
    def wrap(local: Tensor) -> Strip:
        num_dropped = 0 if local.ndim == strip.ndim else sum(dim < strip.split_dim for dim in dims)
        return strip.beside(local, strip.split_dim - num_dropped)

    return tree_map_only(Tensor, wrap, results)


@rule(*_named(_ALONG_DIMS))
def _along_dims(func: Any, strip: Strip, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    dims = _dims(dim, strip.ndim)
    ranks = strip.ranks
    if dims is None or "axis" in kwargs:
        return NotImplemented
    if strip.split_dim not in dims:
        return _after_reduction(strip, dims, func(strip.local, dim, *args, **kwargs))
    if func.__name__ not in ("sum", "mean"):
        return NotImplemented
    partial = func(strip.local, dims, keepdim=True, dtype=kwargs.get("dtype"))
    if func.__name__ == "mean":
        partial = partial * (len(ranks.own(strip.width)) * ranks.group.size / strip.width)
    return func(ranks.gather(partial, strip.split_dim, ranks.group.size), dims, *args, **kwargs)


@rule(torch.linalg.vector_norm)
def _vector_norm(func: Any, strip: Strip, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
    dims = _dims(dim, strip.ndim)
    ranks = strip.ranks
    if dims is None or not 1 <= ord < math.inf:
        return NotImplemented
    if strip.split_dim not in dims:
        return _after_reduction(strip, dims, func(strip.local, ord, dims, keepdim))
    partial = func(strip.local, ord, dims, keepdim=True)
    return func(ranks.gather(partial, strip.split_dim, ranks.group.size), ord, dims, keepdim)


@rule(F.linear)
def _linear(func: Any, strip: Strip, weight: Tensor, bias: Tensor | None = None) -> Any:
    if strip.is_split_last:
        return NotImplemented
    return strip.beside(func(strip.local, strip.ranks.share(weight), strip.ranks.share(bias)))


@rule(F.layer_norm, F.rms_norm)
def _layer_norm(func: Any, strip: Strip, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    if strip.split_dim >= strip.ndim - len(normalized_shape):
        return NotImplemented
    args, kwargs = tree_map_only(Tensor, strip.ranks.share, (args, kwargs))
    return strip.beside(func(strip.local, normalized_shape, *args, **kwargs))


@rule(F.prelu)
def _prelu(func: Any, strip: Strip, weight: Tensor) -> Any:
    return NotImplemented if strip.split_dim == 1 else strip.beside(func(strip.local, strip.ranks.share(weight)))


@rule(F.dropout1d, F.dropout2d, F.dropout3d)
def _drop_channels(func: Any, strip: Strip, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """The mask has no width, so the group's common RNG state gives every rank the same one."""
    if strip.split_dim < 2:
        return NotImplemented
    return _elementwise(func, strip, p, training, inplace) if training and p else strip


@rule(F.dropout)
def _drop_elements(func: Any, strip: Strip, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Each rank seeds an RNG state of its own from the common one, so checkpointing replays both."""
    if not (training and p):
        return strip
    seed = int(torch.randint(2**31, (), device="cpu")) + strip.ranks.group.rank
    common = randomness.get_state(strip.device)
    randomness.set_state(strip.device, randomness.seeded_state(strip.device, seed))
    try:
        return _elementwise(func, strip, p, training, inplace)
    finally:
        randomness.set_state(strip.device, common)
