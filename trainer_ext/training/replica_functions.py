"""Makes `accelerate.utils.gather` and its kin span the replicas, as the accelerator's methods do.

They take no accelerator, and would count a replica once for each of its ranks. Code that gathers with them and then
slices by `accelerator.process_index`, as GRPO does with its rewards, would get another replica's rows.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from accelerate.utils import operations

from strategies.modules.patches import Patches
from trainer_ext.training.accelerator import ReplicaAccelerator


@contextlib.contextmanager
def spanning_replicas(accelerator: ReplicaAccelerator) -> Iterator[None]:
    """Inside, they are rebound in every module that has imported them."""

    def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
        return accelerator.reduce(tensor, reduction, scale)

    ours: dict[str, Callable[..., Any]] = {
        "gather": accelerator.gather,
        "gather_object": accelerator.gather_object,
        "pad_across_processes": accelerator.pad_across_processes,
        "reduce": reduce,
    }
    theirs = {name: getattr(operations, name) for name in ours}
    imports = _imports_of(theirs) if accelerator.topology.world.size > 1 else []
    try:
        with Patches() as patches:
            for module, name in imports:
                patches.set(module, name, ours[name], "it would count ranks, not replicas")
            yield
    finally:
        # A module that was first imported meanwhile has taken ours from `accelerate.utils`.
        for module, name in _imports_of(ours) if imports else ():
            vars(module)[name] = theirs[name]


def _imports_of(functions: dict[str, Callable[..., Any]]) -> list[tuple[ModuleType, str]]:
    """Each module that has one of `functions` under its name, but for accelerate's own, which must count ranks."""
    return [
        (module, name)
        for path, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and (path == "accelerate.utils" or not path.startswith("accelerate."))
        for name, function in functions.items()
        if vars(module).get(name) is function
    ]
