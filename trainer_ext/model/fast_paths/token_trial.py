"""Finds by trial whether a model's attention can do without masks, and whether its layers can skip padding."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from strategies.modules.stack import ModelStructure, hidden_input, with_hidden_input
from strategies.refusal import Refusal
from strategies.tensors.token_map import TokenMap
from strategies.trials.harness import Failure, calls_foreign_code, is_close, run_trial
from trainer_ext.model.fast_paths.token_mapper import TokenMapper
from trainer_ext.model.trials.light_copy import light_copy
from trainer_ext.upstream import modeling

_TOLERANCE = 2e-3  # TF32 stays below it, and a token that leaks into another row is far above
_REAL = [[1] * 7 + [0] * 4, [0] * 3 + [1] * 8, [1] * 7 + [0] * 4]  # with the left pad that is scored, 23 are kept
_NUM_KEPT = 23
_PACKED = [[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 1], list(range(11))]


@dataclass(frozen=True)
class TokenVerdict:
    """Each field is why not, or None. Each needs those above it."""

    attention: str | None = None
    layers: str | None = None
    loss: str | None = None  # the model's own reads only positions that have a label


def try_token_map(structure: ModelStructure, device: torch.device) -> TokenVerdict:
    unproved = ["attention", "layers", "loss"]

    def check_in_turn() -> None:
        trial = _Trial(structure, device)
        for check in (trial.check_attention, trial.check_layers, trial.check_loss):
            check()
            unproved.pop(0)

    failure = run_trial(check_in_turn, device)
    return TokenVerdict(**dict.fromkeys(unproved, failure.reason if isinstance(failure, Failure) else None))


class _Trial:
    def __init__(self, structure: ModelStructure, device: torch.device) -> None:
        config = structure.config
        if len(structure.stacks) != 1 or config is None or getattr(config, "sub_configs", None):
            raise Refusal("the model is not one stack of text layers")
        if modeling.attention_if_any(config) != "sdpa":
            raise Refusal('its attn_implementation is not "sdpa"')
        self.structure = ModelStructure.of(light_copy(structure.core, device))
        if len(self.structure.layers) != len(structure.layers):
            raise Refusal("its adapter has layers of its own")
        self.mapper = TokenMapper(self.structure, TokenMap(), insists=True)
        is_real = torch.tensor(_REAL, device=device)
        ids = 3 + torch.arange(is_real.numel(), device=device).view_as(is_real) * 5 % 7
        self.padded = {"input_ids": ids, "attention_mask": is_real}
        self.packed = {"input_ids": ids, "position_ids": torch.tensor(_PACKED, device=device)}
        self.labels = ids.where(is_real > 0, -100)
        self.is_scored = F.pad(self.labels[:, 1:] != -100, (0, 1)).cpu()
        self.is_kept = is_real.bool() | self.is_scored.to(device)

    def check_attention(self) -> None:
        for inputs in (self.padded, self.packed):
            want = self._results(inputs)
            count = self.mapper.num_described
            with self.mapper.active():
                got = self._results(inputs)
            if inputs is self.padded and self.mapper.num_described == count:
                raise Refusal("its masks are not plain causal ones")
            _require_alike(got, want, "its attention gives other results without its own mask")

    def check_layers(self) -> None:
        want = self._results(self.padded, self.is_kept)
        with self.mapper.active(lambda: self.is_scored), _NoCounting():
            got = self._results(self.padded, self.is_kept)
        if not self.mapper.num_skipped:
            raise Refusal("its outputs or its cache need full rows")
        _require_alike(got, want, "its layers mix tokens outside attention")

    def check_loss(self) -> None:
        core = self.structure.core
        if self.structure.embedding_and_head[1] is None:
            raise Refusal("its loss is not a language model's")
        inputs = self.padded | {"labels": self.labels, "use_cache": False}
        want = core(**inputs).loss
        with self.mapper.active(lambda: self.is_scored):
            got = core(**inputs).loss
        # Tight, since padding may have a small weight in it.
        if not is_close(got, want, 1e-6 if got.is_cpu else 1e-4):
            raise Refusal("its loss reads padded positions")

    def _results(self, inputs: dict[str, Tensor], is_read: Tensor | None = None) -> list[Tensor]:
        """The last hidden state, and its gradient at the first layer."""
        leaves = []

        def cut(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            leaves.append(hidden_input(args, kwargs).detach().requires_grad_())
            return with_hidden_input(args, kwargs, leaves[0].clone())

        with self.structure.layers[0].register_forward_pre_hook(cut, with_kwargs=True, prepend=True):
            hidden = self.structure.base(**inputs, use_cache=False)[0]
        hidden = hidden if is_read is None else hidden[is_read]
        return [hidden, *_gradients(hidden, leaves)]


@calls_foreign_code
def _gradients(hidden: Tensor, leaves: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(hidden.sin().sum(), leaves)


def _require_alike(got: list[Tensor], want: list[Tensor], otherwise: str) -> None:
    if not all(is_close(*pair, _TOLERANCE) for pair in zip(got, want, strict=True)):
        raise Refusal(otherwise)


class _NoCounting(TorchFunctionMode):
    """A layer that numbers its tokens itself may use that only at long positions, which a trial doesn't reach."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and len(result) == _NUM_KEPT:
            raise Refusal("its layers take positions from their input's shape")
        return result
