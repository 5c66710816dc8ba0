"""The stand-ins for CUDA's operators compute what those do, and refuse what those refuse.

The tests that are marked `parity` put the same questions to the real kernels, where there is a GPU.
"""

import itertools

import pretend_gpu
import pytest
import torch
import torch.nn.functional as F
from ranks import GPU, run_ranks


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("cuda", dtype)


def edges(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def flash(**changes):
    """Two runs of 2 and 4 tokens, with grouped keys."""
    tensors = {"query": random(6, 4, 8), "key": random(6, 2, 8), "value": random(6, 2, 8)}
    runs = {"cum_seq_q": edges(0, 2, 6), "cum_seq_k": edges(0, 2, 6), "max_q": 4, "max_k": 4}
    settings = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False}
    return torch.ops.aten._flash_attention_forward(**tensors | runs | settings | changes)


def flash_with_all(*shape, **settings):
    return flash(**{name: random(*shape, **settings) for name in ("query", "key", "value")})


def flash_backward(grad):
    query = random(6, 2, 8)
    output, log_sum_exp, seed, offset, _ = flash(query=query, key=query, value=query)
    runs = edges(0, 2, 6), edges(0, 2, 6), 4, 4
    tensors = grad, query, query, query, output, log_sum_exp
    return torch.ops.aten._flash_attention_backward(*tensors, *runs, 0.0, False, seed, offset)


def grouped(left=None, right=None, ends=None):
    left = random(16, 8) if left is None else left
    right = random(2, 8, 8) if right is None else right
    return F.grouped_mm(left, right, offs=edges(3, 16) if ends is None else ends)


def wide_addmm(total, out):
    return torch.addmm(total, random(8, 8), random(8, 8), torch.float32, out=out)


# Each with a part of the stand-in's message. CUDA raises for these before it launches anything.
REFUSED = [
    ("only fp16 and bf16", lambda: flash_with_all(6, 2, 8, dtype=torch.float32)),
    ("the same dtype", lambda: flash(key=random(6, 2, 8, dtype=torch.float16))),
    ("must be contiguous", lambda: flash(query=random(6, 4, 16)[..., ::2])),
    ("a multiple of 8", lambda: flash_with_all(6, 2, 12)),
    ("at most 256", lambda: flash_with_all(6, 2, 264)),
    ("the queries' head width", lambda: flash(value=random(6, 2, 16))),
    ("must divide", lambda: flash(query=random(6, 3, 8))),
    ("number of runs", lambda: flash(cum_seq_k=edges(0, 6), max_k=6)),
    ("int32", lambda: flash(cum_seq_q=edges(0, 2, 6, dtype=torch.int64))),
    ("cannot reshape 1 queries", lambda: flash(query=random(1, 4, 8), cum_seq_q=edges(0, 0, 1), max_q=1)),
    ("the queries' dtype", lambda: flash_backward(random(6, 2, 8, dtype=torch.float32))),
    ("the queries' shape", lambda: flash_backward(random(5, 2, 8))),
    ("dtypes must be the same", lambda: torch.mm(random(8, 8), random(8, 8, dtype=torch.float16), torch.float32)),
    ("out_dtype must be", lambda: torch.mm(random(8, 8), random(8, 8), torch.float16)),
    ("must be matrices", lambda: torch.mm(random(2, 8, 8), random(8, 8), torch.float32)),
    ("self must have", lambda: wide_addmm(random(8, 8, dtype=torch.float16), random(8, 8, dtype=torch.float32))),
    ("out must have", lambda: wide_addmm(random(8, 8, dtype=torch.float32), random(8, 8))),
    ("aligned to 16 bytes", lambda: grouped(random(129)[1:].view(16, 8))),
    ("multiple of 16 bytes", lambda: grouped(random(16, 12), random(2, 12, 8))),
    ("Invalid strides", lambda: grouped(random(16, 16)[:, ::2])),
    ("Float32, BFloat16 or Float16", lambda: grouped(random(16, 8, dtype=torch.float64))),
    ("int32", lambda: grouped(ends=edges(3, 16, dtype=torch.int64))),
]
# On a GPU these give wrong values, or fail inside a kernel and take the process with them.
UNSAFE = [
    ("left unwritten", lambda: flash(cum_seq_q=edges(0, 2, 5))),
    ("longer than announced", lambda: flash(max_k=3)),
    ("at least one query", lambda: flash(query=random(0, 4, 8), cum_seq_q=edges(0, 0, 0), max_q=0)),
    ("negative size", lambda: grouped(ends=edges(8, 4))),
    ("beyond the rows", lambda: grouped(ends=edges(8, 24))),
    ("each group must start", lambda: grouped(random(8, 16), random(16, 8))),
    ("each group must start", lambda: grouped(random(8, 16).T)),
]


def messages_of(cases):
    def message(call):
        try:
            call()
        except RuntimeError as error:
            return str(error)
        return None

    # What the cases change is all that is wrong with them.
    flash()
    flash_backward(random(6, 2, 8))
    wide_addmm(random(8, 8, dtype=torch.float32), random(8, 8, dtype=torch.float32))
    grouped()
    grouped(random(16, 8).T, random(16, 8))
    return [message(call) for _, call in cases]


def test_the_stand_ins_refuse():
    (messages,) = run_ranks(1, messages_of, REFUSED + UNSAFE, device="pretend")
    for (phrase, _), message in zip(REFUSED + UNSAFE, messages, strict=True):
        assert phrase in (message or "nothing was refused")


@pytest.mark.parity
@pytest.mark.real_gpu
def test_the_real_kernels_refuse_the_same():
    (messages,) = run_ranks(1, messages_of, REFUSED)
    assert [phrase for (phrase, _), message in zip(REFUSED, messages, strict=True) if message is None] == []


def test_triton_refuses_a_host_tensor():
    def launch():
        from strategies.ops import softmax_kernels
        from strategies.ops.logits import Transform

        with pytest.raises(ValueError, match="cpu tensor"):
            softmax_kernels.log_sum_exp(torch.ones(2, 16), Transform())

    pytest.importorskip("triton")
    run_ranks(1, launch, device="pretend")


def test_a_grouped_product_leaves_rows_unwritten_and_waits_unless_it_is_in_bf16():
    def run():
        num_waits = []
        for dtype in (torch.bfloat16, torch.float32):
            operands = random(16, 8, dtype=dtype), random(2, 8, 8, dtype=dtype), edges(3, 12)
            before = pretend_gpu.waits().total()
            result = grouped(*operands)
            num_waits.append(pretend_gpu.waits().total() - before)
            assert result.isnan().any(1).tolist() == [False] * 12 + [True] * 4
        return num_waits

    assert run_ranks(1, run, device="pretend") == [[0, 1]]


@pytest.mark.parity
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 0)], ids=str)
def test_attention_and_its_gradients(window):
    """With an empty run, and one whose queries are fewer than its keys."""
    left, right = (99 if each < 0 else each for each in window)
    blocks = [
        torch.ones(rows, columns).tril(columns - rows + right).triu(columns - rows - left)
        for rows, columns in ((5, 5), (0, 2), (3, 7))
    ]
    is_seen = torch.block_diag(*blocks)

    def compare():
        from strategies import compat

        torch.manual_seed(0)
        inputs = [random(*shape).requires_grad_() for shape in ((8, 4, 16), (14, 2, 16), (14, 2, 16))]
        grad = random(8, 4, 16)
        runs = edges(0, 5, 5, 8), edges(0, 5, 7, 14), 5, 7
        got = compat.varlen_attention(*inputs, *runs, scale=0.3, window_size=window)
        heads_first = [each.float().transpose(0, 1) for each in inputs]
        want = F.scaled_dot_product_attention(*heads_first, is_seen.bool().cuda(), scale=0.3, enable_gqa=True)
        results = [(each, *torch.autograd.grad(each, inputs, grad)) for each in (got, want.transpose(0, 1).bfloat16())]
        for one, other in zip(*results, strict=True):
            assert (one - other).float().norm() < 1e-2 * other.float().norm()

    run_ranks(1, compare, device=GPU)


@pytest.mark.parity
def test_wide_products_are_not_rounded_to_16_bits():
    def compare():
        for dtype, alpha in itertools.product((torch.bfloat16, torch.float16), (1, 2)):
            left = random(24, 40, dtype=dtype)
            right = random(40, 16, dtype=dtype)
            total = torch.mm(left, right, torch.float32)
            torch.addmm(total, left, right, torch.float32, alpha=alpha, out=total)
            want = (1 + alpha) * left.double() @ right.double()
            assert (total - want).norm() < 1e-5 * want.norm()

    run_ranks(1, compare, device=GPU)
