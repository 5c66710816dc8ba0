"""`torch_compile`, layer by layer and inside the hooks that gather weights. Alike layers share one graph."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments

from strategies import compat
from strategies.layers.linear import SplitLayer
from strategies.strategy import SplitModel


def compile_layers(split: SplitModel, args: TrainingArguments) -> None:
    settings: dict[str, Any] = {"backend": str(args.torch_compile_backend), "mode": args.torch_compile_mode}
    is_split = split.state.tokens.are_split or any(placement.splits for placement in split.placements)
    if settings["backend"] == "inductor" and is_split:
        # Ranks with uneven shares would order their collectives differently.
        settings["options"] = compat.inductor_options(settings.pop("mode")) | {"reorder_for_peak_memory": False}
    for module in split.structure.model.modules():
        forward: Any = vars(module).get("forward")
        if isinstance(forward, SplitLayer) or type(forward).__module__.startswith("strategies."):
            # The compiler ties a graph to a callable object, but only to a method's code, which all layers share.
            split.patches.set(module, "forward", forward.__call__, "alike layers share a graph")
    for module in split.structure.layers or [split.structure.model]:
        compiled = CompiledForward(module, split, settings)
        split.patches.set(module, "forward", compiled, "torch_compile", rewrap=compiled.wrap)


class CompiledForward(SplitLayer):
    """An object and no closure, so that a copy of the model computes with its own weights."""

    def __init__(self, module: nn.Module, split: SplitModel, settings: dict[str, Any]) -> None:
        super().__init__(module, split.state)
        self.own_forward = vars(module).get("forward")
        self.settings = settings
        self.__signature__ = inspect.signature(module.forward)  # Trainer chooses a batch's columns by it
        self.is_eager = False  # the weight guard must see its calls
        self._compiled: Any = None

    def wrap(self, own_forward: Any) -> None:
        self.own_forward = own_forward

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The modules of a layer that runs whole change between calls, and the graph would not notice.
        if self.is_eager or self.module in self.state.whole:
            return _forward(self, (), args, kwargs)
        if self._compiled is None:
            compat.reinsert_hooks(self.module)
            self._compiled = torch.compile(_forward, **self.settings)
        tokens = self.state.tokens
        with compat.compile_settings():
            return self._compiled(self, (tokens.cut_length, *tokens.shape) if tokens.are_split else (), args, kwargs)


def _forward(layer: CompiledForward, sizes: tuple[int, ...], args: Any, kwargs: dict[str, Any]) -> Any:
    if sizes:  # the compiler takes a number for a constant unless it is an argument
        layer.state.tokens.cut_length = sizes[0]
        layer.state.tokens.shape = sizes[1:]
    if layer.own_forward is not None:
        return layer.own_forward(*args, **kwargs)
    return type(layer.module).forward(layer.module, *args, **kwargs)  # sharding changes the class
