"""Shows callbacks and overrides the whole model: a split parameter, gradient or moment acts as a `WeightPart`."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from strategies import compat
from strategies.parameters.placements import Placement, Slot, local_part, named_slots
from strategies.refusal import Refusal
from strategies.tensors import weight_part
from strategies.tensors.stand_in import AUTOGRAD, MEMORY, reads_no_values
from strategies.tensors.weight_part import Cut, WeightPart
from trainer_ext.model.guards.lockstep import Lockstep
from trainer_ext.model.guards.pausing import PausableMode
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.runtime.callers import callers, home_of, is_library, is_ours, users_line

# These concern the parameter as an object, and no value.
_OF_THE_PARAMETER = (MEMORY | AUTOGRAD) - {"grad"} | {
    *("requires_grad", "dtype", "__hash__", "__dir__", "register_hook", "register_post_accumulate_grad_hook"),
}
_KNOWS_THE_SPLIT = ("torch.distributed.", "torch.optim.")
_OPTIMIZER_HAS_ONE_STAGE = "Loop over model.parameters(), since the optimizer has only one pipeline stage's. "

Owner = tuple[ParallelModel, Placement]


class WeightView(PausableMode):
    """`models` gives the trained model and then the frozen ones. `complete_gradients` is called before one is read."""

    current: ClassVar["WeightView | None"] = None
    shows_whole_weights = True  # so a split head need not gather its weight as it is read

    def __init__(
        self,
        models: Callable[[], Sequence[ParallelModel]],
        optimizer: Callable[[], Any],
        complete_gradients: Callable[[], None],
    ) -> None:
        super().__init__()
        self._models = models
        self._optimizer = optimizer
        self._complete_gradients = complete_gradients
        self._cuts: dict[Placement, Cut] = {}
        self._values: weakref.WeakValueDictionary[Placement, WeightPart] = weakref.WeakValueDictionary()
        # By id. The tensor is kept too, so that the id stays its own.
        self._parameters: dict[int, tuple[Tensor, Owner]] = {}
        self._strangers = WeakIdKeyDictionary()  # other models' parameters, such as a gathered copy's
        self._moments: dict[int, tuple[Tensor, Tensor]] | None = None  # each with its parameter
        self._leaves_graphs_alone = False

    @contextlib.contextmanager
    def active(self, leaves_graphs_alone: bool = False) -> Iterator[None]:
        """`leaves_graphs_alone` is for a training step, where a weight may be used for its gradient."""
        outer = WeightView.current
        view = copy.copy(self)  # another may be active, and paused
        view._leaves_graphs_alone = leaves_graphs_alone
        with stepping_aside():
            WeightView.current = view
            try:
                with view:
                    yield
            finally:
                WeightView.current = outer

    def state_dict(self, module: nn.Module, *args: Any, keep_vars: bool = False, **kwargs: Any) -> dict[str, Any]:
        state = type(module).state_dict(module, *args, keep_vars=True, **kwargs)
        slots: dict[int, Slot] = {id(slot.get()): slot for _, slot in named_slots(module)}
        parallel = next(each for each in self._models() if module in set(each.model.modules()))
        for name, tensor in () if keep_vars else list(state.items()):
            if (slot := slots.get(id(tensor))) is not None:
                state[name] = self._value_of(parallel, parallel.placements[slot]).detach()
        return state

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = compat.called_name(func)
        if self.is_paused or name in _OF_THE_PARAMETER:
            return func(*args, **kwargs)
        found = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and self._find(leaf)]
        if not found or not _is_users_call():
            return func(*args, **kwargs)
        is_set = getattr(func, "__name__", "") == "__set__"
        if name == "grad" and isinstance(args[0], nn.Parameter) and (owner := self._find(args[0])):
            self._complete_gradients()
            return self._set_gradient(*owner, args[1]) if is_set else self._gradient_of(*owner)
        builds_graph = torch.is_grad_enabled() and name not in ("data", "detach") and not reads_no_values(name)
        if builds_graph and self._leaves_graphs_alone:
            return func(*args, **kwargs)
        if name == "data" and is_set and (owner := self._find(args[0])) and _is_cut(*owner):
            return self._set_value(*owner, self._seen(args[1]))
        seen = self._shape_of if reads_no_values(name) else self._seen
        args, kwargs = compat.tree_map_only(Tensor, seen, (args, kwargs))
        return func(*args, **kwargs)

    def learn_parameters(self) -> None:
        """Sharding swaps the parameters as the model runs, and a user may keep those of any moment."""
        for parallel in self._models():
            for placement in parallel.placements.parameters:
                tensor = placement.tensor
                self._parameters[id(tensor)] = tensor, (parallel, placement)

    def _find(self, tensor: Tensor) -> Owner | None:
        if isinstance(tensor, nn.Parameter):
            if id(tensor) not in self._parameters and tensor not in self._strangers:
                self.learn_parameters()
            if id(tensor) in self._parameters:
                return self._parameters[id(tensor)][1]
            self._strangers[tensor] = True
            return None
        if self._moments is None:
            states = getattr(self._optimizer(), "state", {}).items()
            self._moments = {id(each): (each, parameter) for parameter, state in states for each in _values_of(state)}
        _, parameter = self._moments.get(id(tensor), (None, None))
        is_moment = isinstance(parameter, nn.Parameter) and local_part(tensor).shape == local_part(parameter).shape
        return self._find(parameter) if is_moment else None  # type: ignore[arg-type]

    def _shape_of(self, tensor: Tensor) -> Tensor:
        owner = self._find(tensor)
        return WeightPart.of(self._cut_of(*owner), tensor) if owner and _is_cut(*owner) else tensor

    def _seen(self, tensor: Tensor) -> Tensor:
        """What the user's code gets in place of `tensor`."""
        owner = self._find(tensor)
        if owner is None or not isinstance(tensor, nn.Parameter):
            return self._shape_of(tensor)
        return self._value_of(*owner)

    def _value_of(self, parallel: ParallelModel, placement: Placement) -> Tensor:
        if not _is_cut(parallel, placement):
            return placement.tensor
        if placement.sharded_over and compat.is_plain_tensor(placement.tensor):  # gathered, in the middle of a step
            Lockstep.of(parallel.topology).meet(f"reads {placement.name} in the middle of a step")
            parallel.release()
        part = self._values.get(placement)
        if part is None:
            part = self._values[placement] = WeightPart.of(self._cut_of(parallel, placement), placement.tensor)
        return part

    def _set_value(self, parallel: ParallelModel, placement: Placement, new: Tensor) -> None:
        """`parameter.data = new`. As in one process, the old `.data` keeps its values, and `new` follows the weight."""
        old = self._value_of(parallel, placement)
        assert isinstance(old, WeightPart)
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise Refusal(
                f"{users_line()} gives {placement.name} another shape or dtype, and the model is split already. "
                "Make that change before you build the trainer."
            )
        if new is old:
            return
        memory = old.local
        old.local = memory.clone()
        memory.copy_(old.share_of(new))
        del self._values[placement]
        if isinstance(new, WeightPart) and new.cut is old.cut:
            new.local = memory
            self._values[placement] = new

    def _gradient_of(self, parallel: ParallelModel, placement: Placement) -> Tensor | None:
        tensor = placement.tensor
        if not parallel.placements.is_held(placement):
            return WeightPart.of(self._cut_of(parallel, placement), tensor) if placement in parallel.produced else None
        if tensor.grad is None or not _is_cut(parallel, placement):
            return tensor.grad
        return WeightPart.of(self._cut_of(parallel, placement), tensor.grad)

    def _set_gradient(self, parallel: ParallelModel, placement: Placement, new: Tensor | None) -> None:
        tensor = placement.tensor
        (parallel.produced.discard if new is None else parallel.produced.add)(placement)
        if new is None or not _is_cut(parallel, placement):
            tensor.grad = new.full_tensor() if isinstance(new, WeightPart) else new
            return
        gradient = torch.empty_like(tensor)
        WeightPart.of(self._cut_of(parallel, placement), gradient).copy_(self._seen(new))
        if parallel.placements.is_held(placement):
            tensor.grad = gradient

    def _cut_of(self, parallel: ParallelModel, placement: Placement) -> Cut:
        if placement not in self._cuts:
            advice = _OPTIMIZER_HAS_ONE_STAGE if parallel.topology.pipeline.size > 1 else ""
            announce = functools.partial(Lockstep.of(parallel.topology).meet, advice=advice)
            self._cuts[placement] = Cut(parallel.placements, placement, announce)
        return self._cuts[placement]


@contextlib.contextmanager
def stepping_aside() -> Iterator[None]:
    """Inside, tensors are what this rank holds, as the model's forward needs them."""
    view = WeightView.current
    if view is None or view.is_paused:
        yield
        return
    view.pause()
    try:
        yield
    finally:
        view.resume()


def _is_cut(parallel: ParallelModel, placement: Placement) -> bool:
    groups = parallel.topology.axis
    is_on_some_stages = any(len(ranks) < groups[axis].size for axis, ranks in placement.holders.items())
    return bool(placement.splits or placement.sharded_over or is_on_some_stages or placement.topology)


def _values_of(state: Any) -> Iterable[Any]:
    return state.values() if isinstance(state, dict) else ()


def _is_users_call() -> bool:
    """Whether the user's code asks, by itself or through a library, and not code that knows of the split."""
    for frame in callers():
        home = home_of(frame)
        if home.startswith(_KNOWS_THE_SPLIT):
            return False
        if home not in (__name__, weight_part.__name__) and not is_library(frame):
            return not is_ours(frame) and not _is_in_optimizer()
    return False


def _is_in_optimizer() -> bool:
    """Any optimizer makes its state for, and updates, the part that this rank holds."""
    return any(isinstance(frame.f_locals.get("self"), torch.optim.Optimizer) for frame in callers())
