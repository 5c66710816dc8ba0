"""Copies a batch for a loss that is run more than once."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from strategies import compat
from strategies.tensors.host_copy import known_values, note_values


def fresh_copy(inputs: Any) -> Any:
    """A loss may pop labels or mask tokens in place, and its next run must start from the same batch."""
    entries = dict(inputs) if isinstance(inputs, Mapping) else {}
    in_graphs = [each for each in compat.tree_leaves(entries) if isinstance(each, Tensor) and not each.is_leaf]
    copied = copy.deepcopy(inputs, {id(each): each for each in in_graphs})  # torch refuses to copy those
    for name, value in entries.items():
        if isinstance(value, Tensor) and (on_host := known_values(value)) is not None:
            note_values(copied[name], on_host)
    return copied
