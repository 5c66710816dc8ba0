"""Runs one layer forward and backward on fake tensors, split as the trainer would split it, and counts.

Nothing is computed or sent. So any family, adapter or plug-in is priced by its own code, at any size.
"""

import contextlib
import copy
import weakref
from collections import UserDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from strategies import compat
from strategies.compat import FakeTensorMode, TorchDispatchMode, tree_leaves, tree_map_only
from strategies.costs import Collective, Work
from strategies.layers.linear import use_local_layers
from strategies.layers.rank_dropout import OwnDropout
from strategies.mesh.collectives import Group, Pending
from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.modules.dropouts import Dropouts
from strategies.modules.layer_hooks import Party, before_layer
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure, hidden_input, hidden_output, with_hidden_input
from strategies.ops.products import LayerState
from strategies.ops.quantized import set_packing
from strategies.ops.weight_gradients import WeightGradients
from strategies.parameters.placements import Placements
from strategies.refusal import Refusal
from strategies.tensor.plan import LayerPlan, TensorPlan
from strategies.tensor.split import LayerSplitter
from strategies.trials.harness import calls_foreign_code
from trainer_ext.model.planning.context_access import TransformersAccess
from trainer_ext.model.quantization import quantized_layers, use_packed_layers, without_quantization_state
from trainer_ext.model.trials.tiny_forward import spectrogram_shape
from trainer_ext.planner.experts import trace_dispatch
from trainer_ext.planner.usage import Setting, Transfer, Usage, Weights
from trainer_ext.upstream import modeling

# A prime that is in no weight's shape. A tensor whose size it divides grows with the micro-batch.
_ROW_PRIME = 61
_CPU = torch.device("cpu")
# The place of the left factor among the arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
_PHASES = ("forward", "backward_input", "backward_weight")


class Trace(TorchDispatchMode):
    """Every count is kept in two halves, keyed by whether it grows with the micro-batch."""

    def __init__(self, num_rows: int, weights: Weights, is_gpu: bool) -> None:
        super().__init__()
        self.num_rows = num_rows
        self.weights = weights
        self.is_gpu = is_gpu
        self.phase = "forward"
        self.work: dict[tuple[str, bool], Work] = defaultdict(Work)
        self.transfers: list[Transfer] = []
        self.live = {False: 0, True: 0}  # bytes
        self.peak = {False: 0, True: 0}
        self.saved = {False: 0, True: 0}  # for backward
        self.hidden = self.deferred = 0
        self.takes_shared_state = False  # from earlier layers
        self.exchanges: list[int] = []
        self.dispatches: list[int] = []

    def usage(self, num_rows: float, real_share: float = 1.0) -> Usage:
        """Time follows the tokens that are not padding. Memory must hold a micro-batch that has no padding."""
        full = num_rows / self.num_rows
        scale = full * real_share
        forward, backward_input, backward_weight = (
            self.work[phase, False] + self.work[phase, True] * scale for phase in _PHASES
        )
        saved, peak = (sizes[False] + sizes[True] * full for sizes in (self.saved, self.peak))
        transfers = tuple(
            Transfer(kind, size * scale, is_backward, input_flops * scale, weight_flops * scale)
            for kind, size, is_backward, input_flops, weight_flops in self.transfers
        )
        sizes = self.hidden * full, saved, self.deferred * full, peak - saved
        return Usage(
            self.weights,
            forward,
            backward_input,
            backward_weight,
            transfers,
            *sizes,
            tuple(size * scale for size in self.exchanges),
            tuple(size * scale for size in self.dispatches),
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _run_fake(func, args, kwargs or {})
        inputs = _tensors((args, kwargs))
        outputs = _tensors(result)
        if not outputs:
            return result
        known = [tensor.untyped_storage() for tensor in inputs]
        name = compat.name_of(func)
        created = [tensor for tensor in outputs if all(tensor.untyped_storage() is not old for old in known)]
        for tensor in created:
            self._note_allocation(tensor)
        touched = inputs + outputs if (created or compat.writes_in_place(func)) and "empty" not in name else []
        flops = 0.0
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            flops = 2 * left.numel() * right.shape[-1]
            touched = [tensor for tensor in touched if not _grows(tensor)]  # the rate of products covers the rest
        elif name.startswith("_scaled_dot_product"):
            is_backward = name.endswith("backward")
            query, key = args[is_backward:][:2]
            # A GPU's kernel skips the half above the diagonal, unless a mask hides that.
            share = 0.5 if self.is_gpu and any(argument is True for argument in args) else 1
            flops = (10 if is_backward else 4) * query.numel() * key.shape[-2] * share
            touched = []
        fixed, growing = (sum(_size(t) for t in touched if _grows(t) == grows) for grows in (False, True))
        self.work[self.phase, False] += Work(0, fixed, 1)
        self.work[self.phase, True] += Work(flops, growing)
        return result

    def note_transfer(self, kind: Collective, full: Tensor, result: Tensor) -> Pending:
        is_backward = self.phase != "forward"
        before = self._backward_flops()

        def finish() -> None:
            beside = (now - then for now, then in zip(self._backward_flops(), before, strict=True))
            self.transfers.append(Transfer(kind, full.nbytes, is_backward, *beside))

        return Pending(result, finish=finish)

    def _backward_flops(self) -> list[float]:
        return [self.work[phase, True].flops for phase in _PHASES[1:]]

    def _note_allocation(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        grows = _grows(tensor)
        self._add(grows, storage.nbytes())
        weakref.finalize(storage, self._add, grows, -storage.nbytes())

    def _add(self, grows: bool, num_bytes: int) -> None:
        self.live[grows] += num_bytes
        self.peak[grows] = max(self.peak[grows], self.live[grows])


class _TracedGroup(Group):
    """The first rank of a tensor group, which has the largest share. It notes collectives and sends nothing."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.trace: Trace

    def all_gather(self, part: Tensor, out: Tensor | None = None) -> Pending:
        full = part.new_empty(self.size * len(part), *part.shape[1:])
        return self.trace.note_transfer("all_gather", full, full)

    def reduce_scatter(self, full: Tensor, out: Tensor | None = None) -> Pending:
        part = full.new_empty(len(full) // self.size, *full.shape[1:])
        return self.trace.note_transfer("reduce_scatter", full, part)

    def all_reduce(self, tensor: Tensor, op: Any = None) -> Pending:
        return self.trace.note_transfer("all_reduce", tensor, tensor)


class _TracedGradients(WeightGradients):
    trace: Trace

    def __init__(self) -> None:
        super().__init__(is_fused=True)
        self._factors: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor, may_defer: bool = True) -> Tensor | None:
        for storage in (left.untyped_storage(), right.untyped_storage()):
            self.trace.deferred += storage.nbytes() * (storage not in self._factors)
            self._factors.add(storage)
        self.trace.phase = "backward_weight"
        result = super().add_product(weight, left, right, may_defer)
        self.trace.phase = "backward_input"
        return result


class _GpuKernels(TorchFunctionMode):
    """On a CPU, dropout keeps a float mask, and makes attention build all its scores. On a GPU it does neither."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        if func is F.dropout and kwargs["p"] and kwargs["training"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


class _OneChunk(TorchFunctionMode):
    """Chunks of a fixed number of tokens, as experts sum their results in, would not be seen to grow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_by_size = func is Tensor.split and isinstance(args[-1], int) and len(args) == 2
        if is_by_size and not (kwargs or {}).get("dim") and len(args[0]) % _ROW_PRIME == 0 and args[1] % _ROW_PRIME:
            return args[:1]
        return func(*args, **kwargs or {})


class _TracedUlysses:
    """A rank's share of the heads for all tokens is as large as all heads for its share of the rows."""

    is_on = True

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __call__(self, kernel: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **_: Any) -> Any:
        query, key, value = (self._exchange(each.to(value.dtype)) for each in (query, key, value))
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return self._exchange(output.transpose(1, 2)), None

    def _exchange(self, tensor: Tensor) -> Tensor:
        self.trace.exchanges.append(tensor.nbytes)
        return tensor.clone()


class _Reached(BaseException):
    """Carries the first layer's arguments out of the model's forward."""


def trace_layer(
    model: nn.Module,
    stacks: Sequence[nn.ModuleList],
    layer: nn.Module,
    plans: TensorPlan,
    setting: Setting,
    *,
    tensor: int,
    splits_rows: bool,
    dispatches: bool,
    needs_input_gradient: bool,
) -> Trace:
    """`dispatches` means expert parallelism. The model itself is left alone."""
    model, layer, plans = _weightless_copy(model, stacks, layer, plans)
    plan = plans.get(layer, LayerPlan())
    group = _TracedGroup(tensor)
    gradients = _TracedGradients()
    num_rows = _ROW_PRIME * tensor
    state = LayerState(gradients, group=group)
    state.tokens.shape = num_rows, setting.seq_len
    if tensor > 1:
        placements = Placements(model, Topology(Layout(), _CPU))
        splitter = LayerSplitter(state, placements, OwnDropout(group, _CPU, Dropouts([])), Patches())
        for each in plans.items():
            splitter.split(*each)
    use_packed_layers(model, LayerState(gradients), Patches())
    use_local_layers(layer, LayerState(gradients), Patches())
    apart = trace_dispatch(layer, state, group, lambda size: trace.dispatches.append(size)) if dispatches else set()
    weights = Weights.of(
        (each for each in layer.parameters() if each not in apart), is_cast=setting.autocast is not None
    )
    gradients.trace = trace = Trace(num_rows, weights, setting.is_gpu)
    for module in layer.modules() if splits_rows else ():
        TransformersAccess.route_attention(module, _TracedUlysses(trace), Patches())

    with _CPU, FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        _make_fake(model)
        group.trace = Trace(num_rows, weights, setting.is_gpu)  # for its fake kernels; its counts are dropped
        with _forward_modes(setting), group.trace:
            args, kwargs = _layer_arguments(model, layer, num_rows, setting)
        group.trace = trace
        trace.takes_shared_state = any(isinstance(each, UserDict) and each for each in (*args, *kwargs.values()))
        full = hidden_input(args, kwargs)
        shape = list(full.shape)
        if plan.tokens:
            shape[plan.tokens.dim : plan.tokens.dim + 2] = 1, num_rows * setting.seq_len // tensor
        leaf = full.new_empty(shape, requires_grad=needs_input_gradient)
        with trace:
            with _forward_modes(setting):
                output = _call(layer, *with_hidden_input(args, kwargs, leaf.clone()))
            trace.hidden = leaf.nbytes
            trace.phase = "backward_input"
            # The output is the next layer's to keep, just as the input was counted here if it is kept.
            trace.saved = {False: trace.live[False], True: max(trace.live[True] - output.nbytes, 0)}
            if output.requires_grad:
                with gradients.accumulating():
                    output.backward(torch.empty_like(output))
    return trace


@calls_foreign_code
def _run_fake(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The experts' grouped product runs in any dtype, but its fake kernel takes only bf16."""
    if compat.name_of(func) != "_grouped_mm":
        return func(*args, **kwargs)
    return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)


def _call(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return hidden_output(layer(*args, **kwargs))


def _weightless_copy(
    model: nn.Module, stacks: Sequence[nn.ModuleList], layer: nn.Module, plans: TensorPlan
) -> tuple[nn.Module, nn.Module, TensorPlan]:
    """On the meta device. `layer`'s arguments may depend on those before it. All other layers are left out."""
    kept = next(list(stack)[: list(stack).index(layer) + 1] for stack in stacks if layer in stack)
    # Earlier layers may hand on their own heads of a bias, or of keys. They are given whole rows.
    split = [each for each in kept if each in plans and (each is layer or not plans[each].tokens)]
    others = {id(tensor) for stack in stacks for tensor in stack.parameters()}
    others -= {id(tensor) for each in kept for tensor in each.parameters()}
    memo: dict[int, Any] = {id(buffer): torch.empty_like(buffer, device="meta") for buffer in model.buffers()}
    for parameter in model.parameters():
        if id(parameter) not in others:
            memo[id(parameter)] = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
    quantized = quantized_layers(model)
    memo |= {id(module.weight): nn.Parameter(each.packed_like(), False) for module, each in quantized.items()}
    memo |= without_quantization_state(quantized)
    for stack in stacks:
        memo[id(stack)] = nn.ModuleList(_deep_copy(kept, memo) if layer in stack else [])
    model, layer, plans = _deep_copy((model, layer, {each: plans[each] for each in split}), memo)
    for module in (module for module in quantized if id(module) in memo):
        set_packing(memo[id(module)], quantized[module])
    for module in model.modules():
        module.training = True  # `train()` would look for kernels for the meta device
        if getattr(module, "gradient_checkpointing", False):
            vars(module)["gradient_checkpointing"] = False
        config: Any = getattr(module, "config", None)
        if modeling.attention_if_any(config) not in (None, "eager", "sdpa"):
            setattr(config, modeling.ATTENTION, "sdpa")  # as lean as flash attention, and it runs here
    return model, layer, plans


@calls_foreign_code
def _deep_copy(modules: Any, memo: dict[int, Any]) -> Any:
    """A user's module may hold something that cannot be copied."""
    return copy.deepcopy(modules, memo)


def _make_fake(model: nn.Module) -> None:
    for module in model.modules():
        for store in (module._parameters, module._buffers):
            for name, tensor in store.items():
                if tensor is not None:
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
                    if fake.requires_grad:  # as in every micro-batch but a step's first
                        fake.grad = torch.empty_like(fake)
                    store[name] = fake  # type: ignore[assignment]


def _layer_arguments(
    model: nn.Module, layer: nn.Module, num_rows: int, setting: Setting
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(args, kwargs)

    ids = torch.zeros(num_rows, setting.seq_len, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    core = ModelStructure.of(model).core
    if getattr(core, "main_input_name", None) == "input_features":
        inputs = {"input_features": torch.zeros(num_rows, *spectrogram_shape(core.config), dtype=core.dtype)}
    if getattr(getattr(core, "config", None), "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids
    try:
        with torch.no_grad(), before_layer(layer, Party.TOKEN_MAP, stop, with_kwargs=True):  # ahead of all other hooks
            model(**inputs, use_cache=False)
    except _Reached as reached:
        # transformers leaves out a mask that hides nothing but the future, which it cannot tell of a fake one.
        return tree_map_only(
            Tensor,
            lambda t: None if t.ndim == 4 and t.dtype == torch.bool and not setting.has_masks else t,
            reached.args,
        )
    raise Refusal("its forward never reaches its layers")


@contextlib.contextmanager
def _forward_modes(setting: Setting) -> Iterator[None]:
    with (
        torch.autocast("cpu", setting.autocast, enabled=setting.autocast is not None, cache_enabled=False),
        _GpuKernels() if setting.is_gpu else contextlib.nullcontext(),
        _OneChunk(),
    ):
        yield


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _grows(tensor: Tensor) -> bool:
    return tensor.numel() % _ROW_PRIME == 0


def _size(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # an expanded tensor is read once
