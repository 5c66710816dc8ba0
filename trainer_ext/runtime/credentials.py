"""Keeps tokens, and the credentials in URLs, out of what is stored or shown."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from strategies.modules.patches import Patches

# A password may hold "/", as AWS's keys do, or "@". Digits and a slash after the colon are a port.
LOGIN = re.compile(r"(?<=://)(?P<user>[^/\s:@]*):(?!\d+/)(?P<password>[^\s@]*(?:@[^/\s@]*)*)@")
_TOKEN_AS_USER = re.compile(r"(\bhttps?://)[^/\s@]+@")
_QUERY = re.compile(r"""(://[^\s?'"]*)\?[^\s'"]*""")  # as in a signed URL
# Not every "..._token": eos_token and pad_token are words of a vocabulary.
_SECRET_NAME = re.compile(r"(.*(hub|auth|access|hf|api)_)?token|.*(password|secret|secret_\w*key|api_key)")


def without_credentials(value: Any) -> Any:
    """A copy of a text, or of a dictionary of settings."""
    if type(value) is str:
        return _QUERY.sub(r"\1", _TOKEN_AS_USER.sub(r"\1", LOGIN.sub("", value)))
    if type(value) is dict:
        return {key: None if _is_secret(key, item) else without_credentials(item) for key, item in value.items()}
    return value


@contextlib.contextmanager
def pickled_without_credentials(settings: object) -> Iterator[None]:
    """Inside, `settings` keeps its secrets for those who read them, and a pickle of it has none."""

    def reduce(protocol: int) -> Any:
        cls: Any = type(settings)
        rebuild, arguments, state, *rest = cls.__reduce_ex__(settings, protocol)
        state = {name: value for name, value in state.items() if name != "__reduce_ex__"}
        return rebuild, arguments, without_credentials(state), *rest

    with Patches() as patches:
        patches.set(settings, "__reduce_ex__", reduce, "no secret is saved")
        yield


def _is_secret(name: object, value: object) -> bool:
    is_text = isinstance(value, str) and not re.fullmatch(r"<[A-Z_]+>", value)  # as transformers masks a token
    return is_text and bool(_SECRET_NAME.fullmatch(str(name)))
