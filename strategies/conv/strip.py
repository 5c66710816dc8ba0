"""A tensor that stands for a full feature map, and holds this rank's columns of it.

It has the full map's shape, so a model's own code needs no change. A torch function with a rule runs on the
columns. Any other gathers the map first, and so nothing ever takes a part for the whole.

Autograd follows the local tensors. A strip is linked to its local tensor as well, for code that attaches to
the strip itself: a custom `autograd.Function`, checkpointing, or FSDP2's hooks.
"""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from strategies import compat
from strategies.compat import tree_leaves, tree_map_only
from strategies.conv.columns import WidthGroup, resized
from strategies.refusal import Refusal
from strategies.tensors.stand_in import AUTOGRAD, STRIDES, reads_no_values

T = TypeVar("T", bound=Callable[..., Any])
logger = logging.getLogger(__name__)

# What the strip answers by itself. It is no `StandIn`, since `new_zeros`, `zeros_like` and their kin have rules here.
_METADATA = {name for name in dir(Tensor) if reads_no_values(name, STRIDES | AUTOGRAD) and not name.startswith("new_")}
# These would act on a gathered copy, and leave the strip as it was.
_REFUSED = {
    *("retain_grad", "detach_", "set_", "resize_", "resize_as_", "as_strided_", "data_ptr", "untyped_storage"),
    *("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_", "__set__"),
}


class _Rule(NamedTuple):
    apply: Callable[..., Any]
    signature: inspect.Signature
    mixes: bool


_rules: dict[Any, _Rule] = {}


def rule(*functions: Any, mixes: bool = False) -> Callable[[T], T]:
    """Run `functions` as `apply(function, *args, **kwargs)`, which may return NotImplemented to gather.

    The first argument is then a strip and no other is, unless the rule `mixes` strips and full tensors.
    """

    def add(apply: T) -> T:
        _rules.update(dict.fromkeys(functions, _Rule(apply, inspect.signature(apply), mixes)))
        return apply

    return add


@dataclass(eq=False)
class _GatheredMap:
    """A gathered map that the model holds a view of. A write to either side must reach the other."""

    full: Tensor
    version: int
    local: Tensor
    dim: int


class Strip(Tensor):
    """`width` is the full map's size in `split_dim`."""

    ranks: WidthGroup
    split_dim: int
    width: int
    _local: Tensor
    _copies: list[_GatheredMap]  # one list for all strips that share memory
    _link: Any  # the grad_fn that `_local` is in step with
    _linked_version: int

    @staticmethod
    def __new__(cls: Any, local: Tensor, ranks: WidthGroup, dim: int, width: int) -> "Strip":
        strip = compat.make_wrapper_subclass(cls, resized(local, width, dim), dtype=local.dtype, device=local.device)
        vars(strip).update(ranks=ranks, split_dim=dim % local.ndim, width=width)
        vars(strip).update(_local=local, _copies=[], _link=None)
        strip._relink()
        return strip

    def __init__(self, local: Tensor, ranks: WidthGroup, dim: int, width: int) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        """Sends nothing, so one rank may print it."""
        own = self.ranks.own(self.width)
        return f"Strip({list(self.shape)}, holding {own.start}:{own.stop} of dim {self.split_dim})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    @classmethod
    def of(cls, full: Tensor, ranks: WidthGroup) -> "Strip":
        """Split a tensor that all ranks have along its last dim."""
        return cls(ranks.take(full, -1), ranks, -1, full.shape[-1])

    @property
    def is_split_last(self) -> bool:
        return self.split_dim == self._local.ndim - 1

    @property
    def local(self) -> Tensor:
        """This rank's columns, with their history."""
        if torch.is_grad_enabled():
            has_other_history = self.grad_fn is not self._link or not self._local.requires_grad
            if self.requires_grad and has_other_history:
                self._local = _LinkToStrip.apply(self)
                self._link = self.grad_fn
        elif self._local.requires_grad and _version_of(self._local) != self._linked_version:
            _refuse_stale_link()
        for copy in self._copies:
            if compat.version_of(copy.full) != copy.version:
                self._write_back(copy)
        return self._local

    def beside(self, local: Tensor, dim: int | None = None, width: int | None = None) -> "Strip":
        """The strip for a result that was computed from this one."""
        result = Strip(local, self.ranks, self.split_dim if dim is None else dim, width or self.width)
        if _shares_memory(local, self._local):
            result._copies = self._copies
        return result

    def full(self) -> Tensor:
        return self.ranks.gather(self.local, self.split_dim, self.width)

    def after_write(self, source: _GatheredMap | None = None) -> None:
        """Call this when the columns were changed in place."""
        self._relink()
        for copy in self._copies:
            if copy is not source:
                copy.full.copy_(self.ranks.gather(copy.local, copy.dim, self.width))
            copy.version = compat.version_of(copy.full)

    def _write_back(self, copy: _GatheredMap) -> None:
        with torch.set_grad_enabled(copy.full.requires_grad):
            copy.local.copy_(self.ranks.take(copy.full, copy.dim))
            self.after_write(copy)

    def _relink(self) -> None:
        if self._local.requires_grad and torch.is_grad_enabled():
            self._link = _LinkToLocal.apply(self, self._local).grad_fn
        self._linked_version = _version_of(self._local)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", repr(func))
        attribute = compat.called_name(func)
        if attribute in _METADATA and func is not torch.autograd.grad:
            with compat.without_subclass_dispatch():
                return func(*args, **kwargs)
        if name in _REFUSED or func is torch.autograd.grad:
            raise Refusal(
                f"`{attribute}` cannot act on a feature map that is split by width. Use an operation that "
                "returns a new tensor, or `register_hook` to see a map's gradient."
            )
        strips = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Strip)]
        if not strips:
            raise Refusal(f"`{attribute}` got a split feature map inside a container. Pass a list or a tuple.")
        found = _rules.get(func)
        if found is not None and _fits(found, strips, args, kwargs):
            result = found.apply(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        _note_gather(attribute, strips[0].ranks)
        return _run_on_full_maps(func, strips, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++ alone, such as by autograd's own bookkeeping. History is recorded above here."""
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return args[0].beside(args[0]._local.detach())
        if func is torch.ops.aten.add.Tensor and _are_split_alike(*args):
            return args[0].beside(func(*(each._local for each in args), **kwargs or {}))  # two terms of a gradient
        if compat.writes_in_place(func):
            raise Refusal(f"{func} works in place, and one argument is split by width. Use its out-of-place form.")
        with torch.no_grad():
            strips = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Strip)]
            _note_gather(str(func), strips[0].ranks)
            args, kwargs = make_full((args, kwargs or {}))
            return func(*args, **kwargs)


def make_full(values: Any) -> Any:
    """Gather every strip in a nest of containers. A nest that has none stays the same object."""
    has_strips = any(isinstance(leaf, Strip) for leaf in tree_leaves(values))
    return tree_map_only(Strip, Strip.full, values) if has_strips else values


def full_views(values: Any) -> Any:
    """As `make_full`, but what is written to a gathered map reaches its strip."""

    def view(strip: Strip) -> Tensor:
        return _run_on_full_maps(lambda full: full.view_as(full), [strip], (strip,), {})

    has_strips = any(isinstance(leaf, Strip) for leaf in tree_leaves(values))
    return tree_map_only(Strip, view, values) if has_strips else values


def _fits(found: _Rule, strips: list[Strip], args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        found.signature.bind(None, *args, **kwargs)
    except TypeError:
        return False
    is_only_strip_first = len(strips) == 1 and bool(args) and args[0] is strips[0]
    return kwargs.get("out") is None and (found.mixes or is_only_strip_first)


def _note_gather(name: str, ranks: WidthGroup) -> None:
    if name not in ranks.gathered_by and ranks.group.rank == 0:
        logger.warning("`%s` needs a map's full width, so every rank gathers its input and repeats it.", name)
    ranks.gathered_by.add(name)


def _run_on_full_maps(func: Any, strips: list[Strip], args: Any, kwargs: dict[str, Any]) -> Any:
    copies: dict[Strip, _GatheredMap] = {}
    for strip in dict.fromkeys(strips):
        full = strip.full()
        copies[strip] = _GatheredMap(full, compat.version_of(full), strip.local, strip.split_dim)
    args, kwargs = tree_map_only(Strip, lambda strip: copies[strip].full, (args, kwargs))
    result = func(*args, **kwargs)
    for strip, copy in copies.items():
        if compat.version_of(copy.full) != copy.version:
            strip._write_back(copy)
        if result is copy.full:
            result = strip
        elif any(_shares_memory(leaf, copy.full) for leaf in tree_leaves(result)):
            copy.version = compat.version_of(copy.full)
            strip._copies.append(copy)
    return result


def _shares_memory(value: Any, tensor: Tensor) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided
    return is_plain and value.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()


def _are_split_alike(first: Any, second: Any) -> bool:
    are_strips = isinstance(first, Strip) and isinstance(second, Strip)
    return are_strips and (first.shape, first.split_dim) == (second.shape, second.split_dim)


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else compat.version_of(tensor)


def _refuse_stale_link() -> None:
    """Only a custom Function follows the link, and only in one is forward-mode AD off."""
    if not compat.is_forward_ad_enabled() and not torch.is_inference_mode_enabled():
        raise Refusal(
            "A custom autograd.Function got a split feature map that was changed in place through another "
            "view of it. Pass it a `.clone()`."
        )


def _columns_of(gradient: Tensor, ranks: WidthGroup, dim: int) -> Tensor:
    """A gradient in the full map's shape may come as a strip or as a plain tensor."""
    if isinstance(gradient, Strip) and gradient.split_dim == dim:
        return gradient.local
    return ranks.take(make_full(gradient), dim)


class _LinkToLocal(torch.autograd.Function):
    """Makes a strip's gradient flow on to its local tensor."""

    @staticmethod
    def forward(ctx: Any, strip: Strip, local: Tensor) -> Strip:
        ctx.place = strip.ranks, strip.split_dim
        ctx.mark_dirty(strip)
        ctx.set_materialize_grads(False)
        return strip

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, None if gradient is None else _columns_of(gradient, *ctx.place)


class _LinkToStrip(torch.autograd.Function):
    """The other way round: a local tensor whose gradient flows on to the strip's own history."""

    @staticmethod
    def forward(ctx: Any, strip: Strip) -> Tensor:
        ctx.place = strip.ranks, strip.split_dim, strip.width
        return strip._local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Strip:
        return Strip(gradient, *ctx.place)


@rule(Tensor.register_hook)
def _register_hook(_: Any, strip: Strip, hook: Callable[[Tensor], Tensor | None]) -> Any:
    ranks = strip.ranks
    dim = strip.split_dim
    width = strip.width

    def on_columns(gradient: Tensor | None) -> Tensor | None:
        changed = None if gradient is None else hook(Strip(gradient, ranks, dim, width))
        return None if changed is None else _columns_of(changed, ranks, dim)

    return strip.local.register_hook(on_columns)


@rule(torch.autograd.backward, mixes=True)
def _backward(func: Any, tensors: tuple[Tensor, ...], grad_tensors: Any, **kwargs: Any) -> Any:
    """Reentrant checkpointing starts a backward from strips."""
    if kwargs.get("inputs") or not isinstance(grad_tensors, list | tuple):
        raise Refusal("`backward` on a split feature map needs a list of gradients and no `inputs`. Sum the map first.")
    with torch.enable_grad():
        outputs = [tensor.local if isinstance(tensor, Strip) else tensor for tensor in tensors]
    with torch.no_grad():
        gradients = [
            _columns_of(gradient, tensor.ranks, tensor.split_dim) if isinstance(tensor, Strip) else make_full(gradient)
            for tensor, gradient in zip(tensors, grad_tensors, strict=True)
        ]
    func(outputs, gradients, **kwargs)
