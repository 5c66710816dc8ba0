"""Sees every operator. It puts the results beside the inputs, and notes mixed devices, uses of memory and waits."""

import functools

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from pretend_gpu import products, records
from pretend_gpu.memory import block_of, in_kernel, tensors_in, thread, touch
from pretend_gpu.streams import HOST, current_stream

_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter, FakeTensor}
# The host needs their values, or those decide the shape of the result.
_WAITING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_VIEWS_THAT_MAY_COPY = {"contiguous", "reshape", "flatten", "to"}  # they arrive whole under inference mode
_WITHOUT_WORK = {"set_", "_unsafe_view", "is_set_to", "_has_compatible_shallow_copy_type"}


def install():
    _Operators().__enter__()


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not _PLAIN_TYPES.issuperset(types):
            return NotImplemented  # the subclass unwraps itself, and its plain tensors come back here
        kwargs = kwargs or {}
        if func.namespace == "trainer_ext" and FakeTensor not in types:
            with self:  # the bodies of our own operators are checked too
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        kernel = products.cuda_variant(func, args)
        with in_kernel():
            result = kernel(*args, **kwargs)
        if _does_work(func, args, result):
            with torch._C.DisableTorchFunction():
                _note(func, args, kwargs, result)
        return result


def _does_work(func, args, result):
    if func.is_view:
        return func._opname in _VIEWS_THAT_MAY_COPY and block_of(result) is not block_of(args[0])
    return func.namespace not in ("c10d", "profiler", "prim") and func._opname not in _WITHOUT_WORK


@functools.cache
def _signature(func):
    """The names of all arguments, and of those that are written."""
    arguments = func._schema.arguments
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    return [each.name for each in arguments], written


def _note(func, args, kwargs, result):
    name = func._opname
    names, written_names = _signature(func)
    named = dict(zip(names, args, strict=False)) | kwargs
    given = tensors_in(list(named.values()))
    written = tensors_in([named.get(each) for each in written_names])
    blocks = {block_of(each) for each in given}
    made = [each for each in tensors_in(result) if block_of(each) not in blocks]
    sides = {block.is_on_gpu for block in blocks} - {None}
    result_side = max(sides, default=None)
    uses_gpu = True in sides

    if name in ("_to_copy", "to") and thread.crossing:
        result_side, is_non_blocking = thread.crossing
        uses_gpu = True
        waits = not is_non_blocking
    else:
        waits = uses_gpu and _makes_host_wait(name, named, sides)
        if len(sides) == 2:
            _check_devices(name, args, given, written)
    if uses_gpu and name.startswith("_fused_"):
        _check_fused_optimizer(name, args)

    is_elementwise_list = name.startswith("_foreach") and len(made) == len(args[0])
    for index, tensor in enumerate(made):
        block_of(tensor).put(block_of(args[0][index]).is_on_gpu if is_elementwise_list else result_side)
    for block in map(block_of, written):
        if block.is_on_gpu is None:
            block.put(result_side)
    if "empty" not in name:
        reads_only_shapes = name.endswith("_like") or name.startswith("new_")
        touch(current_stream() if uses_gpu else HOST, [] if reads_only_shapes else given, written + made)
    if waits:
        current_stream().synchronize()


def _makes_host_wait(name, named, sides):
    if name == "copy_":
        return False in sides and not named.get("non_blocking")
    if name in _INDEXING:
        indices = tensors_in(named["indices"])
        is_masked_fill = name != "index" and named["values"].numel() == 1 and len(indices) == 1
        has_mask = any(each.dtype == torch.bool for each in indices) and not is_masked_fill
        return has_mask or any(_is_on_host(each) and each.ndim for each in indices)
    if name == "repeat_interleave":
        return isinstance(named.get("repeats"), torch.Tensor) and named.get("output_size") is None
    return name in _WAITING


def _is_on_host(tensor):
    return block_of(tensor).is_on_gpu is False


def _check_devices(name, args, given, written):
    """CUDA takes host tensors only in copies, as indices, and as scalars that it reads."""
    if name in ("copy_", "_foreach_copy_"):
        return
    if name in _INDEXING:
        is_mixed = _is_on_host(args[0])
    elif name.startswith("_foreach"):
        rows = zip(*(tensors_in(each) for each in args if isinstance(each, list) and tensors_in(each)), strict=False)
        is_mixed = any(len({_is_on_host(each) for each in row if each.ndim}) > 1 for row in rows)
    else:
        is_mixed = any(map(_is_on_host, written + [each for each in given if each.ndim]))
    if is_mixed:
        records.report("mixed devices", f"{name} at {records.place()}")


def _check_fused_optimizer(name, args):
    """Its kernel walks a parameter, its gradient and its moments as flat memory."""
    lists = [each for each in args[:4] if isinstance(each, list) and each]
    for row in zip(*lists, strict=True):
        layouts = {(each.dtype, _strides_that_matter(each)) for each in row}
        if len(layouts) > 1:
            records.report("fused", f"{name} gets unlike dtypes or strides at {records.place()}: {layouts}")


def _strides_that_matter(tensor):
    return tuple(stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
