"""Where a model's tensor plan comes from: the user, the registry, a trial, or the model's configuration."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from torch import nn

from strategies import registry
from strategies.modules.stack import ModelStructure
from strategies.refusal import Refusal, refuse
from strategies.tensor.experts import has_stacked_experts
from strategies.tensor.plan import TensorPlan
from strategies.tensor.search.finder import Finder
from strategies.tensor.styles import (
    StyledModule,
    how_to_register,
    match_styles,
    own_styles,
    read_plan,
    registered_styles,
)
from strategies.trials.harness import Failure, run_trial


class PlanChooser:
    """`given` is the user's plan. `finder` records the model, which is done at most once and only if it is needed."""

    def __init__(
        self, structure: ModelStructure, given: Mapping[str, str] | None, finder: Callable[[], Finder]
    ) -> None:
        self.structure = structure
        self.given = given
        self._make_finder = finder

    def choose(self, degree: int, *, splits_tokens: bool, splits_experts: bool = True) -> TensorPlan:
        plan = self._choose(degree, splits_tokens, splits_experts)
        refuse(
            f"With sequence_parallel, the style {linear.style!r} needs a layer registered as 'sequence_{linear.style}'."
            for layer in plan.values()
            for linear in layer.linears
            if linear.splits_tokens and registry.find("layer", f"sequence_{linear.style}") is None
        )
        if splits_tokens and not any(layer.tokens for layer in plan.values()):
            raise Refusal(
                f"In a trial, every layer of {type(self.structure.core).__name__} needed whole rows, so "
                "sequence_parallel would split nothing. Set sequence_parallel=False."
            )
        return plan

    def _choose(self, degree: int, splits_tokens: bool, splits_experts: bool) -> TensorPlan:
        base = self.structure.base
        if styles := self.given or registered_styles(base, is_unknown=self.structure.is_unknown):
            matched = match_styles(base, styles)
            read = functools.partial(read_plan, self.structure, matched, degree, splits_tokens)
            if not self.given:  # a registered plan spares the trial, if its styles can be read by themselves
                with contextlib.suppress(Refusal):
                    return read()
            return self._follow(matched, degree, splits_tokens, splits_experts) or read()
        found = self._find(degree, None, splits_tokens, splits_experts)
        if isinstance(found, Failure):
            cause = found.reason
        elif any(layer.experts or list(layer.linears) for layer in found.values()):
            return found
        else:
            cause = f"it has no linear layer that {degree} ranks could share"
        if styles := own_styles(base):
            with contextlib.suppress(Refusal):
                return read_plan(self.structure, match_styles(base, styles), degree, splits_tokens)
        name = type(base).__name__
        raise Refusal(f"There is no tensor plan for {name}, and a trial found none: {cause}. {how_to_register(base)}")

    def _follow(
        self, matched: list[StyledModule], degree: int, splits_tokens: bool, splits_experts: bool
    ) -> TensorPlan | None:
        """The styles say which modules to split, and a trial finds how. None unless it splits them all."""
        experts = {each.module for each in matched if has_stacked_experts(each.module)}
        named = {
            each.module: each
            for each in matched
            if each.role in ("column", "row", "lone") and each.module not in experts
        }
        styles = {module: each.style for module, each in named.items()}
        plan = self._find(degree, styles, splits_tokens, splits_experts and bool(experts))
        if isinstance(plan, Failure):
            return None
        for block in (block for layer in plan.values() for block in layer.blocks):
            for linear, role in ((block.row, "row"), *((column, "column") for column in block.all_columns)):
                if linear.module in named and named[linear.module].role != role:
                    return None
                linear.style = styles.get(linear.module, role).removeprefix("fused_")
        split = {linear.module for layer in plan.values() for linear in layer.linears}
        return plan if (split or experts) and named.keys() <= split else None

    def _find(
        self, degree: int, styles: Mapping[nn.Module, str] | None, splits_tokens: bool, splits_experts: bool
    ) -> TensorPlan | Failure:
        finder = self._finder
        if isinstance(finder, Failure):
            return finder
        return run_trial(
            lambda: finder.find(degree, styles, splits_tokens=splits_tokens, splits_experts=splits_experts)
        )

    @functools.cached_property
    def _finder(self) -> Finder | Failure:
        if not self.structure.stacks:
            return Failure("it has no stack of layers (an nn.ModuleList of a class that `_no_split_modules` names)")
        if not hasattr(self.structure.config, "is_encoder_decoder"):
            return Failure("it has no transformers `config`, from which a trial makes up its inputs")
        return run_trial(self._make_finder)
