"""Finds the fastest layouts that fit, by branch and bound.

A branch fixes everything but the chunks and the schedule. Branches are tried in the order of a lower bound
on their time, and only those that could still win reach the simulator.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from strategies import registry
from strategies.costs import Device
from strategies.mesh.layout import Layout
from trainer_ext.config.options import divisors
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.memory import Memory, least_memory, peak_memory
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.timing import StepTimer, Timing

USABLE_SHARE = 0.9  # of a device's memory; the rest is for the driver, NCCL and fragmentation
_UNTRACED_SHARE = 0.5  # where the activations are unknown
STAGES = ("stage1", "stage2", "stage3")
_CHUNKS = [1, 2, 3, 4]
_ROWS = [64, 32, 16, 8, 4, 3, 2, 1]
_MAX_WORLD_SIZE = 2**14
MIN_CONTEXT_TOKENS = 8192  # of a row on a rank. With fewer, another axis splits the work for less.


class Estimate(NamedTuple):
    choice: Choice
    memory: Memory
    timing: Timing


@dataclass(frozen=True)
class Search:
    profile: Profile
    device: Device
    world_size: int
    global_batch: int
    given: Mapping[str, Any] = field(default_factory=dict)  # fields of the arguments, which every choice keeps
    ruled_out: frozenset[str] = frozenset()  # axes to leave unused, beside those that the profile cannot use
    needs_tensor: bool = False

    @property
    def memory_limit(self) -> float:
        return self.device.memory_bytes * (USABLE_SHARE if self.profile.is_traced else _UNTRACED_SHARE)

    def estimate(self, choice: Choice) -> Estimate:
        chunks = self.profile.chunks_of(choice)
        memory = peak_memory(chunks, choice, self.profile.setting)
        return Estimate(choice, memory, self._timer(choice).timing(chunks, choice.summary))

    def best(self, count: int) -> list[Estimate]:
        """Fastest first. They differ in sharding stage or in a degree within the replica, so none is a near copy."""
        setting = self.profile.setting
        bounded = []
        for branch in self.branches():
            if self._least_memory(branch) <= self.memory_limit:
                timer = self._timer(branch)
                bounded.append((timer.lower_bound(self.profile.uncut(branch)), branch, timer))
        found: dict[tuple[object, ...], Estimate] = {}
        to_beat = math.inf
        for lower_bound, branch, timer in sorted(bounded, key=lambda entry: entry[0]):
            if lower_bound >= to_beat:
                break
            layout = branch.layout
            family = layout.tensor, layout.context, layout.expert, layout.pipeline, branch.sharding
            must_beat = min(to_beat, found[family].timing.seconds) if family in found else to_beat
            if lower_bound >= must_beat:
                continue
            for choice in self.leaves(branch):
                chunks = self.profile.chunks_of(choice)
                summary = choice.summary
                memory = peak_memory(chunks, choice, setting, self.memory_limit)
                if memory.total > self.memory_limit or timer.tighter_lower_bound(chunks, summary) >= must_beat:
                    continue
                if (timing := timer.timing(chunks, summary)).seconds < must_beat:
                    found[family] = Estimate(choice, memory, timing)
                    must_beat = timing.seconds
            if len(found) >= count:
                to_beat = sorted(each.timing.seconds for each in found.values())[count - 1]
        return sorted(found.values(), key=lambda each: each.timing.seconds)[:count]

    def leanest(self, below: float = math.inf) -> Estimate | None:
        """The layout that needs the least memory, whether or not it fits."""
        least = below
        leanest = None
        for branch in self.branches(is_lean=True):
            if self._least_memory(branch) >= least:
                continue
            for choice in itertools.islice(self.leaves(branch), 1):
                total = peak_memory(self.profile.chunks_of(choice), choice, self.profile.setting).total
                if total < least:
                    least = total
                    leanest = choice
        return self.estimate(leanest) if leanest else None

    def plain_stage3(self) -> Estimate | None:
        """All ranks shard, and nothing else is split: the fastest such that fits, or else the leanest."""
        kept = ("per_device_train_batch_size", "activation_checkpointing", "offload")
        given = {name: self.given[name] for name in kept if name in self.given}
        given |= {"sharding": "stage3", "sharding_parallel_degree": self.world_size}
        others = frozenset({"tensor", "context", "expert", "pipeline"})
        search = dataclasses.replace(self, given=given, ruled_out=others, needs_tensor=False)
        return next(iter(search.best(1)), None) or search.leanest()

    def smallest_world(self, batch_for: Callable[[int], int]) -> int | None:
        """The fewest ranks above `world_size` on which the model fits. Past one node, only whole nodes are tried."""

        def fits(size: int) -> bool:
            search = dataclasses.replace(self, world_size=size, global_batch=batch_for(size))
            return search.leanest(below=self.memory_limit) is not None

        powers = (2**power for power in range(self.world_size.bit_length(), _MAX_WORLD_SIZE.bit_length()))
        if (enough := next(filter(fits, powers), None)) is None:
            return None
        node = self.device.ranks_per_node
        sizes = (
            size for size in range(max(self.world_size, enough // 2) + 1, enough) if size < node or size % node == 0
        )
        return next(filter(fits, sizes), enough)

    def branches(self, is_lean: bool = False) -> Iterator[Choice]:
        """`is_lean` keeps, of the options that only trade time for memory, the one that needs the least."""
        profile = self.profile
        world = self.world_size
        pick = self._pick
        kept = slice(-1 if is_lean else 0, None)
        # Tensor ranks talk in every layer, so they stay within a node.
        widest = min(profile.max_tensor, self.device.ranks_per_node)
        tensors = pick("tensor_parallel_degree", [d for d in divisors(world) if d <= widest], "tensor")
        offload = self.given.get("offload", ())
        order = self.given.get("hybrid_parallel_topo_order", "pp_first")
        counts = self.given.get("pipeline_layers")
        contexts = [d for d in divisors(world) if d == 1 or d * MIN_CONTEXT_TOKENS <= profile.setting.seq_len]
        for tensor, context, pipeline in itertools.product(
            tensors,
            pick("context_parallel_degree", contexts, "context"),
            pick("pipeline_parallel_degree", divisors(world), "pipeline"),
        ):
            num_replicas, remainder = divmod(world, tensor * context * pipeline)
            if remainder or self.global_batch % num_replicas or not self._is_supported(tensor, context, pipeline):
                continue
            share = self.global_batch // num_replicas
            sizes = [rows for rows in pick("per_device_train_batch_size", _ROWS) if share % rows == 0]
            sequences = [
                each for each in pick("sequence_parallel", [False, True], "sequence") if tensor > 1 or not each
            ]
            stage_sizes = divisors(world // pipeline)
            experts = pick("expert_parallel_degree", stage_sizes, "expert")
            for rows, splits_tokens, recomputes, (stage, degree), expert in itertools.product(
                sizes[kept][::-1],
                sequences[kept],
                pick("activation_checkpointing", [False, True])[kept],
                self._shardings(num_replicas, context)[kept],
                [degree for degree in experts if degree in stage_sizes and degree <= profile.max_expert][kept],
            ):
                layout = Layout(num_replicas // degree, degree, tensor, pipeline, order, context, expert=expert)
                cut = tuple(counts) if counts else None
                choice = Choice(layout, rows, share // rows, stage, splits_tokens, recomputes, layer_counts=cut)
                if "parameters" not in offload or stage in (None, "stage3"):
                    yield dataclasses.replace(choice, offload=offload) if offload else choice

    def leaves(self, branch: Choice) -> Iterator[Choice]:
        """The branch with each schedule and number of chunks that can run, 1F1B first."""
        num_stages = branch.layout.pipeline
        counts = branch.layer_counts
        if num_stages == 1:
            yield branch
            return
        schedules = self._pick("pipeline_schedule_mode", sorted(registry.names("schedule"), key=lambda n: n != "1F1B"))
        possible = self._pick("virtual_pp_degree", [len(counts) // num_stages] if counts else _CHUNKS)
        for num_chunks, name in itertools.product(possible, schedules):
            total = num_stages * num_chunks
            can_be_cut = total == len(counts) if counts else total <= len(self.profile.stack)
            if not can_be_cut:
                continue
            choice = dataclasses.replace(branch, num_chunks=num_chunks, schedule=name)
            try:
                _ = choice.summary
            except ValueError:  # the schedule takes other numbers, or is unsound at these
                continue
            yield choice

    def _is_supported(self, tensor: int, context: int, pipeline: int) -> bool:
        given = self.given
        num_heads = getattr(self.profile.config, "num_attention_heads", self.world_size)
        has_pipeline_option = "pipeline_schedule_mode" in given or "pipeline_layers" in given
        needs_pipeline = has_pipeline_option or given.get("virtual_pp_degree", 1) > 1
        return (
            (tensor <= self.profile.max_tensor or "tensor" in self.profile.limits)
            and (tensor > 1 or not self.needs_tensor)
            and (context == 1 or tensor * context <= num_heads)
            and pipeline <= max(len(self.profile.stack), 1)
            and (pipeline > 1 or not needs_pipeline)
        )

    def _shardings(self, num_replicas: int, context: int) -> list[tuple[str | None, int]]:
        stages = self._pick("sharding", [None, *STAGES], "sharding")
        degrees = [d for d in self._pick("sharding_parallel_degree", divisors(num_replicas)) if num_replicas % d == 0]
        if context > 1:  # its ranks shard too
            return [(stage, degree) for stage in stages for degree in degrees if stage or degree == 1]
        # A stage over one rank is no sharding. It passes only where the user's own degrees leave no more.
        num_taken = self.given.get("tensor_parallel_degree", 1) * self.given.get("pipeline_parallel_degree", 1)
        if len(stages) == 1 and (num_taken == self.world_size or self.given.get("sharding_parallel_degree") == 1):
            return [(stages[0], 1)] if 1 in degrees else []
        return [(stage, degree) for stage in stages for degree in degrees if (degree > 1) == (stage is not None)]

    def _pick(self, name: str, options: list[Any], axis: str | None = None) -> list[Any]:
        """`options` start with the one that doesn't use `axis`."""
        if name in self.given:
            return [self.given[name]]
        return options[:1] if axis in self.ruled_out or axis in self.profile.limits else options

    def _least_memory(self, branch: Choice) -> float:
        return least_memory(self.profile.uncut(branch), branch, self.profile.setting)

    def _timer(self, choice: Choice) -> StepTimer:
        return StepTimer(choice, self.device, self.profile.setting, self.profile.is_half)
