"""A model whose whole stack is unknown, such as remote code, is split on the word of trials that run its real code."""

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.modules.stack import ModelStructure
from strategies.trials.harness import Failure, is_close, run_trial
from trainer_ext.model.trials.light_copy import light_copy
from trainer_ext.model.trials.tiny_forward import portable_attention, tiny_forward


def modules_tried(structure: ModelStructure) -> set[nn.Module]:
    """Those from the package of its layers. None if it acts otherwise in evaluation, since the trials train."""
    if not structure.is_unknown:
        return set()
    is_alike = run_trial(lambda: _evaluates_alike(structure.core), has_gradients=False)
    if not (is_alike or isinstance(is_alike, Failure)):  # a model that no trial can run has the user's own plan
        return set()
    packages = set(map(_package, structure.layers))
    return {module for module in structure.model.modules() if _package(module) in packages}


def _evaluates_alike(core: nn.Module) -> bool:
    with portable_attention(core):
        light = light_copy(core, torch.device("cpu"))
    forward = tiny_forward(light, light)
    outputs = []
    for is_training in (True, False):
        for module in light.modules():
            module.training = is_training
        outputs.append(next(leaf for leaf in compat.tree_leaves(forward()) if isinstance(leaf, Tensor)))
    return is_close(outputs[1], outputs[0], 1e-5)


def _package(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]
