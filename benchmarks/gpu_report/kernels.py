"""Each kernel that only a GPU has, against fp32, at real sizes and at its edges."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from kernel_calls import counting_kernel_calls
from torch import Tensor

from benchmarks.gpu_report.cases import Attempt, Case
from strategies.expert.grouped import GroupedProducts
from strategies.ops.attention import attend, has_varlen_attention
from strategies.ops.cross_entropy import SummedCrossEntropy, VocabularyShard, has_fused_loss
from strategies.ops.logits import Transform
from strategies.ops.matmul import add_matmul, has_wide_products, wide_matmul
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import WeightGradients
from strategies.tensors.token_map import find_documents

GPU = torch.device("cuda", 0)
TOLERANCE = 2e-2  # of the norm. bf16 rounds each number by 0.4%
# What was compared, the kernel's results, and those in fp32.
Comparisons = Iterator[tuple[str, Sequence[Tensor], Sequence[Tensor]]]


def _random(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (scale * torch.randn(shape, device=GPU)).to(dtype).requires_grad_()


def _in_fp32(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().float().requires_grad_() for each in tensors]


def _with_gradients(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    weights = torch.randn(output.shape, device=GPU, generator=torch.Generator(GPU).manual_seed(1))
    return [output, *torch.autograd.grad((output * weights).sum(), inputs)]


def _poison_free_memory() -> None:
    """The allocator hands these blocks out next, so whatever a kernel leaves unwritten is NaN."""
    blocks = [torch.full((2**power,), torch.nan, device=GPU) for power in range(7, 21) for _ in range(4)]
    del blocks


def _loss(is_tiny: bool) -> Comparisons:
    # (tokens, vocabulary). The third takes several chunks, and the last has no label at all.
    sizes = [(5, 8197), (0, 67)] if is_tiny else [(777, 50257), (1, 50257), (4099, 128256), (0, 128256)]
    for (num_tokens, vocabulary), transform in itertools.product(sizes, (Transform(), Transform(0.5, 30.0))):
        inputs = _random(num_tokens, 64), _random(vocabulary, 64, scale=0.2), _random(vocabulary)
        if transform.outer is None and vocabulary > 8192:
            inputs[2].data[:8192] = -torch.inf  # a bias may rule tokens out
        targets = torch.randint(vocabulary - 5, vocabulary, (num_tokens,), device=GPU)
        shard = VocabularyShard(LayerState(WeightGradients(is_fused=False)), [range(vocabulary)], transform)
        _poison_free_memory()
        got = _with_gradients(SummedCrossEntropy.apply(shard, *inputs, targets), inputs)

        logits = F.linear(*(exact := _in_fp32(inputs))) * transform.inner
        logits = logits.tanh() * transform.outer if transform.outer else logits
        want = _with_gradients(F.cross_entropy(logits, targets, reduction="sum"), exact)
        yield f"{num_tokens} tokens x {vocabulary}, {transform}", got, want


def _attention(is_tiny: bool) -> Comparisons:
    length = 12 if is_tiny else 1100
    window = length // 3
    # The first and last real position of each row.
    batches = {
        "one pad": [(0, length), (0, length - 1)],
        "ragged": [(0, length), (0, 1), (length // 2, length), (2, length // 2)],
        "lone tokens": [(0, 1), (length - 1, length)],
    }
    # (of keys, of values, dtype). The variable-length kernel cannot take the last two.
    heads = [(width, width, torch.bfloat16) for width in (64, 128, 256, 20, 224)]
    heads += [(192, 128, torch.bfloat16), (64, 64, torch.float16), (320, 320, torch.bfloat16), (64, 64, torch.float32)]
    places = torch.arange(length)
    for (name, spans), (width, value_width, dtype), size in itertools.product(batches.items(), heads, (None, window)):
        is_real = torch.stack([(places >= start) & (places < stop) for start, stop in spans])
        documents = find_documents(is_real, None, torch.ones_like(is_real), GPU)
        documents = replace(documents, window=size, has_kernel=has_varlen_attention(GPU, dtype))
        shapes = (8, width), (2, width), (2, value_width)
        inputs = [_random(len(spans), num_heads, length, each, dtype=dtype) for num_heads, each in shapes]
        _poison_free_memory()
        got = _with_gradients(attend(*inputs, documents, None), inputs)

        distances = places[:, None] - places
        is_seen = ((distances >= 0) & (distances < (size or length)) & is_real[:, None])[:, None].to(GPU)
        query, key, value = exact = _in_fp32(inputs)
        scores = query @ key.repeat_interleave(4, 1).mT * width**-0.5
        output = (scores.masked_fill(~is_seen, -1e30).softmax(-1) * is_seen) @ value.repeat_interleave(4, 1)
        want = _with_gradients(output.transpose(1, 2), exact)
        yield f"{name}, widths {width} and {value_width}, {dtype}, window {size}", got, want


def _wide_products(is_tiny: bool) -> Comparisons:
    for num_tokens, width in [(0, 64), (1, 67), (33, 67) if is_tiny else (8191, 4099)]:
        left, right = _random(num_tokens, width).detach(), _random(num_tokens, 72).detach()
        _poison_free_memory()
        total = wide_matmul(left.T, right, torch.float32)
        add_matmul(total, left.T, right)
        yield f"{num_tokens} tokens x {width}", [total], [2 * left.float().T @ right.float()]


def _grouped_products(is_tiny: bool) -> Comparisons:
    width = 16 if is_tiny else 1024
    for counts, dtype in itertools.product(([0, 301, 0, 1, 7, 0], [1, 0, 0]), (torch.bfloat16, torch.float32)):
        rows = _random(sum(counts), width, dtype=dtype)
        weight = torch.nn.Parameter(_random(len(counts), 2 * width, width, dtype=dtype))
        ends = torch.tensor(counts).cumsum(0).int().to(GPU)
        gradients = WeightGradients(is_fused=True)
        for _ in range(2):  # the second adds to the first in place
            _poison_free_memory()
            with GroupedProducts([weight], gradients):
                output = F.grouped_mm(rows, weight.mT, offs=ends)
            with gradients.accumulating():
                (output.float().square().sum() / 2).backward()

        exact = _in_fp32([rows, weight])
        want = torch.cat([part @ matrix.T for part, matrix in zip(exact[0].split(counts), exact[1], strict=True)])
        yield f"{counts} rows, {dtype}", [output, rows.grad, weight.grad], _with_square_gradients(want, exact)


def _with_square_gradients(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [output, *torch.autograd.grad(output.square().sum(), inputs)]


def _worst_error(compare: Callable[[bool], Comparisons], kernel: str, is_tiny: bool) -> float:
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "trainer-ext takes a slower path")
        trials = has_wide_products, has_fused_loss, has_varlen_attention
        assert all(passes(GPU, dtype) for passes in trials for dtype in (torch.bfloat16, torch.float16))
    errors = {}
    with counting_kernel_calls() as calls:
        for name, got, want in compare(is_tiny):
            for index, (one, other) in enumerate(zip(got, want, strict=True)):
                # Where the true result is zero, as a lone token's query gradient is, the error is absolute.
                size = other.detach().norm().clamp(min=1)
                errors[f"{name}, result {index}"] = float((one.detach().float() - other.detach()).norm() / size)
    assert calls[kernel], f"the {kernel} kernel was never called"
    wrong = {name: error for name, error in errors.items() if not error < TOLERANCE}
    assert not wrong, wrong
    return max(errors.values())


def _run(compare: Callable[[bool], Comparisons], kernel: str, is_tiny: bool, attempt: Attempt) -> dict[str, float]:
    return {"worst error": attempt.on_ranks(1, _worst_error, compare, kernel, is_tiny)[0]}


def cases(is_tiny: bool) -> list[Case]:
    kernels = {
        "fused loss": _loss,
        "attention": _attention,
        "wide product": _wide_products,
        "grouped product": _grouped_products,
    }
    return [
        Case(f"kernels/{name}", partial(_run, compare, name, is_tiny), ["triton"]) for name, compare in kernels.items()
    ]
