"""Proves, on stand-in weights, that a layer's experts may be cut apart and sent their rows one expert at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from strategies.expert.dispatch import run_as_top_1
from strategies.expert.shares import Experts
from strategies.ops.experts import stacked_parameters
from strategies.ops.kernel_trials import is_close

_TOLERANCE = 1e-4
_NUM_TOKENS = 3


def can_be_cut(experts: Experts, shares: Sequence[range]) -> bool:
    """Each token chooses the first rank's last expert and the last rank's first. The module's code may raise."""
    whole, *parts = (_stand_in(experts) for _ in range(3))
    for part, own in zip(parts, (shares[0], shares[-1]), strict=True):
        part.keep(own)
    generator = torch.Generator().manual_seed(1)
    leaves = [torch.rand(_NUM_TOKENS, width, generator=generator).requires_grad_() for width in (_width(whole), 2)]
    tokens, weights = leaves
    want = whole.module(tokens, torch.tensor([[shares[0][-1], shares[-1][0]]] * _NUM_TOKENS), weights).flatten(1)
    got = torch.zeros_like(want)
    for choice, (part, own_id) in enumerate(zip(parts, (len(shares[0]) - 1, 0), strict=True)):
        ids = torch.full([_NUM_TOKENS], own_id)
        rows = [
            run_as_top_1(part.module, *run, weights.dtype) for run in zip(tokens.split(2), ids.split(2), strict=True)
        ]
        got = got + torch.cat(rows).flatten(1) * weights[:, choice, None]
    results = ([output, *torch.autograd.grad(output.square().sum(), leaves)] for output in (got, want))
    pairs = [*zip(*results, strict=True), *zip(_factors(parts[1], None), _factors(whole, shares[-1]), strict=True)]
    return all(is_close(one, other, _TOLERANCE) for one, other in pairs)


def _stand_in(experts: Experts) -> Experts:
    """A copy in fp32 on the CPU. Its weights overlap in a short run of noise, so that any size takes no memory."""
    generator, memo = torch.Generator().manual_seed(0), dict[int, Any]()
    for tensor in (*experts.called.parameters(), *experts.called.buffers()):
        noise = torch.randn(sum(tensor.shape) + 1, generator=generator) * max(tensor.shape[1:], default=1) ** -0.5
        values = noise.as_strided(tensor.shape, [1] * tensor.ndim)
        memo[id(tensor)] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    for module in experts.called.modules():
        memo |= {id(table): type(table)() for name, table in vars(module).items() if name.endswith("_hooks")}
    twin = copy.deepcopy(experts, memo)
    vars(twin.module).pop("forward", None)  # a kernel, which may need a GPU
    if hasattr(twin.module, "config"):
        twin.module.config._experts_implementation_internal = "eager"  # it reads the chosen experts alone
    twin.called.eval()
    return twin


def _width(experts: Experts) -> int:
    """Of the tokens that they take, which is a side of one of their matrices."""
    sides = {side for weight in stacked_parameters(experts.module).values() for side in weight.shape[1:]}
    *others, last = sorted(sides)
    for width in others:
        try:
            experts.module(torch.ones(1, width), torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1))
        except RuntimeError:
            continue
        return width
    return last


def _factors(experts: Experts, own: range | None) -> list[Tensor]:
    """LoRA's, by expert as peft reads them."""
    factors = (wrapper.get_delta_factors(name)[:2] for wrapper in experts.wrappers for name in wrapper.lora_A)
    return [factor if own is None else factor[own.start : own.stop] for pair in factors for factor in pair]
