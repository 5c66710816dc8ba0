"""What a kind of parallelism implements, and the record that it is applied to."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from strategies.layers.head import Head
from strategies.modules.dropouts import Dropouts
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.ops.products import LayerState
from strategies.parameters.placements import Placement, Placements


@dataclass(eq=False)
class Chunk:
    """What one forward job runs. Without a pipeline, that is the full model."""

    layers: range
    placements: list[Placement]
    stage: int = 0
    without_foreign_weights: Callable[[], AbstractContextManager[Any]] = nullcontext  # around the model's forward


class Autocast(NamedTuple):
    dtype: torch.dtype
    modules: set[nn.Module]  # whose weights it casts at every use


@dataclass
class SplitModel:
    """What the strategies have made of a model so far."""

    structure: ModelStructure
    placements: Placements
    state: LayerState  # of layers that no axis splits
    chunks: list[Chunk]  # of all stages
    dropouts: Dropouts  # of the layers
    patches: Patches  # all that they have changed on the model
    head: Head | None = None
    autocast: Autocast | None = None
    call_contexts: list[Callable[[], AbstractContextManager[None]]] = field(default_factory=list)  # of each step


class Strategy(ABC):
    """Building one plans it for a model, and changes and sends nothing."""

    axis: str
    suits_any_class = False  # its parts pass for whole tensors in any `forward`, so none needs a trial

    def __init__(self) -> None:
        self.problems: list[str] = []  # why the model cannot take it, each with a way that works
        self.partial_outputs: dict[str, str] = {}  # flags like `output_attentions`, and the layouts that suit them

    @abstractmethod
    def apply(self, split: SplitModel) -> None:
        """Cut this rank's weights, record that in the placements, and put the layers in place. Collective."""

    def finish(self, split: SplitModel) -> None:  # noqa: B027
        """Once sharding has set its hooks."""

    def regions(self) -> dict[nn.Module, set[nn.Module]]:
        """The modules that it can run whole, such as layers. For each, those in it that would see a part otherwise."""
        return {}

    def running_whole(self, region: nn.Module) -> AbstractContextManager[Any]:
        """Entered for as long as `region`, of any strategy, is in `LayerState.whole`."""
        return nullcontext()

    def watch(self, modules: list[nn.Module]) -> None:  # noqa: B027
        """These have code of the user's now."""

    def describe(self) -> str | None:
        """A few words for the start-up table."""
        return None

    def logs(self) -> dict[str, float]:
        """What to log beside the loss, of the steps since the last call. Collective."""
        return {}
