"""A user's model with a layout applied: cut into stages, split by tensor, compiled, then sharded."""

import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from strategies import gradient_sync, registry
from strategies.collectives import Group
from strategies.conv.layers import split_width
from strategies.pipeline.jobs import Schedule, ScheduleError, chunk_ranks
from strategies.pipeline.program import build_program
from strategies.pipeline.window import Window
from strategies.placements import Placement, Placements, Slot, named_slots
from strategies.refusal import Refusal
from strategies.sharding.base import DataParallel, Part, Reduction
from strategies.tensor.context import OwnDropout, SplitContext
from strategies.tensor.split import split_blocks, use_local_linears
from strategies.tensor.vocabulary import Head, WholeOnRead, split_vocabulary, whole_head
from strategies.tensor.weight_gradients import Deferred, WeightGradients
from strategies.topology import Topology
from trainer_ext.blueprint import Blueprint
from trainer_ext.gradient_check import check_gradient_path
from trainer_ext.lazy_weights import UnreadWeights
from trainer_ext.model_quirks import drop_hub_kernels, pin_device
from trainer_ext.options import ParallelOptions


@dataclass
class Chunk:
    """What one forward job runs. Without a pipeline, that is the whole model."""

    window: Window | None
    placements: set[Placement]
    replicas: list[DataParallel]  # its own, and that of any weights it shares with another chunk on this rank

    def gather_loose_weights(self) -> None:
        for each in self.replicas:
            each.before_forward()


class ParallelModel:
    """Building one is collective."""

    def __init__(
        self,
        model: nn.Module,
        blueprint: Blueprint,
        args: TrainingArguments,
        options: ParallelOptions,
        topology: Topology,
    ) -> None:
        self.model, self.blueprint, self.options, self.topology = model, blueprint, options, topology
        self.placements = Placements(model, topology)
        self.program = functools.cache(self._build_program)
        self.rank_of_chunk = chunk_ranks(self.program(args.gradient_accumulation_steps)) if blueprint.cut else {0: 0}
        self.gradients = WeightGradients(options.fused_grad_accumulation)
        self._remaining: Counter[DataParallel] = Counter()
        self._reduces_early = True
        self._left_over: dict[Placement, Tensor] = {}

        if blueprint.splits_width and args.torch_compile:
            raise Refusal("torch_compile cannot trace a model that is split by image width. Leave one of them out.")
        self._policy = registry.lookup("sharding", options.sharding if topology.sharding.size > 1 else "none")  # type: ignore[arg-type]
        self._check_gradient_path(_reduction(model, args, options))
        drop_hub_kernels(model)  # while no weight is a meta tensor, which transformers would trip over
        unread = UnreadWeights(self.placements)
        _start_alike(self.placements)
        self._cut_stages()
        self._split_tensors(may_defer=bool(blueprint.cut) and self._defers(args.gradient_accumulation_steps))
        if args.torch_compile:
            self._compile_layers(args)
        unread.allocate()
        self._move_to_device()
        self.chunks = self._wrap_chunks(_reduction(model, args, options))
        unread.read()
        self.replicas = list(dict.fromkeys(each for chunk in self.chunks.values() for each in chunk.replicas))

    @property
    def last_stage(self) -> int:
        """The pipeline rank that runs the head and the loss."""
        return self.rank_of_chunk[len(self.rank_of_chunk) - 1]

    def begin_step(self, num_micro_batches: int, reduces_early: bool) -> None:
        """`reduces_early`: each micro-batch has one backward, so the last one can start the reduction."""
        self._reduces_early = reduces_early
        self.release()
        # Gradients that no update has used are summed already, and one process would add to them.
        self._left_over = {p: p.tensor.grad for p in self.placements.parameters if p.tensor.grad is not None}
        for placement in self._left_over:
            placement.tensor.grad = None
        self._remaining = Counter(
            [each for chunk in self.chunks.values() for each in chunk.replicas] * num_micro_batches
        )
        for each in self.replicas:
            each.begin_step()

    def backward(
        self,
        chunk: Chunk,
        output: Tensor,
        gradient: Tensor | None = None,
        deferred: Deferred | None = None,
        **kwargs: Any,
    ) -> None:
        """With `deferred`, the matrices' weight gradients are left in it for `backward_weights`."""
        for each in chunk.replicas:
            is_complete = deferred is None
            output = each.before_backward(
                output, is_complete=is_complete, is_last=is_complete and self._count_down(each)
            )
        with self.gradients.accumulating(deferred):
            output.backward(gradient, **kwargs)

    def backward_weights(self, chunk: Chunk, deferred: Deferred) -> None:
        for each in chunk.replicas:
            own = [(weight, add) for weight, add in deferred if each.holds(weight)]
            each.run_deferred(own, is_last=self._count_down(each))

    def finish_step(self, notices: Sequence[bool]) -> list[bool]:
        """Complete every gradient. `notices` ride on the step's one vote; returns which any rank raised."""
        reached = set().union(*(each.finish_step() for each in self.replicas))
        parameters = self.placements.parameters
        votes = self.topology.host.any([*(placement.tensor in reached for placement in parameters), *notices])
        gradient_sync.complete_gradients(
            self.placements, {p for p, vote in zip(parameters, votes, strict=False) if vote}
        )
        while self._left_over:
            placement, earlier = self._left_over.popitem()
            placement.tensor.grad = earlier if placement.tensor.grad is None else placement.tensor.grad.add_(earlier)
        return votes[len(parameters) :]

    def share_buffers(self) -> None:
        """Replicas' running statistics drift apart. Evaluate with the first one's, which are the ones saved."""
        for placement in self.placements:
            if not placement.is_parameter and placement.tensor.is_contiguous():
                self.topology.replicas.broadcast(placement.tensor, 0)

    def release(self) -> None:
        for each in self.replicas:
            each.release()

    @contextlib.contextmanager
    def released_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.release()

    def _check_gradient_path(self, reduction: Reduction) -> None:
        dtype = next((p.dtype for p in self.model.parameters() if p.requires_grad), torch.float32)
        check_gradient_path(self._policy, self.topology, reduction, dtype)

    def _count_down(self, each: DataParallel) -> bool:
        self._remaining[each] -= 1
        return self._reduces_early and self._remaining[each] == 0

    def _build_program(self, num_micro_batches: int) -> Schedule:
        name = self.options.pipeline_schedule_mode or ""
        program = build_program(name, self.topology.pipeline.size, num_micro_batches, self.options.virtual_pp_degree)
        if chunk_ranks(program) != getattr(self, "rank_of_chunk", chunk_ranks(program)):
            raise ScheduleError(
                f"{name} moves chunks to other ranks when a step has {num_micro_batches} micro-batches."
            )
        return program

    def _defers(self, num_micro_batches: int) -> bool:
        return any(job.kind == "backward_weight" for jobs in self.program(num_micro_batches) for job in jobs)

    def placements_of(self, index: int) -> list[Placement]:
        """What chunk `index` needs, on whichever rank it is, in the model's order."""
        anatomy, cut = self.blueprint.anatomy, self.blueprint.cut
        if anatomy is None:
            return list(self.placements)
        slots = [slot for layer in cut[index] for _, slot in named_slots(anatomy.stack[layer])]
        slots += [*(anatomy.first if index == 0 else ()), *(anatomy.last if index == len(cut) - 1 else ())]
        needed = {self.placements[slot] for slot in slots}
        return [placement for placement in self.placements if placement in needed]

    def _cut_stages(self) -> None:
        stages: dict[Placement, set[int]] = {placement: set() for placement in self.placements}
        for index, rank in self.rank_of_chunk.items():
            for placement in self.placements_of(index):
                stages[placement].add(rank)
        for placement, ranks in stages.items():
            placement.stages = tuple(sorted(ranks)) or (self.rank_of_chunk[0],)
            # Buffers stay: the model may read one outside its window, and they are small.
            if placement.is_parameter and not self.placements.is_held(placement):
                placement.replace(torch.empty_like(placement.tensor, device="meta"))
        if self.blueprint.cut:
            pin_device(self.model, self.topology.device)
            neighbours = itertools.pairwise(rank for _, rank in sorted(self.rank_of_chunk.items()))
            tied = (pair for placement in self.placements for pair in itertools.combinations(placement.stages, 2))
            self.topology.pipeline.connect([*neighbours, *tied], self.topology.device)

    def _split_tensors(self, may_defer: bool) -> None:
        options, group, core = self.options, self.topology.tensor, self.blueprint.core
        self.context = SplitContext(
            group,
            self.gradients,
            OwnDropout(group, self.topology.device),
            overlaps=options.tensor_parallel_overlap,
            splits_tokens=bool(options.sequence_parallel),
            splits_forward=options.tensor_parallel_split_forward,
        )
        embedding, head = _embedding_and_head(core)
        self.head: Head | None = None
        self.whole_on_read = WholeOnRead(self.context)
        if self.blueprint.tensor_plan is not None:
            split_blocks(
                self.blueprint.tensor_plan,
                next(iter(self.blueprint.stacks), None),
                self.context,
                self.placements,
            )
            self.head, self.whole_on_read = split_vocabulary(embedding, head, self.context, self.placements)
        local = dataclasses.replace(self.context, group=Group(), splits_tokens=False)
        self.head = self.head or whole_head(head, local)
        if self.blueprint.splits_width:
            self.width_group = split_width(self.model, self.placements, options.tensor_parallel_overlap)
        elif options.fused_grad_accumulation or may_defer:
            use_local_linears(self.model, local, may_defer)

    def _compile_layers(self, args: TrainingArguments) -> None:
        """Layer by layer, inside the hooks that gather weights. Alike layers share one graph."""
        for module in [layer for stack in self.blueprint.stacks for layer in stack] or [self.model]:
            module.forward = torch.compile(
                module.forward, backend=str(args.torch_compile_backend), mode=args.torch_compile_mode
            )

    def _move_to_device(self) -> None:
        """Sharding moves a layer at a time itself, so that a device never holds more than its share."""
        device = self.topology.device
        if getattr(self.model, "hf_device_map", None) or getattr(self.model, "is_quantized", False):
            return
        for module in self.model.modules():
            module._buffers.update({name: b.to(device) for name, b in module._buffers.items() if b is not None})
        for placement in filter(self.placements.is_held, self.placements.parameters):
            data = placement.tensor.data
            placement.tensor.data = data.contiguous() if self.topology.sharding.size > 1 else data.to(device)

    def _wrap_chunks(self, reduction: Reduction) -> dict[int, Chunk]:
        anatomy, cut, topology = self.blueprint.anatomy, self.blueprint.cut, self.topology
        policy = self._policy
        local = [index for index, rank in sorted(self.rank_of_chunk.items()) if rank == topology.pipeline.rank]
        needs = {index: [p for p in self.placements_of(index) if p.is_parameter] for index in local}
        uses = Counter(placement for placements in needs.values() for placement in placements)
        layer_of = {slot: layer for stack in self.blueprint.stacks for layer in stack for _, slot in named_slots(layer)}
        ends = _embedding_and_head(self.blueprint.core)

        def wrap(placements: list[Placement]) -> DataParallel:
            members: list[nn.Module | Slot] = []
            for placement in placements:
                layer, *others = {layer_of.get(slot) for slot in placement.slots}
                members += placement.slots if layer is None or others else [layer]
                placement.is_sharded = policy.shards_parameters
            return policy(Part(list(dict.fromkeys(members))), topology, reduction)

        def wrap_own(placements: list[Placement]) -> list[DataParallel]:
            """In one unit, a sharded embedding and head would need collective buffers of twice the size."""
            embedding, head = ([p for p in placements if any(s.module is end for s in p.slots)] for end in ends)
            if not (policy.shards_parameters and embedding and head) or set(embedding) & set(head):
                return [wrap(placements)]
            return [wrap([p for p in placements if p not in head]), wrap(head)]

        # Wrapped with each of its chunks, a tied weight would become two weights.
        shared = [placement for placement, count in uses.items() if count > 1]
        shared_replicas = [wrap(shared)] if shared else []
        return {
            index: Chunk(
                anatomy.window(cut[index], index == len(cut) - 1, topology.device) if anatomy else None,
                set(placements),
                [
                    *wrap_own([p for p in placements if uses[p] == 1]),
                    *shared_replicas * any(uses[p] > 1 for p in placements),
                ],
            )
            for index, placements in needs.items()
        }


def _start_alike(placements: Placements) -> None:
    """Give all ranks rank 0's weights. Checksums spare a pretrained model the transfer."""
    host, tensors = placements.topology.host, [p.tensor.detach() for p in placements if not p.tensor.is_meta]
    if host.size == 1:
        return
    sums = [zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data) for tensor in tensors]
    first = host.broadcast_object(sums, 0)
    for tensor, differs in zip(tensors, host.any([a != b for a, b in zip(sums, first, strict=True)]), strict=True):
        if differs:
            tensor.copy_(host.broadcast(tensor.cpu().contiguous(), 0))


def _embedding_and_head(core: Any) -> tuple[nn.Module | None, nn.Module | None]:
    try:
        return core.get_input_embeddings(), core.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None, None


def _reduction(model: nn.Module, args: TrainingArguments, options: ParallelOptions) -> Reduction:
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if options.amp_master_grad:
        dtype = torch.float32 if dtypes & {torch.bfloat16, torch.float16} else None
    else:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)
    return Reduction(dtype, int((args.ddp_bucket_cap_mb or 25) * 2**20))
