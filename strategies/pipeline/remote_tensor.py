"""Stand-ins for the tensors that a chunk doesn't have: other stages' weights, and results that were not sent.

The model's own code between the layers runs on every chunk, and may compute with them. What it makes of a stand-in is
a stand-in too, and remembers where it came from. So it is known, on every batch, when one would reach a result.
"""

import enum
import functools
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from strategies import compat
from strategies.refusal import Refusal

_METADATA = {
    *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "storage_offset"),
    *("dtype", "device", "layout", "element_size", "itemsize", "nbytes", "get_device", "data_ptr", "__hash__"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "_version", "untyped_storage", "_backward_hooks"),
}
_TAKES_A_MODEL = {"to", "type_as", "expand_as", "view_as", "reshape_as"}  # as their second argument
_CASTS = {"to", "type_as", "float", "half", "bfloat16"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class ResultUse(enum.Enum):
    """What the code that is running does with its results."""

    PASSED_ON = enum.auto()  # it hands them on, perhaps only to modules that are skipped
    NEEDED = enum.auto()  # they count
    DISCARDED = enum.auto()  # they are dropped: the chunk is past its layers, on its way to the model's next call


class RemoteReads:
    """Of one run of a chunk. A miss is noted and zeros are used, so that the rank stays in step with its peers."""

    current: ClassVar["RemoteReads | None"] = None

    def __init__(self) -> None:
        self.use = ResultUse.PASSED_ON
        self.missed: set[Any] = set()

    def touch(self, origins: frozenset[Hashable]) -> None:
        """Something is about to compute with a stand-in."""

    def require(self, value: Any) -> Any:
        """`value`, of which every tensor counts."""

        def miss(remote: RemoteTensor) -> Tensor:
            self.missed |= remote.origins
            return remote.new_zeros(remote.shape)

        return compat.tree_map_only(RemoteTensor, miss, value) if remote_tensors_in(value) else value


class RemoteTensor(Tensor):
    """A floating-point tensor with the right shape, and no values to speak of."""

    origins: frozenset[Hashable]
    is_weight = False

    @classmethod
    def of(cls, origin: Hashable, shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> "RemoteTensor":
        return _marked(_zero(dtype, device).expand(tuple(shape)), frozenset([origin]))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = compat.called_name(func)
        kwargs = kwargs or {}
        read = (
            [] if _reads_no_values(name) else remote_tensors_in(args[:1] if name in _TAKES_A_MODEL else (args, kwargs))
        )
        with compat.without_subclass_dispatch():
            if not read or compat.is_in_backward():  # a recomputation repeats a miss that forward has noted
                return func(*args, **kwargs)
            if (reads := RemoteReads.current) is None:
                raise Refusal(
                    "This tensor was made on another pipeline stage, and was not sent, since the loss did not read it. "
                    "Read it inside compute_loss; `tensor.detach()` keeps it for later."
                )
            origins = frozenset().union(*(each.origins for each in read))
            reads.touch(origins)
            is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
            if is_write and args and isinstance(args[0], RemoteTensor) and reads.use is not ResultUse.NEEDED:
                args[0].origins |= origins
                return args[0]
            result = _run_cheaply(func, name, args, kwargs)
            if reads.use is ResultUse.DISCARDED:  # a kernel may come next, and needs real memory
                is_alone = sum(isinstance(leaf, Tensor) for leaf in compat.tree_leaves((args, kwargs))) == 1
                stays_remote = is_alone and name not in ("contiguous", "clone") and _is_floating(result)
            else:
                stays_remote = (
                    reads.use is ResultUse.PASSED_ON and _is_floating(result) and not (is_write or "out" in kwargs)
                )
                reads.missed |= set() if stays_remote else origins
            return compat.tree_map_only(Tensor, lambda each: _marked(each, origins), result) if stays_remote else result


def results_are_discarded() -> bool:
    return RemoteReads.current is not None and RemoteReads.current.use is ResultUse.DISCARDED


def remote_tensors_in(value: Any) -> list[RemoteTensor]:
    return [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, RemoteTensor)]


@functools.cache
@torch.inference_mode(False)
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def _marked(tensor: Tensor, origins: frozenset[Hashable]) -> RemoteTensor:
    remote = tensor.detach().as_subclass(RemoteTensor)
    remote.origins = origins
    return remote


def _reads_no_values(name: str) -> bool:
    is_question = name.startswith("is_") and name != "is_nonzero"
    return name in _METADATA or is_question or name.startswith("new_") or name.endswith("_like")


def _is_floating(result: Any) -> bool:
    """Numbers, indices and masks may decide a shape or a branch, so they cannot be followed."""
    return all(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in compat.tree_leaves(result))


def _run_cheaply(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Neither copies nor multiplies by a matrix of zeros, which may be a head."""
    if name in _CASTS and not any(args[0].stride()):
        return func(args[0].new_zeros(()), *args[1:], **kwargs).expand(args[0].shape)
    if name not in _PRODUCTS:
        return func(*args, **kwargs)
    if (out := kwargs.get("out")) is not None:
        return out.zero_()
    like = next(leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    is_cast = torch.is_autocast_enabled(like.device.type)
    dtype = torch.get_autocast_dtype(like.device.type) if is_cast else like.dtype
    args, kwargs = compat.tree_map_only(
        Tensor, lambda each: each.new_empty(each.shape, dtype=dtype, device="meta"), (args, kwargs)
    )
    shaped = func(*args, **kwargs)
    return torch.zeros(shaped.shape, dtype=shaped.dtype, device=like.device)
