"""Text from a user's data, made safe to print."""

import re

# Control characters, which a terminal would obey, and those that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spells those characters out as JSON does, so that JSON stays valid. Tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
