"""Predicts the peak of tensor memory on the fullest rank.

For each backward of the schedule, three instants are tried: in the head, in a layer, and at the end,
where all gradients exist and sharding reduces those of the root weights. A trainer that generates has a fourth.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from strategies.pipeline.p2p import MAX_UNCONFIRMED
from strategies.sharding.base import Reduction
from strategies.sharding.replicated import MAX_IN_FLIGHT
from trainer_ext.planner.choice import Choice, ScheduleSummary
from trainer_ext.planner.generation import engine_memory
from trainer_ext.planner.offload import layers_on_host, update_buffers
from trainer_ext.planner.profile import ChunkUsage
from trainer_ext.planner.usage import Setting, Usage, Weights


class Memory(NamedTuple):
    """In bytes, at the peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float  # of collectives, and temporaries

    @property
    def total(self) -> float:
        return sum(self)


def peak_memory(chunks: Sequence[ChunkUsage], choice: Choice, setting: Setting, limit: float = math.inf) -> Memory:
    """Stops at the first rank that is over `limit`."""
    # Of ranks with the same chunks, the first has the most forwards in flight and the last defers the most.
    alike: dict[tuple[ChunkUsage, ...], list[int]] = {}
    for rank, indices in enumerate(choice.summary.chunks_of):
        alike.setdefault(tuple(chunks[index] for index in indices), []).append(rank)
    peak = Memory(0, 0, 0, 0, 0)
    engine = engine_memory(choice, setting)
    generating = Memory(engine.weights, 0, 0, engine.cache, engine.in_transit)
    training = Memory(engine.weights, 0, 0, engine.cache, 0) if engine.stays else peak
    for own, ranks in alike.items():
        for rank in dict.fromkeys([ranks[0], ranks[-1]]):
            parts = [_Rank(own, choice, setting)]
            if choice.of_experts:
                parts.append(_Rank(tuple(chunk.experts for chunk in own), choice.of_experts, setting))
            peak = max(peak, _added(training, *(max(each.instants(rank), key=sum) for each in parts)), key=sum)
            if setting.method.generation:
                peak = max(peak, _added(generating, *(each.before_forward() for each in parts)), key=sum)
            if peak.total > limit:
                return peak
    return peak


def _added(*parts: Memory) -> Memory:
    return Memory(*map(sum, zip(*parts, strict=True)))


def least_memory(model: ChunkUsage, choice: Choice, setting: Setting) -> float:
    """A lower bound on `peak_memory` for any cut and any schedule that fills the pipeline: the average stage's."""
    num_stages = choice.layout.pipeline
    count = choice.num_micro_batches
    held = (model.in_layers + model.root) / num_stages
    shard = held / choice.num_shards
    state = least_memory(model.experts, choice.of_experts, setting) if choice.of_experts else 0.0
    if choice.offload:
        return state + shard.gradients * (count > num_stages)
    state += shard.total + setting.optimizer_bytes(shard)
    if choice.num_shards > 1 and choice.sharding != "stage3":
        state += held.gathered
    in_flight = (min(count, num_stages) + 1) / 2
    activations = model.saved_in_layers(choice.recomputes) * in_flight / num_stages
    return state + activations + shard.gradients * (count > num_stages)


@functools.lru_cache(maxsize=4096)
def held_weights(chunks: tuple[ChunkUsage, ...]) -> Weights:
    """Of one rank's chunks, before sharding. A tied weight counts once."""
    tied = max((chunk.tied for chunk in chunks), key=lambda weights: weights.total)
    parts = (weights for chunk in chunks for weights in (chunk.in_layers, *(end.weights for end in chunk.ends)))
    return sum(parts, tied)


@functools.lru_cache(maxsize=4096)
def _most_activations(
    chunks: tuple[ChunkUsage, ...], summary: ScheduleSummary, rank: int, count: int, recomputes: bool, offloads: bool
) -> dict[tuple[int, bool], float]:
    """By the chunk that is about to run backward, and by whether the rank has gradients yet."""
    sizes = [chunk.saved(recomputes) - chunk.saved_in_layers(recomputes) * offloads for chunk in chunks]
    sizes += [chunk.deferred for chunk in chunks]
    most: dict[tuple[int, bool], float] = {}
    for running, has_gradients, num_saved, num_deferred in summary.moments(rank):
        # A schedule that holds every micro-batch of a shortened step does so in the whole step too.
        numbers = (count if number == summary.num_micro_batches else number for number in num_saved + num_deferred)
        total = sum(size * number for size, number in zip(sizes, numbers, strict=True))
        most[running, has_gradients] = max(most.get((running, has_gradients), 0), total)
    return most


class _Rank:
    def __init__(self, chunks: tuple[ChunkUsage, ...], choice: Choice, setting: Setting) -> None:
        self.chunks = chunks
        self.choice = choice
        self.setting = setting
        self.held = held_weights(chunks)
        self.shard = self.held / choice.num_shards
        self.stage = choice.sharding if choice.num_shards > 1 else None
        if "parameters" in choice.offload:
            self.stage = "stage3"
        self.num_models = 1 + setting.method.frozen_share  # frozen ones are split and gathered as the trained one is
        self.at_rest = (self.shard.total - layers_on_host(chunks, choice).total) * self.num_models
        # bitsandbytes keeps an embedding's state in 32 bits.
        self.optimizer = setting.optimizer_bytes(self.shard) + 2 * setting.largest_trained * setting.has_8bit_state
        if "optimizer" in choice.offload:
            self.optimizer = 0.0
        # Stages 2 and 3 reduce in every backward, and stage 1 in the last.
        self.reduces = self.stage in ("stage2", "stage3") or (self.stage is not None and choice.num_micro_batches == 1)

    def before_forward(self) -> Memory:
        """Data parallelism allocates its buckets as the step begins."""
        has_buckets = self.stage is None and self.choice.num_copies > 1
        return Memory(self.at_rest, self.held.gradients * has_buckets, self.optimizer, 0, 0)

    def instants(self, rank: int) -> Iterator[Memory]:
        choice = self.choice
        count = self.choice.num_micro_batches
        offloads = "activations" in self.choice.offload
        if buffers := update_buffers(self.shard, choice, self.setting):
            gradients = self.shard.gradients - layers_on_host(self.chunks, choice).gradients
            yield Memory(self.at_rest, gradients, self.optimizer, 0, buffers)
        most = _most_activations(self.chunks, choice.summary, rank, count, choice.recomputes, offloads)
        for (running, has_gradients), activations in most.items():
            yield from self._in_backward(self.chunks[running], has_gradients, activations)

    def _in_backward(self, chunk: ChunkUsage, has_gradients: bool, activations: float) -> Iterator[Memory]:
        choice = self.choice
        stage = self.stage
        shard = self.shard
        layer = max((usage for usage, _ in chunk.layers), key=lambda usage: usage.saved, default=Usage(Weights()))
        optimizer = self.optimizer
        offloads = "activations" in choice.offload
        activations += 2 * (layer.hidden if choice.recomputes else layer.saved) * offloads
        gathered = {None: self.held.cast, "stage3": chunk.root.total}.get(stage, self.held.gathered)
        weights = self.at_rest + gathered * (1 if stage is None else self.num_models)
        summed = shard.gradients if self.reduces else self.held.gradients
        # Data parallelism allocates its buckets as the step begins. Otherwise the first backward does.
        gradients = summed if has_gradients or (stage is None and choice.num_copies > 1) else 0
        buffers = 0.0
        if choice.layout.pipeline > 1:
            buffers += chunk.hidden * min(MAX_UNCONFIRMED, choice.num_micro_batches * choice.num_chunks)
        if stage == "stage3":  # FSDP2 keeps each chunk's last all-gather, and fetches a layer ahead
            buffers += layer.weights.gathered * len(self.chunks)

        head = 0.0  # its full gradient, where that is not among `gradients`
        if chunk.last is not None:
            head = (chunk.last.weights + chunk.tied).gradients * (self.reduces or not gradients)
            yield Memory(weights, gradients + head, optimizer, activations, buffers + chunk.last.scratch)
            activations -= chunk.last.saved

        own = layer.weights.gradients
        working = Memory(
            weights + layer.weights.gathered * (stage == "stage3"),
            gradients + head + own * (self.reduces or not gradients),
            optimizer,
            activations + layer.saved * choice.recomputes,
            buffers + layer.scratch + own * (stage is not None),  # the last layer's reduce-scatter
        )
        yield working
        # By the chunk's first layer, all gradients exist and the others' activations are gone.
        activations -= chunk.saved_in_layers(choice.recomputes) * (not offloads)
        if choice.num_micro_batches == 1 and stage in ("stage1", "stage2"):
            weights -= chunk.in_layers.gathered
        if choice.summary.defers:
            activations += chunk.deferred
            yield working._replace(activations=activations + layer.saved)
        if self.reduces:
            unit = max(((end.weights + chunk.tied).gradients for end in chunk.ends), default=0)
            yield Memory(weights, summed + chunk.root.gradients, optimizer, activations, buffers + unit)
            return
        table = chunk.first.scratch if chunk.first else 0
        yield Memory(weights, summed, optimizer, activations, buffers + table + self._bucket_copies())

    def _bucket_copies(self) -> float:
        """On gloo, two replicas each receive the other's buckets."""
        if self.setting.is_gpu or self.stage is not None or self.choice.num_copies != 2:
            return 0
        return min(self.held.gradients, MAX_IN_FLIGHT * Reduction().bucket_bytes)
