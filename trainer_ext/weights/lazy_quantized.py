"""`load_lazily` with bitsandbytes: a matrix is quantized when it is read, one at a time."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.utils import is_bitsandbytes_available

from strategies import compat
from strategies.ops.products import is_transposed
from strategies.ops.quantized import Packing, planned_packing
from strategies.parameters.placements import placeholder
from strategies.refusal import Refusal
from trainer_ext.upstream import internals, loading
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.weights.index import Boxes
from trainer_ext.weights.lazy import LazyParameter, read_full

_CPU = torch.device("cpu")
_FILLED_IN = ("quant_state", "CB", "SCB")  # by quantizing


class LazyQuantized(LazyParameter):
    """Has the dtype and shape of its codes. Whatever needs them turns it, in place, into bitsandbytes' parameter."""

    float_dtype: torch.dtype
    is_transposed: bool
    settings: dict[str, Any]  # of bitsandbytes' parameter

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # peft moves an 8-bit layer to the device that it is on already.
        name = compat.called_name(func)
        if name == "_has_compatible_shallow_copy_type" or (name == "data" and args[-1] is args[0] and len(args) == 2):
            return None if name == "data" else True
        return super().__torch_function__(func, types, args, kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=_CPU)
        if like.to(*args, **kwargs) is like:
            return self
        self.load()
        return self.to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in _FILLED_IN:
            raise AttributeError(name)
        self.load()
        return getattr(self, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), _unread(type(self), self.shape, self.dtype, vars(self)))

    def quantized(self, device: torch.device) -> Any:
        """As `from_pretrained` makes it on `device`."""
        values = read_full(self.source, self.key, self.float_dtype)
        return type(self).__bases__[1](values.T if self.is_transposed else values, False, **self.settings).to(device)

    def load(self, device: torch.device = _CPU) -> None:
        with torch.inference_mode(False):
            real = self.quantized(device)
        vars(self).clear()
        self.__class__ = type(real)
        vars(self).update(vars(real))
        self.data = real.data


class PackingSource:
    """Reads one lazy matrix as the bytes that a split model keeps."""

    def __init__(self, lazy: LazyQuantized, packing: Packing, device: torch.device) -> None:
        self.lazy = lazy
        self.packing = packing
        self.device = device
        self.meta_state_dict = {lazy.key: packing.packed_like()}

    def read_into(self, tensors: dict[str, Boxes]) -> None:
        real = self.lazy.quantized(self.device)
        packed = self.packing.pack(real.data, real.SCB if self.packing.kind == "int8" else real.quant_state)
        for box, part in tensors[self.lazy.key].slices():
            part.copy_(packed[box])


def check_quantization(config: Any) -> None:
    require(Feature.LAZY_QUANTIZATION)
    if not isinstance(config, BitsAndBytesConfig) or config.llm_int8_has_fp16_weight:
        raise Refusal(
            "load_lazily quantizes with a BitsAndBytesConfig alone, without llm_int8_has_fp16_weight. For any other, "
            "use from_pretrained."
        )
    if not is_bitsandbytes_available():
        raise Refusal("Quantization needs bitsandbytes. Install it with: pip install bitsandbytes")


def quantize_lazily(model: PreTrainedModel, config: BitsAndBytesConfig) -> None:
    """transformers' quantizer chooses the layers and replaces them. Their weights stay in the files."""
    quantizer = internals.AutoHfQuantizer.from_config(config, pre_quantized=False)
    before = dict(model.named_modules())
    quantizer.validate_environment(device_map=None)
    quantizer.preprocess_model(model, device_map=None)
    for name, module in model.named_modules():
        if module is before[name]:
            continue
        old = before[name]._parameters
        empty = module.weight
        packing = planned_packing(module)
        assert packing is not None
        if not isinstance(lazy := old["weight"], LazyParameter):  # from_pretrained leaves such a layer as it is too
            model.set_submodule(name, before[name])
            continue
        settings = {key: value for key, value in vars(empty).items() if key not in (*_FILLED_IN, "module")}
        own = {"source": lazy.source, "key": lazy.key, "float_dtype": lazy.dtype, "settings": settings}
        own |= settings | {"is_transposed": is_transposed(before[name]), loading.IS_INITIALIZED: True}
        shape = packing.stored
        dtype = torch.int8
        if packing.kind != "int8":
            dtype = empty.quant_storage
            shape = (lazy.numel() + 1) // (2 * dtype.itemsize), 1
        module._parameters.update(weight=_unread(_lazy_class(empty.__class__), shape, dtype, own), bias=old.get("bias"))
        module.train(before[name].training)
    vars(model)["hf_quantizer"] = quantizer
    quantizer.postprocess_model(model)


@functools.cache
def _lazy_class(real: type) -> type:
    """peft tells quantized weights by the name of their class, and transformers by the class."""
    return type(real.__name__, (LazyQuantized, real), {})


def _unread(cls: Any, shape: Any, dtype: torch.dtype, attributes: dict[str, Any]) -> Tensor:
    lazy = nn.Parameter(placeholder(shape, dtype, _CPU), requires_grad=False)
    lazy.__class__ = cls
    vars(lazy).update(attributes)
    return lazy
