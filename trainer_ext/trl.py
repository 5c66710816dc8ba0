"""TRL, with its trainers and their configurations on any layout. Import from here what you would import from `trl`.

The tested ones are `SFTTrainer`, `DPOTrainer`, `KTOTrainer`, `ORPOTrainer`, `RewardTrainer`, `GKDTrainer`,
`DistillationTrainer`, `GRPOTrainer` and `RLOOTrainer`. Each is TRL's class with `AutoParallelTrainer` mixed in, and
takes TRL's arguments. Its configuration, such as `DPOConfig`, also has every field of `AutoParallelArguments`. A
trainer that is given plain `AutoParallelArguments` fills in TRL's defaults.
"""

import importlib
from typing import Any

from transformers import Trainer, TrainingArguments

from trainer_ext.arguments import with_layout
from trainer_ext.trainer import AutoParallelTrainer

_METHODS = ("SFT", "DPO", "KTO", "ORPO", "Reward", "GKD", "Distillation", "GRPO", "RLOO")
_EXPERIMENTAL = {"ORPO": "trl.experimental.orpo", "GKD": "trl.experimental.gkd"}
__all__ = [method + kind for method in _METHODS for kind in ("Config", "Trainer")]


def __getattr__(name: str) -> Any:
    """Classes are mixed on first use, since each of TRL's is slow to import."""
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _EXPERIMENTAL.get(name.removesuffix("Config").removesuffix("Trainer"), "trl")
    try:
        module = importlib.import_module(home)
    except ModuleNotFoundError as error:
        if error.name != "trl":
            raise
        raise ModuleNotFoundError("trainer_ext.trl needs TRL. Install it with `pip install 'trl>=1.20'`.") from error
    value = getattr(module, name)
    if isinstance(value, type) and issubclass(value, Trainer):
        value = type(name, (AutoParallelTrainer, value), {"__module__": __name__, "__doc__": value.__doc__})
    elif isinstance(value, type) and issubclass(value, TrainingArguments):
        value = with_layout(value)  # type: ignore[arg-type]
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
