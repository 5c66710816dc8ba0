"""Where a model's tensor plan comes from: the user, the registry, a trial, or the model's configuration."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from strategies import registry
from strategies.modules.stack import ModelStructure
from strategies.refusal import Refusal, refuse
from strategies.tensor.experts import has_stacked_experts
from strategies.tensor.plan import TensorPlan
from strategies.tensor.search.finder import Finder
from strategies.tensor.styles import Planned, how_to_register, match_styles, own_styles, read_plan, registered_styles


class PlanChooser:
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
        if styles := self.given or registered_styles(base):
            matched = match_styles(base, styles)
            read = functools.partial(read_plan, self.structure, matched, degree, splits_tokens)
            with contextlib.suppress(Refusal):
                if not self.given:  # a family's plan spares the trial
                    return read()
            return self._follow(matched, degree, splits_tokens, splits_experts) or read()
        if isinstance(finder := self._finder, Finder):
            plan = finder.find(degree, None, splits_tokens=splits_tokens, splits_experts=splits_experts)
            if any(layer.experts or list(layer.linears) for layer in plan.values()):
                return plan
        with contextlib.suppress(Refusal):
            if styles := own_styles(base):
                return read_plan(self.structure, match_styles(base, styles), degree, splits_tokens)
        cause = f"it has no linear layer that {degree} ranks could share" if isinstance(finder, Finder) else finder
        name = type(base).__name__
        raise Refusal(f"There is no tensor plan for {name}, and a trial found none: {cause}. {how_to_register(base)}")

    def _follow(
        self, matched: list[Planned], degree: int, splits_tokens: bool, splits_experts: bool
    ) -> TensorPlan | None:
        """The plan says what is split, and the trial how. None unless that is all of it."""
        if not isinstance(finder := self._finder, Finder):
            return None
        experts = {each.module for each in matched if has_stacked_experts(each.module)}
        named = {
            each.module: each
            for each in matched
            if each.role in ("column", "row", "lone") and each.module not in experts
        }
        styles = {module: each.style for module, each in named.items()}
        plan = finder.find(degree, styles, splits_tokens=splits_tokens, splits_experts=splits_experts and bool(experts))
        for block in (block for layer in plan.values() for block in layer.blocks):
            for linear, role in ((block.row, "row"), *((column, "column") for column in block.all_columns)):
                if linear.module in named and named[linear.module].role != role:
                    return None
                linear.style = styles.get(linear.module, role).removeprefix("fused_")
        split = {linear.module for layer in plan.values() for linear in layer.linears}
        return plan if (split or experts) and named.keys() <= split else None

    @functools.cached_property
    def _finder(self) -> Finder | str:
        """Or why there is none."""
        if not self.structure.stacks:
            return "it has no stack of layers (an nn.ModuleList of a class that `_no_split_modules` names)"
        try:
            return self._make_finder()
        except Exception as error:  # the model's own code may raise anything
            return str(error) if isinstance(error, Refusal) else f"a forward failed with {error!r}"
