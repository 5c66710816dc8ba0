"""The matrix products of split linear layers, with their collectives. All on local 2-D tensors.

                 forward                  backward
    column       -                        all-reduce dX, beside dW
    row          all-reduce Y             -
  with tokens split:
    column       all-gather X             reduce-scatter dX, beside dW
    row          reduce-scatter Y         all-gather dY; then the column's X, beside all up to the column's dW

Tokens are padded with zero rows to a multiple of the group's size; the padding gets no gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from strategies import compat
from strategies.collectives import Group, Pending
from strategies.ops.matmul import add_matmul, matmul
from strategies.ops.token_map import TokenMap
from strategies.ops.weight_gradients import WeightGradients


@dataclass
class LayerState:
    """What the layers of one model share, where they are split over one group."""

    gradients: WeightGradients
    tokens: TokenMap = field(default_factory=TokenMap)
    group: Group = field(default_factory=Group)
    overlaps: bool = True
    splits_tokens: bool = False
    splits_forward: bool = False
    last_column: Any = None  # the autograd node of a column product on split tokens, until its row product runs

    def start(self, pending: Pending) -> Pending:
        """Overlap only moves the wait. It never changes an operation, so results keep their bits."""
        if not self.overlaps:
            pending.wait_for_transfers()
        return pending


@dataclass(frozen=True)
class Route:
    """How one call of a product communicates."""

    state: LayerState
    group: Group
    is_transposed: tuple[bool, ...]  # for each weight: stored as (in, out), like GPT-2's Conv1D
    num_tokens: int | None = None  # of the full micro-batch, where tokens are split

    def matrices(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """As (out, in). Cast at each use: a saved copy would undo sharding's saving."""
        return [(w.T if flip else w).to(dtype) for w, flip in zip(weights, self.is_transposed, strict=True)]

    def weight_gradient(self, index: int, weight: Tensor, grad_output: Tensor, inputs: Tensor) -> Tensor | None:
        factors = (inputs, grad_output) if self.is_transposed[index] else (grad_output, inputs)
        return self.state.gradients.add_product(weight, *factors)

    def blocks(self, size: int) -> list[slice]:
        """The real rows among each rank's `size`."""
        assert self.num_tokens is not None
        edges = [min(rank * size, self.num_tokens) for rank in range(self.group.size + 1)]
        return [slice(edges[rank], edges[rank + 1]) for rank in range(self.group.size)]


def compute_dtype(inputs: Tensor) -> torch.dtype:
    kind = inputs.device.type
    is_cast = torch.is_autocast_enabled(kind) and inputs.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else inputs.dtype


def padded_rows(num_tokens: int, width: int, group: Group, like: Tensor) -> Tensor:
    """A buffer that the group divides. Its first `num_tokens` rows are for the caller to fill."""
    buffer = like.new_empty(-(-num_tokens // group.size) * group.size, width)
    buffer[num_tokens:] = 0
    return buffer


def _linear(inputs: Tensor, matrix: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    return matmul(inputs, matrix.T, bias, out)


def _gather_and_multiply(
    route: Route, local: Tensor, matrices: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, list[Tensor]]:
    """All tokens, and their products with each matrix."""
    gathering = route.group.all_gather(local)
    layers = list(zip(matrices, biases, strict=True))
    if not route.state.splits_forward:
        full = gathering.wait()[: route.num_tokens]
        return full, [_linear(full, *layer) for layer in layers]
    route.state.start(gathering)
    full, own = gathering.result[: route.num_tokens], route.blocks(len(local))[route.group.rank]
    outputs = [local.new_empty(len(full), len(matrix)) for matrix in matrices]
    for layer, output in zip(layers, outputs, strict=True):
        _linear(local[: own.stop - own.start], *layer, out=output[own])
    gathering.wait()
    for rows in (slice(0, own.start), slice(own.stop, len(full))):
        for layer, output in zip(layers, outputs, strict=True):
            _linear(full[rows], *layer, out=output[rows])
    return full, outputs


class ColumnProducts(torch.autograd.Function):
    """One input times several weights, such as q, k and v, which share one gather and one reduction."""

    @staticmethod
    def forward(ctx: Any, route: Route, inputs: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.route, ctx.weights, ctx.opened = route, weights, None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs if any(weight.requires_grad for weight in weights) else None, *weights)
        matrices = route.matrices(weights, inputs.dtype)
        if route.num_tokens is not None:
            route.state.last_column = ctx
            return tuple(_gather_and_multiply(route, inputs, matrices, biases)[1])
        return tuple(_linear(inputs, *layer) for layer in zip(matrices, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        route, (full_inputs, weights) = ctx.route, ctx.opened or _open_column(ctx)
        ctx.opened = None  # the node outlives this call, and would keep the full input
        used = {index: grad for index, grad in enumerate(grad_outputs) if grad is not None}
        gradients: list[Tensor | None] = [None] * (2 * len(weights))
        reducing = None
        if used and ctx.needs_input_grad[1]:
            reducing = route.state.start(_reduce_input_gradient(route, used, weights))
        inputs = None if full_inputs is None else full_inputs.wait()[: route.num_tokens]
        for index, grad in used.items():
            if ctx.needs_input_grad[2 + 2 * index]:
                gradients[2 * index] = route.weight_gradient(index, ctx.weights[index], grad, inputs)
            if ctx.needs_input_grad[3 + 2 * index]:
                gradients[2 * index + 1] = grad.sum(0)
        return None, reducing.wait() if reducing else None, *gradients


def _open_column(node: Any) -> tuple[Pending | None, list[Tensor]]:
    """A column's full input, on its way, and its weights. Checkpointing lets saved tensors be read only once."""
    route, (inputs, *weights) = node.route, node.saved_tensors
    if inputs is None:
        return None, weights
    return Pending(inputs) if route.num_tokens is None else route.state.start(route.group.all_gather(inputs)), weights


def _reduce_input_gradient(route: Route, grads: dict[int, Tensor], weights: Sequence[Tensor]) -> Pending:
    (first, grad), *others = grads.items()
    matrices = route.matrices(weights, grad.dtype)
    if route.num_tokens is None:
        buffer = total = matmul(grad, matrices[first])
    else:
        buffer = padded_rows(len(grad), matrices[first].shape[1], route.group, grad)
        total = matmul(grad, matrices[first], out=buffer[: len(grad)])
    for index, other in others:
        add_matmul(total, other, matrices[index])
    return route.group.all_reduce(buffer) if route.num_tokens is None else route.group.reduce_scatter(buffer)


class RowProduct(torch.autograd.Function):
    """Each rank multiplies its part of the inner dim, and the group sums the results."""

    @staticmethod
    def forward(ctx: Any, route: Route, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.route, ctx.weight = route, weight
        ctx.column, route.state.last_column = route.state.last_column, None
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        group, (matrix,) = route.group, route.matrices([weight], inputs.dtype)
        if route.num_tokens is None:
            return group.all_reduce(_linear(inputs, matrix)).wait()
        terms = padded_rows(len(inputs), len(matrix), group, inputs)
        if not route.state.splits_forward:
            _linear(inputs, matrix, out=terms[: len(inputs)])
            return group.reduce_scatter(terms).wait()
        blocks = terms.tensor_split(group.size)
        own = route.blocks(len(blocks[0]))[group.rank]
        for rows in (slice(0, own.start), slice(own.stop, len(inputs))):
            _linear(inputs[rows], matrix, out=terms[rows])
        reducing = route.state.start(group.reduce_scatter_blocks(blocks, torch.empty_like(blocks[0])))
        _linear(inputs[own], matrix, out=terms[own])
        return reducing.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        route, (inputs, weight) = ctx.route, ctx.saved_tensors
        matrices = [matrix.T for matrix in route.matrices([weight], grad.dtype) if ctx.needs_input_grad[1]]
        if route.num_tokens is None:
            products = [_linear(grad, matrix) for matrix in matrices]
        else:
            grad, products = _gather_and_multiply(route, grad, matrices, [None] * len(matrices))
        # The link would idle until the column's backward, whose own dX is too short to hide a gather.
        if products and ctx.column is not None and compat.will_backward_run(ctx.column):
            ctx.column.opened = _open_column(ctx.column)
        grad_weight = route.weight_gradient(0, ctx.weight, grad, inputs) if ctx.needs_input_grad[2] else None
        return None, products[0] if products else None, grad_weight


class LookUp(torch.autograd.Function):
    """An embedding whose gradient touches only the rows that were read, where autograd would build a full table."""

    @staticmethod
    def forward(ctx: Any, state: LayerState, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.state, ctx.weight, ctx.padding_id = state, weight, padding_id
        ctx.save_for_backward(ids)
        return torch.nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor | None, None]:
        ids = ctx.saved_tensors[0].flatten()
        rows = grad.reshape(len(ids), grad.shape[-1])
        if ctx.padding_id is not None:
            rows = rows.masked_fill((ids == ctx.padding_id)[:, None], 0)
        return None, None, ctx.state.gradients.add_rows(ctx.weight, ids, rows), None


class SumOverGroup(torch.autograd.Function):
    """Sums the ranks' terms. `feeds_split_work`: each rank then uses the sum for a part of the model."""

    @staticmethod
    def forward(ctx: Any, group: Group, term: Tensor, feeds_split_work: bool) -> Tensor:
        ctx.group = group if feeds_split_work else Group()
        return group.all_reduce(term.clone(memory_format=torch.contiguous_format)).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        if ctx.group.size > 1:
            grad = ctx.group.all_reduce(grad.clone(memory_format=torch.contiguous_format)).wait()
        return None, grad, None


class JoinAlong(torch.autograd.Function):
    """Joins the ranks' uneven parts along `dim`, for work that every rank then repeats."""

    @staticmethod
    def forward(ctx: Any, group: Group, part: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
        ctx.dim, ctx.own = dim, ranges[group.rank]
        longest = max(map(len, ranges))
        padded = part.new_zeros(1, *part.shape[:dim], longest, *part.shape[dim + 1 :])
        padded[0].narrow(dim, 0, len(ctx.own)).copy_(part)
        gathered = group.all_gather(padded).wait()
        return torch.cat([block.narrow(dim, 0, len(kept)) for block, kept in zip(gathered, ranges, strict=True)], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, grad.narrow(ctx.dim, ctx.own.start, len(ctx.own)).contiguous(), None, None
