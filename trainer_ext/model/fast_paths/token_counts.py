"""Counts the tokens that training computes, for the logs. A slot is a place in a padded batch."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strategies.mesh.topology import Topology
from strategies.modules.layer_hooks import Party, before_layer
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.tensors.host_copy import known_values
from trainer_ext.model.fast_paths.token_mapper import TokenMapper


class TokenCounts:
    """Of the passes with gradients through a stack of text layers."""

    def __init__(self, structure: ModelStructure, mapper: TokenMapper, topology: Topology) -> None:
        self.mapper = mapper
        self.topology = topology
        self.is_real_batch = True  # and no stand-in, on a replica that has none left
        self._is_for_text = len(structure.stacks) == 1 and getattr(structure.core, "main_input_name", "") == "input_ids"
        if self._is_for_text:
            self._owner = structure.owner_of(structure.stacks[0])
            self._first_layer = structure.layers[0]
        self._batch: tuple[Any, int] | None = None  # of the running call: its real tokens, and its slots
        # Real tokens, slots and computed slots. The first may be a tensor on the device, which only a log waits for.
        self._in_step: list[Any] = [0, 0, 0]
        self._since_log: list[Any] = [0, 0, 0]
        self._seconds = 0.0
        self._started = time.perf_counter()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Enter it once the mapper is active, whose hook must come first."""
        with Patches() as patches:
            if self._is_for_text:
                why = "tokens are counted"
                patches.keep(self._owner.register_forward_pre_hook(self._note_batch, with_kwargs=True), why)
                patches.keep(before_layer(self._first_layer, Party.TOKEN_MAP, self._count), why)
            yield

    def begin_step(self) -> None:
        """A pipeline may drop a step, and run it again."""
        self._in_step = [0, 0, 0]

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        in_step = self._in_step
        try:
            yield
        finally:
            self._in_step = in_step

    def start_clock(self) -> None:
        """After an evaluation or a save, which don't count."""
        self._started = time.perf_counter()

    def end_step(self, is_logged: bool) -> dict[str, float]:
        """If it `is_logged`: the figures of all replicas since the last log. Collective then."""
        real, slots, computed = map(sum, zip(self._since_log, self._in_step, strict=True))
        self._in_step = [0, 0, 0]
        self._since_log = [real, slots, computed]
        self._seconds += time.perf_counter() - self._started
        if not (is_logged and self._is_for_text):
            return {}
        own = torch.tensor([float(real), slots, computed, self._seconds], dtype=torch.float64, device="cpu")
        real, slots, computed, seconds = self.topology.cpu_world.all_reduce(own).wait().tolist()
        self._since_log = [0, 0, 0]
        self._seconds = 0.0
        if not slots:
            return {}
        layout = self.topology.layout
        # Each rank of a replica's first stage has counted the same tokens.
        real /= layout.size(layout.model_axes) // layout.pipeline
        return {"tokens/real_per_second": real * layout.world_size / seconds, "tokens/computed_share": computed / slots}

    def _note_batch(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        inputs = next((each for each in given if isinstance(each, Tensor)), None)
        self._batch = None
        if inputs is None or not (torch.is_grad_enabled() and self.is_real_batch):
            return
        slots = inputs.shape[:2].numel()
        real: Tensor | int = slots
        mask = kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == inputs.shape[:2]:
            on_host = known_values(mask)
            real = mask.count_nonzero() if on_host is None else int(on_host.count_nonzero())
        self._batch = real, slots

    def _count(self, *_: Any) -> None:
        if self._batch is not None:
            real, slots = self._batch
            computed = slots if self.mapper.picked is None else self.mapper.picked.count
            self._in_step = [a + b for a, b in zip(self._in_step, (real, slots, computed), strict=True)]
            self._batch = None
