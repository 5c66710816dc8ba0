"""Stops a user's code from computing on a part of a weight as if it were all of it."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from strategies import compat
from strategies.layers.linear import SplitLayer
from strategies.parameters.placements import Placement
from strategies.pipeline.remote_tensor import RemoteTensor, results_are_discarded
from strategies.refusal import Refusal
from strategies.strategy import Chunk
from strategies.tensors.stand_in import AUTOGRAD, MEMORY, arguments_read, reads_no_values
from trainer_ext.model.guards.pausing import PausableMode
from trainer_ext.model.parallel_model import ParallelModel

_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}  # the properties that give values
_SIZES = {"shape", "size", "numel", "nelement", "__len__"}
_ALSO_HARMLESS = (MEMORY | AUTOGRAD) - {"untyped_storage"} | {"new_tensor"}
_KNOWS_THE_SPLIT = ("strategies.", "trainer_ext.", "transformers.", "torch.distributed.")


class WeightGuard(PausableMode):
    """Sees each torch call while it is not paused, and looks closer at those that take one of the model's weights."""

    def __init__(self, parallel: ParallelModel, chunk: Chunk | None) -> None:
        super().__init__()
        self._placements = parallel.placements
        structure = parallel.split.structure
        self._own = set(chunk.placements if chunk else ())
        self._layers = set(structure.layers)
        self._gathered = {
            self._placements[slot]
            for each in (parallel.wrappers[chunk] if chunk else ())
            for slot in each.part.root_slots
        }  # whole outside the layers too, even under sharding
        owners = {structure.owner_of(stack) for stack in structure.stacks}
        self._wrappers = {
            m for m in structure.model.modules() if m not in owners and not owners.isdisjoint(m.modules())
        }
        self._placement_of = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = compat.called_name(func)
        if self.is_paused or results_are_discarded():
            pass
        elif name in _SIZES:
            placement = self._find(args[0]) if args else None
            if placement is not None and placement.splits and self._is_misread(placement, args[0], name):
                args = (torch.empty(placement.shape, device="meta"), *args[1:])
        elif not _is_metadata(func, name):
            for leaf in arguments_read(name, args, kwargs or {}):
                if (placement := self._find(leaf)) is not None and self._is_misread(placement, leaf, name):
                    raise Refusal(
                        f"{_describe(_callers())} reads {placement.name} directly, and on this layout a rank doesn't "
                        "hold all of it there. The head's weight can be read as `model.get_output_embeddings().weight`"
                        ". For a penalty on weights use weight_decay, or plain data parallelism."
                    )
        return compat.dispatched_function(func)(*args, **kwargs or {})

    def _find(self, leaf: Any) -> Placement | None:
        """Sharding and pipelines swap the tensors as the model runs, so one that is new starts a search."""
        if not isinstance(leaf, nn.Parameter) and not (isinstance(leaf, RemoteTensor) and leaf.is_weight):
            return None
        if leaf not in self._placement_of:
            self._placement_of[leaf] = None
            for placement in self._placements.parameters:
                for tensor in (placement.original(), *(slot.get() for slot in placement.slots)):
                    if tensor is not None:
                        self._placement_of[tensor] = placement
        return self._placement_of[leaf]

    def _is_misread(self, placement: Placement, tensor: Tensor, name: str) -> bool:
        is_here = any(tensor is slot.get() for slot in placement.slots) and not isinstance(tensor, DTensor)
        is_stand_in = is_here and isinstance(tensor, RemoteTensor)
        is_uncut = is_here and not is_stand_in and placement in self._own and not placement.splits
        if is_uncut and not placement.partial_over and (placement in self._gathered or not placement.sharded_over):
            return False
        frames = list(_callers())
        if not frames or _home(frames[0]).startswith(_KNOWS_THE_SPLIT):
            return False
        selves = [frame.f_locals.get("self") for frame in _callers(with_torch=True)]
        running = [each for each in selves if isinstance(each, nn.Module | SplitLayer)]
        if running and isinstance(running[0], SplitLayer):  # a plug-in
            return False
        if is_stand_in:  # what comes before the layers runs on every stage, and all but the first drop the result
            is_its_own = any(slot.module is each for slot in placement.slots for each in running[:1])
            return not (is_its_own or (running and running[0] not in self._wrappers))
        # A layer's own weights are gathered while it runs, and it works with its rank's sizes.
        return not ((is_uncut or name in _SIZES) and any(each in self._layers for each in running))


def _is_metadata(func: Any, name: str) -> bool:
    if getattr(func, "__name__", "") in ("__get__", "__set__"):
        return name not in _VIEWS
    return reads_no_values(name, _ALSO_HARMLESS)


def _home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _callers(with_torch: bool = False) -> Iterator[FrameType]:
    """From the innermost outwards. Torch's own functions and modules only pass a call on."""
    frame = inspect.currentframe()
    while frame is not None:
        home = _home(frame)
        is_passing = home.partition(".")[0] == "torch" and not home.startswith("torch.distributed.")
        if home != __name__ and (with_torch or not is_passing):
            yield frame
        frame = frame.f_back


def _describe(frames: Iterator[FrameType]) -> str:
    return f"`{next(frames).f_code.co_qualname.replace('.<locals>', '').partition('.<genexpr>')[0]}`"
