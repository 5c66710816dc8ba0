"""Records one forward of a light copy of the model, so that we can see what feeds what, and replay it.

Each linear layer (a *product*) returns noise, which is a leaf of autograd's graph, and so is each layer's hidden
state. The graph then falls into the pieces that lie between products, and shows which product feeds which. Nothing is
multiplied, so the size of the model hardly matters.
"""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from strategies import compat
from strategies.layers.fused_modules import is_plain_rms_norm
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure, hidden_output, with_hidden_input, with_hidden_output
from strategies.parameters.placements import Slot, named_slots
from strategies.refusal import Refusal
from strategies.tensor.experts import has_stacked_experts
from strategies.tensor.settings import float_arguments
from strategies.tensors.stand_in import reads_no_values
from strategies.trials.harness import calls_foreign_code, is_close
from strategies.trials.layer_calls import first_tensor, refuse_other_layer_calls

TOLERANCE = 2e-3  # TF32 stays below it, and a head or a token that is out of place is far above
# Calls that choose among scores, as a router does, and calls that draw random numbers.
_SELECTIONS = ("topk", "sort", "argsort", "argmax", "argmin", "kthvalue")
_DRAWS = ("rand", "uniform_", "normal", "exponential_", "bernoulli", "multinomial")


class Mismatch(Refusal):
    """A replay differs from the recording, so the split that was tried is wrong."""

    def __init__(self) -> None:
        super().__init__("a second forward gave other results than the first")


class _Done(BaseException):
    """Ends a replay after the last layer. No `except Exception` of the model's stops it."""


@dataclass
class RecordedCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: Tensor  # a copy of the hidden state, with its history
    output: Any = None


class Recording:
    """`structure` is a light copy's, which is changed for good. `widths` has the linear layers that may be split."""

    def __init__(self, structure: ModelStructure, forward: Callable[[], Any], widths: dict[nn.Module, int]) -> None:
        self.structure = structure
        self._forward = forward
        self.layers = [layer for layer in structure.layers if "forward" not in vars(layer)]  # one of each kind
        self.layer_of = {module: layer for layer in self.layers for module in layer.modules()}
        self.slots = {slot.get().requires_grad_(): slot for slot in _parameter_slots(structure.model)}
        self.calls: dict[nn.Module, RecordedCall] = {}  # of the modules that run once, in order
        self.stream: set[Tensor] = set()  # leaves that stand for the hidden state
        self.ends: list[Tensor] = []  # what enters a layer or leaves the model
        self.read_layers: set[nn.Module] = set()  # whose output is not just the next one's input
        self.float_arguments: set[str] = set()  # of the modules that loop over the layers
        self.selections: list[Tensor] = []  # the scores that each call of `_SELECTIONS` got
        self.on_product: Callable[[nn.Module, Tensor], Tensor] = self._record_product
        self._noise = torch.Generator().manual_seed(0)  # of its own, since `_ReplayMode` rewinds the default one
        refuse_other_layer_calls(structure.layers)
        self._stand_in()
        use = _ModuleUse(self.layer_of, set(self.slots))
        with use.watching(), torch.no_grad():
            forward()
        self.numbers = use.numbers
        self.unread = set(self.slots) - use.used  # weights on a path that the trial didn't take
        self._once = {module for module, count in use.num_calls.items() if count == 1}
        self.layers = [layer for layer in self.layers if layer in use.num_calls]  # not those for images alone
        if not self.layers or not self._once.issuperset(self.layers):
            raise Refusal("its layers don't each run once")
        self._widths = {each: widths[each] for each in widths if each in self._once and not use.is_read_elsewhere(each)}
        self.products: dict[nn.Module, Tensor] = {}  # their outputs, in order
        self.norms = {each for each in use.on_rows if each in self._once and is_plain_rms_norm(each)}
        self._record()

    def noise_like(self, like: Tensor, width: int | None = None) -> Tensor:
        shape = (*like.shape[:-1], width or like.shape[-1])
        return 0.5 * torch.randn(shape, generator=self._noise)

    def replay(self, on_product: Callable[[nn.Module, Tensor], Tensor]) -> None:
        """Raises unless every layer returns what it did, and every selection has the same scores to choose from."""
        selections = iter(self.selections)

        def check_scores(scores: Tensor) -> None:
            recorded = next(selections, None)
            if recorded is None:
                raise Mismatch
            require_alike(scores, recorded)

        def check(layer: nn.Module, _: Any, output: Any) -> None:
            require_alike(hidden_output(output), hidden_output(self.calls[layer].output))
            if layer is last:
                raise _Done

        last = next(module for module in reversed(self.calls) if module in self.layers)
        with contextlib.ExitStack() as hooks, contextlib.suppress(_Done):
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(check))
            with self.running(on_product, check_scores):
                self._forward()

    @contextlib.contextmanager
    def running(
        self, on_product: Callable[[nn.Module, Tensor], Tensor], on_selection: Callable[[Tensor], None]
    ) -> Iterator[None]:
        self.on_product = on_product
        with _ReplayMode(on_selection):
            yield

    def _stand_in(self) -> None:
        """Replaces the experts, and links each replaced `forward` to its weights, so that the graph shows them."""
        for module in self.structure.model.modules():
            if has_stacked_experts(module):
                module.forward = _token_wise_experts
            if "forward" in vars(module) and module not in self.structure.layers:
                module.register_forward_hook(_depend_on_weights)

    def _record(self) -> None:
        for module in self._widths:
            module._forward_hooks.clear()
            module.forward = functools.partial(lambda each, inputs, *_, **__: self.on_product(each, inputs), module)
        for norm in self.norms:  # with its mean square, every feature would seem to depend on all others
            norm.forward = functools.partial(_scale_only, norm)
        passed_on: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each layer's output: a leaf, and the model's copy
        taken: dict[nn.Module, Tensor] = {}  # each layer's input
        extras: list[Any] = []  # the layers' other arguments

        def enter(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            taken[layer] = first_tensor(args, kwargs)  # type: ignore[assignment]
            extras.append(with_hidden_input(args, kwargs, None))  # type: ignore[arg-type]
            self.ends.append(taken[layer])
            return with_hidden_input(args, kwargs, self._cut_off(taken[layer]).clone())

        def leave(layer: nn.Module, _: Any, output: Any) -> Any:
            self.ends.append(hidden_output(output))
            leaf = self._cut_off(hidden_output(output))
            passed_on[layer] = leaf, leaf.clone()
            return with_hidden_output(output, passed_on[layer][1])

        with contextlib.ExitStack() as hooks:
            embedding = self.structure.embedding_and_head[0]
            if embedding is not None:
                hooks.enter_context(embedding.register_forward_hook(lambda *call: self._cut_off(call[2]).clone()))
            for owner in map(self.structure.owner_of, self.structure.stacks):
                hooks.enter_context(owner.register_forward_pre_hook(self._note_arguments, with_kwargs=True))
            # In this order, a layer's recorded call starts from a leaf and ends before the next one.
            for layer in self.structure.layers:
                hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            for module in self._once:
                hooks.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._after))
            for layer in self.structure.layers:
                hooks.enter_context(layer.register_forward_hook(leave))
            with self.running(self._record_product, lambda scores: self.selections.append(scores.clone())):
                outputs = tensors_in(self._forward())
        self.ends += outputs
        read = leaves_behind([*outputs, *tensors_in(extras)])
        for stack in self.structure.stacks:
            for layer, following in itertools.pairwise(stack):
                if layer not in passed_on:
                    self.read_layers.add(layer)
                    continue
                leaf, hidden = passed_on[layer]
                arrives_unchanged = taken.get(following) is hidden and torch.equal(leaf, hidden)
                if leaf in read or not arrives_unchanged:
                    self.read_layers.add(layer)

    def _note_arguments(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self.float_arguments |= float_arguments(kwargs)

    def _cut_off(self, hidden: Tensor) -> Tensor:
        leaf = hidden.detach().clone().requires_grad_()
        self.stream.add(leaf)
        return leaf

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = first_tensor(args, kwargs)
        if given is not None:
            self.calls[module] = RecordedCall(args, dict(kwargs), given.clone())

    def _after(self, module: nn.Module, _: Any, output: Any) -> None:
        if module in self.calls:
            self.calls[module].output = compat.tree_map_only(Tensor, Tensor.clone, output)

    def _record_product(self, module: nn.Module, inputs: Tensor) -> Tensor:
        self.products[module] = self.noise_like(inputs, self._widths[module]).requires_grad_()
        return self.products[module].clone()


class _ReplayMode(TorchFunctionMode):
    """Makes a forward repeatable, and keeps a short trial from hiding what depends on what.

    With few tokens, a top-k may take everything whatever its scores are. So the scores themselves are reported.
    """

    def __init__(self, on_selection: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.on_selection = on_selection

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = compat.called_name(func)
        if name == "relu":  # a feature that is off for these few tokens would seem unused
            return F.leaky_relu(args[0])
        if name.startswith(_DRAWS):  # as of a router's jitter, which a replay must meet again
            torch.default_generator.manual_seed(0)
        if name in _SELECTIONS and args and args[0].is_floating_point():
            self.on_selection(args[0])
        return func(*args, **kwargs or {})


class _ModuleUse(TorchFunctionMode):
    """Notes which modules run, which of their numbers are read, and who else reads a linear layer's weight."""

    def __init__(self, modules: Iterable[nn.Module], parameters: set[Tensor]) -> None:
        super().__init__()
        self.modules = list(modules)
        self.parameters = parameters
        self.num_calls: Counter[nn.Module] = Counter()
        self.numbers: dict[nn.Module, set[str]] = defaultdict(set)
        self.on_rows: set[nn.Module] = set()  # that take (rows, tokens, features)
        self.used: set[Tensor] = set()
        self._fetched: set[Tensor] = set()
        self._described: set[Tensor] = set()
        self._misused: set[Tensor] = set()
        self._running: list[nn.Module] = []

    def is_read_elsewhere(self, linear: nn.Module) -> bool:
        """Whether other code takes its weight, which must then stay whole. Asking only for a dtype is harmless.

        Taking it without using it counts too: Mamba hands a weight to a kernel, where one is installed.
        """
        return not set(linear.parameters()).isdisjoint(self._misused | (self._fetched - self._described))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def fetch(module: nn.Module, name: str) -> Any:
            own = object.__getattribute__(module, "__dict__")
            weight = own["_parameters"].get(name)
            if type(own.get(name)) is int:
                self.numbers[module].add(name)
            elif self._is_outside_its_layer(weight):
                self._fetched.add(weight)
            return object.__getattribute__(module, name)

        classes = {type(module) for module in self.modules}
        watched = {each: type(each.__name__, (each,), {"__getattribute__": fetch}) for each in classes}
        with Patches() as patches:
            for module in self.modules:
                patches.set(module, "__class__", watched[type(module)], "notes which attributes are read")
                patches.keep(module.register_forward_pre_hook(self._before), "counts calls")
                patches.keep(module.register_forward_hook(self._after), "notes which weights were used")
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_metadata = reads_no_values(compat.called_name(func))
        for weight in self.parameters.intersection(tensors_in((args, kwargs))):
            self.used.add(weight)
            if self._is_outside_its_layer(weight):
                (self._described if is_metadata else self._misused).add(weight)
        return func(*args, **kwargs or {})

    def _is_outside_its_layer(self, weight: Tensor | None) -> bool:
        """Whether it is in use outside the forward of a linear layer that holds it."""
        return weight is not None and not any(
            each is weight for linear in self._running for each in linear.parameters()
        )

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.num_calls[module] += 1
        if args and isinstance(args[0], Tensor) and args[0].ndim == 3:
            self.on_rows.add(module)
        if _is_product(module):
            self._running.append(module)

    def _after(self, module: nn.Module, *_: Any) -> None:
        if _is_product(module):
            self._running.pop()
            self.used.update(module.parameters())


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(values) if isinstance(leaf, Tensor)]


def leaves_behind(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The leaves of autograd's graph that they were computed from."""
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(each).node for each in tensors if each.requires_grad]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def require_alike(got: Tensor, want: Tensor) -> None:
    """Clamps first, since scores may hold infinities, and a mask's huge numbers would hide all other differences."""
    got, want = (each.detach().flatten().clamp(-1e3, 1e3) for each in (got, want))
    if not is_close(got, want, TOLERANCE):
        raise Mismatch


def _parameter_slots(model: nn.Module) -> list[Slot]:
    return [slot for _, slot in named_slots(model) if isinstance(slot.get(), nn.Parameter)]


def _is_product(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or "forward" in vars(module) or "base_layer" in module._modules


# These two stand for the model's modules. Where a replay gives them shapes that don't fit, they raise as those would.
@calls_foreign_code
def _scale_only(norm: Any, inputs: Tensor) -> Tensor:
    return inputs * norm.weight


@calls_foreign_code
def _token_wise_experts(hidden: Tensor, *routing: Any, **named: Any) -> Tensor:
    weights = [each for each in tensors_in((routing, named)) if each.is_floating_point()]
    return hidden.tanh() * (weights[0].reshape(*hidden.shape[:-1], -1).sum(-1, keepdim=True) if weights else 1)


def _depend_on_weights(module: nn.Module, _: Any, output: Any) -> Any:
    """Adds zero, in a way that links the output to each weight in the graph."""
    corners = (weight[(0,) * weight.ndim] for weight in module.parameters())
    return output + 0 * sum(corners) if isinstance(output, Tensor) else output
