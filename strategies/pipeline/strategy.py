"""Pipeline parallelism: the stack is cut into chunks, and a schedule gives each chunk its stage."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn

from strategies.aliases import find_aliases
from strategies.costs import weights_cost
from strategies.pipeline.balance import balance, layer_ranges
from strategies.pipeline.jobs import Schedule, ScheduleError, chunk_ranks
from strategies.pipeline.probe import probe, verify_chunks
from strategies.pipeline.program import build_program
from strategies.placements import named_slots
from strategies.refusal import Refusal
from strategies.stack import ModelStructure
from strategies.strategy import Chunk, SplitModel, Strategy


class PipelineParallel(Strategy):
    axis = "pipeline"

    def __init__(
        self,
        structure: ModelStructure,
        degree: int,
        trial: Callable[[], AbstractContextManager[Callable[[], Any]]],
        *,
        schedule: str,
        chunks_per_stage: int,
        layer_counts: Sequence[int] | None,
        min_last: int,
        num_micro_batches: int,
    ) -> None:
        """`trial` gives a forward on a tiny input. `min_last` is the fewest layers that the last chunk may have."""
        super().__init__()
        self.schedule, self.layer_counts, self.min_last = schedule, layer_counts, min_last
        self.model, self.num_chunks = structure.model, degree * chunks_per_stage
        self._build = functools.cache(lambda count: build_program(schedule, degree, count, chunks_per_stage))
        self._usual_program = self._build(num_micro_batches)
        self.partial_outputs = dict.fromkeys(("output_attentions", "output_router_logits"), "sharding")
        self.partial_outputs["output_hidden_states"] = "sharding, or tensor parallelism alone"
        try:
            stack = self._stack_to_cut(structure)
            with trial() as forward:
                self.stack_structure = probe(self.model, stack, forward)
                verify_chunks(self.model, self.stack_structure, self.cut(), forward)
        except Exception as error:  # the model's own code may raise anything
            cause = error if isinstance(error, Refusal) else f"a trial forward through its chunks failed with {error!r}"
            self.problems.append(
                f"{type(structure.core).__name__} cannot be cut into {self.num_chunks} pipeline chunks: {cause}."
            )

    def apply(self, split: SplitModel) -> None:
        placements, topology, ends = split.placements, split.placements.topology, self.stack_structure
        stage_of, split.chunks = chunk_ranks(self._usual_program), []
        for index, layers in enumerate(self.cut()):
            is_last = index == self.num_chunks - 1
            slots = [slot for layer in layers for _, slot in named_slots(ends.stack[layer])]
            needed = {placements[slot] for slot in slots + ends.first * (index == 0) + ends.last * is_last}
            needed |= {alias for placement in needed for alias in placement.aliases}
            window = ends.window(layers, is_last, topology.device)
            split.chunks.append(Chunk(layers, [p for p in placements if p in needed], stage_of[index], window.run))
        pairs = [(chunk.stage, following.stage) for chunk, following in itertools.pairwise(split.chunks)]
        stages = [(chunk.stage, set(chunk.placements)) for chunk in split.chunks]
        for placement in placements:
            holders = sorted({stage for stage, needed in stages if placement in needed}) or [stage_of[0]]
            placement.holders[self.axis] = tuple(holders)
            pairs += itertools.combinations(holders, 2)
            # Buffers stay: the model may read one outside its window, and they are small.
            if placement.is_parameter and not placements.is_held(placement):
                placement.replace(torch.empty_like(placement.tensor, device="meta"))
        topology.pipeline.connect(pairs, topology.device)
        split.state.gradients.may_defer = any(
            job.kind == "backward_weight" for job in itertools.chain(*self._usual_program)
        )

    def describe(self) -> str:
        return self.schedule

    def program(self, num_micro_batches: int) -> Schedule:
        program = self._build(num_micro_batches)
        if chunk_ranks(program) != chunk_ranks(self._usual_program):
            raise ScheduleError(
                f"{self.schedule} moves chunks to other ranks when a step has {num_micro_batches} micro-batches."
            )
        return program

    def cut(self) -> list[range]:
        """The layers of each chunk."""
        ends = self.stack_structure
        head_cost = weights_cost(slot for slot in ends.last if slot not in ends.first)
        layer_costs = [weights_cost(slot for _, slot in named_slots(layer)) for layer in ends.stack]
        return layer_ranges(self.layer_counts or balance(layer_costs, head_cost, self.num_chunks, self.min_last))

    def transferred_to(self, structure: ModelStructure) -> Self:
        """For a model with the same names, on which no trial can run."""
        name_of, slot_of = {slot: name for name, slot in named_slots(self.model)}, dict(named_slots(structure.model))
        ends, other = self.stack_structure, copy.copy(self)
        first, last = ([slot_of[name_of[slot]] for slot in slots] for slots in (ends.first, ends.last))
        other.stack_structure = replace(ends, stack=structure.stacks[0], first=first, last=last)
        return other

    def _stack_to_cut(self, structure: ModelStructure) -> nn.ModuleList:
        if getattr(structure.config, "is_encoder_decoder", False):
            raise Refusal("it is an encoder-decoder, whose decoder layers all need the encoder's output")
        if not structure.stacks:
            raise Refusal("it has no stack of layers (an nn.ModuleList of a class that `_no_split_modules` names)")
        stack, counts = structure.stacks[0], self.layer_counts
        if counts is None and len(stack) < self.num_chunks:
            raise Refusal(
                f"it has {len(stack)} layers, so pipeline_parallel_degree * virtual_pp_degree can be at most that"
            )
        if counts is not None and sum(counts) != len(stack):
            raise Refusal(f"pipeline_layers={counts} adds up to {sum(counts)}, and it has {len(stack)} layers")
        if counts is not None and counts[-1] < self.min_last:
            raise Refusal("where tokens are split, the last chunk needs a layer, and pipeline_layers gives it none")
        memory = {id(alias): id(group[0]) for group in find_aliases(structure.model.parameters()) for alias in group}
        owners = [{id(p) for p in layer.parameters()} for layer in stack]
        in_layers = {slot for _, slot in named_slots(stack)}
        owners.append({id(slot.get()) for _, slot in named_slots(structure.model) if slot not in in_layers})
        owners = [{memory.get(each, each) for each in owned} for owned in owners]
        if sum(map(len, owners)) != len(set().union(*owners)):
            raise Refusal("some of its layers share weights")
        return stack
