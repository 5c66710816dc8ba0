"""Placeholders for the tensors that a pipeline chunk doesn't have: other stages' weights, and unsent activations.

The model's own code between the layers runs on every chunk, and may compute with a placeholder. The result is a
placeholder too, and keeps its origins. If one reaches a computation whose result is needed, that is a *miss*: zeros are
used, and the step is run again with that tensor sent.
"""

import enum
import functools
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from strategies import compat
from strategies.refusal import Refusal
from strategies.tensors.stand_in import AUTOGRAD, MEMORY, StandIn, arguments_read
from strategies.trials.harness import calls_foreign_code

_CASTS = {"to", "type_as", "float", "half", "bfloat16"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class ResultUse(enum.Enum):
    """What becomes of the results of the code that is running."""

    PASSED_ON = enum.auto()  # code between the modules, whose results may go only to modules that are skipped
    NEEDED = enum.auto()  # one of this chunk's own modules
    DISCARDED = enum.auto()  # the chunk is past its layers, and runs on only to reach the model's next call


class RemoteReads:
    """Collects the misses of one run of a chunk. It goes on with zeros, so that its peers' collectives stay paired."""

    current: ClassVar["RemoteReads | None"] = None

    def __init__(self) -> None:
        self.use = ResultUse.PASSED_ON
        self.missed: set[Any] = set()  # an `Origin` for each activation, and a name for each weight

    def before_read(self, origins: frozenset[Hashable]) -> None:
        """Called before anything computes with a placeholder."""

    def require(self, value: Any) -> Any:
        """`value` with zeros for its placeholders, each of which is noted as a miss."""

        def miss(remote: RemoteTensor) -> Tensor:
            self.missed |= remote.origins
            return remote.new_zeros(remote.shape)

        return compat.tree_map_only(RemoteTensor, miss, value) if remote_tensors_in(value) else value


class RemoteTensor(StandIn):
    """A floating-point tensor of the right shape that takes no memory. Its values are on another stage."""

    also_answers = MEMORY | AUTOGRAD
    origins: frozenset[Hashable]
    is_weight = False

    @classmethod
    def of(cls, origin: Hashable, shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> "RemoteTensor":
        return _as_remote(_zero(dtype, device).expand(tuple(shape)), frozenset([origin]))

    @classmethod
    def on_read(cls, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        remote = [each for each in arguments_read(name, args, kwargs) if isinstance(each, RemoteTensor)]
        with compat.without_subclass_dispatch():
            if not remote or compat.is_in_backward():  # a recomputation repeats a miss that forward has noted
                return func(*args, **kwargs)
            reads = RemoteReads.current
            if reads is None:
                raise Refusal(
                    "This tensor was made on another pipeline stage, and was not sent, since the loss did not read it. "
                    "Read it inside compute_loss; `tensor.detach()` keeps it for later."
                )
            origins = frozenset().union(*[each.origins for each in remote])
            reads.before_read(origins)

            is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
            if is_write and args and isinstance(args[0], RemoteTensor) and reads.use is not ResultUse.NEEDED:
                args[0].origins |= origins  # it has no memory to write to
                return args[0]

            result = _run_cheaply(func, name, args, kwargs)
            if reads.use is ResultUse.DISCARDED:
                # Nothing is missed here. But a custom kernel may come next, and it needs real memory.
                is_unary = sum(isinstance(leaf, Tensor) for leaf in compat.tree_leaves((args, kwargs))) == 1
                stays_remote = is_unary and name not in ("contiguous", "clone") and _is_floating(result)
            else:
                writes_real_tensor = is_write or "out" in kwargs
                stays_remote = reads.use is ResultUse.PASSED_ON and _is_floating(result) and not writes_real_tensor
                if not stays_remote:
                    reads.missed |= origins
            if not stays_remote:
                return result
            return compat.tree_map_only(Tensor, lambda each: _as_remote(each, origins), result)


def results_are_discarded() -> bool:
    return RemoteReads.current is not None and RemoteReads.current.use is ResultUse.DISCARDED


def remote_tensors_in(value: Any) -> list[RemoteTensor]:
    return [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, RemoteTensor)]


@functools.cache
@torch.inference_mode(False)  # it is kept, and training cannot use an inference tensor
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def _as_remote(tensor: Tensor, origins: frozenset[Hashable]) -> RemoteTensor:
    remote = tensor.detach().as_subclass(RemoteTensor)
    remote.origins = origins
    return remote


def _is_floating(result: Any) -> bool:
    """Numbers, indices and masks may decide a shape or a branch, so they cannot be placeholders."""
    return all(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in compat.tree_leaves(result))


@calls_foreign_code
def _run_cheaply(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes the model's call, but neither copies nor multiplies by a matrix of zeros, which may be a whole head."""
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
