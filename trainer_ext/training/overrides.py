"""What a user's subclass takes over from `Trainer`, as far as a layout has to know."""

from dataclasses import dataclass
from typing import Any, Self

from transformers import Trainer

from strategies.layout import Layout


@dataclass(frozen=True)
class UserOverrides:
    has_own_loss: bool  # so it may read any output or weight
    step_owners: tuple[type, ...]  # the classes that override training_step

    @classmethod
    def of(cls, trainer: Trainer, compute_loss_func: Any) -> Self:
        def owners(name: str) -> tuple[type, ...]:
            return tuple(each for each in type(trainer).__mro__ if name in vars(each) and each is not Trainer)

        overrides_loss = any(map(owners, ("compute_loss", "training_step", "prediction_step")))
        return cls(overrides_loss or compute_loss_func is not None, owners("training_step"))

    @property
    def has_own_step(self) -> bool:
        return bool(self.step_owners)

    def problems(self, layout: Layout) -> list[str]:
        # trl's SFTTrainer only opens a context around the upstream step, which a pipeline can run.
        return [
            f"{cls.__name__} overrides training_step, and a pipeline runs a micro-batch's forward and backward "
            "apart. Override compute_loss instead, and use the callback on_pre_optimizer_step for gradients."
            for cls in self.step_owners
            if layout.pipeline > 1 and cls.__module__ != "trl.trainer.sft_trainer"
        ]
