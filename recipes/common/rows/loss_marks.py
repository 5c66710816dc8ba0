"""The keys by which data says whether a row or a turn is to be learned."""

import contextlib
import re
from typing import Any

# As in `is_trainable`, `doTrain` and `use_for_training`. Keys are matched without their separators.
_PREFIX = "(?:is|do|should|has|compute|calculate|step|usefor|usein|includein)?"
# True or 1 means "learn this".
_LEARN = re.compile(
    f"{_PREFIX}(?:weight|loss(?:weight|scale|mask)?|train(?:ing|able|on)?|learn(?:able)?|labels?|ktotag)"
)
# True or 1 means "don't".
_SKIP = re.compile(f"{_PREFIX}(?:masked|ignored?|skip|exclude|(?:skip|ignore|no)(?:loss|train(?:ing)?))")
_SPELLINGS = {"true": True, "yes": True, "false": False, "no": False}
_ABOUT_THE_LOSS = re.compile(r"(?:^|[_ -])(?:loss|train|weight|mask)")


def is_learned(key: str, value: Any) -> bool | None:
    """None unless the key is a known mark and its value is a yes or a no."""
    key = re.sub("[_ -]", "", key)
    means_skip = bool(_SKIP.fullmatch(key))
    if not (means_skip or _LEARN.fullmatch(key)):
        return None
    flag = _as_flag(value)
    return None if flag is None else flag != means_skip


def is_about_the_loss(key: str) -> bool:
    return bool(_ABOUT_THE_LOSS.search(key))


def is_list_of_marks(key: str, value: Any) -> bool:
    """As where a row has a label for each of its turns."""
    if not isinstance(value, list):
        return False
    # Numbers under `labels` may be a text's classes.
    return is_about_the_loss(key) or any(each is False and is_learned(key, each) is not None for each in value)


def _as_flag(value: Any) -> bool | None:
    """A table spells its values as text."""
    if not isinstance(value, str | int | float):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        return {0.0: False, 1.0: True}.get(float(value))
    return _SPELLINGS.get(str(value).strip().lower())
