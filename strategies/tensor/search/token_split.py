"""Finds where a layer can make do with some of the tokens, by replaying it on a rank's share of them.

Each module is first given the share. If its result is then not the recorded one, it gets all tokens, in the
cheapest way that works.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from strategies.modules.stack import hidden_output, with_hidden_input, with_hidden_output
from strategies.parameters.placements import is_placeholder, placeholder
from strategies.tensor.experts import has_stacked_experts
from strategies.tensor.plan import LayerPlan, TokenPlan
from strategies.tensor.search.recording import (
    Mismatch,
    Recording,
    first_tensor,
    leaves_behind,
    require_alike,
    tensors_in,
)
from strategies.tensor.settings import with_argument

# A module takes a rank's tokens; or a placeholder, for which its columns gather; or all tokens, which its row
# scatters again; or all tokens, and its output is cut.
_WAYS = ("local", "shown", "gathered", "cut")


def survey_tokens(recording: Recording, layer: nn.Module, plan: LayerPlan, degree: int, dim: int) -> TokenPlan | None:
    """Also marks the linear layers that gather or scatter tokens. None where the layer needs whole rows."""
    unread = recording.unread.intersection(layer.parameters())
    idle = [child for child in layer.children() if (own := set(child.parameters())) and own <= unread]
    if unread.difference(*(child.parameters() for child in idle)):  # no trial has seen what those do
        return None
    call = recording.calls[layer]
    token_shape = call.given.shape[dim : dim + 2]
    per_token = [
        key
        for key, value in [*list(enumerate(call.args))[1:], *call.kwargs.items()]
        if isinstance(value, Tensor) and value.requires_grad and value.shape[:2] == token_shape
        if key != "hidden_states"
    ]
    for arguments in ([], per_token)[: 1 + bool(per_token)]:
        with contextlib.suppress(Exception):  # the model's own code may raise anything
            first, last = (_Replay(recording, layer, plan, token_shape, rank, degree) for rank in (0, degree - 1))
            tokens = first.run(dim, arguments)  # type: ignore[arg-type]
            if vars(tokens) == vars(last.run(dim, arguments)) and first.noted("splits") == last.noted("splits"):  # type: ignore[arg-type]
                for linear in plan.linears:
                    linear.splits_tokens = linear.module in first.noted("splits")
                tokens.gathered |= dict.fromkeys(idle, True)  # such as a decoder's cross-attention
                return tokens
    return None


class _Replay:
    def __init__(
        self, recording: Recording, layer: nn.Module, plan: LayerPlan, token_shape: torch.Size, rank: int, degree: int
    ) -> None:
        self.recording = recording
        self.layer = layer
        self.token_shape = token_shape
        self.columns = {column.module: block.row.module for block in plan.blocks for column in block.all_columns}
        self.rows = {row.module for row in (*(block.row for block in plan.blocks), *plan.lone_rows)}
        self.split = {linear.module for linear in plan.linears}
        size = -(-token_shape.numel() // degree)
        self.own = torch.arange(rank * size, (rank + 1) * size).clamp(max=token_shape.numel() - 1)
        self._notes: list[tuple[str, Any]] = []  # a way that fails takes its own back
        self._scatters = True
        self._shown = None

    def noted(self, kind: str) -> list[Any]:
        return [value for each, value in self._notes if each == kind]

    def run(self, dim: int, arguments: list[int | str]) -> TokenPlan:
        recording = self.recording
        call = self.recording.calls[self.layer]
        args, kwargs = with_hidden_input(call.args, call.kwargs, self._cut(call.given))
        whole_arguments = set()
        for key, value in [*enumerate(args), *kwargs.items()]:
            if key in arguments:
                args, kwargs = with_argument(args, kwargs, key, self._cut(value))  # type: ignore[arg-type]
            elif isinstance(value, Tensor) and value.requires_grad:
                whole_arguments.add(leaf := value.detach().requires_grad_())
                args, kwargs = with_argument(args, kwargs, key, leaf.clone())  # type: ignore[arg-type]
        with contextlib.ExitStack() as undo, recording.running(self._multiply, self._select):
            for module in (recording.calls.keys() & self.layer.modules()) - {self.layer, *self.columns}:
                undo.callback(setattr, module, "forward", module.forward)
                module.forward = functools.partial(self._call, module, module.forward)
            output = self.layer(*args, **kwargs)
        if not self._check(hidden_output(output), hidden_output(call.output)):
            raise Mismatch
        for got, want in zip(tensors_in(output)[1:], tensors_in(call.output)[1:], strict=True):
            if self._check(got, want):
                raise Mismatch
        local = leaves_behind(self.noted("local"))
        # What meets a rank's tokens gets a term of its gradient, and nothing would sum that of these.
        if local & (whole_arguments | leaves_behind(self.noted("whole"))) - recording.stream:
            raise Mismatch
        local.update(weight for module in self.noted("multiplied") for weight in module.parameters())
        slots = [slot for weight, slot in recording.slots.items() if weight in local]
        if any(recording.layer_of.get(slot.module) is not self.layer for slot in slots):
            raise Mismatch
        shown: dict[nn.Module, list[nn.Module]] = {}
        for module, column in self.noted("shown"):
            shown.setdefault(module, []).append(column)
        return TokenPlan(dim, arguments, shown, dict(self.noted("gathered")), slots)

    def _call(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = first_tensor(args, kwargs)
        call = self.recording.calls[module]
        if given is None or given.numel() == call.given.numel():
            return forward(*args, **kwargs)
        require_alike(given, self._cut(call.given))
        if has_stacked_experts(module):  # their router's scores must be whole too, for an auxiliary loss
            raise Mismatch
        takes_rows = call.given.shape[:-1] == self.token_shape
        for way in _WAYS if takes_rows else _WAYS[:1]:
            state = len(self._notes), self._scatters, self._shown
            try:
                return self._try(way, module, forward, args, kwargs)
            except Exception:
                del self._notes[state[0] :]
            finally:
                self._scatters, self._shown = state[1:]
        raise Mismatch

    def _try(self, way: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        call = self.recording.calls[module]
        hidden = first_tensor(args, kwargs)
        assert hidden is not None
        if way == "local":
            hidden = hidden.clone()
        else:
            self._notes.append(("local", hidden))
        if way == "shown":
            self._shown, hidden = module, placeholder(call.given.shape, hidden.dtype, hidden.device)  # type: ignore[assignment]
        elif way != "local":
            self._notes.append(("gathered", (module, way == "cut")))
            self._scatters = way == "gathered"
            hidden = call.given.detach().clone()
        args, kwargs = with_hidden_input(args, kwargs, hidden)
        output = forward(*args, **kwargs)
        got, want = tensors_in(output)[0], tensors_in(call.output)[0]
        is_local = self._check(got, want)
        # As BERT's attention does, it may end before its row. The ranks' features then differ, so all keep all tokens.
        is_inside_block = not set(self.noted("awaited")) <= set(self.noted("ran"))
        if way != "cut" and (is_local or is_inside_block):
            return output
        if way == "cut" and not (is_local or is_inside_block) and got is hidden_output(output):
            return with_hidden_output(output, self._cut(self._rows(want)))
        raise Mismatch

    def _multiply(self, module: nn.Module, inputs: Tensor) -> Tensor:
        want = self.recording.calls[module].given
        output = self.recording.products[module].detach().clone()
        self._notes += [("ran", module), ("awaited", self.columns.get(module, module))]
        if module in self.columns and self._shown is not None and is_placeholder(inputs):
            self._notes += [("splits", module), ("shown", (self._shown, module))]
            return self._rows(output)
        if not self._check(inputs, want):
            if module not in self.rows or not self._scatters:
                return output
            self._notes.append(("splits", module))
            return self._cut(self._rows(output))
        if module in self.columns:
            self._notes.append(("splits", module))
            return self._rows(output)
        if module in self.split:
            raise Mismatch
        self._notes.append(("multiplied", module))
        return self._cut(output)

    def _select(self, scores: Tensor) -> None:
        if not any(scores.shape == each.shape for each in self.recording.selections):
            raise Mismatch

    def _check(self, got: Tensor, want: Tensor) -> bool:
        """Whether it is this rank's share of what was recorded. Raises if it is neither that nor all of it."""
        is_local = got.numel() != want.numel()
        require_alike(got, self._cut(want) if is_local else want)
        self._notes.append(("local" if is_local else "whole", got))
        return is_local

    def _rows(self, whole: Tensor) -> Tensor:
        return whole.reshape(*self.token_shape, whole.shape[-1])

    def _cut(self, whole: Tensor) -> Tensor:
        whole = whole.detach()
        own = self.own
        for dim in range(whole.ndim - 1):
            if whole.shape[dim : dim + 2] == self.token_shape:
                return whole.flatten(dim, dim + 1).index_select(dim, own).unsqueeze(dim)
        if len(whole) != self.token_shape.numel():
            raise Mismatch
        return whole[own]
