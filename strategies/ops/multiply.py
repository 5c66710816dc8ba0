"""`Products` under autograd: as a function where the model runs eagerly, and as operators where it is traced.

An operator is one opaque node, so a compiled layer is one graph with its collectives and in-place dW inside.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from strategies import compat
from strategies.mesh.collectives import Pending
from strategies.ops.products import Products, as_rows
from strategies.refusal import Refusal


def multiply(
    products: Products,
    inputs: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    num_tokens: int | None = None,
) -> Sequence[Tensor]:
    """`inputs` has the dtype to compute in. The outputs keep its leading dims, unless tokens are split."""
    if not (torch.compiler.is_compiling() or products.state.uses_operators):
        return _apply_multiply(products, num_tokens, inputs, *weights, *biases)
    rows = as_rows(inputs)
    num_rows = rows.shape[0] if num_tokens is None else num_tokens
    if num_tokens is not None and products.is_row:
        num_rows = (num_tokens + products.group.size - 1) // products.group.size
    widths = [
        packing.shape[0] if packing else weight.shape[int(flips)]
        for weight, flips, packing in zip(weights, products.is_transposed, products.packings, strict=True)
    ]
    # Without a dX to return, a compiler would drop the operator that computes dW.
    hides_gradients = products.state.gradients.stays_out_of_graphs and rows.requires_grad
    outputs = _operator(products.handle, rows, list(weights), num_tokens, num_rows, widths, hides_gradients)
    outputs = [each if bias is None else each + bias.to(each.dtype) for each, bias in zip(outputs, biases, strict=True)]
    return outputs if num_tokens is not None else [each.view(*inputs.shape[:-1], each.shape[-1]) for each in outputs]


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, num_tokens: int | None, inputs: Tensor, *parameters: Any) -> Any:
        count = len(products.modules)
        weights = parameters[:count]
        biases = parameters[count:]
        ctx.products = products
        ctx.num_tokens = num_tokens
        ctx.weights = weights
        ctx.shape = inputs.shape
        ctx.opened = ctx.column = None
        ctx.set_materialize_grads(False)
        # The input itself, since a view or a copy that is made here has no graph for second derivatives.
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[3 : 3 + count]) else None, *weights)
        if num_tokens is not None:
            state = products.state
            ctx.column, state.last_column = (state.last_column, None) if products.is_row else (None, ctx)
        # Contiguous, or a product may run for each row of the batch apart.
        return tuple(products.forward(inputs.contiguous(), weights, biases, num_tokens))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        products = ctx.products
        needs = ctx.needs_input_grad
        if products.group.size > 1 and torch.is_grad_enabled():
            raise Refusal("A layer that is split over ranks has no second derivatives. Use plain data parallelism.")
        rows, gathering, weights = ctx.opened or _open(ctx)
        ctx.opened = None  # the node outlives this call, and would keep the full input
        grads = {index: grad.reshape(-1, grad.shape[-1]) for index, grad in enumerate(grad_outputs) if grad is not None}
        grad_rows = reducing = None
        if grads:
            grads, grad_rows, reducing = products.input_gradient(grads, weights, ctx.num_tokens, needs[2])
        # The link would idle until the column's backward, whose own dX is too short to hide a gather.
        if grad_rows is not None and ctx.column is not None and compat.will_backward_run(ctx.column):
            ctx.column.opened = _open(ctx.column)
        if gathering is not None:
            rows = gathering.wait()[: ctx.num_tokens]
        count = len(weights)
        gradients: list[Tensor | None] = [None] * (2 * count)
        for index, grad in grads.items():
            if needs[3 + index]:
                left, right = (rows, grad) if products.is_transposed[index] else (grad, rows)
                gradients[index] = products.state.gradients.add_product(ctx.weights[index], left, right)
            if needs[3 + count + index]:
                gradients[count + index] = grad.sum(0)
        if reducing is not None:
            reducing.wait()
        return None, None, None if grad_rows is None else grad_rows.view(*ctx.shape), *gradients


_apply_multiply = compat.eager_apply(_Multiply)


def _open(node: Any) -> tuple[Any, Pending | None, list[Tensor]]:
    """A node's input, the gather of the other ranks', and its weights. Checkpointing lets them be read only once."""
    inputs, *weights = node.saved_tensors
    rows = None if inputs is None else as_rows(inputs)
    return rows, node.products.gather(rows, node.num_tokens), weights


# CUDA graphs would replay the kernels and skip the Python around them.
@torch.library.custom_op("trainer_ext::multiply", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _operator(
    handle: Tensor,
    rows: Tensor,
    weights: list[Tensor],
    num_tokens: int | None,
    num_rows: int,
    widths: list[int],
    hides_gradients: bool,
) -> list[Tensor]:
    return Products.of(handle).forward(rows, weights, [None] * len(weights), num_tokens)


@_operator.register_fake
def _(handle: Any, rows: Tensor, weights: Any, num_tokens: Any, num_rows: int, widths: list[int], _: Any) -> Any:
    return [rows.new_empty(num_rows, width) for width in widths]


@torch.library.custom_op("trainer_ext::multiply_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _backward_operator(
    handle: Tensor,
    grad_outputs: list[Tensor],
    rows: Tensor | None,
    weights: list[Tensor],
    num_tokens: int | None,
    shape: list[int],
    needs: list[bool],
    hides_gradients: bool,
) -> list[Tensor]:
    """dX, and then each dW that isn't hidden, as far as `needs` asks for them."""
    products = Products.of(handle)
    gathering = products.gather(rows, num_tokens)
    grads, grad_rows, reducing = products.input_gradient(dict(enumerate(grad_outputs)), weights, num_tokens, needs[0])
    if gathering is not None:
        rows = gathering.wait()[:num_tokens]
    returned = [] if grad_rows is None else [grad_rows]
    for index, module in enumerate(products.modules):
        if rows is not None and needs[1 + index]:
            left, right = (rows, grads[index]) if products.is_transposed[index] else (grads[index], rows)
            if hides_gradients:
                products.state.gradients.add_product_unseen(module.get_parameter("weight"), left, right)
            else:
                returned.append(left.T @ right)
    if reducing is not None:
        reducing.wait()
    return returned


@_backward_operator.register_fake
def _(handle: Any, grads: Any, rows: Any, weights: Any, num_tokens: Any, shape: Any, needs: Any, hides: bool) -> Any:
    shapes = [shape] + [weight.shape for weight in weights] * (not hides)
    return [grads[0].new_empty(each) for each, is_needed in zip(shapes, needs, strict=False) if is_needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    handle, rows, weights, ctx.num_tokens, _, _, ctx.hides_gradients = inputs
    ctx.shape = list(rows.shape)
    ctx.needs = [each.requires_grad for each in (rows, *weights)]
    ctx.save_for_backward(handle, rows if any(ctx.needs[1:]) else None, *weights)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    handle, rows, *weights = ctx.saved_tensors
    hides = ctx.hides_gradients
    results = iter(_backward_operator(handle, grads, rows, weights, ctx.num_tokens, ctx.shape, ctx.needs, hides))
    grad_rows = next(results) if ctx.needs[0] else None
    grad_weights = [next(results) if is_needed and not hides else None for is_needed in ctx.needs[1:]]
    return None, grad_rows, grad_weights, None, None, None, None


_operator.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op("trainer_ext::sum_over_group", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def sum_over_group(handle: Tensor, term: Tensor) -> Tensor:
    """Over the group of the products behind `handle`, whose ranks each use the sum for a part of the model."""
    return Products.of(handle).group.all_reduce(term.clone(memory_format=torch.contiguous_format)).wait()


sum_over_group.register_fake(lambda handle, term: term.new_empty(term.shape))
sum_over_group.register_autograd(
    lambda ctx, grad: (None, sum_over_group(*ctx.saved_tensors, grad)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)
