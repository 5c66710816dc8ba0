"""The matrix products of split linear layers, with their collectives. All on local tensors.

                 forward                  backward
    column       -                        all-reduce dX, beside dW
    row          all-reduce Y             -
  with tokens split:
    column       all-gather X             reduce-scatter dX, beside dW
    row          reduce-scatter Y         all-gather dY; then the column's X, beside all up to the column's dW

Tokens are padded with zero rows to a multiple of the group's size; the padding gets no gradient.
"""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.mesh.collectives import Group, Pending
from strategies.ops.casts import Casts, compute_dtype
from strategies.ops.matmul import add_matmul, matmul
from strategies.ops.quantized import packing_of
from strategies.ops.weight_gradients import WeightGradients
from strategies.tensors.token_map import TokenMap


@dataclass
class LayerState:
    """What the layers of one model share, where they are split over one group."""

    gradients: WeightGradients
    tokens: TokenMap = field(default_factory=TokenMap)
    casts: Casts = field(default_factory=Casts)
    group: Group = field(default_factory=Group)
    overlaps: bool = True
    splits_forward: bool = False
    has_user_code: bool = False  # in the model, where it may change an input or a weight between two layers
    whole: set[nn.Module] = field(default_factory=set)  # these run unsplit for now, for the user's code in them
    uses_operators: bool = False  # also where nothing is compiled, for selective recomputation to see
    last_column: Any = None  # the autograd node of a column product on split tokens, until its row product runs

    def start(self, pending: Pending) -> Pending:
        """Overlap only moves the wait. It never changes an operation, so results keep their bits."""
        if not self.overlaps:
            pending.wait_for_transfers()
        return pending


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores its weight as (in, out)."""
    return type(module).__name__ == "Conv1D"


def as_rows(tensor: Tensor) -> Tensor:
    """A row for each token."""
    return tensor.reshape(-1, tensor.shape[-1])


def matrix_of(module: nn.Module, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A linear layer's weight as (out, in)."""
    if packing := packing_of(module):
        return packing.unpack(weight, dtype)
    return weight.to(dtype).T if is_transposed(module) else weight.to(dtype)


class Products:
    """One input times the weights of `modules`, such as q, k and v, which share one gather and one reduction.

    `num_tokens` is that of the full micro-batch where tokens are split, and otherwise None.
    """

    _by_handle: ClassVar[weakref.WeakValueDictionary[int, "Products"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, state: LayerState, modules: Sequence[nn.Module], group: Group, is_row: bool = False) -> None:
        self.state = state
        self.modules = list(modules)
        self.group = group
        self.is_row = is_row
        self.is_transposed = [is_transposed(module) for module in modules]
        self.packings = [packing_of(module) for module in modules]
        self.is_packed = any(self.packings)
        self._has_int8 = any(packing.kind == "int8" for packing in self.packings if packing)
        # bitsandbytes has a dtype of its own to compute in, unless autocast overrules it.
        self._own_dtype = next((packing.compute_dtype for packing in self.packings if packing), None)
        self.__setstate__({})

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A compiled graph takes tensors alone, so it finds this object by a number in one. A copy gets its own."""
        vars(self).update(attributes)
        self._by_handle[number := next(self._numbers)] = self
        self.handle = torch.tensor([number], device="cpu")

    @classmethod
    def of(cls, handle: Tensor) -> "Products":
        return cls._by_handle[int(handle)]

    def cast_input(self, inputs: Tensor) -> Tensor:
        uses_own = self._own_dtype and not torch.is_autocast_enabled(inputs.device.type)
        dtype = self._own_dtype if uses_own else compute_dtype(inputs)
        return inputs if inputs.dtype == dtype else inputs.to(dtype)

    def cast_output(self, index: int, output: Tensor, inputs: Tensor) -> Tensor:
        """bitsandbytes' 4-bit layers answer in their input's dtype, under autocast too."""
        packing = self.packings[index]
        return output.to(inputs.dtype) if packing and packing.kind != "int8" else output

    def forward(
        self, inputs: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], num_tokens: int | None
    ) -> list[Tensor]:
        """The outputs keep the input's leading dims, unless tokens are split.

        None of them is a view, since autograd would forbid the model to change that in place.
        """
        if self._has_int8:
            outputs = self._forward_int8(as_rows(inputs), weights, biases, num_tokens)
            if num_tokens is not None:
                return outputs
            return [compat.reshape_as_new(each, (*inputs.shape[:-1], each.shape[-1])) for each in outputs]
        matrices = self._matrices(weights, inputs.dtype)
        if num_tokens is not None:
            factors = [matrix.T for matrix in matrices]
            if self.is_row:
                return [self._multiply_and_reduce(as_rows(inputs), factors[0], num_tokens)]
            return self._gather_and_multiply(as_rows(inputs), factors, biases, num_tokens)[1]
        outputs = []
        for matrix, bias in zip(matrices, biases, strict=True):
            if bias is None:
                outputs.append(compat.linear(inputs, matrix))
            else:
                view = compat.linear(inputs, matrix, bias.to(inputs.dtype))
                outputs.append(compat.reshape_as_new(view, view.shape))
        if self.is_row:
            self.group.all_reduce(outputs[0]).wait()
        return outputs

    def gather(self, rows: Tensor | None, num_tokens: int | None) -> Pending | None:
        """Starts to gather the input of all tokens, for dW. None where this rank needs no other's."""
        if rows is None or num_tokens is None or self.is_row:
            return None
        return self.state.start(self.group.all_gather(rows))

    def input_gradient(
        self, grads: dict[int, Tensor], weights: Sequence[Tensor], num_tokens: int | None, is_needed: bool
    ) -> tuple[dict[int, Tensor], Tensor | None, Pending | None]:
        """Starts dX. Returns the outputs' gradients for all tokens, dX, and the reduction that dX must wait for."""
        (first, grad), *others = grads.items()
        matrices = self._matrices(weights, grad.dtype) if is_needed else []
        if self.is_row and num_tokens is not None:
            grad, products = self._gather_and_multiply(grad, matrices, [None] * len(matrices), num_tokens)
            return {0: grad}, products[0] if is_needed else None, None
        if not is_needed:
            return grads, None, None
        if num_tokens is None:
            buffer = total = torch.mm(grad, matrices[first])
        else:
            buffer = self._padded_rows(num_tokens, matrices[first].shape[1], grad)
            total = torch.mm(grad, matrices[first], out=buffer[:num_tokens])
        for index, other in others:
            add_matmul(total, other, matrices[index])
        if num_tokens is None and (self.is_row or self.group.size == 1):
            return grads, total, None
        reduce = self.group.all_reduce if num_tokens is None else self.group.reduce_scatter
        reducing = self.state.start(reduce(buffer))
        return grads, reducing.result, reducing

    def _matrices(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """As (out, in)."""
        matrices = []
        for weight, packing, flips in zip(weights, self.packings, self.is_transposed, strict=True):
            if packing:
                matrices.append(packing.unpack(weight, dtype))
            else:
                cast = weight if weight.dtype == dtype else self.state.casts.weight(weight, dtype)
                matrices.append(cast.T if flips else cast)
        return matrices

    def _forward_int8(
        self, inputs: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], num_tokens: int | None
    ) -> list[Tensor]:
        """LLM.int8 looks for outliers among all tokens, so they are multiplied at once."""
        gathering = self.gather(inputs, num_tokens)
        full = inputs if gathering is None else gathering.wait()[:num_tokens]
        features = self.group if self.is_row else Group()
        outputs = [
            packing.multiply_int8(full, weight, bias, module.training, features)
            if packing
            else matmul(full, matrix_of(module, weight, full.dtype).T, bias)
            for module, weight, bias, packing in zip(self.modules, weights, biases, self.packings, strict=True)
        ]
        if not self.is_row:
            return outputs
        if num_tokens is None:
            return [self.group.all_reduce(outputs[0]).wait()]
        terms = self._padded_rows(num_tokens, outputs[0].shape[1], inputs)
        terms[:num_tokens] = outputs[0]
        return [self.group.reduce_scatter(terms).wait()]

    def _gather_and_multiply(
        self, local: Tensor, factors: Sequence[Tensor], biases: Sequence[Tensor | None], num_tokens: int
    ) -> tuple[Tensor, list[Tensor]]:
        """All tokens, and their products with each factor."""
        layers = list(zip(factors, biases, strict=True))
        if not self.state.splits_forward:
            full = self.group.all_gather(local).wait()[:num_tokens]
            return full, [matmul(full, *layer) for layer in layers]
        gathering = self.state.start(self.group.all_gather(local))
        full = gathering.result[:num_tokens]
        own = self._own_rows(len(local), num_tokens)
        outputs = [local.new_empty(num_tokens, factor.shape[1]) for factor in factors]
        for layer, output in zip(layers, outputs, strict=True):
            matmul(local[: own.stop - own.start], *layer, out=output[own])
        gathering.wait()
        for rows in (slice(0, own.start), slice(own.stop, num_tokens)):
            for layer, output in zip(layers, outputs, strict=True):
                matmul(full[rows], *layer, out=output[rows])
        return full, outputs

    def _multiply_and_reduce(self, inputs: Tensor, factor: Tensor, num_tokens: int) -> Tensor:
        """Each rank multiplies its part of the inner dim, and the group sums the results."""
        terms = self._padded_rows(num_tokens, factor.shape[1], inputs)
        if not self.state.splits_forward:
            matmul(inputs, factor, out=terms[:num_tokens])
            return self.group.reduce_scatter(terms).wait()
        blocks = terms.tensor_split(self.group.size)
        own = self._own_rows(len(blocks[0]), num_tokens)
        for rows in (slice(0, own.start), slice(own.stop, num_tokens)):
            matmul(inputs[rows], factor, out=terms[rows])
        reducing = self.state.start(self.group.reduce_scatter_blocks(blocks, torch.empty_like(blocks[0])))
        matmul(inputs[own], factor, out=terms[own])
        return reducing.wait()

    def _own_rows(self, size: int, num_tokens: int) -> slice:
        """The real rows among this rank's `size`."""
        return slice(*(min(rank * size, num_tokens) for rank in (self.group.rank, self.group.rank + 1)))

    def _padded_rows(self, num_tokens: int, width: int, like: Tensor) -> Tensor:
        """A buffer that the group divides. Its first `num_tokens` rows are for the caller to fill."""
        buffer = like.new_empty(-(-num_tokens // self.group.size) * self.group.size, width)
        buffer[num_tokens:] = 0
        return buffer
