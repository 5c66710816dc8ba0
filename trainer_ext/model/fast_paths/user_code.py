"""What the user's code in a model rules out, now. A callback may change the model at any time."""

import inspect

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from strategies.layers.linear import split_layer_of
from strategies.modules.known_code import CodeWatch, Kind, UnknownCode
from strategies.modules.outline import all_modules
from strategies.refusal import Refusal
from strategies.strategy import SplitModel
from trainer_ext.upstream import internals
from trainer_ext.upstream.checks import is_available
from trainer_ext.upstream.parts import Feature


class UserCode:
    """`at_start` is what was unknown before we patched the model, since a patch may hide the `forward` below it."""

    def __init__(self, split: SplitModel, at_start: dict[nn.Module, UnknownCode]) -> None:
        self._structure = split.structure
        self._layout = split.placements.topology.layout
        self._in_layers = {module for layer in split.structure.layers for module in all_modules(layer)}
        self._tried = set(all_modules(split.structure.model))
        self._hidden = {module: code for module, code in at_start.items() if not code.is_hook}
        self._can_fuse_loss = is_available(Feature.FUSED_LOSS)
        self._watch = CodeWatch(split.structure.model)
        self.refresh()

    def refresh(self) -> None:
        functions = {"attention": ALL_ATTENTION_FUNCTIONS["sdpa"], "mask": ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]}
        functions["loss"] = internals.ForCausalLMLoss if self._can_fuse_loss else None
        if not self._watch.refresh(functions):
            return
        unknown = dict(self._watch.modules)
        if self._layout.splits_model:  # any other model has no patch on it now, and new modules bring new trials
            added = UnknownCode(Kind.ATTRIBUTE, "a module that was added")
            unknown |= dict.fromkeys(set(all_modules(self._structure.model)) - self._tried, added)
            self._refuse_late_code(unknown)
            unknown |= self._hidden
        is_known = self._watch.functions
        embedding, head = self._structure.embedding_and_head
        before_layers = set(all_modules(embedding)) if embedding is not None else set()

        self.modules = unknown
        self.is_present = bool(unknown)
        self.changes_classes = any(code.kind is Kind.CLASS for code in unknown.values())
        self.changes_loss = not is_known["loss"]
        self.sees_logits = not unknown.keys().isdisjoint([head, self._structure.core, self._structure.model])
        self.sees_masks = not (is_known["attention"] and is_known["mask"]) or any(map(_may_take_mask, unknown))
        self.sees_padding = next((code.name for module, code in unknown.items() if module not in before_layers), None)
        if not is_known["attention"] or not is_known["mask"]:
            self.sees_padding = "your attention function"

    def _refuse_late_code(self, unknown: dict[nn.Module, UnknownCode]) -> None:
        """The split was planned for the code that was there."""
        splits_layers = self._layout.tensor * self._layout.context > 1
        for module, code in unknown.items():
            if code.is_hook or module in self._hidden:
                continue
            is_bypassed = code.kind is Kind.CLASS and split_layer_of(module) is not None
            is_in_layers = module in self._in_layers or module not in self._tried
            if is_bypassed or (splits_layers and is_in_layers):
                raise Refusal(
                    f"The code of a {type(module).__name__} changed after the model was split ({code.name}). "
                    "Make the change before you build the trainer."
                )


def _may_take_mask(module: nn.Module) -> bool:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return any("mask" in each.name or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)
