"""Stops a user's loss from computing on a part of a weight as if it were all of it."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from strategies import compat
from strategies.compat import tree_leaves
from strategies.placements import Placement, Placements
from strategies.refusal import Refusal

_METADATA = {
    *("shape", "dtype", "device", "ndim", "size", "dim", "numel", "stride", "is_floating_point", "is_meta", "is_cuda"),
    *("requires_grad", "requires_grad_", "grad", "is_leaf", "__hash__"),
}


class WeightGuard(TorchFunctionMode):
    """Sees every torch call of the user's code, and none inside the model's forward."""

    def __init__(self, placements: Placements, own: set[Placement], gathered: set[Placement]) -> None:
        """`own` is what the running chunk holds. Of that, `gathered` stays unsplit even under sharding."""
        super().__init__()
        self._placements = placements
        self._full = {p for p in own if not (p.splits or p.partial_over) and (p in gathered or not p.sharded_over)}
        self._is_paused = self._is_popped = False
        self._note_parts()

    def pause(self) -> None:
        # Off the stack where possible: there it would slow every call of the model down.
        self._is_paused, self._is_popped = True, compat.current_function_mode() is self
        if self._is_popped:
            super().__exit__(None, None, None)

    def resume(self) -> None:
        if self._is_popped:
            super().__enter__()
        self._is_paused = self._is_popped = False
        self._note_parts()

    def __exit__(self, *error: Any) -> None:
        if not self._is_popped:
            super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = compat.called_name(func)
        if not self._is_paused and name not in _METADATA:
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, Tensor) and id(leaf) in self._parts:
                    raise Refusal(
                        f"The loss reads {self._parts[id(leaf)][1]} directly, and on this layout a rank doesn't "
                        "hold all of it there. The head's weight can be read as `model.get_output_embeddings().weight`"
                        ". For a penalty on weights use weight_decay, or plain data parallelism."
                    )
        return func(*args, **kwargs or {})

    def _note_parts(self) -> None:
        """Sharding swaps the tensors as the model runs. They are kept here so that their ids stay theirs."""
        self._parts = {}
        for placement in self._placements.parameters:
            current = [slot.get() for slot in placement.slots]
            stale = [
                old for old in [placement.original()] if old is not None and all(old is not new for new in current)
            ]
            is_full = placement in self._full
            for tensor in stale + [t for t in current if not is_full or (not any(t.stride()) and t.ndim)]:
                self._parts[id(tensor)] = tensor, placement.name
