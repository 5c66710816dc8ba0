"""Data, sharding, tensor, context, expert and pipeline parallelism for Hugging Face's `Trainer`."""

import importlib
from typing import TYPE_CHECKING, Any

import strategies

if getattr(strategies, "DISTRIBUTION", None) != "trainer-ext":
    raise ImportError(
        f"trainer-ext's package `strategies` is shadowed by {strategies.__file__ or strategies.__path__}. "
        "Rename that module, or start Python from another folder."
    )

if TYPE_CHECKING:
    from strategies.pipeline.schedule.jobs import Job as Job
    from strategies.pipeline.schedule.timeline import simulate_schedule as simulate_schedule
    from strategies.refusal import Refusal as Refusal
    from strategies.registry import register as register
    from strategies.tensor.layers import ColumnLinear as ColumnLinear
    from strategies.tensor.layers import RowLinear as RowLinear
    from trainer_ext.arguments import AutoParallelArguments as AutoParallelArguments
    from trainer_ext.checking.trial import check as check
    from trainer_ext.planner.planning import plan as plan
    from trainer_ext.runtime.launcher import launch as launch
    from trainer_ext.trainer import AutoParallelTrainer as AutoParallelTrainer
    from trainer_ext.weights.load_lazily import load_lazily as load_lazily

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "AutoParallelArguments": "trainer_ext.arguments",
    "AutoParallelTrainer": "trainer_ext.trainer",
    "ColumnLinear": "strategies.tensor.layers",
    "Refusal": "strategies.refusal",
    "RowLinear": "strategies.tensor.layers",
    "Job": "strategies.pipeline.schedule.jobs",
    "check": "trainer_ext.checking.trial",
    "launch": "trainer_ext.runtime.launcher",
    "load_lazily": "trainer_ext.weights.load_lazily",
    "plan": "trainer_ext.planner.planning",
    "register": "strategies.registry",
    "simulate_schedule": "strategies.pipeline.schedule.timeline",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer_ext' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
