"""Reads a plan of styles by module name, as a user gives or registers it. Changes nothing, and runs nothing.

A plan maps patterns of module names, relative to the base model, to these styles. transformers' names for them, such
as `colwise` and `rowwise`, work too.

| style | for |
| --- | --- |
| `column` | a linear layer split by output; in an attention module, by head |
| `fused_column` | q, k and v, or gate and up, side by side in one matrix |
| `row` | a linear layer split by input, which follows the column layers; the ranks sum its outputs |
| `shared_by_heads` | a module between column and row that all heads share, such as Qwen3's q norm |
| `norm_across_heads` | an RMS norm in that place over all heads, as in OLMo-2 |
| `tokenwise` | any other module in a layer that may safely see a part of the tokens |
| `gathered_column` | a linear layer split alone, by output |
| `scattered_row` | a linear layer split alone, by input |

transformers' other styles, such as those of experts, leave it to the probe at start-up how their modules are split.
Refused are an unknown style, a pattern that matches nothing, and a plan that splits a row and not its columns.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from strategies import registry
from strategies.layers.linear import linear_shape
from strategies.mesh.attention_heads import HeadShare, split_heads
from strategies.modules.known_code import is_known_function
from strategies.modules.stack import ModelStructure
from strategies.parameters.placements import Span, named_slots
from strategies.refusal import Refusal, refuse
from strategies.tensor.layers import ColumnLinear, RowLinear
from strategies.tensor.linears import why_not_plain
from strategies.tensor.plan import (
    Block,
    LayerPlan,
    LinearSplit,
    SpansByRank,
    TensorPlan,
    TokenPlan,
    WeightSplit,
    base_of,
    generic,
    is_norm,
)
from strategies.tensor.settings import AttributeSetting, head_counts, head_fractions, scaled

LONE_COLUMN = "gathered_column"
LONE_ROW = "scattered_row"
BY_TRIAL = "by_trial"
# transformers' names for our styles. The embedding is split whether or not a plan lists it.
_ALIASES = {
    **dict.fromkeys(("colwise", "unit_colwise"), "column"),
    **dict.fromkeys(("rowwise", "unit_rowwise", "packed_rowwise"), "row"),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), LONE_COLUMN),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), LONE_ROW),
    **dict.fromkeys(("embedding_rowwise", "embedding_colwise"), "vocabulary"),
    **dict.fromkeys(("mla_kv_a_proj", "all_reduce", "local_params", "free_full_weight", "replicate"), BY_TRIAL),
    **dict.fromkeys(("moe_tp_experts", "grouped_gemm", "ep_dispatch_experts"), BY_TRIAL),
    "packed_colwise": "fused_column",
    "replicated_with_grad_allreduce": "shared_by_heads",
    "sequence_parallel": "tokenwise",
}
_ROLES = {
    "fused_column": "column",
    "shared_by_heads": "inside",
    "norm_across_heads": "inside",
    "tokenwise": "outside",
    "vocabulary": "outside",
    LONE_COLUMN: "lone",
    LONE_ROW: "lone",
    BY_TRIAL: "trial",
}
_KEY_VALUE_NAME = re.compile(r"([kv]|key|value)(_.*)?|w[kv]")


class StyledModule(NamedTuple):
    """A module that one of a plan's patterns matches."""

    path: str
    module: nn.Module
    style: str

    @property
    def parent_path(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def is_key_value(self) -> bool:
        return _KEY_VALUE_NAME.fullmatch(self.path.rpartition(".")[2]) is not None

    @property
    def base(self) -> nn.Module:
        return base_of(self.module)

    @property
    def role(self) -> str | None:
        layer = registry.find("layer", self.style)
        if isinstance(layer, type) and issubclass(layer, ColumnLinear | RowLinear):
            return "column" if issubclass(layer, ColumnLinear) else "row"
        return _ROLES.get(self.style)


@dataclass
class _BlockDraft:
    """Column layers, the row layer that sums their work, and what lies between: an attention or an MLP."""

    row: StyledModule
    columns: list[StyledModule] = field(default_factory=list)
    inside: list[StyledModule] = field(default_factory=list)
    owner: nn.Module = field(init=False)  # the module that calls the columns

    @property
    def head_size(self) -> int | None:
        sizes = (getattr(self.owner, name, None) for name in ("head_dim", "head_size", "attention_head_size"))
        return next(filter(None, sizes), None)

    @property
    def num_units(self) -> int:
        """Query heads, or an MLP's features."""
        return linear_shape(self.row.base)[1] // (self.head_size or 1)

    @property
    def num_kv_units(self) -> int:
        return self.num_units // getattr(self.owner, "num_key_value_groups", 1)

    def sections(self, column: StyledModule) -> list[tuple[bool, int]] | None:
        """The runs of a column's features, each as (is by key-value head, features for each unit)."""
        width = linear_shape(column.base)[0]
        size = self.head_size
        if column.style == "fused_column":
            sections = [(False, size), (True, size), (True, size)] if size else [(False, 1), (False, 1)]
        elif size:
            sections = [(column.is_key_value, width // (self.num_kv_units if column.is_key_value else self.num_units))]
        else:
            sections = [(False, 1)]
        covered = sum((self.num_kv_units if is_kv else self.num_units) * each for is_kv, each in sections)
        return sections if covered == width and all(each % (size or 1) == 0 for _, each in sections) else None

    def finish(self, degree: int, splits_tokens: bool) -> Block:
        heads = split_heads(self.num_units, self.num_kv_units, degree)
        size = self.head_size or 1

        def linear(planned: StyledModule, sections: list[tuple[bool, int]] | None) -> LinearSplit:
            style = planned.style.removeprefix("fused_")
            return LinearSplit(planned.module, style, self._shares(heads, sections or []), splits_tokens)

        columns = [linear(column, self.sections(column)) for column in self.columns]
        block = Block(self.owner, linear(self.row, [(False, size)]), [columns], self.num_units)
        for planned in self.inside:
            is_kv = planned.is_key_value
            is_cut = planned.style == "norm_across_heads"
            shares = self._shares(heads, [(is_kv, size)]) if is_cut else None
            block.cuts += [WeightSplit(slot, 0, shares) for _, slot in named_slots(planned.module)]
            if is_cut:
                counts = [self.num_kv_units * each.num_copies if is_kv else self.num_units for each in heads]
                block.norms[planned.module] = tuple(1 / (count * size) for count in counts)
        if self.head_size:
            block.settings += head_counts(self.owner, heads)
            for name in vars(self.owner).keys() & {"split_size", "all_head_size"}:
                values = scaled(self.num_units * size, head_fractions(heads)[0])
                if values:
                    block.settings.append(AttributeSetting(self.owner, name, values))
        return block

    def _shares(self, heads: list[HeadShare], sections: list[tuple[bool, int]]) -> SpansByRank:
        def spans(own: HeadShare) -> tuple[Span, ...]:
            found = []
            offset = 0
            for is_kv, each in sections:
                units = own.key_value if is_kv else own.query
                found.append(Span(offset + units.start * each, len(units) * each, own.is_first_copy or not is_kv))
                offset += (self.num_kv_units if is_kv else self.num_units) * each
            return tuple(found)

        return tuple(map(spans, heads))


def registered_styles(base: nn.Module, is_unknown: bool = False) -> Mapping[str, str] | None:
    """Our own plans are for transformers' code. They don't hold for a model that `is_unknown` and has its name."""
    config = getattr(base, "config", None)
    registered = registry.find("tensor_plan", getattr(config, "model_type", ""))
    if registered is None or (is_unknown and is_known_function(registered)):
        return None
    return registered(config)


def own_styles(base: nn.Module) -> Mapping[str, str] | None:
    return getattr(getattr(base, "config", None), "base_model_tp_plan", None)


def match_styles(base: nn.Module, styles: Mapping[str, str]) -> list[StyledModule]:
    """A pattern that names a parameter, as those of experts do, stands for its module."""
    named = dict(base.named_modules()) | {name: slot.module for name, slot in named_slots(base)}
    matched = []
    problems = []
    for pattern, style in styles.items():
        matches = re.compile(re.escape(pattern).replace(r"\*", r"\d+")).fullmatch
        found = [
            StyledModule(path, module, _ALIASES.get(style, style)) for path, module in named.items() if matches(path)
        ]
        matched += found
        # A model's own plan also lists modules that only some of its configurations have.
        if not found and styles is not own_styles(base):
            problems.append(f"The tensor plan's pattern {pattern!r} matches no module of {type(base).__name__}.")
    if unknown := {planned.style for planned in matched if planned.role is None}:
        raise Refusal(
            f"The tensor plan of {type(base).__name__} has styles that trainer-ext doesn't know: "
            f"{', '.join(sorted(unknown))}. {how_to_register(base)}"
        )
    refuse(problems)
    return matched


def read_plan(structure: ModelStructure, matched: list[StyledModule], degree: int, splits_tokens: bool) -> TensorPlan:
    base = structure.base
    by_role = {role: [each for each in matched if each.role == role] for role in ("column", "row", "inside", "outside")}
    problems = _linear_problems(by_role["column"] + by_role["row"])
    problems += [
        f"The style of {generic(each.path)} holds only where a trial proves it, and none did. Leave it out of the plan."
        for each in matched
        if each.role not in by_role
    ]
    if not by_role["row"]:
        problems.append(f"The tensor plan has no row layer. {how_to_register(base)}")
    refuse(problems)
    drafts = [_BlockDraft(row) for row in by_role["row"]]
    for column in by_role["column"]:
        _nearest(drafts, column).columns.append(column)
    for planned in by_role["inside"]:
        _nearest(drafts, planned).inside.append(planned)
    for draft in drafts:
        if len({column.parent_path for column in draft.columns}) != 1:
            problems.append(f"The row layer {generic(draft.row.path)} needs column layers of one module to feed it.")
            continue
        draft.owner = base.get_submodule(draft.columns[0].parent_path)
        problems += _block_problems(draft, by_role["outside"], degree)
    refuse(problems)
    if splits_tokens:
        refuse(_sequence_problems(structure, drafts, matched))

    layer_of = {module: layer for layer in structure.layers for module in layer.modules()}
    plan = {layer: LayerPlan() for layer in structure.layers}
    for layer in structure.layers if splits_tokens else ():
        plan[layer].tokens = TokenPlan(local=[slot for _, slot in named_slots(layer)])
    for draft in drafts:
        own = plan.setdefault(layer_of.get(draft.owner, base), LayerPlan())
        own.blocks.append(draft.finish(degree, splits_tokens))
        if own.tokens and draft.head_size:
            own.tokens.shape_only[draft.owner] = [column.module for column in draft.columns]
    return plan


def _sequence_problems(structure: ModelStructure, drafts: list[_BlockDraft], matched: list[StyledModule]) -> list[str]:
    """Outside its blocks a layer sees some tokens only, so whatever else it holds must work token by token."""
    in_stack = set(structure.stacks[0].modules()) if len(structure.stacks) == 1 else set()
    if not all(draft.owner in in_stack for draft in drafts):
        return ["sequence_parallel needs all split layers in one stack of layers. Set sequence_parallel=False."]
    covered = {module for entry in matched for module in entry.module.modules()}
    return [
        f"{generic(path)} may mix tokens, and with sequence_parallel it would see a part of them. If it works token "
        "by token, give it the style 'tokenwise' in the tensor plan; otherwise set sequence_parallel=False."
        for path, module in structure.base.named_modules()
        if module in in_stack and module not in covered and list(module.parameters(recurse=False))
        if not is_norm(module)
    ]


def _nearest(blocks: list[_BlockDraft], planned: StyledModule) -> _BlockDraft:
    """The block whose row layer has the longest path in common with it."""

    def closeness(block: _BlockDraft) -> tuple[int, int]:
        steps = block.row.path.split(".")
        matches = (a == b for a, b in zip(steps, planned.path.split("."), strict=False))
        return len(list(itertools.takewhile(bool, matches))), -len(steps)

    return max(blocks, key=closeness)


def _linear_problems(layers: list[StyledModule]) -> list[str]:
    """One for each cause, however many layers have it."""
    names: dict[str, dict[str, None]] = {}
    for planned in layers:
        if cause := why_not_plain(planned.module):
            names.setdefault(cause, {})[planned.path.rpartition(".")[2]] = None
    return [
        f"Tensor parallelism splits plain linear layers, plain LoRA and DoRA, not {cause}: {', '.join(each)}."
        for cause, each in names.items()
    ]


def _block_problems(block: _BlockDraft, outside: list[StyledModule], degree: int) -> list[str]:
    path = block.columns[0].parent_path
    problems = [
        f"The features of {generic(column.path)} don't line up with those of {generic(block.row.path)}. "
        "Give it a fitting style in a tensor plan."
        for column in block.columns
        if block.sections(column) is None
    ]
    if block.num_units < degree:
        unit = "heads" if block.head_size else "features"
        problems.append(
            f"{generic(path)} has {block.num_units} {unit}, too few for tensor_parallel_degree={degree}. "
            f"Use a degree of at most {block.num_units}."
        )
    planned = (block.row, *block.columns, *block.inside, *outside)
    covered = {parameter for entry in planned for parameter in entry.module.parameters()}
    return problems + [
        f"{generic(path)}.{name} lies between split layers, and the tensor plan doesn't say how to split it. "
        "Give its module a style."
        for name, parameter in block.owner.named_parameters()
        if parameter not in covered
    ]


def how_to_register(base: nn.Module) -> str:
    model_type = getattr(getattr(base, "config", None), "model_type", "my_model")
    return (
        "You can register a plan with your model's module names:\n\n"
        f'    @trainer_ext.register("tensor_plan", "{model_type}")\n'
        "    def plan(config):\n"
        '        return {"layers.*.mlp.up_proj": "column", "layers.*.mlp.down_proj": "row"}\n'
    )
