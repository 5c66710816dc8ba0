"""Rotary embeddings in three kernels each way, where models write five for forward and autograd makes eight of them."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.modules.known_code import is_known_function
from strategies.modules.patches import Patches
from strategies.trials.harness import calls_foreign_code, is_close, run_trial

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


def _computes_alike(own: Callable[..., Any], heads: torch.dtype, table: torch.dtype) -> bool:
    @calls_foreign_code
    def own_results(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key = own(*inputs)  # it may take or return something else
        return query, key

    def trial() -> bool:
        query, key = (torch.randn(2, num_heads, 5, 272, device="cpu").to(heads) for num_heads in (4, 3))
        cos, sin = torch.randn(2, 2, 5, 272, device="cpu").to(table)
        pairs = zip(_rotate(query, key, cos, sin), own_results(query, key, cos, sin), strict=True)
        return all(
            got.dtype == want.dtype and is_close(got, want, 2 * torch.finfo(got.dtype).eps) for got, want in pairs
        )

    return bool(run_trial(trial, has_gradients=False))


class FusedRotary:
    """A model calls the function by its global name. That is swapped for a step alone, as other models share it."""

    def __init__(self, layers: list[nn.Module]) -> None:
        names = {type(module).__module__ for layer in layers for module in layer.modules()}
        self._fused: dict[ModuleType, _Rotary] = {}
        for file in (sys.modules[name] for name in names if name.startswith("transformers.models.")):
            own: Any = getattr(file, _NAME, None)
            if getattr(own, "__module__", None) == file.__name__ and is_known_function(own):
                self._fused[file] = _Rotary(own)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Around backward too, where a layer may be recomputed."""
        with Patches() as patches:
            for file, fused in self._fused.items():
                if getattr(file, _NAME) is fused.own:
                    patches.set(file, _NAME, fused, "rotary embeddings take fewer kernels")
            yield
