"""Gated delta layers, split by heads. The projections run on a rank's tokens, and all between them on its heads."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from strategies.context.attention import spans_of
from strategies.context.exchange import Exchange
from strategies.mesh.layout import split_evenly
from strategies.modules.overlay import Overlay
from strategies.modules.stack import hidden_input, with_hidden_input
from strategies.parameters.placements import placeholder

_PARTS = ("conv1d", "A_log", "dt_bias", "out_proj", "num_k_heads", "num_v_heads", "key_dim", "value_dim")


def can_split_heads(module: Any, degree: int) -> bool:
    """Whether it is a gated delta layer, as Qwen3.5 and Qwen3-Next have, with a key head for each rank."""
    has_parts = all(hasattr(module, name) for name in _PARTS) and "forward" not in vars(module)
    return has_parts and bool(_projections(module)) and module.num_k_heads >= degree


def _projections(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if name.startswith("in_proj_")}


class DeltaByHeads:
    """Runs the class's own forward on a shallow copy of the module, which has this rank's heads."""

    def __init__(self, module: Any, exchange: Exchange) -> None:
        self.module = module
        self.exchange = exchange
        self.heads = split_evenly(module.num_k_heads, exchange.group.size)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        length = self.exchange.tokens.cut_length
        if not length:
            return type(module).forward(module, *args, **kwargs)
        hidden = hidden_input(args, kwargs)
        is_real = kwargs.pop("attention_mask", None)
        if is_real is not None:  # the module would mask its input, which is only a placeholder below
            hidden = (hidden * is_real[..., None]).to(hidden.dtype)
        local = object.__new__(type(module))
        vars(local).update(vars(module), **self._own_heads(hidden))
        # The forward reads only its input's shape. The projections in `local` use `hidden` itself.
        whole = placeholder((len(hidden), length, hidden.shape[-1]), hidden.dtype, hidden.device)
        args, kwargs = with_hidden_input(args, kwargs, whole)
        return type(module).forward(local, *args, **kwargs)

    def _own_heads(self, hidden: Tensor) -> dict[str, Any]:
        module = self.module
        own = self.heads[self.exchange.group.rank]
        sections = [module.key_dim, module.key_dim, module.value_dim]

        def pick(weight: Tensor) -> Tensor:
            return weight.unflatten(0, (module.num_k_heads, -1))[own.start : own.stop].flatten(0, 1)

        def pick_channels(weight: Tensor | None) -> Tensor | None:
            return None if weight is None else torch.cat([pick(part) for part in weight.split(sections)])

        def project(name: str, projection: nn.Module, _: Tensor) -> Tensor:
            output = projection(hidden)
            parts = output.split(sections, -1) if name == "in_proj_qkv" else [output]  # the others lie head by head
            length = self.exchange.tokens.cut_length
            return torch.cat([self.exchange.to_rows(part, self._spans(part.shape[-1]), length) for part in parts], -1)

        def project_out(rows: Tensor) -> Tensor:
            return module.out_proj(self.exchange.to_tokens(rows, self._spans(module.value_dim), hidden.shape[1]))

        sizes = ("num_k_heads", "num_v_heads", "key_dim", "value_dim")
        convolution = module.conv1d
        return {
            **{name: getattr(module, name) // module.num_k_heads * len(own) for name in sizes},
            **{name: functools.partial(project, name, each) for name, each in _projections(module).items()},
            "out_proj": project_out,
            "conv1d": Overlay(
                convolution, weight=pick_channels(convolution.weight), bias=pick_channels(convolution.bias)
            ),
            "A_log": pick(module.A_log),
            "dt_bias": pick(module.dt_bias),
        }

    def _spans(self, width: int) -> list[tuple[int, int]]:
        return spans_of(self.heads, width // self.module.num_k_heads)
