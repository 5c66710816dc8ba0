"""A model for trials that is quick at any size: it runs one layer of each kind, and its weights are stand-ins."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from strategies.layers.fused_modules import kind_of
from strategies.modules.dropouts import Dropouts
from strategies.modules.known_code import is_known_function
from strategies.modules.stack import ModelStructure, hidden_input
from strategies.ops.products import is_transposed
from strategies.trials.harness import calls_foreign_code
from trainer_ext.model.quantization import quantized_layers, without_quantization_state
from trainer_ext.upstream import modeling


def light_copy(core: nn.Module, device: torch.device) -> nn.Module:
    """In fp32 and in training mode, with no dropout and no hook of the user's."""
    quantized = quantized_layers(core)
    shapes = {id(parameter): tuple(parameter.shape) for parameter in core.parameters()}
    shapes |= {id(module.weight): packing.shape for module, packing in quantized.items()}
    size = max(map(sum, shapes.values()))
    noise = torch.randn(2 * size + 2, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    memo: dict[int, Any] = {}
    for key, shape in shapes.items():
        values = (0.1 * noise[: sum(shape) + 1] + (len(shape) < 2)).as_strided(shape, [1] * len(shape))
        memo[key] = nn.Parameter(values, requires_grad=False)
    memo |= without_quantization_state(quantized)
    for buffer in core.buffers():
        values = torch.ones_like(buffer, device=device) if buffer.is_meta else buffer.to(device, copy=True)
        memo[id(buffer)] = values.float() if values.is_floating_point() else values
    for module in core.modules():
        for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"):
            memo[id(getattr(module, name))] = type(getattr(module, name))()
        # `deepcopy` refuses a tensor that has a history, as a pruned weight does.
        computed = [each for each in vars(module).values() if isinstance(each, Tensor) and not each.is_leaf]
        memo |= {id(each): each.detach().to(device, torch.float32, copy=True) for each in computed}
    light: Any = _deepcopy(core, memo)
    vars(light).pop("forward", None)
    if hasattr(light, "config"):
        setattr(light.config, modeling.EXPERTS, "eager")
    for module, name in Dropouts([light]).rates:
        setattr(module, name, 0.0)
    seen = set()
    relay = _Relay()
    for layer in ModelStructure.of(light).layers:
        vars(layer).pop("forward", None)
        if (kind := kind_of(layer)) in seen:
            layer.forward = relay.pass_on
        else:
            layer.register_forward_hook(relay.note)
        seen.add(kind)
    for module in light.modules():
        if "forward" in vars(module) and not is_known_function(module.forward):
            del module.forward  # it would run the original module, and leave traces there
        vars(module).pop(modeling.HAS_OUTPUT_HOOKS, None)  # transformers' hooks went with the user's
        vars(module).update(
            training=True, **{"gradient_checkpointing": False} if "gradient_checkpointing" in vars(module) else {}
        )
        # A model's own subclass, such as a router, may do more than multiply.
        is_models_own = type(module).forward.__module__.startswith("transformers.models.")
        if (isinstance(module, nn.Linear) and not is_models_own) or is_transposed(module):
            module.forward = _sparse_product(module.nf if is_transposed(module) else module.out_features, noise)
    return light


@calls_foreign_code
def _deepcopy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    return copy.deepcopy(model, memo)  # a module may hold what cannot be copied


class _Relay:
    """Stands in for a layer, and returns its input in the form that the last real one used."""

    length: int | None = None  # of a tuple

    def note(self, _: nn.Module, __: Any, output: Any) -> None:
        self.length = None if isinstance(output, Tensor) else len(output)

    def pass_on(self, *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_input(args, kwargs)
        return hidden if self.length is None else (hidden, *[None] * (self.length - 1))


def _sparse_product(width: int, noise: Tensor) -> Callable[[Tensor], Tensor]:
    """Stands in for a linear layer: each output is a mix of two inputs."""
    columns = torch.arange(width, device=noise.device)

    def forward(inputs: Tensor) -> Tensor:
        first, second = (inputs.index_select(-1, each % inputs.shape[-1]) for each in (columns, 3 * columns + 1))
        return first * noise[:width] + second * noise[-width:]

    return forward
