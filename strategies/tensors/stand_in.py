"""The base of tensors that stand for others, such as logits that are not computed yet, and which calls read no values.

Calls go by the names that `compat.called_name` gives them.
"""

from typing import Any, ClassVar

from torch import Tensor

from strategies import compat

# A stand-in has the shape, dtype and device of the real tensor, so it gives the same answer to these.
_METADATA = frozenset({
    *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "has_names", "__hash__", "__dir__"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "is_signed", "requires_grad"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_mtia"),
    *("layout", "is_sparse", "is_sparse_csr", "is_nested", "is_quantized", "is_mkldnn"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
})  # fmt: skip
# These read no values either, but a stand-in's memory and its place in autograd's graph are its own.
STRIDES = frozenset({"stride", "storage_offset", "is_contiguous"})
MEMORY = STRIDES | {"data_ptr", "untyped_storage", "is_pinned", "is_shared", "is_set_to", "is_inference"}
AUTOGRAD = frozenset({
    *("requires_grad_", "grad", "grad_dtype", "grad_fn", "is_leaf", "retains_grad", "output_nr", "_version", "_base"),
    *("_backward_hooks", "_post_accumulate_grad_hooks"),
})  # fmt: skip
# These take the dtype, device or shape of their second argument, and the values of the first alone.
_READ_FIRST_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})


def reads_no_values(name: str, also: frozenset[str] = frozenset()) -> bool:
    return name in _METADATA or name in also


def arguments_read(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments, out of any lists, whose values a call reads if it reads any."""
    return compat.tree_leaves(args[:1] if name in _READ_FIRST_ONLY else (args, kwargs))


class StandIn(Tensor):
    """Answers what needs no values by itself, and hands every other call to `on_read`."""

    also_answers: ClassVar[frozenset[str]] = frozenset()  # of `MEMORY` and `AUTOGRAD`

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = compat.called_name(func)
        if not reads_no_values(name, cls.also_answers):
            return cls.on_read(func, name, args, kwargs or {})
        with compat.without_subclass_dispatch():
            return func(*args, **kwargs or {})

    @classmethod
    def on_read(cls, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
