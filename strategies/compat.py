"""The one file that knows torch's versions, or calls its private parts. Each has no public equivalent in all of them.

What a call does can change without its name. So `check_gradient_path` tries the ones that decide a gradient at
start-up, and `make test-versions` runs the tests on the oldest and the newest version.
"""

import contextlib
import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.nn.attention.varlen import varlen_attn
from torch.overrides import _get_current_function_mode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

TESTED_VERSIONS = "2.11 to 2.16"

# Those of `register_hook`, and those of `register_post_accumulate_grad_hook`.
GradientHooks = tuple[dict[Any, Callable[..., Any]] | None, dict[Any, Callable[..., Any]] | None]

# Renamed in 2.13.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters

# `F.linear` and `F.gelu`, whatever a user has put in their place. We call them for code that doesn't, such as `Conv1D`.
linear = torch._C._nn.linear
gelu = torch._C._nn.gelu

current_function_mode = _get_current_function_mode
without_torch_function = torch._C.DisableTorchFunction
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
without_autocast = torch._C._DisableAutocast  # far cheaper than `torch.autocast`, but not for a compiler
make_wrapper_subclass = Tensor._make_wrapper_subclass
is_forward_ad_enabled = torch._C._is_fwd_grad_enabled
will_backward_run = torch._C._will_engine_execute_node
# False inside `autograd.grad` and `backward(inputs=...)`.
is_full_backward = torch.autograd.Variable._execution_engine.is_checkpoint_valid  # type: ignore[attr-defined]
running_backward = torch._C._current_graph_task_id  # a number for each pass, nested ones too
next_node_number = torch._C._autograd._get_sequence_nr  # autograd numbers its nodes in the order in which it makes them
multiply_all_ = torch._foreach_mul_
unscale_and_find_overflow_ = torch._amp_foreach_non_finite_check_and_unscale_


def reshape_as_new(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view that autograd takes for a new tensor, so that an autograd function's caller may change it in place."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves compilers and torch.func and costs as much again."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def compile_settings() -> AbstractContextManager[Any]:
    """For a compiled layer's calls."""
    return torch._dynamo.config.patch(
        recompile_limit=64,  # all kinds of layers and of batches share one function
        skip_fsdp_guards=False,  # our layers read flags that change between steps
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # siblings hand each other their outputs
    )


def reinsert_hooks(layer: torch.nn.Module) -> None:
    """torch 2.11's compiler guards hooks in the order of their insertion, which a prepended one is not run in."""
    for module in layer.modules():
        tables: list[dict[int, Any]] = [module._forward_pre_hooks, module._forward_hooks]
        for hooks in tables:
            for key in list(hooks):
                hooks[key] = hooks.pop(key)


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """A custom operator's body runs with autograd switched off below Python."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield


def inductor_options(mode: str | None) -> dict[str, Any]:
    """What `mode` stands for, since torch.compile takes it or options, and not both."""
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode or "default"))


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`varlen_attn`, with fewer key-value heads than query heads where need be."""
    if _VARLEN_GROUPS_HEADS:
        return varlen_attn(query, key, value, *args, **kwargs, enable_gqa=query.shape[1] != key.shape[1])
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    return varlen_attn(query, key, value, *args, **kwargs)


def version_of(tensor: Tensor) -> int:
    """Goes up with every write in place."""
    return tensor._version


def is_plain_tensor(tensor: Tensor) -> bool:
    """Not of a subclass that gives operations another meaning."""
    return type(tensor) in (Tensor, torch.nn.Parameter, FakeTensor)


def allow_in_foreach(cls: type[Tensor]) -> None:
    """`clip_grad_norm_` then hands it all tensors in one call, as it does for DTensors."""
    from torch.utils._foreach_utils import _foreach_supported_types

    _foreach_supported_types.append(cls)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def any_has_gradient_hooks(tensors: Iterable[Tensor]) -> bool:
    return any(map(attrgetter("_backward_hooks"), tensors))


def gradient_hooks(tensor: Tensor) -> GradientHooks:
    """The tables themselves, from which a user's handle removes its hook."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_gradient_hooks(tensor: Tensor, hooks: GradientHooks) -> None:
    for name, table in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if getattr(tensor, name) is not table and (table is not None or getattr(tensor, name)):
            setattr(tensor, name, OrderedDict() if table is None else table)  # None would leave autograd the old table


def as_optimizer_step(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> Callable[..., Any]:
    """What to set as `optimizer.step`. Its step hooks still run around `step`, and a scheduler still sees the call."""

    def noted(self: Any, closure: Any = None) -> Any:
        self._opt_called = True
        return step(closure)

    hooked: Any = torch.optim.Optimizer.profile_hook_step(noted)
    hooked._wrapped_by_lr_sched = True
    return types.MethodType(hooked, optimizer)


MODULE_CALL = "_compiled_call_impl"  # where it is set, `nn.Module.__call__` calls it in place of hooks and forward


def wrapped_calls(modules: Iterable[torch.nn.Module], wrapper: Callable[..., Any]) -> dict[torch.nn.Module, Any]:
    """For each module, a `MODULE_CALL` that calls `wrapper(module, its present call, *args, **kwargs)`."""
    return {each: functools.partial(wrapper, each, vars(each).get(MODULE_CALL) or each._call_impl) for each in modules}


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def number_of(node: Any) -> int:
    return node._sequence_nr()


def after_this_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass. Callbacks run as it ends, first come first served."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def dispatched_function(func: Any) -> Any:
    """For `__torch_function__`: the function that is asking. torch names it by a global, which a user may have patched.

    The patch is running already, and would otherwise run a second time.
    """
    if type(func) is not types.FunctionType or func.__globals__ is vars(torch.nn.functional):
        return func
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not torch.overrides.handle_torch_function.__code__:
        frame = frame.f_back
    asking = frame and frame.f_back
    if asking is None or asking.f_globals is not vars(torch.nn.functional):
        return func
    return types.FunctionType(asking.f_code, asking.f_globals)  # it passes on every argument, so needs no defaults


def called_name(func: Any) -> str:
    """Of what `__torch_function__` sees: a function's name, or that of the property that is read or set."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def name_of(operator: Any) -> str:
    """Of an operator that a dispatch mode sees, such as `addmm_`."""
    return getattr(operator, "_opname", "")


def writes_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def join_fake_world(rank: int, world_size: int) -> None:
    """A default process group whose collectives send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # slow, and only dry runs need it

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())


def fully_shard(module: torch.nn.Module, **settings: Any) -> None:
    """2.11 makes each shard a trained parameter before it sets `requires_grad`, which fails for quantized bytes."""
    from torch.distributed import fsdp

    own_class = type(module)
    new: Any = torch.nn.Parameter.__new__
    defaults = new.__defaults__
    if torch.__version__ < "2.13" and not all(each.is_floating_point() for each in module.parameters()):
        new.__defaults__ = None, False
    try:
        fsdp.fully_shard(module, **settings)
    finally:
        new.__defaults__ = defaults
    # FSDP2 makes one subclass for good. transformers gives that a copy of `forward`, which would hide a later patch.
    if type(module) is not own_class and "forward" in vars(type(module)):
        del type(module).forward


def as_replicated(local: Tensor, mesh: Any) -> Tensor:
    """A DTensor over the same memory. `from_local` would copy an offloaded tensor to the mesh's device."""
    from torch.distributed.tensor import DTensor

    return DTensor(local, DTensor.from_local(local.to("meta"), mesh)._spec, requires_grad=False)


def local_tensor(tensor: Any) -> Tensor:
    """A DTensor's own, as `to_local` gives it where autograd is off."""
    return tensor._local_tensor


def before_fsdp_post_backward(unit: Any, hook: Callable[[], None]) -> None:
    """Run `hook` whenever FSDP2 is about to take a unit's gradients."""
    for group in _fsdp_param_groups(unit):

        def post_backward(*args: Any, original: Any = group.post_backward) -> None:
            hook()
            original(*args)

        group.post_backward = post_backward


def before_fsdp_pre_backward(unit: Any, hook: Callable[[], None]) -> None:
    """Run `hook` whenever a backward pass reaches one of a unit's outputs, before FSDP2 gathers the unit."""
    state = unit._get_fsdp_state()

    def pre_backward(gradient: Tensor, original: Any = state._pre_backward) -> Tensor:
        hook()
        return original(gradient)

    state._pre_backward = pre_backward


def run_fsdp_forward(unit: Any, while_gathered: Callable[[], None]) -> None:
    """The gather, prefetch and reshard of a unit's forward, without the forward."""
    state = unit._get_fsdp_state()
    state._pre_forward(unit, (), {})
    while_gathered()
    state._post_forward(unit, (), ())


def run_fsdp_backward(unit: Any) -> None:
    """The gather, prefetch and reduction of a unit's backward. Only inside a backward pass."""
    run_fsdp_pre_backward(unit)
    run_fsdp_post_backward(unit)
    leave_fsdp_backward(unit)


def run_fsdp_pre_backward(unit: Any) -> None:
    state = unit._get_fsdp_state()
    type(state)._pre_backward(state, None)


def leave_fsdp_backward(unit: Any) -> None:
    """Until the outermost pass ends, FSDP2 would take any forward of the unit for a recomputation, and set no hooks."""
    state = unit._get_fsdp_state()
    state._training_state = type(state._training_state).IDLE


def run_fsdp_post_backward(unit: Any) -> None:
    """Reduce and reshard one unit outside a backward pass, as its settings say."""
    for group in _fsdp_param_groups(unit):
        group.post_backward()


def end_fsdp_iteration(root: Any) -> None:
    """What FSDP2 does as a backward pass ends: post-backward where it is due, wait, and drop unused prefetches.

    2.16's public `finalize_backward` refuses a step whose all-reduce is still to come, and `reset_iter_state`
    discards the gradients.
    """
    state = root._get_fsdp_state()
    state._state_ctx.iter_forward_root = None  # 2.11 keeps it after a forward that raised
    state._state_ctx.manual_backward_finalization_active = False  # 2.16 sets it only in a real backward
    state._root_post_backward_final_callback()


def spare_ungathered_from_post_backward(unit: Any) -> None:
    """Before `end_fsdp_iteration`. With a dtype for reductions, post-backward fails on a unit that has never run."""
    for group in _fsdp_param_groups(unit):
        if not all(hasattr(each, "_unsharded_param") for each in group.fsdp_params):
            group._training_state = type(group._training_state).POST_BACKWARD


def _fsdp_param_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))
