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

Shares = tuple[tuple[Span, ...], ...]  # the spans that each rank keeps


@dataclass(eq=False)
class Linear:
    module: nn.Module  # with its adapters
    style: str  # a registered layer
    shares: Shares | None  # of a row's inputs, or of another's outputs. None where every rank needs all.
    splits_tokens: bool = False

    @property
    def base(self) -> nn.Module:
        return base_of(self.module)


@dataclass(eq=False)
class Cut:
    """A parameter or a buffer. Without shares, each rank keeps all of it and gets a term of its gradient."""

    slot: Slot
    dim: int = 0
    shares: Shares | None = None


@dataclass(eq=False)
class Block:
    """An attention or an MLP."""

    owner: nn.Module  # calls the columns
    row: Linear
    columns: list[list[Linear]]  # those in one list take the same input
    num_units: int  # heads or features; the most ranks that it can be split over
    inner: list[Linear] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    norms: dict[nn.Module, tuple[float, ...]] = field(default_factory=dict)  # over all heads: each rank's factor
    settings: list[Setting] = field(default_factory=list)

    @property
    def all_columns(self) -> list[Linear]:
        return [column for siblings in self.columns for column in siblings]


@dataclass(eq=False)
class Experts:
    """A mixture's stacked weights, of which a rank keeps some inner features of every expert."""

    module: nn.Module
    cuts: list[Cut]
    output_bias: str | None  # the first rank alone adds it


@dataclass(eq=False)
class TokenPlan:
    """Where a layer that holds some of the tokens needs all of them."""

    dim: int = 0  # of the batch in the hidden state; the length follows it
    arguments: list[int | str] = field(default_factory=list)  # cut like the hidden state
    shown: dict[nn.Module, list[nn.Module]] = field(default_factory=dict)  # modules whose columns gather for them
    gathered: dict[nn.Module, bool] = field(default_factory=dict)  # and whether their output is whole, and is cut
    local: list[Slot] = field(default_factory=list)  # weights that see this rank's tokens alone
    is_read: bool = False  # the model does more with the layer's output than pass it to the next
    familiar: frozenset[str] = frozenset({"inputs_embeds", "attention_mask"})  # features with which that is known


@dataclass(eq=False)
class LayerPlan:
    blocks: list[Block] = field(default_factory=list)
    # Linear layers outside any block. What is around them stays whole, so a column's output is gathered.
    lone_columns: list[Linear] = field(default_factory=list)
    lone_rows: list[Linear] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    tokens: TokenPlan | None = None

    @property
    def linears(self) -> Iterator[Linear]:
        for block in self.blocks:
            yield from (*block.all_columns, *block.inner, block.row)
        yield from (*self.lone_columns, *self.lone_rows)


TensorPlan = dict[nn.Module, LayerPlan]  # by layer; what lies in none is under the model


def base_of(module: nn.Module) -> nn.Module:
    """The linear layer itself, where LoRA wraps it."""
    return getattr(module, "base_layer", module)


def is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("RMSNorm", "LayerNorm"))


def shares_of(runs: list[range]) -> Shares:
    return tuple((Span(run.start, len(run)),) for run in runs)


def generic(path: str) -> str:
    """One message then serves all layers."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", path)
