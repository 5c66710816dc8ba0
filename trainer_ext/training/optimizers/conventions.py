"""Three things that DeepSpeed does and `Trainer` doesn't. Each has an argument, so that a run can keep them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from strategies import compat
from strategies.parameters.placements import placeholder
from strategies.refusal import Refusal
from trainer_ext.weights.lazy import LazyParameter


def make_master_weights(model: nn.Module | None, args: Any) -> None:
    """In 16 bits, a small update rounds to nothing. Autocast still computes in 16 bits."""
    if model is None or not getattr(args, "amp_master_weights", False) or args.mixed_precision == "no":
        return
    for parameter in model.parameters():
        if not parameter.requires_grad or parameter.dtype not in (torch.bfloat16, torch.float16):
            continue
        if isinstance(parameter, LazyParameter):  # it stays in its file, and is read in its new dtype
            with compat.without_subclass_dispatch():
                parameter.data = placeholder(parameter.shape, torch.float32, parameter.device)
        else:
            parameter.data = parameter.data.float()


def convention_wrappers(args: Any) -> dict[str, Callable[..., Any]]:
    """For the trainer's methods of these names."""
    wrappers: dict[str, Callable[..., Any]] = {}
    if getattr(args, "decay_all_parameters", False):
        wrappers["get_decay_parameter_names"] = lambda _, model: [name for name, _ in model.named_parameters()]
    if getattr(args, "logarithmic_warmup", False):
        wrappers["create_scheduler"] = functools.partial(_with_logarithmic_warmup, args)
    return wrappers


def _with_logarithmic_warmup(
    args: Any, create_scheduler: Callable[..., Any], num_training_steps: int, *others: Any, **kwargs: Any
) -> LambdaLR:
    scheduler = create_scheduler(num_training_steps, *others, **kwargs)
    if not isinstance(scheduler, LambdaLR):
        raise Refusal(
            f"logarithmic_warmup cannot change a {type(scheduler).__name__}. Use one of transformers' schedules with "
            "a warm-up, or leave out logarithmic_warmup and DeepSpeed's scheduler section."
        )
    num_steps = args.get_warmup_steps(num_training_steps)
    scheduler.lr_lambdas = [functools.partial(_rate, num_steps, later) for later in scheduler.lr_lambdas]
    return scheduler


def _rate(num_warmup_steps: int, later: Callable[[int], float], step: int) -> float:
    """At step 0 this is 0, as the linear warm-up is that has set the first rate already."""
    return math.log(step + 1, max(num_warmup_steps, 2)) if step < num_warmup_steps else later(step)
