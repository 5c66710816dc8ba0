"""Reads a tensor plan against a model, and finds everything that stands in its way. Changes nothing."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from strategies import registry
from strategies.ops.dora import other_variants
from strategies.ops.linear import is_plain_linear, linear_shape
from strategies.ops.quantized import planned_packing
from strategies.refusal import Refusal
from strategies.tensor.layers import ColumnLinear, RowLinear

# transformers' names for our styles. The embedding is split whether or not a plan lists it.
_ALIASES = {
    "colwise": "column",
    "rowwise": "row",
    "replicated_with_grad_allreduce": "shared_by_heads",
    "embedding_rowwise": "vocabulary",
}
_ROLES = {
    "fused_column": "column",
    "shared_by_heads": "inside",
    "norm_across_heads": "inside",
    "tokenwise": "outside",
    "vocabulary": "outside",
}
_KEY_VALUE_NAME = re.compile(r"([kv]|key|value)(_.*)?|w[kv]")


class Planned(NamedTuple):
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
        """The linear layer itself, where LoRA wraps it."""
        return getattr(self.module, "base_layer", self.module)


@dataclass
class Block:
    """Column layers, the row layer that sums their work, and what lies between: an attention or an MLP."""

    row: Planned
    columns: list[Planned] = field(default_factory=list)
    inside: list[Planned] = field(default_factory=list)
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

    def sections(self, column: Planned) -> list[tuple[bool, int]] | None:
        """The runs of a column's features, each as (is by key-value head, features for each unit)."""
        width, size = linear_shape(column.base)[0], self.head_size
        if column.style == "fused_column":
            sections = [(False, size), (True, size), (True, size)] if size else [(False, 1), (False, 1)]
        elif size:
            sections = [(column.is_key_value, width // (self.num_kv_units if column.is_key_value else self.num_units))]
        else:
            sections = [(False, 1)]
        covered = sum((self.num_kv_units if is_kv else self.num_units) * each for is_kv, each in sections)
        return sections if covered == width and all(each % (size or 1) == 0 for _, each in sections) else None


@dataclass
class TensorPlan:
    blocks: list[Block]
    tokenwise: list[Planned]
    problems: list[str]


def known_styles(base: nn.Module, given: Mapping[str, str] | None) -> Mapping[str, str] | None:
    """From the user, else the registry, else the model's own configuration."""
    config = getattr(base, "config", None)
    registered = registry.find("tensor_plan", getattr(config, "model_type", ""))
    return given or (registered(config) if registered else getattr(config, "base_model_tp_plan", None))


def find_styles(base: nn.Module, given: Mapping[str, str] | None) -> Mapping[str, str]:
    if styles := known_styles(base, given):
        return styles
    raise Refusal(f"There is no tensor plan for {type(base).__name__}. {_how_to_register(base)}")


def read_plan(base: nn.Module, styles: Mapping[str, str], degree: int) -> TensorPlan:
    modules = dict(base.named_modules())
    is_models_own = styles is getattr(getattr(base, "config", None), "base_model_tp_plan", None)
    by_role: dict[str, list[Planned]] = {"column": [], "row": [], "inside": [], "outside": []}
    problems, unknown = [], set()
    for pattern, style in styles.items():
        style, matches = (
            _ALIASES.get(style, style),
            re.compile(re.escape(pattern).replace(r"\*", r"\d+")).fullmatch,
        )
        found = [Planned(path, module, style) for path, module in modules.items() if matches(path)]
        if (role := _role_of(style)) is None:
            unknown.add(style)
        else:
            by_role[role] += found
        # A model's own plan also lists modules that only some of its configurations have.
        if not found and not is_models_own:
            problems.append(f"The tensor plan's pattern {pattern!r} matches no module of {type(base).__name__}.")
    if unknown:
        raise Refusal(
            f"The tensor plan of {type(base).__name__} has styles that trainer-ext doesn't know: "
            f"{', '.join(sorted(unknown))}. {_how_to_register(base)}"
        )
    problems += _linear_problems(by_role["column"] + by_role["row"])
    if not by_role["row"]:
        problems.append(f"The tensor plan has no row layer. {_how_to_register(base)}")
    if problems:
        return TensorPlan([], [], problems)

    blocks = [Block(row) for row in by_role["row"]]
    for column in by_role["column"]:
        _nearest(blocks, column).columns.append(column)
    for planned in by_role["inside"]:
        _nearest(blocks, planned).inside.append(planned)
    for block in blocks:
        if len({column.parent_path for column in block.columns}) != 1:
            problems.append(f"The row layer {_generic(block.row.path)} needs column layers of one module to feed it.")
            continue
        block.owner = modules[block.columns[0].parent_path]
        problems += _block_problems(block, by_role["outside"], degree)
    return TensorPlan(blocks, by_role["outside"], problems)


def sequence_problems(plan: TensorPlan, base: nn.Module, stack: nn.ModuleList | None) -> list[str]:
    """Outside its blocks a layer sees some tokens only, so whatever else it holds must work token by token."""
    in_stack = set(stack.modules()) if stack else set()
    if not all(block.owner in in_stack for block in plan.blocks):
        return ["sequence_parallel needs all split layers in one stack of layers. Set sequence_parallel=False."]
    planned = [
        *plan.tokenwise,
        *(p for block in plan.blocks for p in (block.row, *block.columns, *block.inside)),
    ]
    covered = {module for entry in planned for module in entry.module.modules()}
    custom = {p.style for block in plan.blocks for p in (block.row, *block.columns)} - {"fused_column"}
    return [
        f"With sequence_parallel, the style {style!r} needs a layer registered as 'sequence_{style}'."
        for style in sorted(custom)
        if registry.find("layer", f"sequence_{style}") is None
    ] + [
        f"{_generic(path)} may mix tokens, and with sequence_parallel it would see a part of them. If it works token "
        "by token, give it the style 'tokenwise' in the tensor plan; otherwise set sequence_parallel=False."
        for path, module in base.named_modules()
        if module in in_stack
        and module not in covered
        and any(True for _ in module.parameters(recurse=False))
        and not type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
    ]


def _role_of(style: str) -> str | None:
    layer = registry.find("layer", style)
    if isinstance(layer, type) and issubclass(layer, ColumnLinear | RowLinear):
        return "column" if issubclass(layer, ColumnLinear) else "row"
    return _ROLES.get(style)


def _nearest(blocks: list[Block], planned: Planned) -> Block:
    def closeness(block: Block) -> tuple[int, int]:
        steps = block.row.path.split(".")
        matches = (a == b for a, b in zip(steps, planned.path.split("."), strict=False))
        return len(list(itertools.takewhile(bool, matches))), -len(steps)

    return max(blocks, key=closeness)


def _linear_problems(layers: list[Planned]) -> list[str]:
    """One for each cause, however many layers have it."""
    names: dict[str, dict[str, None]] = {}
    for planned in layers:
        if cause := _why_not_plain(planned):
            names.setdefault(cause, {})[planned.path.rpartition(".")[2]] = None
    return [
        f"Tensor parallelism splits plain linear layers, plain LoRA and DoRA, not {cause}: {', '.join(each)}."
        for cause, each in names.items()
    ]


def _why_not_plain(planned: Planned) -> str | None:
    module: Any = planned.module
    base = planned.base
    if not (is_plain_linear(base) or planned_packing(base)):
        if "forward" in vars(base):
            return "those whose forward has been replaced"
        return f"those of the class {type(base).__module__}.{type(base).__name__}"
    if module is base:
        return None
    if type(module).__module__ not in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb"):
        return f"those adapted by {type(module).__module__}.{type(module).__name__}"
    if variants := other_variants(module):
        return f"those with {variants[0]}"
    return "those whose adapter is merged" if module.merged else None


def _block_problems(block: Block, outside: list[Planned], degree: int) -> list[str]:
    path = block.columns[0].parent_path
    problems = [
        f"The features of {_generic(column.path)} don't line up with those of {_generic(block.row.path)}. "
        "Give it a fitting style in a tensor plan."
        for column in block.columns
        if block.sections(column) is None
    ]
    if block.num_units < degree:
        unit = "heads" if block.head_size else "features"
        problems.append(
            f"{_generic(path)} has {block.num_units} {unit}, too few for tensor_parallel_degree={degree}. "
            f"Use a degree of at most {block.num_units}."
        )
    planned = (block.row, *block.columns, *block.inside, *outside)
    covered = {parameter for entry in planned for parameter in entry.module.parameters()}
    return problems + [
        f"{_generic(path)}.{name} lies between split layers, and the tensor plan doesn't say how to split it. "
        "Give its module a style."
        for name, parameter in block.owner.named_parameters()
        if parameter not in covered
    ]


def _generic(path: str) -> str:
    """One message then serves all layers."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", path)


def _how_to_register(base: nn.Module) -> str:
    model_type = getattr(getattr(base, "config", None), "model_type", "my_model")
    return (
        "You can register a plan with your model's module names:\n\n"
        f'    @trainer_ext.register("tensor_plan", "{model_type}")\n'
        "    def plan(config):\n"
        '        return {"layers.*.mlp.up_proj": "column", "layers.*.mlp.down_proj": "row"}\n'
    )
