"""The keys by which data says whether a row or a turn is to be learned."""

import re
from typing import Any

# True or 1 means "learn this".
_LEARN = (
    *("weight", "loss_weight", "loss", "loss_scale", "loss_mask", "step_loss_mask", "has_loss", "compute_loss"),
    *("train", "training", "trainable", "train_on", "learn", "label", "kto_tag"),
)
# True or 1 means "don't".
_SKIP = ("masked", "ignore", "skip", "skip_loss", "no_loss")
_SPELLINGS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_ABOUT_THE_LOSS = re.compile(r"(?:^|[_ -])(?:loss|train|weight|mask)")


def is_learned(key: str, value: Any) -> bool | None:
    """None unless the key is a known mark and its value is a yes or a no. A table spells those as text."""
    if key not in _LEARN + _SKIP or not isinstance(value, str | int | float):
        return None
    flag = _SPELLINGS.get(str(value).strip().lower())
    return None if flag is None else flag != (key in _SKIP)


def is_about_the_loss(key: str) -> bool:
    return bool(_ABOUT_THE_LOSS.search(key))
