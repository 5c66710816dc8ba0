"""A padding batch has no weight, also in the backward passes that a user's loss starts by itself."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from strategies import compat


class WeightlessBackward(TorchFunctionMode):
    """Inside, `backward` runs all its nodes and collectives, from a gradient of zero."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            with torch.enable_grad():  # an autograd function's forward may be the caller
                args = (compat.tree_map_only(Tensor, lambda root: root * 0, args[0]), *args[1:])
        return func(*args, **kwargs or {})
