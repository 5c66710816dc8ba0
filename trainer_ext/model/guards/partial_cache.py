"""A key-value cache holds this rank's heads, or this stage's layers. It may be used again, and its values not read."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from strategies import compat
from strategies.refusal import Refusal
from strategies.tensors.stand_in import AUTOGRAD, MEMORY, StandIn
from trainer_ext.runtime.callers import callers, home_of, is_library, is_ours, users_line

# What a user needs to copy a cache, crop it, or repeat it for several rows. The result is a part too.
_REARRANGING = {
    *("detach", "data", "clone", "contiguous", "to", "cpu", "cuda", "type_as", "__getitem__", "narrow"),
    *("expand", "repeat", "repeat_interleave", "index_select", "cat"),
}


class _CachePart(StandIn):
    also_answers = MEMORY | AUTOGRAD

    def __repr__(self) -> str:  # type: ignore[override]
        return f"this rank's part of a cache, of shape {tuple(self.shape)}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with compat.without_subclass_dispatch():
            return self.detach().clone().as_subclass(_CachePart)

    @classmethod
    def on_read(cls, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_users = _is_users_call()
        if is_users and name not in _REARRANGING:
            raise Refusal(
                f"{users_line()} reads a key-value cache, of which this rank has only its own heads or layers. Use "
                "sharding, or take the cache from the copy that trainer.gather_model() gives."
            )
        with compat.without_subclass_dispatch():
            result = func(*args, **kwargs)
            return result.as_subclass(cls) if is_users and isinstance(result, Tensor) else result


def mark_caches(*results: Any) -> None:
    """Those among `results`, or among their values."""
    for each in results:
        if isinstance(each, EncoderDecoderCache):
            mark_caches(each.self_attention_cache, each.cross_attention_cache)
        elif isinstance(each, dict | tuple):
            mark_caches(*(each.values() if isinstance(each, dict) else each))
        for layer in each.layers if isinstance(each, DynamicCache) else ():
            for name in ("keys", "values"):
                if type(tensor := getattr(layer, name, None)) is torch.Tensor:
                    setattr(layer, name, tensor.as_subclass(_CachePart))


def _is_users_call() -> bool:
    """A model's code, and the cache's own, know what they hold."""
    homes = ("torch", StandIn.__module__, __name__)
    frame = next(each for each in callers() if not home_of(each).startswith(homes))
    return not (is_ours(frame) or is_library(frame) or isinstance(frame.f_locals.get("self"), torch.nn.Module))
