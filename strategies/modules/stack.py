"""Finds the stack of repeated layers that pipelines cut, sequence parallelism enters and sharding gathers."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from strategies.modules.known_code import is_known_function
from strategies.refusal import Refusal

_TOWERS = ("image", "audio")


@dataclass(frozen=True)
class ModelStructure:
    model: nn.Module
    core: Any  # the transformers model inside a peft wrapper
    stacks: list[nn.ModuleList]  # whose layers are gathered one at a time; the first is the one that is cut

    @classmethod
    def of(cls, model: Any) -> Self:
        core = model.get_base_model() if hasattr(model, "get_base_model") else model
        stacks = find_stacks(model)
        is_encoder_decoder = getattr(getattr(core, "config", None), "is_encoder_decoder", False)
        stacks = _outside_towers(core, stacks) or stacks
        # A second stack may run on some replicas and not on others.
        return cls(model, core, stacks if is_encoder_decoder else stacks[:1])

    @property
    def config(self) -> Any:
        return getattr(self.core, "config", None)

    @property
    def base(self) -> nn.Module:
        """The core without its head. A wrapper that shows the config of a model inside it has that model's base."""
        if self.config is None or hasattr(self.core, "base_model"):
            return getattr(self.core, "base_model", self.core)
        inner = (each for each in self.core.modules() if vars(each).get("config") is self.config)
        return next((each.base_model for each in inner if hasattr(each, "base_model")), self.core)

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for stack in self.stacks for layer in stack]

    def owner_of(self, stack: nn.ModuleList) -> nn.Module:
        return next(module for module in self.model.modules() if any(child is stack for child in module.children()))

    @property
    def after_layers(self) -> set[nn.Module]:
        """The modules that may get what the last layer returns."""
        embedding = self.embedding_and_head[0]
        others = [*self.layers, *([embedding] if embedding is not None else [])]
        return set(self.model.modules()).difference(*(each.modules() for each in others))

    @property
    def is_unknown(self) -> bool:
        """Whether the layers and the loop over them are all from elsewhere, as remote code is."""
        owners = [self.owner_of(stack) for stack in self.stacks]
        return bool(owners) and not any(is_known_function(type(each)) for each in (*owners, *self.layers))

    @property
    def embedding_and_head(self) -> tuple[nn.Module | None, nn.Module | None]:
        try:
            return self.core.get_input_embeddings(), self.core.get_output_embeddings()
        except (AttributeError, NotImplementedError):
            return None, None


def find_stacks(model: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of layers, largest first.

    Only classes that the model declares as layers count. Any other list may be one of experts or heads
    that data chooses between, and ranks that take different branches would wait for each other for ever.
    """
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def is_layer(module: nn.Module) -> bool:
        names = {cls.__name__ for cls in type(module).__mro__}
        return "GradientCheckpointingLayer" in names or not declared.isdisjoint(names)

    def search(module: nn.Module) -> list[nn.ModuleList]:
        if isinstance(module, nn.ModuleList) and len(module) and all(map(is_layer, module.children())):
            return [module]
        return [stack for child in module.children() for stack in search(child)]

    return sorted(dict.fromkeys(search(model)), key=lambda stack: -sum(p.numel() for p in stack.parameters()))


def _outside_towers(core: Any, stacks: list[nn.ModuleList]) -> list[nn.ModuleList]:
    """A model of text runs its vision or audio tower for some batches only, however large that is."""
    if len(stacks) < 2 or getattr(core, "main_input_name", None) != "input_ids" or not hasattr(core, "get_decoder"):
        return stacks
    if not core.config.is_encoder_decoder:
        return [stack for stack in stacks if stack in set(core.get_decoder().modules())]
    models = [module for module in core.modules() if hasattr(module, "get_encoder")]
    towers = [tower for each in models for name in _TOWERS if (tower := _find_tower(each, name)) is not None]
    return [stack for stack in stacks if not any(stack in set(tower.modules()) for tower in towers)]


def _find_tower(model: Any, modality: str) -> nn.Module | None:
    try:
        tower = model.get_encoder(modality=modality)
    except TypeError:  # an override that knows of text alone
        return None
    return tower if isinstance(tower, nn.Module) and tower is not model else None


def has_users_hooks(modules: Iterable[nn.Module]) -> bool:
    for module in modules:
        tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
        if any(tables) and not all(is_known_function(hook) for table in tables for hook in table.values()):
            return True
    return False


def may_take_mask(module: nn.Module) -> bool:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return any("mask" in each.name or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The hidden state among the arguments of a layer or an attention module."""
    if not args and "hidden_states" not in kwargs:
        raise Refusal("its layers take their hidden state neither first nor as `hidden_states`")
    return args[0] if args else kwargs["hidden_states"]


def with_hidden_input(
    args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Tensor
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def hidden_output(output: Any) -> Tensor:
    """The hidden state that a layer returned, alone or at the head of a tuple."""
    return output if isinstance(output, Tensor) else output[0]


def with_hidden_output(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])
