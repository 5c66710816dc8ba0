"""Finds by trial whether a model's attention can do without masks, and which tokens its layers can leave out."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from strategies.modules.experts import find_experts
from strategies.modules.stack import ModelStructure, hidden_input, with_hidden_input
from strategies.refusal import Refusal
from strategies.tensors.token_map import TokenMap
from strategies.trials import randomness
from strategies.trials.harness import Failure, attempt, calls_foreign_code, is_close, run_trial
from trainer_ext.model.fast_paths.attention_functions import is_flash
from trainer_ext.model.fast_paths.readers import Reader
from trainer_ext.model.fast_paths.token_mapper import Shortcuts, TokenMapper
from trainer_ext.model.trials.light_copy import light_copy
from trainer_ext.upstream import modeling

_TOLERANCE = 2e-3  # TF32 stays below it, and a token that leaks into another row is far above
_REAL = [[1] * 7 + [0] * 4, [0] * 3 + [1] * 8, [1] * 7 + [0] * 4]  # with the left pad that is scored, 23 are kept
_NUM_KEPT = 23
_PACKED = [[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 1], list(range(11))]
# Zeros are padding. Two rows branch after eight tokens. The third has the first's tokens, in other columns.
_STEM = [3, 8, 6, 4, 9, 7, 5, 3]
_SHARING = [[*_STEM, 4, 5, 6, 0], [*_STEM, 7, 8, 0, 0], [0, *_STEM, 4, 5, 9], [0, *_STEM, 6, 3, 4]]
_SKIPPING = Shortcuts(Reader.NEXT_TOKENS)


@dataclass(frozen=True)
class TokenVerdict:
    """Each field is why not, or None. `layers` needs `attention`, and the others need both."""

    attention: str | None = None
    layers: str | None = None
    loss: str | None = None  # the model's own reads only positions with a label, or a classifier only the pooled ones
    prefixes: str | None = None
    routers: str | None = None  # their logits can be spread over the rows afterwards

    def without_layers(self, reason: str) -> "TokenVerdict":
        return self if self.layers else TokenVerdict(self.attention, reason, reason, reason, reason)


def try_token_map(structure: ModelStructure, device: torch.device) -> TokenVerdict:
    unproved = ["attention", "layers", "loss", "prefixes", "routers"]
    reasons = {}

    def check_in_turn() -> None:
        trial = _Trial(structure, device)
        for check in (trial.check_attention, trial.check_layers):
            check()
            unproved.pop(0)
        for check in (trial.check_loss, trial.check_prefixes, trial.check_routers):
            outcome = attempt(check)
            reasons[unproved.pop(0)] = outcome.reason if isinstance(outcome, Failure) else None

    failure = run_trial(check_in_turn, device)
    return TokenVerdict(**reasons, **dict.fromkeys(unproved, failure.reason if isinstance(failure, Failure) else None))


class _Trial:
    def __init__(self, structure: ModelStructure, device: torch.device) -> None:
        config = structure.config
        if len(structure.stacks) != 1 or config is None or getattr(config, "sub_configs", None):
            raise Refusal("the model is not one stack of text layers")
        if len(set((getattr(structure.core, "hf_device_map", None) or {}).values())) > 1:
            raise Refusal("its device_map spreads it over several devices")
        own = modeling.attention_if_any(config)
        if own != "sdpa" and not is_flash(own):
            raise Refusal('its attn_implementation is neither "sdpa" nor flash attention')
        self.device = device
        self.structure = ModelStructure.of(light_copy(structure.core, device))
        setattr(self.structure.config, modeling.ATTENTION, "sdpa")  # flash attention runs neither here nor in fp32
        if len(self.structure.layers) != len(structure.layers):
            raise Refusal("its adapter has layers of its own")
        self.mapper = TokenMapper(self.structure, TokenMap())
        has_router_logits = getattr(config, "output_router_logits", False)
        self.flags = {"output_router_logits": False} if has_router_logits else {}  # `check_routers` is for those
        is_real = torch.tensor(_REAL, device=device)
        ids = 3 + torch.arange(is_real.numel(), device=device).view_as(is_real) * 5 % 7
        self.padded = {"input_ids": ids, "attention_mask": is_real}
        self.packed = {"input_ids": ids, "position_ids": torch.tensor(_PACKED, device=device)}
        self.labels = ids.where(is_real > 0, -100)
        self.is_kept = is_real.bool() | F.pad(is_real[:, 1:].bool(), (0, 1))

    def check_attention(self) -> None:
        for inputs in (self.padded, self.packed):
            want = self._results(inputs)
            count = self.mapper.num_described
            with self.mapper.active(Shortcuts()):
                got = self._results(inputs)
            if inputs is self.padded and self.mapper.num_described == count:
                raise Refusal("its masks are not plain causal ones")
            _require_alike(got, want, "its attention gives other results without its own mask")

    def check_layers(self) -> None:
        want = self._results(self.padded, self.is_kept)
        with self.mapper.active(_SKIPPING), _NoCounting():
            got = self._results(self.padded, self.is_kept)
        if not self.mapper.num_skipped:
            raise Refusal("its outputs or its cache need full rows")
        _require_alike(got, want, "its layers mix tokens outside attention")

    def check_loss(self) -> None:
        core = self.structure.core
        if self.mapper.is_classifier:
            self._check_pooling()
            return
        if self.structure.embedding_and_head[1] is None:
            raise Refusal("its loss is not a language model's")
        inputs = self.padded | {"labels": self.labels, "use_cache": False}
        want = core(**inputs).loss
        with self.mapper.active(replace(_SKIPPING, spreads_router_logits=True)):
            got = core(**inputs).loss
        # Tight, since padding may have a small weight in it.
        if not is_close(got, want, 1e-6 if got.is_cpu else 1e-4):
            raise Refusal("its loss reads padded positions")

    def check_prefixes(self) -> None:
        """With the positions that the model gives its rows, and with positions that skip the padding."""
        ids = torch.tensor(_SHARING, device=self.device)
        is_real = ids > 0
        padded = {"input_ids": ids, "attention_mask": is_real.long()}
        for inputs in (padded, padded | {"position_ids": (is_real.cumsum(1) - 1).clamp(min=0)}):
            state = randomness.get_state(self.device)
            want = self._results(inputs, is_real)
            if not torch.equal(state, randomness.get_state(self.device)):
                raise Refusal("it draws random numbers for each row")
            with self.mapper.active(replace(_SKIPPING, may_share=lambda: True)):
                got = self._results(inputs, is_real)
                shared = self.mapper.last_shared
            if shared is None:
                raise Refusal("its layers get more than tokens")
            # The first slot of a shared token gets the gradients of all its slots.
            slots, tokens = shared.slots.to(self.device), shared.tokens.to(self.device)
            for results in (want, got):
                by_slot = results[1].flatten(0, 1)
                results[1] = torch.zeros_like(by_slot).index_add(0, tokens, by_slot[slots])
            _require_alike(got, want, "its rows' equal beginnings get other hidden states")

    def check_routers(self) -> None:
        if not find_experts(self.structure.core):
            raise Refusal("it has no routers")
        inputs = self.padded | {"use_cache": False, "output_router_logits": True}
        want = self.structure.core(**inputs)
        with self.mapper.active(replace(_SKIPPING, spreads_router_logits=True)):
            got = self.structure.core(**inputs)
        if not got.get("router_logits") or got.get("aux_loss") is None:
            raise Refusal("it has no auxiliary loss")
        for one, other in zip(got.router_logits, want.router_logits, strict=True):
            if one.shape != other.shape or one.shape[:-1].numel() != self.is_kept.numel():
                raise Refusal("its routers' logits have no row for each token")
            kept = [each.flatten(0, -2)[self.is_kept.flatten()] for each in (one, other)]
            _require_alike(kept[:1], kept[1:], "its routers mix tokens")
        if not is_close(got.aux_loss, want.aux_loss, 1e-6 if got.aux_loss.is_cpu else 1e-4):
            raise Refusal("its auxiliary loss counts padding")

    def _check_pooling(self) -> None:
        """The padding's ids are not the configuration's, and then they are, so both kinds of position get pooled."""
        ids, is_real = self.padded["input_ids"], self.padded["attention_mask"] > 0
        self.structure.config.pad_token_id = 0
        for each in (ids, ids.where(is_real, 0)):
            inputs = self.padded | {"input_ids": each, "use_cache": False}
            want = self.structure.core(**inputs).logits
            with self.mapper.active(Shortcuts(Reader.ANY_OUTPUT)):
                got = self.structure.core(**inputs).logits
            _require_alike([got], [want], "its score reads padded positions")

    def _results(self, inputs: dict[str, Tensor], is_read: Tensor | None = None) -> list[Tensor]:
        """The last hidden state, and its gradient at the first layer."""
        leaves = []

        def cut(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            leaves.append(hidden_input(args, kwargs).detach().requires_grad_())
            return with_hidden_input(args, kwargs, leaves[0].clone())

        with self.structure.layers[0].register_forward_pre_hook(cut, with_kwargs=True, prepend=True):
            hidden = self.structure.base(**inputs, use_cache=False, **self.flags)[0]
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
