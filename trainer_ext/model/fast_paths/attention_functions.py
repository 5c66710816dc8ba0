"""The attention functions that a model calls, through transformers' registry, while its masks are described."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from strategies.ops.attention import attend
from strategies.refusal import Refusal
from strategies.tensors.token_map import Runs
from trainer_ext.model.fast_paths.kept_tokens import DescribedMask, LayerMask
from trainer_ext.upstream import modeling


def is_flash(implementation: str | None) -> bool:
    return implementation is not None and "flash" in implementation and not implementation.startswith("paged")


def in_place_of_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    mask = attention_mask.for_rows if isinstance(attention_mask, DescribedMask) else attention_mask
    if not isinstance(mask, LayerMask):
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("position_bias") is not None or kwargs.get("softcap") is not None:
        raise Refusal("its attention changes the scores")
    return attend(query, key, value, mask.documents, kwargs.get("scaling"), kwargs.get("dropout", 0.0)), None


def around_flash(
    own: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """The model's `own` flash attention still runs, with its window and its other settings, on our runs of tokens."""
    flash = ALL_ATTENTION_FUNCTIONS[own]
    module = modeling.with_attention(module, own)  # it loads its kernel by that name
    mask = attention_mask.for_rows if isinstance(attention_mask, DescribedMask) else attention_mask
    if not isinstance(mask, LayerMask):
        return flash(module, query, key, value, attention_mask, **kwargs)

    def kernel(query: Tensor, key: Tensor, value: Tensor, queries: Runs, keys: Runs) -> Tensor:
        runs = {
            **{"cu_seq_lens_q": queries.edges, "max_length_q": queries.max_length},
            **{"cu_seq_lens_k": keys.edges, "max_length_k": keys.max_length},
            "position_ids": None,  # it would look for the runs in those
        }
        as_one_row = (each.transpose(0, 1)[None] for each in (query, key, value))
        return flash(module, *as_one_row, None, **kwargs | runs)[0][0]

    return attend(query, key, value, mask.documents, None, kernel=kernel), None
