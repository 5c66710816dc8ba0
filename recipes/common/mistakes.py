"""A user's mistake ends the program with one message, not with a traceback from each rank."""

import contextlib
import difflib
import os
import time
from collections.abc import Iterable, Iterator, Mapping

from recipes.common.printing import printable

_TRACEBACK_SWITCH = "TRAINER_EXT_TRACEBACK"


class Mistake(ValueError):
    """Something wrong in a file or a setting. The message names the place, the cause and the fix."""


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        if os.environ.get(_TRACEBACK_SWITCH) == "1":
            raise
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # rank 0 most likely says the same, and the launcher then stops this rank
        hint = "" if isinstance(error, Mistake) else f"\n({_TRACEBACK_SWITCH}=1 shows the traceback.)"
        raise SystemExit(printable(f"error: {error}{hint}")) from None


def refuse(problems: Mapping[str, object]) -> None:
    """Raises all the messages whose condition holds, at once."""
    if found := [message for message, applies in problems.items() if applies]:
        raise Mistake("\n".join(found))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Only for a slip of the hand. Dashes don't count, or all short flags would look alike."""
    spellings = {each.lower().lstrip("-"): each for each in known}
    nearest = difflib.get_close_matches(name.lower().lstrip("-"), spellings, n=1, cutoff=0.75)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""
