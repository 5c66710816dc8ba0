"""The planner's records: the memory, computing and communication of a part of a model on one rank."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from strategies.costs import Collective, Work

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_IDLE = Work()


# "model" is no engine: the model generates as it is split. "vllm_sleep" is colocated, and sleeps during training.
ENGINES = ("model", "continuous_batching", "vllm_colocate", "vllm_sleep", "vllm_server")


class Generation(NamedTuple):
    """How a trainer generates its batches."""

    engine: str
    num_new_tokens: int
    weight_bytes: float  # of the whole model, in the dtype that it generates in
    cache_bytes: float  # for each token
    needs_cast: bool  # otherwise the copy of a model that is not split shares its weights
    device_bytes: float
    memory_share: float  # that the engine may take
    steps_at_once: float = 1  # the optimizer steps whose batches are generated together
    num_uses: int = 1  # of each batch


class Method(NamedTuple):
    """What a way of training, such as DPO, adds to a plain step."""

    rows_per_example: int = 1  # a pair of answers is two
    scoring_passes: float = 0  # forwards without gradients, for each one with
    frozen_share: float = 0  # the weights of reference, teacher and reward models, over the trained model's
    generation: Generation | None = None  # a pipeline then scores one stage at a time
    has_fused_head: bool = False  # its loss is its own, and still builds no full logits


@dataclass(frozen=True)
class Setting:
    """What bears on the costs and is the same on every layout."""

    seq_len: int
    is_gpu: bool
    autocast: torch.dtype | None = None
    has_masks: bool = False  # batches are padded or packed. A profile clears it where we describe the masks
    has_own_loss: bool = False  # it may read the logits, which the upstream loss never builds whole
    num_optimizer_states: int = 2
    has_8bit_state: bool = False
    largest_trained: float = 0.0  # the bytes of that tensor, unsplit
    method: Method = field(default_factory=Method)
    # Of a batch's slots, on average, where the trainer would skip the others. A profile resets it if the model cannot.
    real_share: float = 1.0

    def optimizer_bytes(self, weights: "Weights") -> float:
        """8-bit state has an fp32 scale for every 256 numbers."""
        per_state = weights.gradients / 4 * (1 + 4 / 256) if self.has_8bit_state else weights.trained
        return per_state * self.num_optimizer_states


@dataclass(frozen=True)
class Weights:
    """In bytes, before sharding."""

    total: float = 0.0
    trained: float = 0.0
    gradients: float = 0.0  # accumulated in fp32
    num_tensors: int = 0
    cast: float = 0.0  # of the matrices' copies in autocast's dtype

    @classmethod
    def of(cls, tensors: Iterable[Tensor], is_cast: bool = False) -> "Weights":
        def one(t: Tensor) -> "Weights":
            cast = 2 * t.numel() * (is_cast and t.ndim == 2 and t.dtype == torch.float32)
            return cls(t.nbytes, t.nbytes * t.requires_grad, 4 * t.numel() * t.requires_grad, 1, cast)

        return sum(map(one, tensors), cls())

    @property
    def gathered(self) -> float:
        """Sharding gathers the cast copies in place of their matrices."""
        return self.total - self.cast

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(
            self.total + other.total,
            self.trained + other.trained,
            self.gradients + other.gradients,
            self.num_tensors + other.num_tensors,
            self.cast + other.cast,
        )

    def __truediv__(self, degree: int) -> "Weights":
        total, trained, gradients = (size / degree for size in (self.total, self.trained, self.gradients))
        return Weights(total, trained, gradients, self.num_tensors, self.cast / degree)


class Transfer(NamedTuple):
    """A collective of the tensor group, and the work that runs between its start and its wait."""

    kind: Collective
    num_bytes: float
    is_backward: bool
    input_flops_beside: float = 0.0
    weight_flops_beside: float = 0.0  # gone where a schedule defers weight gradients


@dataclass(frozen=True, eq=False)
class Usage:
    """Of a layer or an end of the model, for one micro-batch. Sizes are in bytes."""

    weights: Weights
    forward: Work = _IDLE
    backward_input: Work = _IDLE
    backward_weight: Work = _IDLE
    transfers: tuple[Transfer, ...] = ()
    hidden: float = 0.0  # its input, which is all that checkpointing keeps
    saved: float = 0.0  # from forward to backward
    deferred: float = 0.0  # from backward_input to backward_weight
    scratch: float = 0.0  # the most that it holds while it runs, beyond `saved`
    exchanges: tuple[float, ...] = ()  # the context group's all-to-alls, in forward and again in backward
    dispatches: tuple[float, ...] = ()  # the expert group's, likewise
    experts: Weights = Weights()  # a rank's under expert parallelism, which `weights` then leaves out
