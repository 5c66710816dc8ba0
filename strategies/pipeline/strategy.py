"""Pipeline parallelism: the stacks are cut into chunks, and a schedule gives each chunk its stage."""

import copy
import itertools
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch

from strategies.aliases import find_aliases
from strategies.costs import weights_cost
from strategies.pipeline.balance import balance, layer_ranges
from strategies.pipeline.jobs import Program, ScheduleError, chunk_ranks
from strategies.pipeline.probe import Collected, Survey, anatomy_of, survey, try_chunks
from strategies.pipeline.program import build_program
from strategies.pipeline.verifier import verify_alike
from strategies.pipeline.window import Window
from strategies.placements import Slot, named_slots
from strategies.refusal import Refusal
from strategies.stack import ModelStructure
from strategies.strategy import Chunk, SplitModel, Strategy
from strategies.topology import Topology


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
        collected: Collected = dict,
    ) -> None:
        """`trial` gives a forward on a tiny input. `min_last` is the fewest layers that the last chunk may have."""
        super().__init__()
        self.schedule, self.layer_counts, self.min_last = schedule, layer_counts, min_last
        self.model, self.degree, self.num_chunks = structure.model, degree, degree * chunks_per_stage
        self._usual_program = build_program(schedule, degree, num_micro_batches, chunks_per_stage)
        self.stage_of = chunk_ranks(self._usual_program)
        self.windows: list[Window] = []
        self._programs: dict[tuple[int, frozenset[tuple[int, int]]], Program] = {}
        self._topology: Topology | None = None
        try:
            _refuse_what_cannot_be_cut(structure)
            with trial() as forward:
                self.survey, outputs = survey(structure, forward, collected)
                self._refuse_counts(len(self.survey.anatomy.layers))
                self._cut = self._choose_cut()
                try_chunks(self.model, self.survey, self._cut, forward, outputs)
        except Exception as error:  # the model's own code may raise anything
            cause = error if isinstance(error, Refusal) else f"a trial forward through its chunks failed with {error!r}"
            self.problems.append(
                f"{type(structure.core).__name__} cannot be cut into {self.num_chunks} pipeline chunks: {cause}."
            )

    def apply(self, split: SplitModel) -> None:
        placements, self._topology = split.placements, split.placements.topology
        self.windows, split.chunks = self.survey.windows(self._cut, self._topology.device), []
        for window, layers in zip(self.windows, self._cut, strict=True):
            slots = [*window.slots, *(slot for layer in window.layers for _, slot in named_slots(layer))]
            needed = {placements[slot] for slot in slots}
            needed |= {alias for placement in needed for alias in placement.aliases}
            own, stage = [p for p in placements if p in needed], self.stage_of[window.chunk]
            split.chunks.append(Chunk(layers, own, stage, window.without_foreign_weights))
        pairs = [(chunk.stage, following.stage) for chunk, following in itertools.pairwise(split.chunks)]
        pairs += [(self.stage_of[source], self.stage_of[target]) for source, target in self.survey.habits.shortcuts]
        stages = [(chunk.stage, set(chunk.placements)) for chunk in split.chunks]
        for placement in placements:
            holders = sorted({stage for stage, needed in stages if placement in needed}) or [self.stage_of[0]]
            placement.holders[self.axis] = tuple(holders)
            pairs += itertools.combinations(holders, 2)
            # Buffers stay: the model may read one outside its window, and they are small.
            if placement.is_parameter and not placements.is_held(placement):
                placement.replace(torch.empty_like(placement.tensor, device="meta"))
        self._topology.pipeline.connect(pairs, self._topology.device)
        split.state.gradients.may_defer = any(
            job.kind == "backward_weight" for job in itertools.chain(*self._usual_program)
        )

    def describe(self) -> str:
        return self.schedule

    def program(self, num_micro_batches: int, shortcuts: Collection[tuple[int, int]] = ()) -> Program:
        """Once the strategy is applied, the first call with these arguments is collective."""
        if (key := (num_micro_batches, frozenset(shortcuts))) in self._programs:
            return self._programs[key]
        program = build_program(
            self.schedule, self.degree, num_micro_batches, self.num_chunks // self.degree, shortcuts
        )
        if (topology := self._topology) is not None:
            text = repr([[tuple(job) for job in jobs] for jobs in program])
            if len(set(topology.cpu_world.all_gather_object(zlib.crc32(text.encode())))) > 1:
                verify_alike(topology.cpu_world.all_gather_object(program))
            topology.pipeline.connect([(self.stage_of[a], self.stage_of[b]) for a, b in shortcuts], topology.device)
        if chunk_ranks(program) != self.stage_of:
            raise ScheduleError(
                f"{self.schedule} moves chunks to other ranks when a step has {num_micro_batches} micro-batches."
            )
        return self._programs.setdefault(key, program)

    def cut(self) -> list[range]:
        """The layers of each chunk, counted through the stacks in the order in which they run."""
        return self._cut

    def transferred_to(self, structure: ModelStructure) -> Self:
        """For a model with the same names, on which no trial can run. Its stacks may be longer."""
        old, model, other = self.survey.anatomy, structure.model, copy.copy(self)
        stacks: list[Any] = [model.get_submodule(old.units[stack[0]].rpartition(".")[0]) for stack in old.stacks]
        anatomy = anatomy_of(model, stacks, {0: None}, old.collected)
        starts = [[0, *itertools.accumulate(map(len, each))] for each in (old.stacks, stacks)]
        name_of, slot_of = {slot: name for name, slot in named_slots(self.model)}, dict(named_slots(model))

        def moved(positions: dict[Slot, set[int]]) -> dict[Slot, set[int]]:
            place_of = dict(zip(*starts, strict=True))
            return {slot_of[name_of[slot]]: {place_of.get(n, n) for n in each} for slot, each in positions.items()}

        other.survey = Survey(anatomy, moved(self.survey.positions), moved(self.survey.unused_positions))
        other.model, other._programs, other._cut = model, {}, other._choose_cut()
        return other

    def _choose_cut(self) -> list[range]:
        """Root weights count with the layer that follows them."""
        found, layers = self.survey, self.survey.anatomy.layers
        costs = [*(weights_cost(slot for _, slot in named_slots(layer)) for layer in layers), 0.0]
        for slot, places in (found.unused_positions | found.positions).items():
            for place in places if slot in found.positions or len(places) == 1 else ():
                costs[place] += weights_cost([slot])
        return layer_ranges(self.layer_counts or balance(costs[:-1], costs[-1], self.num_chunks, self.min_last))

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


def _refuse_what_cannot_be_cut(structure: ModelStructure) -> None:
    if not structure.stacks:
        raise Refusal("it has no stack of layers (an nn.ModuleList of a class that `_no_split_modules` names)")
    memory = {id(alias): id(group[0]) for group in find_aliases(structure.model.parameters()) for alias in group}
    owners = [{id(p) for p in layer.parameters()} for layer in structure.layers]
    in_layers = {slot for layer in structure.layers for _, slot in named_slots(layer)}
    owners.append({id(slot.get()) for _, slot in named_slots(structure.model) if slot not in in_layers})
    owners = [{memory.get(each, each) for each in owned} for owned in owners]
    if sum(map(len, owners)) != len(set().union(*owners)):
        raise Refusal("some of its layers share weights")
