"""`recompute="selective"`: a layer keeps the results of its products and its attention, and recomputes the rest."""

import functools
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from strategies import compat
from strategies.refusal import Refusal
from strategies.strategy import SplitModel

# A recomputed topk could choose other experts.
_KEPT = (
    *("multiply", "mm", "addmm", "_grouped_mm", "topk", "attend_in_turn", "_varlen_attn"),
    *("sum_over_group", "to_rows", "to_tokens"),
)


def recompute_selectively(split: SplitModel) -> None:
    if not getattr(split.structure.core, "supports_gradient_checkpointing", False):
        raise Refusal(f"{type(split.structure.core).__name__} has no activation checkpointing. Leave recompute out.")
    split.structure.core.activation_checkpointing_enable(
        activation_checkpointing_kwargs={"use_reentrant": False, "context_fn": _contexts}
    )


def _policy(_: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = compat.name_of(operator)
    is_kept = name in _KEPT or name.startswith("_scaled_dot_product")
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


_contexts = functools.partial(create_selective_checkpoint_contexts, _policy)
