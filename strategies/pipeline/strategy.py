"""Pipeline parallelism: the stacks are cut into chunks, and a schedule gives each chunk its stage."""

import copy
import itertools
import math
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import nn

from strategies.costs import weights_cost
from strategies.mesh.topology import Topology
from strategies.modules.stack import ModelStructure
from strategies.parameters.aliases import find_aliases
from strategies.parameters.placements import Slot, named_slots
from strategies.pipeline.balance import Segment, choose_edges
from strategies.pipeline.chunk_modules import ChunkModules, CollectedOutputs
from strategies.pipeline.probe import ProbeResult, find_pipeline_modules, probe_model, try_chunks
from strategies.pipeline.schedule.jobs import Program, ScheduleError, chunk_ranks
from strategies.pipeline.schedule.program import build_program
from strategies.pipeline.schedule.verifier import verify_alike
from strategies.pipeline.user_state import leaving_no_trace
from strategies.refusal import Refusal
from strategies.strategy import Chunk, SplitModel, Strategy
from strategies.trials.harness import run_trial

Trial = Callable[[], AbstractContextManager[Callable[[], Any]]]


class PipelineParallel(Strategy):
    axis = "pipeline"

    def __init__(
        self,
        structure: ModelStructure,
        degree: int,
        trial: Trial,
        *,
        schedule: str,
        chunks_per_stage: int,
        layer_counts: Sequence[int] | None,
        min_last: int,
        num_micro_batches: int,
        collected: CollectedOutputs = dict,
        may_halve: bool = False,
        max_bytes: float = math.inf,
    ) -> None:
        """`trial` gives a forward on a tiny input. `min_last` is the fewest layers that the last chunk may have.

        `may_halve` allows a cut within a layer. A stage's weights, gradients and AdamW state stay within `max_bytes`
        if they can.
        """
        super().__init__()
        self.schedule = schedule
        self.layer_counts = layer_counts
        self.min_last = min_last
        self.may_halve = may_halve
        self.max_bytes = max_bytes
        self.model = structure.model
        self.degree = degree
        self.num_chunks = degree * chunks_per_stage
        self._usual_program = build_program(schedule, degree, num_micro_batches, chunks_per_stage)
        self.stage_of = chunk_ranks(self._usual_program)
        self.chunk_modules: list[ChunkModules] = []
        self._programs: dict[tuple[int, frozenset[tuple[int, int]]], Program] = {}
        self._topology: Topology | None = None
        failure = run_trial(lambda: self._probe(structure, trial, collected))
        if failure is not None:
            name = type(structure.core).__name__
            self.problems.append(f"{name} cannot be cut into {self.num_chunks} pipeline chunks: {failure.reason}.")

    def _probe(self, structure: ModelStructure, trial: Trial, collected: CollectedOutputs) -> None:
        _refuse_what_cannot_be_cut(structure)
        with trial() as forward, leaving_no_trace(self.model):
            self.probed, outputs = probe_model(structure, forward, collected)
            self._refuse_counts(len(self.probed.pipeline_modules.layers))
            self.edges = self._choose_edges()
            try_chunks(self.model, self.probed, self.edges, forward, outputs)

    def apply(self, split: SplitModel) -> None:
        placements = split.placements
        self._topology = split.placements.topology
        if any(edges != self.edges for edges in self._topology.cpu_world.all_gather_object(self.edges)):
            raise Refusal(
                "The ranks' devices differ in memory, so they would cut the model differently. Set pipeline_layers."
            )
        self.chunk_modules = self.probed.chunk_modules(self.edges, self._topology.device)
        split.chunks = []
        for modules, layers in zip(self.chunk_modules, self.cut(), strict=True):
            whole = (layer for layer in modules.layers if layer in modules.own)
            slots = [*modules.slots, *(slot for layer in whole for _, slot in named_slots(layer))]
            needed = {placements[slot] for slot in slots}
            needed |= {alias for placement in needed for alias in placement.aliases}
            own = [p for p in placements if p in needed]
            stage = self.stage_of[modules.chunk]
            split.chunks.append(Chunk(layers, own, stage, modules.without_foreign_weights))

        # Stages talk where chunks follow each other, over skip connections, and to sum a tied weight's gradient.
        pairs = [(chunk.stage, following.stage) for chunk, following in itertools.pairwise(split.chunks)]
        pairs += [(self.stage_of[source], self.stage_of[target]) for source, target in self.probed.loss_pattern.skips]
        stages = [(chunk.stage, set(chunk.placements)) for chunk in split.chunks]
        for placement in placements:
            holders = sorted({stage for stage, needed in stages if placement in needed}) or [self.stage_of[0]]
            placement.holders[self.axis] = tuple(holders)
            pairs += itertools.combinations(holders, 2)
            # Buffers stay: the model may read one outside its chunk, and they are small.
            if placement.is_parameter and not placements.is_held(placement):
                placement.replace(torch.empty_like(placement.tensor, device="meta"))
        self._topology.pipeline.connect(pairs, self._topology.device)
        split.state.gradients.may_defer = any(
            job.kind == "backward_weight" for job in itertools.chain(*self._usual_program)
        )

    def watch(self, modules: list[nn.Module]) -> None:
        names = {module: name for name, module in self.model.named_modules()} if modules else {}
        for each in self.chunk_modules:
            each.watched = modules
            each.names = names
            later = range(each.chunk + 1, self.num_chunks)
            each.has_later_chunk_here = any(self.stage_of[chunk] == self.stage_of[each.chunk] for chunk in later)

    def describe(self) -> str:
        cut_layers = ", ".join(str(int(edge)) for edge in self.edges if edge % 1)
        return f"{self.schedule}, with a cut within layer {cut_layers}" if cut_layers else self.schedule

    def program(self, num_micro_batches: int, skips: Collection[tuple[int, int]] = ()) -> Program:
        """Once the strategy is applied, the first call with these arguments is collective."""
        if (key := (num_micro_batches, frozenset(skips))) in self._programs:
            return self._programs[key]
        program = build_program(self.schedule, self.degree, num_micro_batches, self.num_chunks // self.degree, skips)
        if (topology := self._topology) is not None:
            # A plug-in's schedule could differ by rank. Only if the checksums do are the programs themselves sent.
            text = repr([[tuple(job) for job in jobs] for jobs in program])
            if len(set(topology.cpu_world.all_gather_object(zlib.crc32(text.encode())))) > 1:
                verify_alike(topology.cpu_world.all_gather_object(program))
            topology.pipeline.connect([(self.stage_of[a], self.stage_of[b]) for a, b in skips], topology.device)
        if chunk_ranks(program) != self.stage_of:
            raise ScheduleError(
                f"{self.schedule} moves chunks to other ranks when a step has {num_micro_batches} micro-batches."
            )
        return self._programs.setdefault(key, program)

    def cut(self) -> list[range]:
        """The layers that begin in each chunk, counted through the stacks in the order in which they run."""
        edges = [*map(math.ceil, self.edges), len(self.probed.pipeline_modules.layers)]
        return [range(*pair) for pair in itertools.pairwise(edges)]

    def transferred_to(self, structure: ModelStructure) -> Self:
        """For a model with the same names, on which no trial can run. Its stacks may be longer."""
        old = self.probed.pipeline_modules
        model = structure.model
        other = copy.copy(self)
        stacks: list[Any] = [model.get_submodule(old.units[stack[0]].rpartition(".")[0]) for stack in old.stacks]
        pipeline_modules = find_pipeline_modules(model, stacks, {0: None}, old.collected)
        starts = [[0, *itertools.accumulate(map(len, each))] for each in (old.stacks, stacks)]
        names = {module: name for name, module in self.model.named_modules()}
        name_of = {slot: name for name, slot in named_slots(self.model)}
        slot_of = dict(named_slots(model))

        def moved(positions: dict[Slot, set[float]]) -> dict[Slot, set[float]]:
            place_of: dict[float, float] = dict(zip(*starts, strict=True))
            return {
                slot_of[name_of[slot]]: {place_of.get(place, place) for place in places}
                for slot, places in positions.items()
                if slot_of[name_of[slot]].module not in in_layers
            }

        in_layers = {module for layer in pipeline_modules.layers for module in layer.modules()}
        halves = {
            place: [model.get_submodule(names[part]) for part in half]
            for place, half in self.probed.first_halves.items()
            if starts[0] == starts[1]
        }
        other.probed = ProbeResult(
            pipeline_modules, moved(self.probed.positions), moved(self.probed.unused_positions), halves
        )
        other.model = model
        other._programs = {}
        other.edges = other._choose_edges()
        return other

    def _choose_edges(self) -> list[float]:
        """The place at which each chunk begins. Root weights count with the layer that follows them."""
        probed = self.probed
        layers = self.probed.pipeline_modules.layers
        if self.layer_counts is not None:
            return [0, *itertools.accumulate(self.layer_counts[:-1])]
        slots: dict[float, list[Slot]] = {len(layers): []}
        for place, layer in enumerate(layers):
            slots[place] = [slot for _, slot in named_slots(layer)]
            if self.may_halve and place in probed.first_halves:
                first = [slot for part in probed.first_halves[place] for _, slot in named_slots(part)]
                slots[place + 0.5] = [slot for slot in slots[place] if slot not in first]
                slots[place] = first
        for slot, places in (probed.unused_positions | probed.positions).items():
            if slot in probed.positions or len(places) == 1:
                for at in places:
                    slots[int(at)].append(slot)
        segments = [Segment(at, weights_cost(each), sum(map(_state_bytes, each))) for at, each in sorted(slots.items())]
        edges = choose_edges(segments, self.stage_of, self.min_last, self.max_bytes)
        for chunk, edge in enumerate(edges):  # two chunks of one stage gain nothing from a cut within a layer
            if edge % 1 and self.stage_of[chunk] == self.stage_of[chunk - 1] and edges[chunk - 1] < int(edge):
                edges[chunk] = int(edge)
        probed.cut_within(self.model, [int(edge) for edge in edges if edge % 1])
        return edges

    def _refuse_counts(self, num_layers: int) -> None:
        counts = self.layer_counts
        if counts is None and num_layers < self.num_chunks:
            raise Refusal(
                f"it has {num_layers} layers, so pipeline_parallel_degree * virtual_pp_degree can be at most that"
            )
        if counts is not None and sum(counts) != num_layers:
            raise Refusal(f"pipeline_layers={counts} adds up to {sum(counts)}, and it has {num_layers} layers")
        if counts is not None and counts[-1] < self.min_last:
            raise Refusal("where tokens are split, the last chunk needs a layer, and pipeline_layers gives it none")


def _state_bytes(slot: Slot) -> int:
    """A weight, and if it is trained its gradient and two moments."""
    return slot.get().nbytes * (4 if slot.get().requires_grad else 1)


def _refuse_what_cannot_be_cut(structure: ModelStructure) -> None:
    if not structure.stacks:
        raise Refusal("it has no stack of layers (an nn.ModuleList of a class that `_no_split_modules` names)")
    # Each layer, and the rest of the model, must have memory of its own.
    memory = {id(alias): id(group[0]) for group in find_aliases(structure.model.parameters()) for alias in group}
    owners = [{id(p) for p in layer.parameters()} for layer in structure.layers]
    in_layers = {slot for layer in structure.layers for _, slot in named_slots(layer)}
    owners.append({id(slot.get()) for _, slot in named_slots(structure.model) if slot not in in_layers})
    owners = [{memory.get(each, each) for each in owned} for owned in owners]
    if sum(map(len, owners)) != len(set().union(*owners)):
        raise Refusal("some of its layers share weights")
