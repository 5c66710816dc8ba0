"""Frozen bitsandbytes weights as plain tensors of bytes, which every strategy can cut, shard and offload.

A matrix is quantized whole, and only then packed, each block beside its scale:

    4 bits    (out, in / 64 * 36)    32 bytes of codes and an fp32 scale for every 64 weights
    8 bits    (out, in + 4)          a row's codes and its fp32 scale

A rank keeps the blocks that its part touches, so it computes with exactly the numbers that one process would.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strategies import compat
from strategies.mesh.collectives import Group
from strategies.parameters.placements import Span

KINDS = ("nf4", "fp4", "int8")
_SCALE_BYTES = 4
_INT8_ALIGNMENT = 16  # of the inner dim, for the int8 kernels
_WEIGHTS = {"Linear4bit": "Params4bit", "Linear8bitLt": "Int8Params"}


@dataclass(frozen=True)
class Packing:
    """How a rank's matrix is kept. `window` is where that lies in what its bytes stand for."""

    kind: str
    stored: tuple[int, int]  # (out, in) of what the bytes stand for
    block_size: int = 64
    compute_dtype: torch.dtype | None = None
    threshold: float = 0.0  # above which LLM.int8 takes an input for an outlier
    window: tuple[int, tuple[Span, ...]] | None = None  # a dim, and spans of it

    @property
    def shape(self) -> tuple[int, int]:
        """(out, in)"""
        sizes = list(self.stored)
        if self.window:
            sizes[self.window[0]] = sum(span.length for span in self.window[1])
        return sizes[0], sizes[1]

    def packed_like(self) -> Tensor:
        """On the meta device."""
        rows, columns = self.stored
        if self.kind == "int8":
            return torch.empty(rows, columns + _SCALE_BYTES, dtype=torch.int8, device="meta")
        num_blocks = -(-rows * columns // self.block_size)
        packed = torch.empty(num_blocks, self._block_bytes, dtype=torch.uint8, device="meta")
        return packed.view(rows, -1) if columns % self.block_size == 0 else packed

    def pack(self, codes: Tensor, state: Any) -> Tensor:
        """`state` is bitsandbytes' `QuantState`, or for 8 bits the rows' scales."""
        like = self.packed_like()
        if self.kind == "int8":
            return torch.cat([codes, state.float().view(-1, 1).view(like.dtype)], 1)
        scales = state.absmax
        if state.nested:  # its blocks of scales span rows, so a part could not keep them as they are
            scales = _bitsandbytes().functional.dequantize_blockwise(scales, state.state2) + state.offset
        codes = codes.reshape(-1).view(like.dtype)
        codes = F.pad(codes, (0, len(scales) * self.block_size // 2 - len(codes))).view(len(scales), -1)
        return torch.cat([codes, scales.float().view(-1, 1).view(like.dtype)], 1).view(like.shape)

    def cut(self, dim: int, spans: tuple[Span, ...]) -> tuple[Self, tuple[Span, ...] | None]:
        """For keeping `spans` of the matrix: the packing, and the spans of the bytes. None keeps them all."""
        rows, columns = self.stored
        length = sum(span.length for span in spans)
        if self.kind != "int8" and columns % self.block_size:  # blocks run on from row to row
            return replace(self, window=(dim, spans)), None
        if dim == 0:
            return replace(self, stored=(length, columns)), spans
        if self.kind == "int8":
            return replace(self, stored=(rows, length)), (*spans, Span(columns, _SCALE_BYTES, spans[0].start == 0))
        (span,) = spans
        size = self.block_size
        first = span.start // size
        stop = -(-(span.start + length) // size)
        window = None if (stop - first) * size == length else (1, (Span(span.start % size, length),))
        held = Span(first * self._block_bytes, (stop - first) * self._block_bytes)
        return replace(self, stored=(rows, (stop - first) * size), window=window), (held,)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """The matrix, as (out, in)."""
        if self.kind == "int8":
            codes, scales = _codes_and_scales(packed)
            return codes.to(dtype).mul_(scales[:, None] / 127)
        codes, scales = _codes_and_scales(packed.reshape(-1, self._block_bytes))
        codes = codes.reshape(-1, 1)[: (self.stored[0] * self.stored[1] + 1) // 2]
        matrix = _dequantize(codes, scales, self.kind, self.block_size, list(self.stored), dtype)
        if self.window is None:
            return matrix
        dim, spans = self.window
        return torch.cat([matrix.narrow(dim, span.start, span.length) for span in spans], dim)

    def multiply_int8(
        self, inputs: Tensor, packed: Tensor, bias: Tensor | None, is_training: bool, group: Group
    ) -> Tensor:
        """LLM.int8 also quantizes each token. `group` is the one that splits a token's features, if any does."""
        if isinstance(packed, compat.FakeTensor):  # the planner's
            return F.linear(inputs, self.unpack(packed, inputs.dtype))
        bitsandbytes = _bitsandbytes()
        codes, scales = _codes_and_scales(packed)
        if group.size > 1:
            # A token's scale is its largest feature on any rank. That joins the input, against a weight of zero.
            sizes = inputs.half().abs()
            largest = (sizes.masked_fill(sizes >= self.threshold, 0) if self.threshold else sizes).amax(1, keepdim=True)
            largest = group.all_reduce(largest.float(), torch.distributed.ReduceOp.MAX).wait()
            extra = _INT8_ALIGNMENT - inputs.shape[1] % _INT8_ALIGNMENT
            inputs = torch.cat([inputs, largest.to(inputs.dtype).expand(-1, extra)], 1)
            codes = F.pad(codes, (0, extra))
        state = bitsandbytes.MatmulLtState(CB=codes.contiguous(), SCB=scales)
        state.threshold = self.threshold
        state.has_fp16_weights = False
        state.is_training = is_training
        with torch.no_grad():
            return bitsandbytes.matmul(
                inputs, state.CB, bias=None if bias is None else bias.to(inputs.dtype), state=state
            )

    @property
    def _block_bytes(self) -> int:
        return self.block_size // 2 + _SCALE_BYTES


def packing_of(module: nn.Module) -> Packing | None:
    """Of a layer that is packed already."""
    return vars(module).get("_packing")


def set_packing(module: nn.Module, packing: Packing) -> None:
    vars(module)["_packing"] = packing


def planned_packing(module: Any) -> Packing | None:
    """Also of a bitsandbytes layer that could be packed."""
    if packing := packing_of(module):
        return packing
    weight = module._parameters.get("weight")
    forward = type(module).forward
    if not is_bitsandbytes_weight(weight) or not forward.__module__.startswith("bitsandbytes."):
        return None
    if (name := forward.__qualname__.partition(".")[0]) not in _WEIGHTS:  # an embedding
        return None
    shape = module.out_features, module.in_features
    if name == "Linear4bit":
        return Packing(weight.quant_type, shape, weight.blocksize, module.compute_dtype)
    return None if module.state.has_fp16_weights else Packing("int8", shape, threshold=module.state.threshold)


def is_bitsandbytes_weight(tensor: Tensor) -> bool:
    return type(tensor).__name__ in _WEIGHTS.values()


def _codes_and_scales(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows[:, -_SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    return rows[:, :-_SCALE_BYTES], scales.view(-1).view(torch.float32)


# An operator, so that the planner can trace a layer without the library.
@torch.library.custom_op("trainer_ext::dequantize", mutates_args=())
def _dequantize(codes: Tensor, scales: Tensor, kind: str, size: int, shape: list[int], dtype: torch.dtype) -> Tensor:
    functional = _bitsandbytes().functional
    state = functional.QuantState(scales, torch.Size(shape), blocksize=size, quant_type=kind, dtype=dtype)
    return functional.dequantize_4bit(codes.contiguous(), state)


_dequantize.register_fake(lambda codes, scales, kind, size, shape, dtype: codes.new_empty(shape, dtype=dtype))


def _bitsandbytes() -> Any:
    import bitsandbytes

    return bitsandbytes
