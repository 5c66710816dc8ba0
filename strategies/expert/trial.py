"""Proves, on stand-in weights, that a layer's experts may be cut apart and sent their rows one expert at a time."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from strategies.expert.dispatch import run_as_top_1
from strategies.expert.shares import LayerExperts
from strategies.modules.experts import stacked_parameters
from strategies.refusal import Refusal
from strategies.trials.harness import Failure, attempt, calls_foreign_code, gradients_of, is_close

_TOLERANCE = 1e-4
_NUM_TOKENS = 3
_DIFFERS = "in a trial, its result was not the weighted sum of what each expert gives each token alone"
_Outcome = tuple[list[Tensor], Tensor, Tensor]  # the inputs, and the results of the parts and of the whole


def prove_split(experts: LayerExperts, shares: Sequence[range]) -> None:
    """Refuses unless the ranks' parts give the whole module's output, and its inputs' gradients."""
    whole, first, last = (_stand_in(experts) for _ in range(3))
    last.keep(shares[-1])
    pairs = list(zip(_factors(last, None), _factors(whole, shares[-1]), strict=True))
    if experts.is_routed:
        first.keep(shares[0])
        leaves, got, want = _routed(whole, first, last, shares)
    else:
        leaves, got, want = _in_blocks(whole, first, _stand_in(experts))
    pairs.append((got, want))
    of_parts, of_whole = (gradients_of([output.square().add(output).sum()], leaves) for output in (got, want))
    pairs += zip(of_parts, of_whole, strict=True)
    if not all(is_close(one, other, _TOLERANCE) for one, other in pairs):
        raise Refusal(_DIFFERS)


def _routed(whole: LayerExperts, first: LayerExperts, last: LayerExperts, shares: Sequence[range]) -> _Outcome:
    """Each token chooses the first rank's last expert and the last rank's first, and gets there in one of two runs."""
    width = _width(whole, lambda row: whole.module(row, torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1)))
    tokens = _noise(_NUM_TOKENS, width)
    weights = _noise(_NUM_TOKENS, 2)
    chosen = torch.tensor([[shares[0][-1], shares[-1][0]]] * _NUM_TOKENS)
    want = _as_rows(whole.module(tokens, chosen, weights), _NUM_TOKENS)
    got = torch.zeros_like(want)
    for choice, (part, own_id) in enumerate([(first, len(shares[0]) - 1), (last, 0)]):
        rows = []
        for run in tokens.split(2):
            output = run_as_top_1(part.module, run, torch.full([len(run)], own_id), run.dtype)
            rows.append(_as_rows(output, len(run), want.shape[1]))
        got = got + torch.cat(rows) * weights[:, choice, None]
    return [tokens, weights], got, want


def _in_blocks(whole: LayerExperts, first: LayerExperts, second: LayerExperts) -> _Outcome:
    """Two experts stand for all, since each would be multiplied. Either's block has a token and a row of zeros."""
    for experts, own in ((whole, range(2)), (first, range(1)), (second, range(1, 2))):
        experts.keep(own)
    rows = _noise(4, _width(first, first.module))
    rows.detach()[1:3] = 0
    want = _as_rows(whole.module(rows), 4)
    width = want.shape[1]
    got = [
        _as_rows(first.module(rows[:1]), 1, width),
        torch.zeros(2, width),
        _as_rows(second.module(rows[3:]), 1, width),
    ]
    return [rows], torch.cat(got), want


def _as_rows(output: Any, num_rows: int, width: int | None = None) -> Tensor:
    """Refuses an output that is not one row for each token."""
    if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != num_rows:
        raise Refusal(_DIFFERS)
    rows = output.flatten(1)
    if width not in (None, rows.shape[1]):
        raise Refusal(_DIFFERS)
    return rows


def _noise(*shape: int) -> Tensor:
    return torch.rand(shape, requires_grad=True)


def _stand_in(experts: LayerExperts) -> LayerExperts:
    """A copy in fp32 on the CPU. Its weights overlap in a short run of noise, so that any size takes no memory."""
    generator = torch.Generator().manual_seed(0)  # so that every copy has the same weights
    memo = dict[int, Any]()
    for tensor in (*experts.called.parameters(), *experts.called.buffers()):
        noise = torch.randn(sum(tensor.shape) + 1, generator=generator) * max(tensor.shape[1:], default=1) ** -0.5
        values = noise.as_strided(tensor.shape, [1] * tensor.ndim)
        memo[id(tensor)] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    for module in experts.called.modules():
        memo |= {id(table): type(table)() for name, table in vars(module).items() if name.endswith("_hooks")}
    twin = _deep_copy(experts, memo)
    vars(twin.module).pop("forward", None)  # a kernel, which may need a GPU
    if hasattr(twin.module, "config"):
        twin.module.config._experts_implementation_internal = "eager"  # it reads the chosen experts alone
    twin.called.eval()
    return twin


@calls_foreign_code
def _deep_copy(experts: LayerExperts, memo: dict[int, Any]) -> LayerExperts:
    return copy.deepcopy(experts, memo)


def _width(experts: LayerExperts, run: Callable[[Tensor], object]) -> int:
    """Of the tokens that they take, which is a side of one of their matrices."""
    sides = {side for weight in stacked_parameters(experts.module).values() for side in weight.shape[1:]}
    *others, last = sorted(sides)
    for width in others:
        if not isinstance(attempt(functools.partial(run, torch.ones(1, width))), Failure):
            return width
    return last


def _factors(experts: LayerExperts, own: range | None) -> list[Tensor]:
    """LoRA's, by expert as peft reads them."""
    factors = (wrapper.get_delta_factors(name)[:2] for wrapper in experts.wrappers for name in wrapper.lora_A)
    return [factor if own is None else factor[own.start : own.stop] for pair in factors for factor in pair]
