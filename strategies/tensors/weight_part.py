"""A weight, a gradient or an optimizer's moment of which this rank holds a part, and which knows that.

It has the whole tensor's shape. Work that goes element by element runs on the part, and sends nothing. A norm, sum or
extreme is reduced over the ranks. Anything else gathers the tensor, and what is written to that goes back to the parts.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from strategies import compat
from strategies.parameters.placements import Piece, Placement, Placements, local_part, placeholder
from strategies.refusal import Refusal
from strategies.tensors import reductions
from strategies.tensors.stand_in import StandIn

_ALIASES = {"data", "detach", "contiguous"}
_CASTS = {"float", "double", "half", "bfloat16", "bool", "int", "long", "type_as"}
# They go element by element, though torch doesn't tag them so.
_ALSO_POINTWISE = {"copy", "zero", "fill", "masked_fill", "isfinite", "clip", "floor_divide", *_CASTS}
_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"}
_OPERATORS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}


@dataclass(eq=False)
class Cut:
    """How one weight is divided among the ranks. `announce` comes before each collective."""

    placements: Placements
    placement: Placement
    announce: Callable[[str], None]

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return self.placements.pieces(self.placement)

    @property
    def device(self) -> torch.device:
        return self.placements.topology.device

    def is_like(self, other: "Cut") -> bool:
        """As a reference model's weight is. All ranks get the same answer."""
        a, b = self.placement, other.placement
        return (a.shape, a.holders, a.splits, a.sharded_over) == (b.shape, b.holders, b.splits, b.sharded_over)


class WeightPart(StandIn):
    also_answers = frozenset({"grad", "grad_fn", "is_leaf", "is_contiguous", "stride"})
    cut: Cut
    local: Tensor  # empty on a pipeline stage that doesn't hold the weight

    @classmethod
    def of(cls, cut: Cut, stored: Tensor) -> "WeightPart":
        """Over the memory of `stored`, which is laid out as the parameter is."""
        is_held = cut.placements.is_held(cut.placement)
        part = _nothing(stored.dtype, cut.device).expand(cut.placement.shape).as_subclass(cls)
        part.cut = cut
        part.local = local_part(stored) if is_held else torch.empty(0, dtype=stored.dtype, device=cut.device)
        return part

    def full_tensor(self) -> Tensor:
        """Collective."""
        cut = self.cut
        cut.announce(f"reads {cut.placement.name}")
        # A sum with zeros is exact, and suits uneven and repeated pieces alike. As bytes it suits every dtype too.
        whole = torch.zeros(cut.placement.shape, dtype=self.dtype, device=cut.device)
        for piece in cut.pieces:
            if piece.is_primary:
                whole[piece.full].copy_(self.local[piece.local])
        cut.placements.topology.world.all_reduce(whole.view(-1).view(torch.uint8)).wait()
        return whole

    def to_local(self) -> Tensor:
        return self.local

    def share_of(self, other: Any) -> Any:
        """What this rank needs of another operand."""
        if not isinstance(other, Tensor):
            return other
        if isinstance(other, WeightPart):
            if other.cut.is_like(self.cut):
                return other.local.to(self.local.device)
            other = other.full_tensor()
        if other.ndim == 0:
            return other if other.is_cpu else other.to(self.local.device)
        share = torch.empty_like(self.local, dtype=other.dtype)
        for piece in self.cut.pieces:
            share[piece.local].copy_(other.expand(self.shape)[piece.full])
        return share

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightPart({self.cut.placement.name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @classmethod
    @torch.no_grad()
    def on_read(cls, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name.startswith("_foreach_"):
            return _for_each(name.removeprefix("_foreach_"), args, kwargs)
        part = next(leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        args, kwargs = compat.tree_map_only(Tensor, part._as_part_if_alike, (args, kwargs))
        is_first = bool(args) and args[0] is part
        if getattr(func, "__name__", "") == "__set__" and name == "data":
            return args[0].copy_(args[1])
        if is_first and name in _ALIASES:
            return part
        if is_first and name == "clone":
            return cls.of(part.cut, part.local.clone())
        if is_first and name == "to":
            like = _nothing(part.dtype, part.device).to(*args[1:], **kwargs)
            if like.device == part.device:
                local = part.local.to(like.dtype, copy=kwargs.get("copy", False))
                return part if local is part.local else cls.of(part.cut, local)
        if is_first and (reduction := reductions.recognize(name, args[1:], kwargs)):
            return _reduce([part], reduction)[0]
        target = kwargs.get("out", args[0] if _writes(name) else None)
        operands = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        may_stay = target is None or isinstance(target, cls)
        part = target if isinstance(target, cls) else part
        if may_stay and _is_pointwise(name, len(args)) and all(_broadcasts(each, part.shape) for each in operands):
            args, kwargs = compat.tree_map_only(Tensor, part.share_of, (args, kwargs))
            result = func(*args, **kwargs)
            return part if result is part.local else compat.tree_map_only(Tensor, lambda x: cls.of(part.cut, x), result)
        return _on_whole(func, target, args, kwargs)

    def _as_part_if_alike(self, tensor: Tensor) -> Tensor:
        """A copy that was made where nothing told of the split, such as a moving average's start."""
        placement = self.cut.placement
        if isinstance(tensor, StandIn) or not (placement.splits or placement.sharded_over):
            return tensor
        is_slice = tensor.shape == self.local.shape != placement.shape
        is_alike = is_slice or (tensor.is_meta or isinstance(tensor, DTensor))
        return WeightPart.of(self.cut, tensor) if is_alike else tensor


class _GatheredView(Tensor):
    """A view of a gathered weight, such as `weight[:10]`. What is written to it goes back to the parts."""

    part: WeightPart
    whole: Tensor
    version: list[int]  # of the part, when it last equalled `whole`

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, WeightPart) for kind in types):
            return NotImplemented
        views = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        for view in views:
            if view.version != [compat.version_of(view.part.local)]:
                raise Refusal(
                    f"This is a view of {view.part.cut.placement.name} as it was gathered, and that has changed since. "
                    "Take the view again, or clone() it to keep the old values."
                )
        versions = [compat.version_of(view.whole) for view in views]
        with compat.without_subclass_dispatch():
            result = func(*args, **kwargs or {})
        for view, version in zip(views, versions, strict=True):
            if compat.version_of(view.whole) != version:
                view.part.local.copy_(view.part.share_of(view.whole))
                view.version[0] = compat.version_of(view.part.local)
            result = _as_views(result, view.part, view.whole, view.version)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def _on_whole(func: Any, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    parts = {id(leaf): leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, WeightPart)}
    wholes = {key: part.full_tensor() for key, part in parts.items()}
    args, kwargs = compat.tree_map_only(WeightPart, lambda part: wholes[id(part)], (args, kwargs))
    result = func(*args, **kwargs)
    if isinstance(target, WeightPart):
        target.local.copy_(target.share_of(wholes[id(target)]))
        return None if result is None else target
    for key, part in parts.items() if compat.called_name(func) not in ("cpu", "to") else ():
        result = _as_views(result, part, wholes[key], [compat.version_of(part.local)])
    return result


def _as_views(result: Any, part: WeightPart, whole: Tensor, version: list[int]) -> Any:
    def mark(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return tensor
        if tensor.untyped_storage() is not whole.untyped_storage():
            return tensor
        view = tensor.as_subclass(_GatheredView)
        view.part, view.whole, view.version = part, whole, version
        return view

    return compat.tree_map_only(Tensor, mark, result) if isinstance(result, Tensor | tuple) else result


def _for_each(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """torch's calls on lists of tensors. All norms take one collective."""
    tensors, *others = args
    if name == "norm" and (reduction := reductions.recognize("vector_norm", tuple(others), kwargs)):
        norms = iter(_reduce([each for each in tensors if isinstance(each, WeightPart)], reduction))
        return [next(norms) if isinstance(each, WeightPart) else reduction.of(each) for each in tensors]
    columns = [each if isinstance(each, list | tuple) else [each] * len(tensors) for each in others]
    keyword = "value" if name.startswith("addc") and len(others) == 3 else None  # the method takes it by name alone
    return [
        getattr(tensor, name)(*row[:2], **kwargs | ({keyword: row[2]} if keyword else {}))
        for tensor, *row in zip(tensors, *columns, strict=True)
    ]


def _reduce(parts: Sequence[WeightPart], reduction: reductions.Reduction) -> list[Tensor]:
    cut = parts[0].cut
    cut.announce(f"reads {cut.placement.name}" + f" and {len(parts) - 1} others" * (len(parts) > 1))
    own = [[part.local[piece.local] for piece in part.cut.pieces if piece.is_primary] for part in parts]
    totals = reduction.over_ranks(own, cut.placements.topology.world, cut.device)
    return [reduction.finish(total, part.dtype, part.numel()) for total, part in zip(totals, parts, strict=True)]


def _writes(name: str) -> bool:
    is_operator = name.startswith("__i") and name[3:-2] in {"add", "sub", "mul", "div", "pow", *_OPERATORS}
    return is_operator or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


@functools.cache
def _is_pointwise(name: str, num_args: int) -> bool:
    if name in ("max", "min", "where") or name.startswith("rrelu"):  # each has forms that are not
        return name == "where" and num_args == 3
    bare = name.strip("_")
    # Python's operators also come reflected, as `__rsub__`, and in place, as `__iadd__`.
    for each in [bare, bare[1:]] if name.startswith(("__r", "__i")) else [bare]:
        each = _OPERATORS.get(each, each)
        packet = getattr(torch.ops.aten, each, None)
        overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
        if each in _ALSO_POINTWISE or any(torch.Tag.pointwise in overload.tags for overload in overloads):
            return True
    return False


def _broadcasts(tensor: Tensor, shape: torch.Size) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(size in (1, whole) for size, whole in pairs)


@functools.cache
@torch.inference_mode(False)  # it is kept
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    return placeholder((), dtype, device)


compat.allow_in_foreach(WeightPart)
