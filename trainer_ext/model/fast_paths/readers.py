"""Which positions of a model's outputs its caller may read. The layers can skip the padding at all others."""

import enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.tensors.host_copy import read_on_host

_IGNORED = -100


class Reader(enum.Enum):
    """The code that calls the model, by what it reads."""

    USERS_CODE = enum.auto()  # anything, and it may hook the model during the call
    EVERY_POSITION = enum.auto()  # known code that reads padded positions
    ANY_OUTPUT = enum.auto()  # known code. Some of its calls return nothing for a padded position
    MODELS_LOSS = enum.auto()
    NEXT_TOKENS = enum.auto()  # what predicts a label, or a real token if the model is given no labels


def scored_positions(
    reader: Reader, call: dict[str, Any], is_real: Tensor, pooled: Tensor | None = None
) -> Tensor | None:
    """The positions that `reader` may read besides the real ones, on the CPU. None where it may read any.

    `call` has the model's keyword arguments. `pooled` is the position in each row that a classifier reads.
    """
    if reader in (Reader.USERS_CODE, Reader.EVERY_POSITION) or picks_columns(call):
        return None
    labels, shift_labels = call.get("labels"), call.get("shift_labels")
    if pooled is not None and labels is None:
        return F.one_hot(pooled, is_real.shape[1]).bool()
    # TRL's fused head returns log-probabilities, with zeros wherever there is no label.
    if reader is Reader.ANY_OUTPUT and not call.get("fused_lm_head"):
        return None
    given = [each for each in (labels, shift_labels) if each is not None]
    if not given or not all(isinstance(each, Tensor) and each.shape == is_real.shape for each in given):
        # Under left padding, the last pad predicts the first real token.
        return _one_earlier(is_real) if reader is Reader.NEXT_TOKENS else None
    if shift_labels is not None:
        return read_on_host(shift_labels) != _IGNORED
    # Shifted or not, since some decoders take their labels as shifted already.
    has_label = read_on_host(given[0]) != _IGNORED
    return has_label | _one_earlier(has_label)


def picks_columns(call: dict[str, Any]) -> bool:
    """Whether a model's keyword arguments list the columns for its head, which its labels then follow."""
    return isinstance(call.get("logits_to_keep"), Tensor)


def pooled_positions(ids: Tensor, pad_token_id: int | None) -> Tensor:
    """A classifier reads the last token that is not the configuration's padding, whatever the mask says."""
    is_token = torch.ones_like(ids, dtype=torch.bool) if pad_token_id is None else ids != pad_token_id
    return (torch.arange(ids.shape[1], device="cpu") * is_token).argmax(1)


def _one_earlier(flags: Tensor) -> Tensor:
    return F.pad(flags[:, 1:], (0, 1))
