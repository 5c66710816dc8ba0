"""Python values as strict JSON, so that reading them runs no code.

What JSON lacks is written as an object with one key, such as `{"$tuple": [0.9, 0.999]}`.
"""

import base64
import json
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from strategies.refusal import Refusal
from strategies.tensors.checksum import raw_bytes
from trainer_ext.weights.files import FileRecord, write_file
from trainer_ext.weights.remote import Location
from trainer_ext.weights.tensor_files import DTYPE_NAMES, DTYPES


def write_json(path: Location, value: Any) -> FileRecord:
    return write_file(path, [json.dumps(encode(value), allow_nan=False).encode() + b"\n"])


def read_json(path: Location) -> Any:
    return decode(path.read_text())


def decode(text: str) -> Any:
    return json.loads(text, object_hook=_decode)


def encode(value: Any) -> Any:
    match value:
        case np.generic():
            return encode(value.item())
        case float() if not math.isfinite(value):
            return {"$float": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [encode(item) for item in value]
        case tuple() | set():
            return {"$tuple" if isinstance(value, tuple) else "$set": encode(list(value))}
        case Counter():
            return {"$counter": encode(dict(value))}
        case dict() if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        case dict():
            return {"$dict": encode([list(pair) for pair in value.items()])}
        case torch.dtype():
            return {"$dtype": DTYPE_NAMES[value]}
        case torch.Tensor():
            return {
                "$tensor": [DTYPE_NAMES[value.dtype], list(value.shape), base64.b64encode(raw_bytes(value)).decode()]
            }
        case np.ndarray():
            return {"$array": encode(torch.from_numpy(value))}
    raise Refusal(
        f"The state of the optimizer or the scheduler holds a {type(value).__name__}, and a checkpoint stores data "
        "alone. Have its `state_dict` return numbers, strings, tensors and containers of them."
    )


def _tensor(content: list[Any]) -> torch.Tensor:
    dtype, shape, text = content
    data = np.frombuffer(base64.b64decode(text), np.uint8)
    return torch.tensor(data).view(DTYPES[dtype]).reshape(shape)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$tuple": tuple,
    "$set": set,
    "$counter": Counter,
    "$dict": dict,
    "$dtype": DTYPES.__getitem__,
    "$tensor": _tensor,
    "$array": torch.Tensor.numpy,
}


def _decode(fields: dict[str, Any]) -> Any:
    tag = next(iter(fields), "")
    return _DECODERS[tag](fields[tag]) if tag in _DECODERS else fields
