"""The Triton kernels beside the plain path, and built for real chips. Neither needs a GPU."""

import functools
import importlib
import itertools
import os
import re
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from kernel_calls import counting_kernel_calls
from ranks import GPU, run_ranks

from strategies.ops import cross_entropy
from strategies.ops.cross_entropy import SummedCrossEntropy, VocabularyShard
from strategies.ops.logits import Transform
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import WeightGradients

triton = pytest.importorskip("triton")

PLAIN, SCALED, CAPPED = Transform(), Transform(0.125), Transform(0.5, 2.0)
DTYPES = [torch.bfloat16, torch.float16]
# In bytes. Here ptxas spills two registers to keep to 40, which lets a third program share a multiprocessor.
KNOWN_SPILLS = {(90, "_log_sum_exp", 50257, CAPPED): 8}


def head_and_loss(dtype, width, transform, is_fused, num_ruled_out=0, num_tokens=3):
    """The loss, and the gradients of the head's input and bias. The bias makes the first logits -inf."""
    torch.manual_seed(0)
    hidden = torch.randn(num_tokens, 8).to("cuda", dtype).requires_grad_()
    weight = torch.randn(width, 8).to("cuda", dtype)
    bias = torch.randn(width).masked_fill(torch.arange(width) < num_ruled_out, -torch.inf).cuda().requires_grad_()
    targets = torch.linspace(num_ruled_out, width - 1, num_tokens).long().cuda()
    shard = VocabularyShard(LayerState(WeightGradients(is_fused=False)), [range(width)], transform)
    with mock.patch.object(cross_entropy, "has_fused_loss", return_value=is_fused):
        loss = SummedCrossEntropy.apply(shard, hidden, weight, bias, targets)
    return loss.detach(), *torch.autograd.grad(loss, [hidden, bias])


@pytest.mark.parity
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_fused_loss_is_the_plain_one(dtype):
    # A program takes 8,192 logits at a time.
    shapes = [{"width": width} for width in (1, 67, 8192, 8193, 50257)]
    shapes += [{"width": 50257, "num_ruled_out": 8192}, {"width": 67, "num_ruled_out": 66}]
    shapes += [{"width": 67, "num_tokens": 1}]
    rounding = torch.finfo(dtype).eps

    def compare():
        for shape, transform in itertools.product(shapes, (PLAIN, SCALED, CAPPED)):
            run = functools.partial(head_and_loss, dtype, transform=transform, **shape)
            with counting_kernel_calls() as calls:
                loss, *gradients = run(is_fused=True)
                plain_loss, *plain_gradients = run(is_fused=False)
            case = f"{shape}, {transform}"
            assert calls["fused loss"] == 2, case
            assert loss.item() == pytest.approx(plain_loss.item(), rel=1e-5, abs=1e-5), case
            for got, want in zip(gradients, plain_gradients, strict=True):
                assert (got - want).float().norm() <= rounding * want.float().norm() + 1e-5, case

    run_ranks(1, compare, device=GPU)


def record_launches(dtype, width, transform):
    """Of a real loss. Of a tensor, the compiler sees only its dtype and its address's remainder by 16."""
    launches = []
    run = triton.runtime.JITFunction.run

    def recording(kernel, *args, **settings):
        described = [(each.dtype, each.data_ptr() % 16) if torch.is_tensor(each) else each for each in args]
        launches.append((kernel.fn.__module__, kernel.fn.__name__, described, settings | {"grid": None}))
        return run(kernel, *args, **settings)

    with mock.patch.object(triton.runtime.JITFunction, "run", recording):
        head_and_loss(dtype, width, transform, is_fused=True)
    return launches


def build(launches, chip, folder):
    """For each launch: the kernel's name, the bytes that it spills, and whether it loads 16 bytes at a time."""
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    target = triton.backends.compiler.GPUTarget("cuda", chip, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )

    def tensor_at(dtype, remainder):
        return torch.empty(16, dtype=dtype)[remainder // dtype.itemsize :]

    results = []
    for module, name, described, settings in launches:
        args = [tensor_at(*each) if isinstance(each, tuple) else each for each in described]
        built = getattr(importlib.import_module(module), name).run(*args, **settings | {"warmup": True})
        (folder / "kernel.cubin").write_bytes(built.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
        spilled = int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
        results.append((name, spilled, "ld.global.v4" in built.asm["ptx"]))
    return results


@pytest.mark.parametrize("chip", [80, 90])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.wide(but=["bfloat16"])
def test_the_kernels_build_without_spills_and_with_vector_loads(dtype, chip, tmp_path):
    cases = list(itertools.product((50257, 128256), (PLAIN, CAPPED)))

    def record():
        return [launch for case in cases for launch in record_launches(dtype, *case)]

    (launches,) = run_ranks(1, record, device="pretend")
    # In another process, since the interpreter has replaced Triton's language in that one.
    (results,) = run_ranks(1, build, launches, chip, tmp_path, device="cpu")
    assert [name for name, *_ in results] == ["_log_sum_exp", "_to_gradient"] * len(cases)
    for index, (name, spilled, has_vector_loads) in enumerate(results):
        kernel = (chip, name, *cases[index // 2])
        assert has_vector_loads, kernel
        assert spilled <= KNOWN_SPILLS.get(kernel, 0), kernel


def test_rows_that_are_not_padded_would_lose_the_vector_loads(tmp_path):
    def record():
        cross_entropy._ROW_ALIGNMENT = 1
        return record_launches(torch.bfloat16, 50257, PLAIN)

    (launches,) = run_ranks(1, record, device="pretend")
    (results,) = run_ranks(1, build, launches, 90, tmp_path, device="cpu")
    assert [has_vector_loads for *_, has_vector_loads in results] == [False, False]
