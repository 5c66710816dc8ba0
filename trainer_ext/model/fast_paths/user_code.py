"""What the user's code in a model rules out, now. A callback or a loss may change the model at any time."""

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from strategies.mesh.collectives import Group
from strategies.modules.known_code import CodeWatch, Kind, UnknownCode
from strategies.modules.outline import all_modules
from strategies.modules.stack import may_take_mask
from strategies.refusal import Refusal
from strategies.strategy import SplitModel
from trainer_ext.upstream import internals, modeling
from trainer_ext.upstream.checks import is_available
from trainer_ext.upstream.parts import Feature

_ATTENTION = UnknownCode(Kind.ATTRIBUTE, "your attention function")
_ADDED = UnknownCode(Kind.ATTRIBUTE, "a module that was added")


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
        self._elsewhere = [False] * 6  # what `_own_facts` were on any rank, when the ranks last compared them
        self.refresh()

    def refresh(self) -> None:
        if self._watch.refresh(self._functions()):
            self._judge()
            self._publish()

    def agree(self, group: Group) -> None:
        """A logger may hook the model on one rank alone. The others must then leave the same work in. Collective."""
        self._elsewhere = group.any(self._own_facts)
        self._publish()

    def _functions(self) -> dict[str, object]:
        config = self._structure.config
        chosen = modeling.attention_if_any(config)
        name = chosen if chosen in ALL_ATTENTION_FUNCTIONS else "sdpa"
        return {
            "attention": ALL_ATTENTION_FUNCTIONS[name],
            "mask": ALL_MASK_ATTENTION_FUNCTIONS.get(name),
            "loss": internals.ForCausalLMLoss if self._can_fuse_loss else None,
        }

    def _judge(self) -> None:
        structure = self._structure
        unknown = dict(self._watch.modules)
        if self._layout.splits_model:  # any other model has no patch on it now, and new modules bring new trials
            unknown |= dict.fromkeys(set(all_modules(structure.model)) - self._tried, _ADDED)
            self._refuse_late_code(unknown)
            unknown |= self._hidden
        is_known = self._watch.functions
        self.modules = unknown
        self.changes_classes = any(code.kind is Kind.CLASS for code in unknown.values())
        # The code that may read or replace a module's tensors.
        self.readers = {module: code for module, code in unknown.items() if code.kind is not Kind.BLIND_HOOK}
        if not (is_known["attention"] and is_known["mask"]):
            self.readers |= dict.fromkeys(structure.layers or [structure.model], _ATTENTION)

        embedding, head = structure.embedding_and_head
        before_layers = set(all_modules(embedding)) if embedding is not None else set()
        names = (code.name for module, code in self.readers.items() if module not in before_layers)
        self._reader_of_padding = next(names, None)
        at_head = [self.readers[each] for each in (head, structure.core, structure.model) if each in self.readers]
        self._own_facts = [
            bool(unknown or self.readers),
            not is_known["loss"],
            bool(at_head),
            any(code.is_hook for code in at_head),
            any(map(may_take_mask, self.readers)),
            self._reader_of_padding is not None,
        ]

    def _publish(self) -> None:
        facts = map(max, self._own_facts, self._elsewhere)
        self.is_present, self.changes_loss, self.sees_logits, self.hooks_logits, self.sees_masks, padding = facts
        self.sees_padding = (self._reader_of_padding or "code on another rank") if padding else None

    def _refuse_late_code(self, unknown: dict[nn.Module, UnknownCode]) -> None:
        """Our own `forward` would pass it by, or it has wrapped one that works on a part."""
        splits_layers = self._layout.tensor * self._layout.context > 1
        for module, code in unknown.items():
            if code.is_hook or module in self._hidden:
                continue
            is_bypassed = code.kind is Kind.CLASS and "forward" in vars(module) and module is not self._structure.model
            is_in_layers = module in self._in_layers or module not in self._tried
            if is_bypassed or (splits_layers and is_in_layers and code.kind is Kind.ATTRIBUTE):
                raise Refusal(
                    f"The code of a {type(module).__name__} changed after the model was split ({code.name}). "
                    "Make the change before you build the trainer."
                )
