"""Plans sequence parallelism for a layer, by replaying it on one rank's share of the tokens.

Each module is first given that share. If its result is then not the recorded one, it gets all tokens, in the
cheapest way that works.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from strategies.modules.patches import Patches
from strategies.modules.stack import hidden_output, with_hidden_input, with_hidden_output
from strategies.parameters.placements import is_placeholder, placeholder
from strategies.tensor.experts import has_stacked_experts
from strategies.tensor.plan import LayerPlan, TokenPlan
from strategies.tensor.search.recording import (
    Mismatch,
    Recording,
    leaves_behind,
    require_alike,
    tensors_in,
)
from strategies.tensor.settings import with_argument
from strategies.trials.harness import Failure, attempt
from strategies.trials.layer_calls import first_tensor

# What a module may be given, cheapest first.
_WAYS = (
    "local",  # this rank's tokens
    "shape_only",  # a placeholder with the shape of all tokens; its column layers gather the real ones
    "gathered",  # all tokens, which its row layer scatters again
    "cut",  # all tokens, and this rank keeps its share of the output
)


def plan_tokens(recording: Recording, layer: nn.Module, plan: LayerPlan, degree: int, dim: int) -> TokenPlan | None:
    """Also marks the linear layers that gather or scatter tokens. None where the layer needs whole rows."""
    unread = recording.unread.intersection(layer.parameters())
    with_weights = [child for child in layer.children() if list(child.parameters())]
    idle = [child for child in with_weights if unread.issuperset(child.parameters())]  # the trial never ran them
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

    def replay_ranks(arguments: list[Any]) -> TokenPlan:
        """The first rank and the last, whose share is padded, must come to the same plan."""
        first = _Replay(recording, layer, plan, token_shape, 0, degree)
        last = _Replay(recording, layer, plan, token_shape, degree - 1, degree)
        tokens = first.run(dim, arguments)
        if vars(tokens) != vars(last.run(dim, arguments)) or first.noted("splits") != last.noted("splits"):
            raise Mismatch
        for linear in plan.linears:
            linear.splits_tokens = linear.module in first.noted("splits")
        return tokens

    # First with the hidden state alone split, and then with the other arguments that have a row for each token.
    for arguments in [[], per_token] if per_token else [[]]:
        tokens = attempt(functools.partial(replay_ranks, arguments))
        if not isinstance(tokens, Failure):
            tokens.gathered |= dict.fromkeys(idle, True)  # such as a decoder's cross-attention
            return tokens
    return None


class _Replay:
    """One layer's forward on one rank's tokens, checked against the recording module by module."""

    def __init__(
        self, recording: Recording, layer: nn.Module, plan: LayerPlan, token_shape: torch.Size, rank: int, degree: int
    ) -> None:
        self.recording = recording
        self.layer = layer
        self.token_shape = token_shape
        self.columns = {column.module: block.row.module for block in plan.blocks for column in block.all_columns}
        self.rows = {row.module for row in (*(block.row for block in plan.blocks), *plan.lone_rows)}
        self.split = {linear.module for linear in plan.linears}
        size = math.ceil(token_shape.numel() / degree)
        # Indices into the flattened tokens. The last rank's padding repeats the last token.
        self.own = torch.arange(rank * size, (rank + 1) * size).clamp(max=token_shape.numel() - 1)
        self._notes: list[tuple[str, Any]] = []  # (kind, value); those of a way that failed are removed
        self._scatters = True
        self._shape_only: nn.Module | None = None  # the module that is running on a placeholder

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
                leaf = value.detach().requires_grad_()
                whole_arguments.add(leaf)
                args, kwargs = with_argument(args, kwargs, key, leaf.clone())  # type: ignore[arg-type]
        with Patches() as patches, recording.running(self._multiply, self._select):
            for module in (recording.calls.keys() & self.layer.modules()) - {self.layer, *self.columns}:
                forward = functools.partial(self._call, module, module.forward)
                patches.set(module, "forward", forward, "tries each way to give it tokens")
            output = self.layer(*args, **kwargs)
        if not self._check(hidden_output(output), hidden_output(call.output)):
            raise Mismatch
        # Only the hidden state is joined again, so the layer's other outputs must be whole.
        others = tensors_in(output)[1:]
        recorded = tensors_in(call.output)[1:]
        if len(others) != len(recorded) or any(map(self._check, others, recorded)):
            raise Mismatch
        local = leaves_behind(self.noted("local"))
        # A whole tensor that is used on a rank's tokens gets a partial gradient, and only those of weights are summed.
        if local & (whole_arguments | leaves_behind(self.noted("whole"))) - recording.stream:
            raise Mismatch
        local.update(weight for module in self.noted("multiplied") for weight in module.parameters())
        slots = [slot for weight, slot in recording.slots.items() if weight in local]
        if any(recording.layer_of.get(slot.module) is not self.layer for slot in slots):
            raise Mismatch
        shape_only: dict[nn.Module, list[nn.Module]] = {}
        for module, column in self.noted("shape_only"):
            shape_only.setdefault(module, []).append(column)
        return TokenPlan(dim, arguments, shape_only, dict(self.noted("gathered")), slots)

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
            num_notes = len(self._notes)
            state = self._scatters, self._shape_only
            output = attempt(functools.partial(self._try, way, module, forward, args, kwargs))
            self._scatters, self._shape_only = state
            if not isinstance(output, Failure):
                return output
            del self._notes[num_notes:]
        raise Mismatch

    def _try(self, way: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        call = self.recording.calls[module]
        hidden = first_tensor(args, kwargs)
        assert hidden is not None
        if way == "local":
            hidden = hidden.clone()
        else:
            self._notes.append(("local", hidden))
        if way == "shape_only":
            self._shape_only = module
            hidden = placeholder(call.given.shape, hidden.dtype, hidden.device)
        elif way != "local":
            self._notes.append(("gathered", (module, way == "cut")))
            self._scatters = way == "gathered"
            hidden = call.given.detach().clone()
        args, kwargs = with_hidden_input(args, kwargs, hidden)
        output = forward(*args, **kwargs)
        if not tensors_in(output) or not tensors_in(call.output):
            raise Mismatch
        got = tensors_in(output)[0]
        want = tensors_in(call.output)[0]
        is_local = self._check(got, want)
        # As BERT's attention does, it may end before its row. The ranks' features then differ, so all keep all tokens.
        is_inside_block = not set(self.noted("awaited")) <= set(self.noted("ran"))
        if way != "cut" and (is_local or is_inside_block):
            return output
        comes_first = isinstance(output, Tensor | tuple | list) and got is hidden_output(output)
        if way == "cut" and comes_first and not (is_local or is_inside_block):
            return with_hidden_output(output, self._cut(self._rows(want)))
        raise Mismatch

    def _multiply(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """Stands for a linear layer. A column layer gathers the tokens, and a row layer scatters them."""
        want = self.recording.calls[module].given
        output = self.recording.products[module].detach().clone()
        self._notes += [("ran", module), ("awaited", self.columns.get(module, module))]
        if module in self.columns and self._shape_only is not None and is_placeholder(inputs):
            self._notes += [("splits", module), ("shape_only", (self._shape_only, module))]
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
        """As (rows, length, features)."""
        if whole.shape[:-1].numel() != self.token_shape.numel():
            raise Mismatch
        return whole.reshape(*self.token_shape, whole.shape[-1])

    def _cut(self, whole: Tensor) -> Tensor:
        """This rank's tokens, of a tensor that has (rows, length) among its dims, or those two flattened first."""
        whole = whole.detach()
        own = self.own
        for dim in range(whole.ndim - 1):
            if whole.shape[dim : dim + 2] == self.token_shape:
                return whole.flatten(dim, dim + 1).index_select(dim, own).unsqueeze(dim)
        if whole.shape[:1] != (self.token_shape.numel(),):
            raise Mismatch
        return whole[own]
