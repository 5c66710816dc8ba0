"""What the losses of the TRL trainers that we test read of a model's outputs, and whether a user has changed them."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from strategies.modules.known_code import is_known_function
from strategies.modules.patches import Patches

# They read what TRL's fused head or a classifier returns, or else ask for whole logits.
_READ_SCORES = {"SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer", "GRPOTrainer", "RLOOTrainer"}
_READ_NEXT_TOKENS = {"GKDTrainer", "DistillationTrainer"}  # they give the model no labels
_READ_PADDING = {"ORPOTrainer"}  # its metrics `logits/chosen` and `logits/rejected` are means over all positions
# A subclass may override these. They never see the outputs of the trained model.
_APART_FROM_THE_LOSS = {
    *("__init__", "train", "evaluate", "log", "save_model", "create_model_card", "push_to_hub"),
    *("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler", "get_decay_parameter_names"),
    *("_tokenize_prompts", "_calculate_rewards"),
}


def what_trl_reads(trainer: Any) -> str | None:
    """ "scores", "next tokens" or "padding". None for any other trainer, and where the user's code has a part in it."""
    classes = [cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]
    name = classes[0].__name__ if classes else None
    if name not in _READ_SCORES | _READ_NEXT_TOKENS | _READ_PADDING or _has_users_loss(trainer, classes[0]):
        return None
    if name == "GKDTrainer" and not is_known_function(getattr(trainer, "data_collator", None)):
        return None  # it may put labels on padding
    return "scores" if name in _READ_SCORES else "next tokens" if name in _READ_NEXT_TOKENS else "padding"


def _has_users_loss(trainer: Any, upstream: type) -> bool:
    """By an override, or by a patch on the trainer or on TRL's class."""
    if callable(getattr(trainer, "compute_loss_func", None)):  # GRPO keeps a string there
        return True
    names = {name for cls in upstream.__mro__[:-1] for name in vars(cls)} - _APART_FROM_THE_LOSS
    holders = [vars(each) for each in (trainer, *type(trainer).__mro__[:-1])]
    methods = [getattr(each[name], "__func__", each[name]) for each in holders for name in names & each.keys()]
    return not all(is_known_function(each) for each in methods if callable(each) and not isinstance(each, type))


def scoring_labels_alone() -> Patches:
    """TRL's fused heads multiply the labelled tokens alone where they have Triton, and elsewhere every slot.

    That is for devices which compile each new shape. Its kernels ask for themselves, so they are not misled.
    """
    patches = Patches()
    for name in ("trl.trainer.utils", "trl.trainer.distillation_trainer"):
        if (asks := getattr(sys.modules.get(name), "_use_triton", None)) is not None:
            compacts = functools.partial(_is_cpu_or, asks)
            patches.set(sys.modules[name], "_use_triton", compacts, "the head multiplies labelled tokens alone")
    return patches


def _is_cpu_or(asks: Callable[[torch.device], bool], device: torch.device) -> bool:
    return device.type == "cpu" or asks(device)
