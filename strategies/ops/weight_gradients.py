"""Where a layer's weight gradient goes: to autograd, straight into `.grad`, or into a queue."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from strategies import compat
from strategies.ops.matmul import add_matmul, matmul, wide_matmul

Deferred = list[tuple[Tensor, Callable[[], None]]]


class WeightGradients:
    """One for each model."""

    def __init__(self, is_fused: bool) -> None:
        self.is_fused = is_fused
        self.may_defer = False  # the schedule computes them in jobs of their own
        # A compiled graph cannot choose in backward whether to return a gradient, so a step says so beforehand.
        self.stays_out_of_graphs = False
        self._is_accumulating = False
        self._deferred: Deferred | None = None

    @contextlib.contextmanager
    def accumulating(self, deferred: Deferred | None = None) -> Iterator[None]:
        """Wraps a backward pass whose purpose is `.grad`. Any other, such as `autograd.grad`, must not touch it."""
        self._is_accumulating = True
        self._deferred = deferred
        try:
            yield
        finally:
            self._is_accumulating = False
            self._deferred = None

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor, may_defer: bool = True) -> Tensor | None:
        """Deliver `left.T @ right` to `weight`. Returns it where autograd is to do the adding."""
        if self._may_write(weight):
            if may_defer and self._deferred is not None:
                self._deferred.append((weight, functools.partial(self._accumulate, weight, left, right)))
                return None
            if self.is_fused:
                self._accumulate(weight, left, right)
                return None
        return matmul(left.T, right)

    def take(self, weight: Tensor, accumulate: Callable[[], None], may_defer: bool = True) -> bool:
        """Run or defer a call that adds to `weight.grad`. False where autograd is to do the adding."""
        if not self._may_write(weight):
            return False
        if may_defer and self._deferred is not None:
            self._deferred.append((weight, accumulate))
            return True
        if self.is_fused:
            accumulate()
        return self.is_fused

    def add_product_unseen(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        """As `add_product`, for a graph that returns no gradient for `weight`, and may reuse the factors' memory."""
        if self._deferred is not None:
            self._deferred.append((weight, functools.partial(self._accumulate, weight, left.clone(), right.clone())))
        elif self._is_accumulating or compat.is_full_backward():
            self._accumulate(weight, left, right)

    def add_scaled(self, weight: Tensor, term: Tensor, scale: Tensor) -> Tensor | None:
        """Likewise for a gradient that is `term * scale`."""
        if not (self._may_write(weight) and self.is_fused) or weight.grad is None:
            return term * scale
        weight.grad.addcmul_(term, scale)
        return None

    def add_rows(self, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor | None:
        """Likewise for an embedding's gradient, which is `rows` at `ids`."""
        is_in_place = self._may_write(weight) and self.is_fused
        total = weight.grad if is_in_place else None
        if total is None:
            total = torch.zeros(weight.shape, dtype=weight.grad_dtype, device=rows.device)  # type: ignore[attr-defined]
        if total.is_cpu:  # each is the deterministic one on its device
            total.index_add_(0, ids, rows.to(total.dtype))
        else:
            total.index_put_((ids,), rows.to(total.dtype), accumulate=True)
        if is_in_place:
            weight.grad = total
        return None if is_in_place else total

    def _may_write(self, weight: Tensor) -> bool:
        """A hook on the weight expects to see each gradient, and with `create_graph` autograd must record the sum."""
        is_plain_backward = self._is_accumulating and not torch.is_grad_enabled() and compat.is_full_backward()
        return is_plain_backward and isinstance(weight, torch.nn.Parameter) and not compat.has_gradient_hooks(weight)

    def _accumulate(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        if torch.is_grad_enabled():  # a deferred call runs outside backward
            left, right = left.detach(), right.detach()
        total = weight.grad
        if total is None:
            weight.grad = wide_matmul(left.T, right, weight.grad_dtype or weight.dtype)  # type: ignore[attr-defined]
        elif self.is_fused:
            add_matmul(total, left.T, right)
        else:
            total.add_(matmul(left.T, right))
