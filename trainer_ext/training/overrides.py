"""Finds which methods of `Trainer` a user's subclass overrides, where that matters to a layout."""

import functools
from dataclasses import dataclass
from typing import Any, Self

from transformers import Trainer

from strategies.mesh.layout import Layout
from strategies.modules.known_code import is_known_function
from strategies.trials.harness import Failure, attempt
from trainer_ext.model.fast_paths.readers import Reader
from trainer_ext.training.optimizers.fitting import suits_cut_weights
from trainer_ext.training.step_trial import only_opens_contexts
from trainer_ext.upstream.trainer import prepares_inputs
from trainer_ext.upstream.trl.losses import what_trl_reads
from trainer_ext.upstream.trl_rules import TrlRules
from trainer_ext.weights.state import learns_prompts

_STEP_METHODS = ("compute_loss", "training_step", "prediction_step")
_TRL_READERS = {"scores": Reader.ANY_OUTPUT, "next tokens": Reader.NEXT_TOKENS, "padding": Reader.EVERY_POSITION}


def unknown_overrides(trainer: Trainer, names: tuple[str, ...]) -> list[str]:
    """Those of the methods for which some class of the trainer has code that is no library's."""
    classes = [vars(each) for each in type(trainer).__mro__]
    return [name for name in names if not all(is_known_function(each[name]) for each in classes if name in each)]


@dataclass(frozen=True)
class UserOverrides:
    trainer: Any
    has_own_loss: bool  # so it may read any output or weight
    step_owners: tuple[type, ...]  # the classes that override training_step
    has_own_batches: bool  # it overrides get_batch_samples
    has_unknown_loss: bool  # its own loss is none that we test, so it may do anything, and on some ranks only

    @classmethod
    def of(cls, trainer: Trainer, compute_loss_func: Any) -> Self:
        def owners(name: str) -> tuple[type, ...]:
            return tuple(each for each in type(trainer).__mro__ if name in vars(each) and each is not Trainer)

        is_patched = "compute_loss" in vars(trainer) or Trainer.compute_loss.__module__ != Trainer.__module__
        overrides_loss = is_patched or any(map(owners, _STEP_METHODS))
        has_own_loss = overrides_loss or compute_loss_func is not None
        has_unknown_func = compute_loss_func is not None and not is_known_function(compute_loss_func)
        is_unknown = is_patched or has_unknown_func or bool(unknown_overrides(trainer, _STEP_METHODS))
        is_unknown |= TrlRules(trainer).is_untested
        return cls(trainer, has_own_loss, owners("training_step"), bool(owners("get_batch_samples")), is_unknown)

    @property
    def has_own_step(self) -> bool:
        return bool(self.step_owners)

    @functools.cached_property
    def reader(self) -> Reader:
        """Of the model's outputs."""
        if not self.has_own_loss:
            return Reader.MODELS_LOSS
        return _TRL_READERS.get(what_trl_reads(self.trainer) or "", Reader.USERS_CODE)

    @property
    def handles_batches(self) -> bool:
        """Whether the user's code sees a batch between the loader and the model."""
        return prepares_inputs(self.trainer) or self.has_own_loss or self.has_own_batches

    def problems(self, layout: Layout) -> list[str]:
        trl = TrlRules(self.trainer)
        problems = trl.problems(layout)
        is_known = trl.is_online and all(owner.__module__.startswith("trl.") for owner in self.step_owners)
        if problems or layout.pipeline == 1 or not self.has_own_step or is_known or only_opens_contexts(self.trainer):
            return problems
        return [
            f"{self.step_owners[0].__name__} overrides training_step with more than a context around the upstream "
            "step, and a pipeline runs a micro-batch's forward and backward apart. Override compute_loss instead, "
            "and use the callback on_pre_optimizer_step for gradients."
        ]

    def may_refuse(self, layout: Layout) -> bool:
        """Then no refusal offers the layout. Only a step would show whether a user's loss suits a pipeline."""
        if layout.splits_model and learns_prompts(getattr(self.trainer, "model", None)):
            return True
        if layout.size(["sharding", "tensor"]) > 1 and not suits_cut_weights(self._optimizer()):
            return True
        return (layout.pipeline > 1 and self.has_own_loss) or bool(self.problems(layout))

    def _optimizer(self) -> object:
        """Or its class. None where it is not known yet."""
        trainer = self.trainer
        if (built := getattr(trainer, "optimizer", None)) is not None:
            return getattr(built, "optimizer", built)
        if (given := getattr(trainer, "optimizer_cls_and_kwargs", None)) is not None:
            return given[0]
        found = attempt(lambda: Trainer.get_optimizer_cls_and_kwargs(trainer.args, getattr(trainer, "model", None)))
        return None if isinstance(found, Failure) else found[0]  # training will report the failure
