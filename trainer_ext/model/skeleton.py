"""A model's modules as they were before any layout changed them, without weights. Whole copies are built on it."""

import copy
import itertools
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from strategies import compat
from strategies.modules.known_code import is_known_function
from strategies.modules.stack import ModelStructure
from strategies.ops.quantized import Packing
from strategies.parameters.placements import named_slots
from strategies.refusal import Refusal
from strategies.trials.harness import Failure, attempt, calls_foreign_code
from trainer_ext.model.guards.refusals import drop_hub_kernels
from trainer_ext.model.quantization import quantization_problems, quantized_layers, without_quantization_state
from trainer_ext.upstream import internals, loading, modeling, processes
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.weights.state import extra_states

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_TORCHS_OWN = vars(nn.Module()).keys()
_PLAIN = (bool, int, float, str, type(None))
_SHARED = (Tensor, PreTrainedConfig)  # with the model, but for the tensors that are saved


class Skeleton:
    """It shares the model's configuration, and so follows changes to that. Its quantized layers are plain ones."""

    def __init__(self, model: nn.Module) -> None:
        drop_hub_kernels(model)  # as every layout does. transformers would try to put them on meta tensors
        layers = quantized_layers(model)
        self.packings: dict[str, Packing] = {  # of the whole matrices, by their weights' names
            f"{name}.weight": layers[module] for name, module in model.named_modules() if module in layers
        }
        self.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        # During a step the configuration names our attention function, which a copy must not get.
        self._attention = getattr(ModelStructure.of(model).config, modeling.ATTENTION, None)
        self._model = attempt(lambda: _without_weights(model, self.dtype))
        self._settings: dict[str, dict[str, Any]] = {}  # by a module's name

    def note_settings(self, model: nn.Module) -> None:
        """Once the layout has made its changes. Any later ones are the user's, and copies follow them."""
        self._settings = {name: copy.deepcopy(_settings_of(module)) for name, module in model.named_modules()}

    @property
    def model(self) -> Any:
        if isinstance(self._model, Failure):
            raise Refusal(f"The model cannot be copied: {self._model.reason} Call trainer.save_model, and load that.")
        return self._model

    def filled(self, tensors: Iterable[tuple[list[str], Tensor]], like: Any) -> nn.Module:
        """A new model with `tensors`, each under all its names, and with the settings that `like` has now."""
        model = copy_sharing_hooks(self.model)
        self._follow(model, like)
        slots = dict(named_slots(model))
        trained = {name for name, slot in named_slots(like) if slot.get().requires_grad}
        for names, tensor in tensors:
            is_parameter = isinstance(slots[names[0]].get(), nn.Parameter)
            tensor = nn.Parameter(tensor, requires_grad=names[0] in trained) if is_parameter else tensor
            for name in names:
                slots[name].set(tensor)
        return model

    def _follow(self, model: Any, like: Any) -> None:
        core, like_core = (ModelStructure.of(each).core for each in (model, like))
        model.train(like.training)
        if self.packings:
            loading.forget_quantization(core)
        if self._attention is not None:
            setattr(core.config, modeling.ATTENTION, self._attention)
        if hasattr(like_core, "generation_config"):
            core.generation_config = copy.deepcopy(like_core.generation_config)
        if core is not model and isinstance(like.active_adapter, str):
            model.set_adapter(like.active_adapter)
        modules = dict(like.named_modules())
        for name, module in model.named_modules():
            if name in modules and name in self._settings:
                _follow_hooks(module, modules[name])
                _follow_settings(module, modules[name], self._settings[name])
        for name, state in extra_states(like).items():
            model.get_submodule(name).set_extra_state(copy.deepcopy(state))


def _settings_of(module: nn.Module) -> dict[str, Any]:
    """Its numbers, flags and names, such as an adapter's scale and whether it is disabled.

    Left out are those that go with something which a copy lacks: a table that grew, or a function for checkpointing.
    """
    if module._non_persistent_buffers_set:
        return {}
    own = {key: each for key, each in vars(module).items() if key not in _TORCHS_OWN and "checkpointing" not in key}
    return {key: each for key, each in own.items() if all(isinstance(x, _PLAIN) for x in compat.tree_leaves(each))}


def _follow_settings(module: nn.Module, like: nn.Module, before: dict[str, Any]) -> None:
    for key, value in _settings_of(like).items():
        has_changed = before[key] != value if key in before else not key.startswith("_")  # that is a library's mark
        if has_changed:
            vars(module)[key] = copy.deepcopy(value)


def _follow_hooks(module: nn.Module, like: nn.Module) -> None:
    """The user's, which may come and go at any time. A layout's hooks are left out."""
    for name in _HOOKS:
        table, present = vars(module)[name], vars(like)[name]
        kept = {key: hook for key, hook in present.items() if key in table or not is_known_function(hook)}
        table.clear()
        table.update(kept)
    for name in _HOOK_OPTIONS:  # by a hook's key
        vars(module)[name].update(vars(like)[name])
    module._is_full_backward_hook = like._is_full_backward_hook


@calls_foreign_code
def copy_sharing_hooks(module: nn.Module, memo: dict[int, Any] | None = None) -> Any:
    """A hook may be a method of anything, such as a logger, which `deepcopy` would copy along."""
    tables = (getattr(each, name) for each in module.modules() for name in _HOOKS)
    memo = {id(hook): hook for table in tables for hook in table.values()} | (memo or {})
    copied = copy.deepcopy(module, memo)
    for each in copied.modules():
        if "forward" in vars(each):
            each.forward = _closed_over_copies(each.forward, memo)
    return copied


def _closed_over_copies(value: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` shares functions. A `forward` that holds its module in a closure would go on running the original."""
    if isinstance(value, nn.Module | nn.Parameter):
        return memo.get(id(value), value)
    if isinstance(value, MethodType):
        return MethodType(_closed_over_copies(value.__func__, memo), _closed_over_copies(value.__self__, memo))
    if not isinstance(value, FunctionType) or not value.__closure__:
        return value
    if id(value) not in memo:
        memo[id(value)] = value  # it may call itself
        cells = tuple(_cell_of_copy(cell, memo) for cell in value.__closure__)
        function = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        vars(function).update(vars(value))
        memo[id(value)] = function
    return memo[id(value)]


def _cell_of_copy(cell: CellType, memo: dict[int, Any]) -> CellType:
    try:
        held = cell.cell_contents
    except ValueError:  # the variable has not been set
        return cell
    copied = _closed_over_copies(held, memo)
    return cell if copied is held else CellType(copied)


def _without_weights(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    layers = quantized_layers(model)
    if getattr(model, "is_quantized", False) and quantization_problems(model):
        raise Refusal("of quantized models, only bitsandbytes' linear layers with LoRA or DoRA can be unpacked.")
    attributes = itertools.chain.from_iterable((*vars(m).values(), *m.buffers(recurse=False)) for m in model.modules())
    memo: dict[int, Any] = {id(each): each for each in attributes if isinstance(each, _SHARED)}
    for _, slot in named_slots(model):
        tensor = slot.get()
        like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        memo[id(tensor)] = nn.Parameter(like, requires_grad=False) if isinstance(tensor, nn.Parameter) else like
    for module, packing in layers.items():
        memo[id(module.weight)] = nn.Parameter(torch.empty(packing.shape, dtype=dtype, device="meta"), False)
    skeleton = copy_sharing_hooks(model, memo | without_quantization_state(layers))
    for module in {skeleton, ModelStructure.of(skeleton).core}:
        processes.forget_preparation(module)
        if "forward" in vars(module) and is_known_function(module.forward):
            del module.forward  # accelerate's and TRL's call the original model
    if layers:
        _make_plain(skeleton, {name for name, module in model.named_modules() if module in layers})
    return skeleton


def _make_plain(skeleton: nn.Module, quantized: set[str]) -> None:
    require(Feature.UNPACKED_ADAPTERS)
    for name in quantized:
        skeleton.get_submodule(name).__class__ = nn.Linear
        if name.endswith(".base_layer"):
            skeleton.get_submodule(name.removesuffix(".base_layer")).__class__ = internals.Linear  # peft's
