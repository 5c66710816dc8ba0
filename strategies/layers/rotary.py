"""Rotary embeddings in three kernels each way, where models write five for forward and autograd makes eight of them."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.trials.harness import is_close

_NAME = "apply_rotary_pos_emb"  # in each of transformers' modeling files
_HALVES = (torch.bfloat16, torch.float16)
# Of the heads and of the tables. Under autocast the tables stay in fp32.
_DTYPES = [(torch.float32, torch.float32), *((half, table) for half in _HALVES for table in (half, torch.float32))]


def _turn(heads: Tensor, cos: Tensor, low_sin: Tensor, high_sin: Tensor, direction: int) -> Tensor:
    """Each half of a head's width gets a term of the other half, times the sine that is named after it."""
    turned = heads * cos
    low, high = heads.tensor_split(2, -1)
    turned_low, turned_high = turned.tensor_split(2, -1)  # unlike those of `chunk`, these may be written to
    turned_low.addcmul_(high, low_sin, value=-direction)
    turned_high.addcmul_(low, high_sin, value=direction)
    return turned


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        low_sin, high_sin = sin.unsqueeze(1).tensor_split(2, -1)
        tables = cos.unsqueeze(1), low_sin, high_sin
        return _turn(query, *tables, 1), _turn(key, *tables, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        low_sin, high_sin = sin.unsqueeze(1).tensor_split(2, -1)
        tables = cos.unsqueeze(1), high_sin, low_sin  # the transpose swaps the halves
        grad_query = _turn(grads[0], *tables, -1) if ctx.needs_input_grad[0] else None
        grad_key = _turn(grads[1], *tables, -1) if ctx.needs_input_grad[1] else None
        return grad_query, grad_key, None, None


_rotate = compat.eager_apply(_Rotate)


class _Rotary:
    """Takes the place of `own`, and leaves to it every call that is unlike those of the trial."""

    def __init__(self, own: Callable[..., Any]) -> None:
        self.own = own
        self.dtypes = {dtypes for dtypes in _DTYPES if _computes_alike(own, *dtypes)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fits = not torch.compiler.is_compiling() and len(args) == 4 and not kwargs and self._fits(*args)
        return _rotate(*args) if fits else self.own(*args, **kwargs)

    def _fits(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
        return (
            all(map(compat.is_plain_tensor, (query, key, cos, sin)))
            and (query.dtype, cos.dtype) == (key.dtype, sin.dtype) in self.dtypes
            and cos.ndim == 3
            and query.shape[2:] == key.shape[2:] == cos.shape[1:] == sin.shape[1:]
            and cos.shape[2] % 2 == 0
            and not (cos.requires_grad or sin.requires_grad)
        )


@torch.no_grad()
def _computes_alike(own: Callable[..., Any], heads: torch.dtype, table: torch.dtype) -> bool:
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    inputs = [random(2, count, 5, 272).to(heads) for count in (4, 3)] + [random(2, 5, 272).to(table) for _ in range(2)]
    try:
        pairs = list(zip(_rotate(*inputs), own(*inputs), strict=True))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # it takes or returns something else
        return False
    return all(got.dtype == want.dtype and is_close(got, want, 2 * torch.finfo(got.dtype).eps) for got, want in pairs)


class FusedRotary:
    """A model calls the function by its global name. That is swapped for a step alone, as other models share it."""

    def __init__(self, layers: list[nn.Module]) -> None:
        names = {type(module).__module__ for layer in layers for module in layer.modules()}
        self._fused: dict[ModuleType, _Rotary] = {}
        for file in (sys.modules[name] for name in names if name.startswith("transformers.models.")):
            own: Any = getattr(file, _NAME, None)
            if getattr(own, "__module__", None) == file.__name__:  # a user's may do more than any trial shows
                self._fused[file] = _Rotary(own)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Around backward too, where a layer may be recomputed."""
        with contextlib.ExitStack() as restore:
            for file, fused in self._fused.items():
                if getattr(file, _NAME) is fused.own:
                    restore.callback(setattr, file, _NAME, fused.own)
                    setattr(file, _NAME, fused)
            yield
