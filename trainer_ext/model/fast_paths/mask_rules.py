"""Reads what a mask function of transformers lets a token see, without calling it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers.masking_utils import causal_mask_function


def read_rule(function: Callable[..., Any]) -> dict[str, Any] | None:
    """transformers composes a mask from closures. None where one of them is not known to be plain."""
    if function is causal_mask_function:
        return {"is_causal": True}
    if getattr(function, "__module__", None) != causal_mask_function.__module__:
        return None
    match function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals:
        case "sliding_window_overlay", {"sliding_window": int(window)}:
            return {"window": window}
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids}:
            return {"document_ids": ids}
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:  # keeps distances within a document
            return read_rule(inner)
        case "and_masks", {"mask_functions": parts}:
            return functools.reduce(_both, map(read_rule, parts), {})  # type: ignore[arg-type,return-value]
    return None


def _both(one: dict[str, Any] | None, other: dict[str, Any] | None) -> dict[str, Any] | None:
    return None if one is None or other is None or one.keys() & other.keys() else one | other
