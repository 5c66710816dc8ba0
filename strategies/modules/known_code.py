"""Says whether a module's code is known: whether all of it comes from the libraries that we test.

Every fast path and every split assumes something about a model's code, and a trial on a small copy checks that once.
That is sound for a library's code, which stays as it is during a run. A user's code may act only in evaluation, or
from some step on, so it must get what one process would give it.
"""

import contextlib
import dis
import enum
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from strategies.modules.outline import all_modules

_LIBRARIES = {
    *("strategies", "trainer_ext", "torch", "transformers", "accelerate"),
    *("peft", "trl", "liger_kernel", "bitsandbytes", "typing_extensions"),  # the last wraps what torch deprecates
    # What transformers' models call, where it is installed.
    *("kernels", "einops", "fla", "flash_attn", "mamba_ssm", "causal_conv1d", "timm", "torchvision", "numpy", "scipy"),
}
# Users patch the functions that these files call by name, such as `rotate_half` or `F.linear`, so we look at those too.
_FILES_TO_FOLLOW = (
    *("transformers.models.", "transformers.loss.", "transformers.activations", "transformers.pytorch_utils"),
    *("transformers.integrations.sdpa_attention", "transformers.masking_utils", "torch.nn.modules."),
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
# These run before training, or only describe a module, so a subclass with no others computes as its base does.
_IDLE_METHODS = {"__init__", "reset_parameters", "init_weights", "_init_weights", "extra_repr", "__repr__"}
# The peft methods that treat each token by itself. Others pick tokens or rows by their place, with hooks that exist
# only during a forward. So do LoRA's variants, but for DoRA.
KNOWN_PEFT_METHODS = {
    *("lora", "adalora", "beft", "boft", "c3a", "deft", "delora", "fourierft", "frod", "glora", "gralora", "hira"),
    *("hra", "ia3", "ln_tuning", "loha", "lokr", "miss", "oft", "osf", "paca", "peanut", "psoft", "randlora", "road"),
    *("shira", "supertuning", "tinylora", "trainable_tokens", "unilora", "vblora", "vera", "waveft"),
}
_KNOWN_LORA_VARIANT = "Dora"


class Kind(enum.Enum):
    CLASS = enum.auto()  # a method, or a function that one calls. A copy of the module runs the same code
    ATTRIBUTE = enum.auto()  # a function on the instance, such as a patched `forward`
    HOOK = enum.auto()
    BLIND_HOOK = enum.auto()  # it neither reads nor replaces its tensors


@dataclass(frozen=True)
class UnknownCode:
    kind: Kind
    name: str  # for a message

    @property
    def is_hook(self) -> bool:
        return self.kind in (Kind.HOOK, Kind.BLIND_HOOK)


def unknown_code(module: nn.Module) -> UnknownCode | None:
    """Of the module itself, without its children. A hook is named only if all else is known."""
    return _Judge().of_module(module)


def has_known_forward(module: nn.Module) -> bool:
    """Whether the module computes what its library wrote. Hooks may run around that."""
    unknown = unknown_code(module)
    return unknown is None or unknown.is_hook


def reading_hook(module: nn.Module) -> UnknownCode | None:
    """A user's hook on the module that may read or replace its tensors, whatever other code the module has."""
    found = _Judge().of_hooks(module)
    return found if found and found.kind is Kind.HOOK else None


def unknown_modules(model: nn.Module) -> dict[nn.Module, UnknownCode]:
    return _Judge().of_model(model)


def is_known_function(function: Any) -> bool:
    return _Judge().of_function(function) is None


def is_known_file(name: str) -> bool:
    package = name.partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and package not in ("__main__", "unittest"))


def hooks_of(module: nn.Module) -> list[Any]:
    tables = [*(vars(module)[name] for name in _HOOKS), *_GLOBAL_HOOKS]
    return [hook for table in tables for hook in table.values()]


class CodeWatch:
    """Keeps the verdicts on a model and some functions current, without a Python call for each module."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules: dict[nn.Module, UnknownCode] = {}
        self.functions: dict[str, bool] = {}  # whether each is known
        self._judge = _Judge()
        self._judged: list[Any] = []

    def refresh(self, functions: Mapping[str, Any]) -> bool:
        """Whether anything had to be judged again."""
        present = self._all_code(functions)
        if len(present) == len(self._judged) and all(map(operator.is_, present, self._judged)):
            return False
        self._judge = _Judge()
        self.modules = self._judge.of_model(self.model)
        self.functions = {name: self._judge.of_function(function) is None for name, function in functions.items()}
        self._judged = self._all_code(functions)
        return True

    def _all_code(self, functions: Mapping[str, Any]) -> list[Any]:
        """Every object that the verdicts rest on."""
        found = list(functions.values())
        for hooks in _GLOBAL_HOOKS:
            found += hooks.values()
        for cls in self._judge.classes:
            found += vars(cls).values()
        for namespace, name in self._judge.globals_read:
            found.append(namespace.get(name))
        for module in all_modules(self.model):
            attributes = vars(module)
            found += module, type(module)
            found += filter(callable, attributes.values())
            for name in _HOOKS:
                found += attributes[name].values()
            found += attributes.get("lora_variant", ())
        return found


class _Judge:
    """Each method returns the name of some unknown code, or None. It notes where it looked."""

    def __init__(self) -> None:
        self.classes: dict[type, str | None] = {}
        self.globals_read: list[tuple[dict[str, Any], str]] = []
        self._functions: dict[int, tuple[Any, str | None]] = {}  # by id, beside the object that has it

    def of_model(self, model: nn.Module) -> dict[nn.Module, UnknownCode]:
        return {module: unknown for module in all_modules(model) if (unknown := self.of_module(module))}

    def of_module(self, module: nn.Module) -> UnknownCode | None:
        attributes = vars(module)
        for cls in type(module).__mro__:
            if name := self._of_class(cls):
                return UnknownCode(Kind.CLASS, name)
        if name := _unknown_peft_method(module):
            return UnknownCode(Kind.CLASS, name)
        for variant in attributes.get("lora_variant", {}).values():
            if not type(variant).__name__.startswith(_KNOWN_LORA_VARIANT):
                return UnknownCode(Kind.CLASS, type(variant).__name__)
        lender = getattr(attributes.get("forward"), "__self__", None)  # as with X-LoRA, whose layers are no modules
        if name := self._of_any(filter(callable, attributes.values())) or _unknown_peft_method(lender):
            return UnknownCode(Kind.ATTRIBUTE, name)
        return self.of_hooks(module)

    def of_hooks(self, module: nn.Module) -> UnknownCode | None:
        hooks = [hook for hook in hooks_of(module) if self.of_function(hook)]
        if name := self._of_any(itertools.filterfalse(_is_blind, hooks)):
            return UnknownCode(Kind.HOOK, name)
        if name := self._of_any(hooks):
            return UnknownCode(Kind.BLIND_HOOK, name)
        return None

    def of_function(self, function: Any) -> str | None:
        if id(function) not in self._functions:
            self._functions[id(function)] = function, None  # for a function that calls itself
            verdict = self._of_any(self._inner_code(function)) if _is_from_library(function) else _name_of(function)
            self._functions[id(function)] = function, verdict
        return self._functions[id(function)][1]

    def _of_any(self, functions: Iterable[Any]) -> str | None:
        return next(filter(None, map(self.of_function, functions)), None)

    def _of_class(self, cls: type) -> str | None:
        if cls not in self.classes:
            methods = [each for name, each in vars(cls).items() if name not in _IDLE_METHODS]
            methods = [each.fget if isinstance(each, property) else getattr(each, "__func__", each) for each in methods]
            self.classes[cls] = self._of_any(each for each in methods if callable(each) and not isinstance(each, type))
        return self.classes[cls]

    def _inner_code(self, function: Any) -> Iterator[Any]:
        """What a library's wrapper, such as `torch.no_grad()`, was given to call, and what a function calls by name."""
        if isinstance(function, MethodType):
            yield function.__self__ if _is_plug_in(function.__self__) else function.__func__
            if isinstance(function.__self__, type):  # as with the `apply` of a user's autograd function
                yield function.__self__
        elif isinstance(function, functools.partial):
            yield function.func
            yield from filter(_is_function, (*function.args, *function.keywords.values()))
        elif isinstance(function, FunctionType):
            yield from filter(_is_function, closure_of(function).values())
            if function.__globals__.get("__name__", "").startswith(_FILES_TO_FOLLOW):
                yield from self._named_in(function.__globals__, names_in(function.__code__), depth=3)
        elif isinstance(function, nn.Module):  # as the kernels package wraps a function
            yield type(function).forward
        elif (wrapped := getattr(function, "__dict__", {}).get("__wrapped__")) is not None:
            yield wrapped

    def _named_in(self, namespace: dict[str, Any], names: set[str], depth: int) -> Iterator[Any]:
        """`depth` dots are followed, which reaches `torch.nn.functional.linear`."""
        for name in names & namespace.keys():
            value = namespace[name]
            if isinstance(value, ModuleType) and depth and value.__name__.startswith(("torch", "transformers")):
                yield from self._named_in(vars(value), names, depth - 1)
            elif callable(value) and not isinstance(value, type) and type(value).__module__ != "typing":
                self.globals_read.append((namespace, name))
                yield value


def _is_from_library(function: Any) -> bool:
    """By the file that holds its code, since `functools.wraps` lends a user's function another's `__module__`."""
    if isinstance(function, MethodType | functools.partial | BuiltinFunctionType) or _is_plug_in(function):
        return True
    if isinstance(function, FunctionType):
        file = function.__globals__.get("__name__", "")
    else:
        file = (function if isinstance(function, type) else type(function)).__module__
    return is_known_file(str(file))


def _unknown_peft_method(value: Any) -> str | None:
    match type(value).__module__.split("."):
        case ["peft", "tuners", method, _, *_] if method not in KNOWN_PEFT_METHODS:
            return f"peft's {method}"
    return None


def _is_blind(hook: Any) -> bool:
    """Whether its code names no parameter after the module, and only ever returns None."""
    is_method = isinstance(hook, MethodType)
    function = hook.__func__ if is_method else hook
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    given = inspect.getargs(code)
    tensors = {*given.args[1 + is_method :], given.varargs, given.varkw} - {None}
    if not tensors.isdisjoint(code.co_cellvars) or "locals" in code.co_names:
        return False
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        names = step.argval if isinstance(step.argval, tuple) else [step.argval]
        if "FAST" in step.opname and not tensors.isdisjoint(names):
            return False
        returned = before if step.opname == "RETURN_VALUE" and not step.is_jump_target else step
        if step.opname.startswith("RETURN") and not (returned.opname.endswith("CONST") and returned.argval is None):
            return False
    return True


def _is_plug_in(value: Any) -> bool:
    """A user's subclass of one of our layers is written for a split."""
    return any(cls.__module__.startswith("strategies.layers.") for cls in type(value).__mro__)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | nn.Module)


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that was never set
            values[name] = cell.cell_contents
    return values


def names_in(code: CodeType) -> set[str]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _name_of(function: Any) -> str:
    name = function.__code__.co_qualname if isinstance(function, FunctionType) else type(function).__qualname__
    return name.replace(".<locals>", "")
