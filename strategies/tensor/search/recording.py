"""One forward of a light copy of the model, recorded so that it can be questioned and replayed.

Each linear layer returns noise, which is a leaf of autograd's graph, and so is each layer's hidden state. The graph
then falls into the pieces that lie between products, and shows which product feeds which. Nothing is multiplied, so
the size of the model hardly matters.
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
from strategies.modules.stack import ModelStructure, hidden_output, with_hidden_input, with_hidden_output
from strategies.parameters.placements import Slot, named_slots
from strategies.refusal import Refusal
from strategies.tensor.experts import has_stacked_experts
from strategies.tensor.settings import float_arguments
from strategies.tensors.stand_in import reads_no_values
from strategies.trials.harness import is_close

TOLERANCE = 2e-3  # TF32 stays below it, and a head or a token that is out of place is far above
_SELECTIONS = ("topk", "sort", "argsort", "argmax", "argmin", "kthvalue")
_DRAWS = ("rand", "uniform_", "normal", "exponential_", "bernoulli", "multinomial")


class Mismatch(Exception):
    """A replay differs from the recording."""


class _Done(BaseException):
    pass


@dataclass
class Call:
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
        self.calls: dict[nn.Module, Call] = {}  # of the modules that run once, in order
        self.stream: set[Tensor] = set()  # leaves that stand for the hidden state
        self.ends: list[Tensor] = []  # what enters a layer or leaves the model
        self.read_layers: set[nn.Module] = set()  # whose output is not just the next one's input
        self.float_arguments: set[str] = set()  # of the modules that loop over the layers
        self.selections: list[Tensor] = []
        self.on_product: Callable[[nn.Module, Tensor], Tensor] = self._record_product
        self._noise = torch.Generator().manual_seed(0)
        self._stand_in()
        survey = _ModuleUse(self.layer_of, set(self.slots))
        with survey.watching(), torch.no_grad():
            forward()
        self.numbers = survey.numbers
        self.unread = set(self.slots) - survey.used
        self._once = {module for module, count in survey.num_calls.items() if count == 1}
        self.layers = [layer for layer in self.layers if layer in survey.num_calls]  # not those for images alone
        if not self.layers or not self._once.issuperset(self.layers):
            raise Refusal("its layers don't each run once")
        self._widths = {each: widths[each] for each in widths if each in self._once and not survey.is_pinned(each)}
        self.products: dict[nn.Module, Tensor] = {}  # their outputs, in order
        self.norms = {each for each in survey.on_rows if each in self._once and is_plain_rms_norm(each)}
        self._record()

    def noise_like(self, like: Tensor, width: int | None = None) -> Tensor:
        shape = (*like.shape[:-1], width or like.shape[-1])
        return 0.5 * torch.randn(shape, generator=self._noise)

    def replay(self, on_product: Callable[[nn.Module, Tensor], Tensor]) -> None:
        """Raises unless every layer returns what it did, and every selection has the same scores to choose from."""
        selections = iter(self.selections)

        def check(layer: nn.Module, _: Any, output: Any) -> None:
            require_alike(hidden_output(output), hidden_output(self.calls[layer].output))
            if layer is last:
                raise _Done

        last = next(module for module in reversed(self.calls) if module in self.layers)
        with contextlib.ExitStack() as hooks, contextlib.suppress(_Done):
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(check))
            with self.running(on_product, lambda scores: require_alike(scores, next(selections))):
                self._forward()

    @contextlib.contextmanager
    def running(
        self, on_product: Callable[[nn.Module, Tensor], Tensor], on_selection: Callable[[Tensor], None]
    ) -> Iterator[None]:
        self.on_product = on_product
        with _Watch(on_selection):
            yield

    def _stand_in(self) -> None:
        """Modules whose stand-ins read no weight must still show in the graph."""
        for module in self.structure.model.modules():
            if has_stacked_experts(module):
                module.forward = _experts
            if "forward" in vars(module) and module not in self.structure.layers:
                module.register_forward_hook(_depend_on_weights)

    def _record(self) -> None:
        for module in self._widths:
            module._forward_hooks.clear()
            module.forward = functools.partial(lambda each, inputs, *_, **__: self.on_product(each, inputs), module)
        for norm in self.norms:  # its features would all seem to be mixed
            norm.forward = functools.partial(lambda each, inputs: inputs * each.weight, norm)
        passed_on: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        taken: dict[nn.Module, Tensor] = {}
        extras: list[Any] = []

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
            if (embedding := self.structure.embedding_and_head[0]) is not None:
                hooks.enter_context(embedding.register_forward_hook(lambda *call: self._cut_off(call[2]).clone()))
            for owner in map(self.structure.owner_of, self.structure.stacks):
                hooks.enter_context(owner.register_forward_pre_hook(self._note_arguments, with_kwargs=True))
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
                leaf, hidden = passed_on.get(layer, (None, None))
                if leaf is None or leaf in read or taken.get(following) is not hidden or not torch.equal(leaf, hidden):  # type: ignore[arg-type]
                    self.read_layers.add(layer)

    def _note_arguments(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self.float_arguments |= float_arguments(kwargs)

    def _cut_off(self, hidden: Tensor) -> Tensor:
        self.stream.add(leaf := hidden.detach().clone().requires_grad_())
        return leaf

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (given := first_tensor(args, kwargs)) is not None:
            self.calls[module] = Call(args, dict(kwargs), given.clone())

    def _after(self, module: nn.Module, _: Any, output: Any) -> None:
        if module in self.calls:
            self.calls[module].output = compat.tree_map_only(Tensor, Tensor.clone, output)

    def _record_product(self, module: nn.Module, inputs: Tensor) -> Tensor:
        self.products[module] = self.noise_like(inputs, self._widths[module]).requires_grad_()
        return self.products[module].clone()


class _Watch(TorchFunctionMode):
    """A selection may take everything in a short trial, and then hides what its scores depend on."""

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

    def is_pinned(self, linear: nn.Module) -> bool:
        """Mamba hands a weight to a kernel, where one is installed. Asking for a dtype is harmless."""
        return not set(linear.parameters()).isdisjoint(self._misused | (self._fetched - self._described))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def fetch(module: nn.Module, name: str) -> Any:
            own = object.__getattribute__(module, "__dict__")
            if type(own.get(name)) is int:
                self.numbers[module].add(name)
            elif self._is_foreign(weight := own["_parameters"].get(name)):
                self._fetched.add(weight)
            return object.__getattribute__(module, name)

        classes = {type(module) for module in self.modules}
        watched = {each: type(each.__name__, (each,), {"__getattribute__": fetch}) for each in classes}
        with contextlib.ExitStack() as undo:
            for module in self.modules:
                undo.callback(setattr, module, "__class__", type(module))
                module.__class__ = watched[type(module)]
                undo.enter_context(module.register_forward_pre_hook(self._before))
                undo.enter_context(module.register_forward_hook(self._after))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_metadata = reads_no_values(compat.called_name(func))
        for weight in self.parameters.intersection(tensors_in((args, kwargs))):
            self.used.add(weight)
            if self._is_foreign(weight):
                (self._described if is_metadata else self._misused).add(weight)
        return func(*args, **kwargs or {})

    def _is_foreign(self, weight: Tensor | None) -> bool:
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


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The hidden state among a module's arguments, if it takes one."""
    given = args[0] if args else kwargs.get("hidden_states")
    return given if isinstance(given, Tensor) else None


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(values) if isinstance(leaf, Tensor)]


def leaves_behind(tensors: Iterable[Tensor]) -> set[Tensor]:
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(each).node for each in tensors if each.requires_grad]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def require_alike(got: Tensor, want: Tensor) -> None:
    """Scores may hold infinities, and a mask a number that would drown the rest."""
    got, want = (each.detach().flatten().clamp(-1e3, 1e3) for each in (got, want))
    if not is_close(got, want, TOLERANCE):
        raise Mismatch


def _parameter_slots(model: nn.Module) -> list[Slot]:
    return [slot for _, slot in named_slots(model) if isinstance(slot.get(), nn.Parameter)]


def _is_product(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or "forward" in vars(module) or "base_layer" in module._modules


def _experts(hidden: Tensor, *routing: Any, **named: Any) -> Tensor:
    weights = [each for each in tensors_in((routing, named)) if each.is_floating_point()]
    return hidden.tanh() * (weights[0].reshape(*hidden.shape[:-1], -1).sum(-1, keepdim=True) if weights else 1)


def _depend_on_weights(module: nn.Module, _: Any, output: Any) -> Any:
    corners = (weight[(0,) * weight.ndim] for weight in module.parameters())
    return output + 0 * sum(corners) if isinstance(output, Tensor) else output
