"""How long a row may be."""

from recipes.common.mistakes import Mistake

MAX_ROW_CHARACTERS = 10_000_000


def too_long(place: str) -> Mistake:
    return Mistake(
        f"{place}: this row is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Split it, or look for a quote that is never closed."
    )


def least_size(raw: str) -> int:
    """At most the number of characters that `raw` spells, whatever its quotes and escapes.

    A reader gives up by this before it has parsed a row. The parsed row is then counted exactly.
    """
    return max(len(raw) // 2 - 3 * raw.count("\\u"), len(raw) // 12)
