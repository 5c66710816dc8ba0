"""`use_liger_kernel`, which `Trainer` applies as training begins, and so after the model was split."""

from collections.abc import Callable

from transformers import TrainingArguments

from strategies.layers.linear import split_layer_of
from strategies.strategy import SplitModel


def make_room_for_liger(split: SplitModel, args: TrainingArguments) -> Callable[[], None]:
    """Liger's loss would read a part of the head, so ours serves in its place.

    Returns the call that puts back any split layer that Liger has replaced.
    """
    if "fused_linear_cross_entropy" not in (given := args.liger_kernel_config or {}):
        args.liger_kernel_config = {"fused_linear_cross_entropy": False, **given}
    model = split.structure.model
    needed = {module: module.forward for module in model.modules() if split_layer_of(module) and module is not model}

    def restore() -> None:
        for module, forward in needed.items():
            if vars(module).get("forward") is not forward:
                split.patches.set(module, "forward", forward, "Liger's would take a part for the whole")

    return restore
