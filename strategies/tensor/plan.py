"""How a model's layers are split: what a trial finds, or a plan's styles say. `split.py` applies it.

columns  -->  [ inner linears, weights, settings ]  -->  row
take the same input      each rank has its heads          the ranks sum
on every rank            and sends nothing                its outputs
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from strategies.parameters.placements import Slot, Span
from strategies.tensor.settings import Setting

SpansByRank = tuple[tuple[Span, ...], ...]  # the spans that each rank keeps


@dataclass(eq=False)
class LinearSplit:
    """How one linear layer is split."""

    module: nn.Module  # with its adapters
    style: str  # a registered layer
    shares: SpansByRank | None  # of a row's inputs, or of another's outputs. None where every rank needs all.
    splits_tokens: bool = False

    @property
    def base(self) -> nn.Module:
        return base_of(self.module)


@dataclass(eq=False)
class WeightSplit:
    """A parameter or a buffer. Without shares, each rank keeps all of it and gets a term of its gradient."""

    slot: Slot
    dim: int = 0
    shares: SpansByRank | None = None


@dataclass(eq=False)
class Block:
    """An attention or an MLP."""

    owner: nn.Module  # calls the columns
    row: LinearSplit
    columns: list[list[LinearSplit]]  # those in one list take the same input
    num_units: int  # heads or features; the most ranks that it can be split over
    inner: list[LinearSplit] = field(default_factory=list)
    cuts: list[WeightSplit] = field(default_factory=list)
    norms: dict[nn.Module, tuple[float, ...]] = field(default_factory=dict)  # over all heads: each rank's factor
    settings: list[Setting] = field(default_factory=list)

    @property
    def all_columns(self) -> list[LinearSplit]:
        return [column for siblings in self.columns for column in siblings]


@dataclass(eq=False)
class ExpertsSplit:
    """A mixture's stacked weights, of which a rank keeps some inner features of every expert."""

    module: nn.Module
    cuts: list[WeightSplit]
    output_bias: str | None  # the first rank alone adds it


@dataclass(eq=False)
class TokenPlan:
    """Where a layer that holds some of the tokens needs all of them."""

    dim: int = 0  # of the batch in the hidden state; the length follows it
    arguments: list[int | str] = field(default_factory=list)  # cut like the hidden state
    # Modules that only need the shape of all tokens, and their column layers, which gather the real ones.
    shape_only: dict[nn.Module, list[nn.Module]] = field(default_factory=dict)
    # Modules that get all tokens, and whether their output has all tokens too and must be split again.
    gathered: dict[nn.Module, bool] = field(default_factory=dict)
    local: list[Slot] = field(default_factory=list)  # weights that see this rank's tokens alone
    is_read: bool = False  # the model does more with the layer's output than pass it to the next
    # The model's float arguments in the trial. With any other, `is_read` is unknown.
    tried_inputs: frozenset[str] = frozenset({"inputs_embeds", "attention_mask"})


@dataclass(eq=False)
class LayerPlan:
    blocks: list[Block] = field(default_factory=list)
    # Linear layers outside any block. What is around them stays whole, so a column's output is gathered.
    lone_columns: list[LinearSplit] = field(default_factory=list)
    lone_rows: list[LinearSplit] = field(default_factory=list)
    experts: list[ExpertsSplit] = field(default_factory=list)
    tokens: TokenPlan | None = None

    @property
    def linears(self) -> Iterator[LinearSplit]:
        for block in self.blocks:
            yield from (*block.all_columns, *block.inner, block.row)
        yield from (*self.lone_columns, *self.lone_rows)


TensorPlan = dict[nn.Module, LayerPlan]  # by layer; what lies in none is under the model


def base_of(module: nn.Module) -> nn.Module:
    """The linear layer itself, where LoRA wraps it."""
    return getattr(module, "base_layer", module)


def is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("RMSNorm", "LayerNorm"))


def shares_of(runs: list[range]) -> SpansByRank:
    return tuple((Span(run.start, len(run)),) for run in runs)


def generic(path: str) -> str:
    """With `*` for each layer's number, so that one message serves all layers."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", path)
