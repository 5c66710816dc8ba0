"""Predicts a step's time: the cost model prices each chunk's jobs, and the schedule simulator lays them out."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from strategies.costs import Collective, Device, JobCosts, Link, Work
from strategies.pipeline.schedule.simulator import simulate
from trainer_ext.planner.choice import Choice, ScheduleSummary
from trainer_ext.planner.generation import generation_seconds
from trainer_ext.planner.memory import held_weights
from trainer_ext.planner.offload import pass_seconds, update_seconds
from trainer_ext.planner.profile import ChunkUsage
from trainer_ext.planner.usage import Setting, Usage, Weights

_CALLS_PER_TENSOR = 8  # about what FSDP2 makes to copy a parameter into a collective and out of it
_CALLS_AFTER_A_WAIT = 20  # that a device idles through, once the host has read the experts' counts


class Timing(NamedTuple):
    seconds: float
    idle_share: float  # of the step, in which the average rank waits for another stage


class StepTimer:
    """Prices the choices that differ in their chunks and schedule alone."""

    def __init__(self, choice: Choice, device: Device, setting: Setting, is_half: bool) -> None:
        self.choice = choice
        self.device = device
        self.setting = setting
        self.is_half = is_half
        layout = choice.layout
        self.stage = choice.sharding if choice.num_shards > 1 else None
        self.sizes = {
            "data": choice.num_copies,
            "sharding": choice.num_shards,
            "tensor": layout.tensor,
            "context": layout.context,
        }
        # The context ranks lie just inside the others that shard, or else that sum.
        innermost = {"sharding" if choice.sharding else "data": "context"} if layout.context > 1 else {}
        self.links = {
            axis: device.link(choice.stride(innermost.get(axis, axis)), size) for axis, size in self.sizes.items()
        }
        # Neighbouring stages talk one to one, so a rank has only its own way out of the node.
        spans_nodes = choice.stride("pipeline") * layout.pipeline > device.ranks_per_node
        self.pipeline_link = device.between if spans_nodes else device.inside
        self.experts = StepTimer(choice.of_experts, device, setting, is_half) if choice.of_experts else None
        self._costs: dict[tuple[ChunkUsage, bool], JobCosts] = {}

    def lower_bound(self, model: ChunkUsage) -> float:
        """On the time of any cut and schedule. It takes all stages to be equally busy, and never idle."""
        costs = self._chunk_costs(model, defers=False)
        choice = self.choice
        busy = (costs.forward + costs.backward) * choice.num_micro_batches
        evenly = (busy + self._once_a_step((model,), costs.backward, is_lower_bound=True)) / choice.layout.pipeline
        one_micro_batch = costs.forward + costs.backward_input  # down the pipeline and back
        return max(evenly, one_micro_batch) + self._generating((model,))

    def tighter_lower_bound(self, chunks: Sequence[ChunkUsage], summary: ScheduleSummary) -> float:
        """A rank is busy with its own jobs, after the first micro-batch has reached it."""
        costs = [self._chunk_costs(chunk, summary.defers) for chunk in chunks]
        starts = [0.0]
        for each in costs[: len(summary.chunks_of)]:
            starts.append(starts[-1] + each.forward)
        return self._outside_schedule(chunks, summary) + max(
            starts[min(indices[0], len(starts) - 1)] + busy * self.choice.num_micro_batches
            for indices, busy in zip(summary.chunks_of, _busy(costs, summary), strict=True)
        )

    def timing(self, chunks: Sequence[ChunkUsage], summary: ScheduleSummary) -> Timing:
        costs = tuple(self._chunk_costs(chunk, summary.defers) for chunk in chunks)
        count = self.choice.num_micro_batches
        busy = _busy(costs, summary)
        duration = _duration(summary, costs) + (count - summary.num_micro_batches) * max(busy)
        seconds = duration + self._outside_schedule(chunks, summary)
        return Timing(seconds, max(0.0, duration - count * sum(busy) / len(busy)) / seconds)

    def _outside_schedule(self, chunks: Sequence[ChunkUsage], summary: ScheduleSummary) -> float:
        return self._generating(chunks) + self._after_last_backward(chunks, summary)

    def _generating(self, chunks: Sequence[ChunkUsage]) -> float:
        return generation_seconds(chunks, self.choice, self.device, self.setting, self.is_half)

    def _after_last_backward(self, chunks: Sequence[ChunkUsage], summary: ScheduleSummary) -> float:
        def tail(own: tuple[ChunkUsage, ...]) -> float:
            beside = 0 if summary.defers else sum(self._chunk_costs(chunk, False).backward for chunk in own)
            return self._once_a_step(own, beside)

        seconds = max(map(tail, {tuple(chunks[index] for index in indices) for indices in summary.chunks_of}))
        if chunks[0].tied.gradients and summary.rank_of[0] != summary.rank_of[len(chunks) - 1]:
            seconds += self.pipeline_link.send_seconds(chunks[0].tied.gradients / self.choice.num_shards)
        return seconds

    def _chunk_costs(self, chunk: ChunkUsage, defers: bool) -> JobCosts:
        if (chunk, defers) not in self._costs:
            self._costs[chunk, defers] = self._price(chunk, defers)
        return self._costs[chunk, defers]

    def _price(self, chunk: ChunkUsage, defers: bool) -> JobCosts:
        forward = backward_input = backward_weight = 0.0
        parts = [(usage, count, True) for usage, count in chunk.layers]
        parts += [(end, 1, False) for end in chunk.ends]
        for usage, count, is_layer in parts:
            forward_seconds, input_seconds, weight_seconds = self._compute_seconds(usage, defers)
            input_seconds += forward_seconds * (is_layer and self.choice.recomputes)
            if is_layer and self.choice.offload:
                forward_seconds, input_seconds = (
                    pass_seconds(each, usage, self.choice, self.device) for each in (forward_seconds, input_seconds)
                )
            if self.experts and usage.experts.total:
                forward_seconds, input_seconds = (
                    pass_seconds(each, Usage(usage.experts), self.experts.choice, self.device)
                    for each in (forward_seconds, input_seconds)
                )
                forward_seconds, input_seconds, weight_seconds = self.experts._with_sharding(
                    usage.experts, forward_seconds, input_seconds, weight_seconds, defers, overlaps=True
                )
            if is_layer:
                forward_seconds, input_seconds, weight_seconds = self._with_sharding(
                    usage.weights, forward_seconds, input_seconds, weight_seconds, defers, overlaps=True
                )
            forward += forward_seconds * count
            backward_input += input_seconds * count
            backward_weight += weight_seconds * count
        forward_seconds, input_seconds, weight_seconds = self._with_sharding(
            chunk.root, 0, 0, 0, defers, overlaps=False
        )
        link = self.pipeline_link
        sending = link.send_seconds(chunk.hidden) * (self.choice.layout.pipeline > 1)
        busy = sending * (1 - link.overlap)
        method = self.setting.method
        num_forwards = 1 + method.scoring_passes * (self.choice.layout.pipeline if method.generation else 1)
        return JobCosts(
            (forward + forward_seconds) * num_forwards + busy * (chunk.last is None),
            backward_input + input_seconds + busy * (chunk.first is None),
            backward_weight + weight_seconds,
            transfer=sending - busy,
        )

    def _compute_seconds(self, usage: Usage, defers: bool) -> tuple[float, float, float]:
        """Forward, backward_input and backward_weight, with the collectives within them."""
        seconds = functools.partial(self.device.seconds, is_half=self.is_half)
        link = self.links["tensor"]
        # An all-to-all sends as much as a ring gathers.
        waits = [sum(self._collective("context", "all_gather", size) for size in usage.exchanges)] * 2
        if self.experts and usage.dispatches:
            sending = sum(map(self.experts._all_to_all, usage.dispatches))
            counting = self.experts._all_to_all(0) + _CALLS_AFTER_A_WAIT * self.device.operation_seconds
            waits = [waits[0] + sending + counting, waits[1] + sending]
        for kind, size, is_backward, input_flops, weight_flops in usage.transfers:
            beside = seconds(Work(input_flops + weight_flops * (not defers)))
            waits[is_backward] += link.exposed(self._collective("tensor", kind, size), beside)
        return (
            seconds(usage.forward) + waits[0],
            seconds(usage.backward_input) + waits[1],
            seconds(usage.backward_weight),
        )

    def _with_sharding(
        self, weights: Weights, forward: float, backward: float, weight_seconds: float, defers: bool, overlaps: bool
    ) -> tuple[float, float, float]:
        """Adds what stages 2 and 3 send for one unit in every micro-batch."""
        if self.stage not in ("stage2", "stage3") or not weights.total:
            return forward, backward, weight_seconds
        gather = self._sharded("all_gather", weights) if self.stage == "stage3" else (0.0, 0.0)
        reduce = self._sharded("reduce_scatter", weights)
        forward += self._exposed_seconds(*gather, beside=forward)
        if not overlaps:  # the root weights stay unsplit from forward to backward
            gather = 0.0, 0.0
        if defers:
            return (
                forward,
                backward + self._exposed_seconds(*gather, backward),
                weight_seconds + self._exposed_seconds(*reduce, weight_seconds),
            )
        return (
            forward,
            backward + self._exposed_seconds(gather[0] + reduce[0], gather[1] + reduce[1], backward + weight_seconds),
            weight_seconds,
        )

    def _once_a_step(self, chunks: tuple[ChunkUsage, ...], beside: float, is_lower_bound: bool = False) -> float:
        """`beside` is the time of the rank's last backward, which its reductions can hide behind."""
        num_shards = self.choice.num_shards
        held = held_weights(chunks)
        shard = held / num_shards
        # Zeroing, the norm and clipping pass over the gradients; the update reads and writes weights and state.
        update = 5 * shard.gradients + 2 * (1 + self.setting.num_optimizer_states) * shard.trained
        seconds = self.device.seconds(Work(0, update, held.num_tensors))
        if self.experts:
            seconds += self.experts._once_a_step(tuple(chunk.experts for chunk in chunks), beside, is_lower_bound)
        if self.choice.offload:
            seconds += update_seconds(chunks, shard, self.choice, self.device, self.setting)
        if self.setting.has_8bit_state:  # weights and gradients go to their owners, and weights come back
            link = self.links["sharding" if num_shards > 1 else "tensor"]
            if num_shards * self.choice.layout.size(["tensor", "expert"]) > 1:
                seconds += link.send_seconds(3 * shard.trained)
        # The first end's gradient is the last to be ready, so nothing is left to hide its reduction.
        last_ready = sum((c.first.weights + c.tied for c in chunks if c.first is not None), Weights())
        all_reduce, last_part = (
            self._collective("data", "all_reduce", w.gradients / num_shards) for w in (held, last_ready)
        )
        can_overlap = self.device.is_gpu if self.stage else not self.choice.layout.experts_span_replicas
        if can_overlap:
            all_reduce = max(self.links["data"].exposed(all_reduce, beside), 0 if is_lower_bound else last_part)
        seconds += all_reduce
        units = [(usage.weights, count, True) for chunk in chunks for usage, count in chunk.layers]
        units += [(chunk.root, 1, False) for chunk in chunks if chunk.ends]
        # The collectives that this stage runs once a step, each with the computing that it can hide behind.
        kinds: dict[Collective, float] = {}
        if self.stage in ("stage1", "stage2"):
            kinds["all_gather"] = beside / 2
        if self.stage == "stage1":
            kinds["reduce_scatter"] = beside
        for kind in kinds:
            sending = copying = 0.0
            for weights, count, overlaps in units:
                send, copy = self._sharded(kind, weights)
                if overlaps:
                    sending += send * count
                    copying += copy * count
                else:  # as exposed as a copy
                    copying += (copy + send) * count
            seconds += self._exposed_seconds(sending, copying, kinds[kind])
        return seconds

    def _sharded(self, kind: Collective, weights: Weights) -> tuple[float, float]:
        """The seconds that FSDP2 sends for one unit, and those that it copies."""
        size = weights.gathered if kind == "all_gather" else weights.gradients
        copies = Work(0, 2 * size + 3 * size / self.choice.num_shards, _CALLS_PER_TENSOR * weights.num_tensors)
        return self._collective("sharding", kind, size), self.device.seconds(copies)

    def _exposed_seconds(self, sending: float, copying: float, beside: float) -> float:
        """On a CPU, FSDP2 has no second stream, and waits for each collective."""
        return copying + self.links["sharding"].exposed(sending, beside * self.device.is_gpu)

    def _all_to_all(self, num_bytes: float) -> float:
        """Each rank sends straight to the others, and so has only its own way out of the node."""
        degree = self.choice.layout.expert
        device = self.device
        last = self.choice.layout.rank_at(None, expert=degree - 1)
        if last < device.ranks_per_node:
            return device.inside.send_seconds(num_bytes * (1 - 1 / degree))
        num_nodes = min(last // device.ranks_per_node + 1, degree)
        return device.between.send_seconds(num_bytes * (1 - 1 / num_nodes))

    def _collective(self, axis: str, kind: Collective, num_bytes: float) -> float:
        link: Link = self.links[axis]
        return link.seconds(kind, num_bytes, self.sizes[axis]) if num_bytes else 0.0


def _busy(costs: Sequence[JobCosts], summary: ScheduleSummary) -> list[float]:
    """Each rank's seconds for one micro-batch."""
    return [sum(costs[index].forward + costs[index].backward for index in indices) for indices in summary.chunks_of]


@functools.lru_cache(maxsize=1024)
def _duration(summary: ScheduleSummary, costs: tuple[JobCosts, ...]) -> float:
    return max(times[-1][1] for times in simulate(summary.schedule, costs))
