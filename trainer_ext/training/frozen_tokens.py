"""Lets reference, teacher and reward models skip padding and share prefixes, whether or not they are split."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from strategies.mesh.collectives import Group
from strategies.modules.known_code import CodeWatch
from strategies.modules.stack import ModelStructure
from strategies.tensors.token_map import TokenMap
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.fast_paths.readers import Reader
from trainer_ext.model.fast_paths.selection import judge_tokens
from trainer_ext.model.fast_paths.token_shortcuts import TokenShortcuts
from trainer_ext.model.guards.refusals import is_split


class _AnyUnknownCode:
    """In a frozen model it turns all of these shortcuts off, wherever it is."""

    def __init__(self, model: nn.Module, had_some: bool, ranks: Group) -> None:
        """`had_some`: before the model was split, which may have hidden it. `ranks` must all keep the same tokens."""
        self._ranks = ranks
        self._watch = CodeWatch(model)
        self._had_some = had_some
        self.is_present = self.sees_masks = True
        self.sees_padding: str | None = None

    def refresh(self) -> None:
        """Collective, since a logger may hook the model on one rank alone."""
        watch = self._watch
        watch.refresh({"attention": ALL_ATTENTION_FUNCTIONS["sdpa"], "mask": ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]})
        has_some = self._had_some or bool(watch.modules) or not all(watch.functions.values())
        self.is_present = self.sees_masks = self._ranks.any([has_some])[0]
        self.sees_padding = "your code" if self.is_present else None


class FrozenTokens:
    def __init__(self, options: ParallelOptions, args: Any) -> None:
        # `True` speaks of the trained model. It says nothing of another model's code, and refuses none.
        self.options = dataclasses.replace(options, skip_padding=None if options.skip_padding else options.skip_padding)
        self.is_asked_to_skip = bool(options.skip_padding)
        self.args = args
        self.shortcuts: dict[nn.Module, TokenShortcuts] = {}

    def add(self, model: nn.Module, trained: nn.Module) -> None:
        """Once it has been split, if it is to be."""
        structure = ModelStructure.of(model)
        calls = vars(model).get("_frozen_calls")
        is_apart = set(structure.layers).isdisjoint(trained.modules())
        if model in self.shortcuts or not (isinstance(structure.core, PreTrainedModel) and is_apart):
            return
        if calls is not None:
            own = calls.parallel.fast_paths.tokens
            tokens, verdict, had_unknown_code = own.mapper.tokens, own.verdict, own.code.is_present
        elif not is_split(model):
            tokens, verdict, had_unknown_code = TokenMap(), judge_tokens(structure, ParallelOptions(), self.args), False
        else:
            return
        if not verdict.layers:
            code = _AnyUnknownCode(model, had_unknown_code, calls.parallel.topology.cpu_model if calls else Group())
            self.shortcuts[model] = TokenShortcuts(structure, tokens, verdict, code, self.options)

    @contextlib.contextmanager
    def active(self, reader: Reader) -> Iterator[None]:
        if reader is Reader.MODELS_LOSS:  # which calls no other model, so a user's code does
            reader = Reader.USERS_CODE
        if reader is Reader.USERS_CODE and self.is_asked_to_skip:
            reader = Reader.MODELS_LOSS  # in the calls that have labels
        with contextlib.ExitStack() as stack:
            for each in self.shortcuts.values():
                each.code.refresh()
                stack.enter_context(each.active(reader))
            yield
