"""State that a forward updates, and that so depends on the order of the batches.

Batch-norm statistics are given the values that one process would reach. Other such state is refused where it would
differ from one process's.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.mesh.collectives import Group
from strategies.parameters.placements import Placement
from strategies.refusal import refuse
from strategies.strategy import SplitModel
from strategies.tensors.host_copy import to_device

_STATISTICS = ("running_mean", "running_var")
_COUNT = "num_batches_tracked"
_LONGEST_ROW = "max_seq_len_cached"  # of a rotary embedding, after the name of a kind of layer


class RunningState:
    """With `checks_buffers` off, replicas' other buffers may drift apart, as under DistributedDataParallel."""

    def __init__(self, split: SplitModel, checks_buffers: bool) -> None:
        self.topology = topology = split.placements.topology
        layout = topology.layout
        modules = dict(split.structure.model.named_modules())
        # A pipeline may run a step twice.
        is_reordered = layout.num_replicas > 1 or layout.pipeline > 1
        self._norms = [each for each in modules.values() if is_reordered and _has_statistics(each)]
        self._updates: _NormUpdates | None = None
        buffers = [each for each in split.placements if not each.is_parameter and checks_buffers]
        others = [each for each in buffers if each.slots[0].module not in self._norms]
        self._buffers = others if layout.num_replicas > 1 else []
        self._changed: set[Placement] = set()
        self._tables: dict[tuple[str, str], set[int]] = defaultdict(set)  # the lengths that each has been built for
        is_interleaved = layout.num_replicas > 1 or len(split.chunks) > layout.pipeline
        rotaries = {name: each for name, each in modules.items() if is_interleaved and _is_dynamic_rotary(each)}
        for name, module in rotaries.items():
            hook = module.register_forward_hook(lambda module, *_, name=name: self._note_table(name, module))
            split.patches.keep(hook, "notes the length that its table was built for")
        self._may_refuse = bool(rotaries or self._buffers)
        self.is_needed = self._may_refuse or bool(self._norms)

    @contextlib.contextmanager
    def recording(self, index: int, is_padding: bool) -> Iterator[None]:
        """Around this replica's micro-batch `index`, or a pipeline chunk of it."""
        if self._norms and self._updates is None:
            self._updates = _NormUpdates(self._norms)
        versions = [(each.tensor, compat.version_of(each.tensor)) for each in self._buffers]
        try:
            with self._updates.recording(index, is_padding) if self._updates else contextlib.nullcontext():
                yield
        finally:
            for placement, (tensor, version) in zip(self._buffers, versions, strict=True):
                if placement.tensor is not tensor or compat.version_of(tensor) != version:
                    self._changed.add(placement)

    def finish_step(self, is_spoiled: bool) -> None:
        """Collective."""
        updates, self._updates = self._updates, None
        if updates is not None:
            updates.apply(self.topology.batch, is_spoiled)
        self.refuse_differences()

    def refuse_differences(self) -> None:
        """Of the batches since the last call. Collective."""
        if not self._may_refuse:
            return
        own = [placement.name for placement in self._changed], self._tables
        self._changed = set()
        self._tables = defaultdict(set)
        everyones = self.topology.cpu_world.all_gather_object(own)
        problems = [
            f"The model's forward updates the buffer {min(names)}, and each replica would update it from its own "
            "batches alone. Use tensor or pipeline parallelism with one replica. Or set ddp_broadcast_buffers=True, "
            "which keeps the first replica's, as DistributedDataParallel does."
            for names, _ in everyones
            if names
        ][:1]
        # If every call has left the same table, the order of the calls was of no account.
        lengths: dict[tuple[str, str], set[int]] = defaultdict(set)
        for _, tables in everyones:
            for key, seen in tables.items():
                lengths[key] |= seen
        problems += [
            f"{name} builds its dynamic rotary table for the longest row so far, here {max(seen)} tokens, and on this "
            "layout rows don't come in one process's order. Keep rows within max_position_embeddings, give them all "
            "one length, or use tensor or context parallelism with one replica."
            for (name, _), seen in lengths.items()
            if len(seen) > 1
        ]
        refuse(problems)

    def forget_tables(self) -> None:
        """Of calls outside a step or an evaluation, such as those that generate text."""
        self._tables.clear()

    def _note_table(self, name: str, module: nn.Module) -> None:
        for attribute, length in vars(module).items():
            if attribute.endswith(_LONGEST_ROW):
                self._tables[name, attribute].add(int(length))


class _NormUpdates:
    """A micro-batch turns a statistic x into `factor * x + term`. These maps are applied in one process's order.

    Without a momentum x is a mean over all batches. Its sum is then tracked, for which the factor is 1.
    """

    def __init__(self, norms: list[Any]) -> None:
        self.statistics = [getattr(norm, name) for norm in norms for name in _STATISTICS]
        self.counts = [getattr(norm, _COUNT) for norm in norms]
        device = self.counts[0].device
        sizes = torch.tensor([len(_STATISTICS) * norm.running_mean.numel() for norm in norms], device="cpu")
        momenta = torch.tensor([norm.momentum or 0.0 for norm in norms], dtype=torch.float64, device="cpu")
        is_mean = torch.tensor([norm.momentum is None for norm in norms], device="cpu")
        self._norm_of = to_device(torch.arange(len(norms), device="cpu").repeat_interleave(sizes), device)
        self._decay = to_device(1 - momenta, device)
        self._is_mean = to_device(is_mean.repeat_interleave(sizes), device)
        self._at_start = self._read()
        self._maps: dict[int, Tensor] = {}  # by micro-batch: the terms, and then each norm's number of calls

    @contextlib.contextmanager
    def recording(self, index: int, is_padding: bool) -> Iterator[None]:
        before, counts_before = self._read()
        try:
            yield
        finally:
            after, counts_after = self._read()
            num_calls = counts_after - counts_before
            update = torch.cat([after - self._factors(num_calls) * before, num_calls]) * (not is_padding)
            self._maps[index] = self._maps.get(index, 0) + update  # a norm is in one chunk, so the others add zeros

    def apply(self, replicas: Group, is_spoiled: bool) -> None:
        values, counts = self._at_start
        for own in () if is_spoiled else self._maps.values():
            for update in replicas.all_gather(own[None]).wait():
                terms, num_calls = update.split([len(values), len(counts)])
                values = self._factors(num_calls) * values + terms
                counts = counts + num_calls
        means = (values / counts[self._norm_of]).where(counts[self._norm_of] > 0, self._flat_statistics())
        values = means.where(self._is_mean, values)
        # Through `.data`, since a graph that a callback keeps may have saved them.
        for statistic, own in zip(self.statistics, values.split([len(each) for each in self.statistics]), strict=True):
            statistic.data.copy_(own)
        for count, own in zip(self.counts, counts, strict=True):
            count.data.copy_(own)

    def _read(self) -> tuple[Tensor, Tensor]:
        values = self._flat_statistics()
        counts = torch.stack(self.counts).double()
        return (values * counts[self._norm_of]).where(self._is_mean, values), counts

    def _flat_statistics(self) -> Tensor:
        return torch.cat(self.statistics).double()

    def _factors(self, num_calls: Tensor) -> Tensor:
        return (self._decay**num_calls)[self._norm_of]


def _has_statistics(module: nn.Module) -> bool:
    is_counted = "InstanceNorm" not in type(module).__name__  # it has a counter, and never counts
    return is_counted and all(module._buffers.get(name) is not None for name in (*_STATISTICS, _COUNT))


def _is_dynamic_rotary(module: nn.Module) -> bool:
    return "dynamic" in str(vars(module).get("rope_type", ""))
