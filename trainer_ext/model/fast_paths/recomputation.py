"""`recompute="selective"`: a layer keeps the results of its products and its attention, and recomputes the rest."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from strategies import compat
from strategies.modules.experts import find_experts
from strategies.refusal import Refusal
from strategies.strategy import SplitModel
from trainer_ext.upstream import activation_checkpointing

# A recomputed topk could choose other experts.
_KEPT = (
    *("multiply", "mm", "addmm", "_grouped_mm", "topk", "attend_to_runs", "_varlen_attn"),
    *("sum_over_group", "to_rows", "to_tokens", "all_to_all", "share_counts"),
)


def recompute_selectively(split: SplitModel) -> None:
    if not getattr(split.structure.core, "supports_gradient_checkpointing", False):
        raise Refusal(f"{type(split.structure.core).__name__} has no activation checkpointing. Leave recompute out.")
    # Routers normalise their top-k weights in place, and experts add their biases so.
    experts = find_experts(split.structure.core).values()
    copied = ["topk"] * bool(experts) + ["_grouped_mm"] * any(getattr(each, "has_bias", False) for each in experts)
    settings = {"use_reentrant": False, "context_fn": functools.partial(_contexts, copied)}
    with split.patches.recording(split.structure.core.modules(), "selective recomputation"):
        activation_checkpointing.turn_on(split.structure.core, **settings)


def _policy(_: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = compat.name_of(operator)
    is_kept = name in _KEPT or name.startswith("_scaled_dot_product")
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


def _contexts(copied: list[str]) -> Any:
    """For the forward, and for its recomputation."""
    contexts = create_selective_checkpoint_contexts(_policy)
    return tuple(_Copying(copied).within(each) for each in contexts) if copied else contexts


class _Copying(compat.TorchDispatchMode):
    """Hands the model copies of these operators' results, so that what is kept stays as it was."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def within(self, keeping: Any) -> Iterator[None]:
        with keeping, self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return compat.tree_map_only(Tensor, Tensor.clone, result) if compat.name_of(func) in self.names else result
