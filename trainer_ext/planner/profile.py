"""Profiles a model for the planner: a `Usage` for each kind of layer, and for the two *ends* around the layers.

The first end has the embedding and any towers. The last has the final norm, the head and the loss.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from strategies.context.delta import can_split_heads
from strategies.costs import Work, weights_cost
from strategies.expert.shares import LayerExperts, experts_of
from strategies.expert.strategy import ExpertParallel
from strategies.layers.linear import is_plain_embedding
from strategies.mesh.layout import Layout
from strategies.modules.stack import ModelStructure
from strategies.ops.cross_entropy import CHUNK_ELEMENTS, GPU_CHUNK_FACTOR
from strategies.parameters.placements import Slot, named_slots
from strategies.pipeline.balance import Segment, choose_edges, layer_ranges
from strategies.refusal import Refusal, refuse
from strategies.tensor.plan import TensorPlan
from strategies.trials.harness import run_trial
from trainer_ext.model.fast_paths.token_trial import try_token_map
from trainer_ext.model.planning.tensor_plan import plan_chooser
from trainer_ext.model.quantization import quantized_layers
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.experts import with_experts
from trainer_ext.planner.tracing import Trace, trace_layer
from trainer_ext.planner.usage import Setting, Transfer, Usage, Weights


@dataclass(frozen=True, eq=False)
class ChunkUsage:
    """Chunks that are alike are one object."""

    layers: tuple[tuple[Usage, int], ...]  # each kind, and how many there are of it
    first: Usage | None
    last: Usage | None
    tied: Weights  # that both ends need, if it has either

    @functools.cached_property
    def ends(self) -> list[Usage]:
        return [end for end in (self.first, self.last) if end is not None]

    @functools.cached_property
    def root(self) -> Weights:
        """Sharding keeps these unsharded from a forward to the end of its backward."""
        return sum((end.weights for end in self.ends), self.tied)

    @functools.cached_property
    def in_layers(self) -> Weights:
        return sum((usage.weights for usage, count in self.layers for _ in range(count)), Weights())

    @functools.cached_property
    def experts(self) -> "ChunkUsage":
        """Their weights alone, as a model of its own. Sharding treats them so."""
        layers = tuple((Usage(usage.experts), count) for usage, count in self.layers if usage.experts.total)
        return ChunkUsage(layers, None, None, Weights())

    @functools.cached_property
    def deferred(self) -> float:
        return sum(usage.deferred * count for usage, count in self.layers) + sum(end.deferred for end in self.ends)

    def saved_in_layers(self, recomputes: bool) -> float:
        return sum((usage.hidden if recomputes else usage.saved) * count for usage, count in self.layers)

    def saved(self, recomputes: bool) -> float:
        """A chunk that sends its output on also keeps it, to run backward from."""
        at_ends = sum(end.saved for end in self.ends) + self.hidden * (self.last is None)
        return self.saved_in_layers(recomputes) + at_ends

    @functools.cached_property
    def hidden(self) -> float:
        return max((usage.hidden for usage in (*self.ends, *(usage for usage, _ in self.layers))), default=0.0)


class _RankLoad(NamedTuple):
    """What a rank has of a layer and of a micro-batch."""

    tensor: int
    splits_tokens: bool
    num_rows: int
    context: int
    expert: int


class Profile:
    """`limits` says, for each axis that this model cannot use, why not."""

    def __init__(self, model: nn.Module, setting: Setting, styles: Mapping[str, str] | None = None) -> None:
        self.model = model
        structure = ModelStructure.of(model)
        self.core = structure.core
        self.config = structure.config
        self._text_config = self.config.get_text_config() if getattr(self.config, "sub_configs", None) else self.config
        window = getattr(self._text_config, "sliding_window", None) or setting.seq_len
        largest = max((p.nbytes for p in model.parameters() if p.requires_grad), default=0)
        has_masks = setting.has_masks or window < setting.seq_len
        real_share = 1.0
        if has_masks:
            verdict = try_token_map(structure, torch.device("cpu"))
            has_masks = verdict.attention is not None
            real_share = 1.0 if verdict.layers else setting.real_share
        self.setting = dataclasses.replace(setting, has_masks=has_masks, largest_trained=largest, real_share=real_share)
        self._stacks = [module for module in model.modules() if module in structure.stacks]
        self.stack = nn.ModuleList(layer for stack in self._stacks for layer in stack)  # an encoder's first
        self.dtype = next(model.parameters()).dtype
        self.limits: dict[str, str] = {}
        if any(packing.threshold for packing in quantized_layers(model).values()):
            self.limits["context"] = "its 8-bit layers look for outliers among all tokens"
        self.is_traced = True
        self.max_tensor = 1
        self.max_expert = self._count_experts(structure)
        self._chooser = plan_chooser(structure, styles)
        self._sort_weights(structure)
        for name in ("_plan", "_trace", "_layer", "_ends", "_cut", "_chunk", "_chunks"):
            setattr(self, name, functools.cache(getattr(self, name)))
        failure = run_trial(self._trace_kinds)  # the model's own code may need real values
        if failure is None:
            self._find_tensor_limits()
        else:
            self.is_traced = False
            cause = first_sentence(failure.reason)
            reason = f"the activations of {type(self.core).__name__} cannot be traced ({cause})"
            self.limits = dict.fromkeys(("tensor", "sequence", "context", "expert", "pipeline"), reason)

    @property
    def is_half(self) -> bool:
        return (self.setting.autocast or self.dtype).itemsize == 2

    def check_expert_degree(self, degree: int) -> None:
        if degree > self.max_expert:
            refuse(ExpertParallel(ModelStructure.of(self.model), Layout(expert=degree)).problems)

    def chunks_of(self, choice: Choice) -> tuple[ChunkUsage, ...]:
        """The model as the trainer would cut it between layers. It may move a cut by a part of one."""
        stage_of = {chunk: stage for stage, chunks in enumerate(choice.summary.chunks_of) for chunk in chunks}
        stages = tuple(stage for _, stage in sorted(stage_of.items()))
        return self._chunks(self._share_of(choice), stages, choice.layer_counts)

    def uncut(self, choice: Choice) -> ChunkUsage:
        return self._chunks(self._share_of(choice), (0,), None)[0]

    def _share_of(self, choice: Choice) -> _RankLoad:
        layout = choice.layout
        num_rows = choice.num_rows * self.setting.method.rows_per_example
        return _RankLoad(layout.tensor, choice.splits_tokens, num_rows, layout.context, layout.expert)

    def _chunks(
        self, share: _RankLoad, stages: tuple[int, ...], counts: tuple[int, ...] | None
    ) -> tuple[ChunkUsage, ...]:
        cut = layer_ranges(counts or self._cut(stages, share.splits_tokens or share.context > 1))
        kinds = [tuple(Counter(self._kinds[layers.start : layers.stop]).items()) for layers in cut]
        return tuple(self._chunk(share, each, index == 0, index == len(stages) - 1) for index, each in enumerate(kinds))

    def _trace_kinds(self) -> None:
        if not self.stack:
            raise Refusal("it has no stack of layers")
        if getattr(self.core, "main_input_name", "input_ids") not in ("input_ids", "input_features"):
            raise Refusal("its input is not text or speech")
        if len(self._stacks) > 1:
            reason = "the planner prices an encoder-decoder on whole rows only"
            self.limits |= dict.fromkeys(("sequence", "context"), reason)
        traces = [self._trace(kind, 1, False, False, False) for kind in set(self._kinds)]
        if any(trace.takes_shared_state for trace in traces):
            reason = "the planner prices layers that share keys and values on whole rows only"
            self.limits |= dict.fromkeys(("sequence", "context"), reason)

    def _sort_weights(self, structure: ModelStructure) -> None:
        """Root weights that are registered before the last layer are the first end's, and so are the towers."""
        self._first: list[Slot] = []
        self._last: list[Slot] = []
        in_layers = {slot for _, slot in named_slots(self.stack)}
        in_last_layer = {slot for _, slot in named_slots(self.stack[-1:])}
        is_past = False
        for_media = set()
        if self._text_config is not self.config and self.stack:
            for_media = set(structure.base.modules()) - set(structure.owner_of(structure.stacks[0]).modules())
        for _, slot in named_slots(self.model):
            is_past |= slot in in_last_layer
            if slot not in in_layers and isinstance(slot.get(), nn.Parameter):
                is_tower = slot.module in for_media and structure.base is not self.core
                end = self._last if is_past and not is_tower else self._first
                end.append(slot)

        # A layer's kind is the index of the first layer like it.
        self._kinds: list[int] = []
        self._needs_gradient: list[bool] = []
        seen: dict[object, int] = {}
        needs_gradient = any(slot.get().requires_grad for slot in self._first)
        for index, layer in enumerate(self.stack):
            shapes = tuple((p.shape, p.dtype, p.requires_grad) for p in layer.parameters())
            # The first layer that trains is priced like those after it, which spares a trace.
            needs_gradient |= any(is_trained for _, _, is_trained in shapes)
            self._kinds.append(seen.setdefault((type(layer), shapes, needs_gradient), index))
            self._needs_gradient.append(needs_gradient)

    def _count_experts(self, structure: ModelStructure) -> int:
        """Of the layer with the fewest."""
        strategy = ExpertParallel(structure, Layout(expert=2))
        if strategy.layers and strategy.problems:
            self.limits["expert"] = first_sentence(strategy.problems[0])
        return min((each.module.num_experts for each in strategy.layers), default=1)

    def _find_tensor_limits(self) -> None:
        try:
            blocks = [block for layer in self._plan(2, False, False).values() for block in layer.blocks]
            self.max_tensor = min((block.num_units for block in blocks), default=8)
        except Refusal as refusal:
            self.limits |= dict.fromkeys(("tensor", "sequence"), first_sentence(refusal))
            return
        if "sequence" in self.limits:
            return
        try:
            self._plan(2, True, False)
        except Refusal as refusal:
            self.limits["sequence"] = first_sentence(refusal)

    def _plan(self, tensor: int, splits_tokens: bool, dispatches: bool) -> TensorPlan:
        return self._chooser.choose(tensor, splits_tokens=splits_tokens, splits_experts=not dispatches)

    def _cut(self, stages: tuple[int, ...], splits_tokens: bool) -> list[int]:
        """`stages` has the stage of each chunk."""
        if len(stages) == 1:
            return [len(self.stack)]
        by_kind = {kind: weights_cost(slot for _, slot in named_slots(self.stack[kind])) for kind in set(self._kinds)}
        costs = [*(by_kind[kind] for kind in self._kinds), weights_cost(self._last)]
        costs[0] += weights_cost(self._first)
        pieces = [Segment(place, cost, 0) for place, cost in enumerate(costs)]
        edges = choose_edges(pieces, dict(enumerate(stages)), splits_tokens)
        return [int(stop - start) for start, stop in itertools.pairwise([*edges, len(self.stack)])]

    def _chunk(self, share: _RankLoad, kinds: tuple[tuple[int, int], ...], is_first: bool, is_last: bool) -> ChunkUsage:
        first, last, tied = self._ends(share)
        layers = tuple((self._layer(kind, share), count) for kind, count in kinds)
        return ChunkUsage(
            layers, first if is_first else None, last if is_last else None, tied if is_first or is_last else Weights()
        )

    def _trace(self, kind: int, tensor: int, splits_tokens: bool, splits_rows: bool, dispatches: bool) -> Trace:
        layer = self.stack[kind]
        return trace_layer(
            self.model,
            self._stacks,
            layer,
            self._plan(tensor, splits_tokens, dispatches) if tensor > 1 else {},
            self.setting,
            tensor=tensor,
            splits_rows=splits_rows,
            dispatches=dispatches,
            needs_input_gradient=self._needs_gradient[kind],
        )

    def _layer(self, kind: int, share: _RankLoad) -> Usage:
        experts = experts_of(self.stack[kind]) if share.expert > 1 else None
        usage = self._beside_experts(kind, share, experts)
        return with_experts(usage, experts, share.expert) if experts else usage

    def _beside_experts(self, kind: int, share: _RankLoad, experts: LayerExperts | None) -> Usage:
        tensor, splits_tokens, num_rows, context, _ = share
        if self.is_traced:
            trace = self._trace(kind, tensor, splits_tokens, context > 1, experts is not None)
            usage = trace.usage(num_rows / context, self.setting.real_share)
            if (
                context == 1
                or trace.exchanges
                or any(can_split_heads(each, context * tensor) for each in self.stack[kind].children())
            ):
                return usage
            return dataclasses.replace(trace.usage(num_rows), hidden=usage.hidden)  # it runs on gathered rows
        slots = [slot for _, slot in named_slots(self.stack[kind])]
        product = Work(2 * weights_cost(slots) * num_rows * self.setting.seq_len)
        apart = {slot.get() for slot in experts.splits(range(1))} if experts else set()
        return Usage(Weights.of(set(self.stack[kind].parameters()) - apart), product, product, product)

    def _ends(self, share: _RankLoad) -> tuple[Usage, Usage, Weights]:
        """By formula, since the head's loss counts the labels, and a fake tensor has none."""
        tensor, splits_tokens, num_rows, context, _ = share
        first, last = ({slot.get() for slot in slots} for slots in (self._first, self._last))
        width = getattr(self._text_config, "hidden_size", 0) if self.is_traced else 0
        vocabulary = getattr(self._text_config, "vocab_size", 0)

        def weights(tensors: set[torch.Tensor]) -> Weights:
            return sum(
                (Weights.of([t]) / (tensor if len(t.shape) and len(t) == vocabulary else 1) for t in tensors), Weights()
            )

        num_tokens = num_rows * self.setting.seq_len
        full = num_tokens * width * self.dtype.itemsize
        hidden = full / context / (tensor if splits_tokens else 1)
        whole = full * (context > 1)  # every context rank embeds whole rows, and gathers their gradient
        # An embedding with a forward of its own has its gradient built whole, and then added.
        indirect = (slot.get() for slot in self._first if not is_plain_embedding(slot.module))
        table = max((weights({weight}).trained for weight in indirect), default=0.0)
        transfers = [Transfer("all_reduce", full, False), *[Transfer("all_gather", full, True)] * splits_tokens]
        embedding = Usage(
            weights(first - last),
            forward=Work(0, 2 * full),
            backward_input=Work(0, 3 * full + 4 * table),
            transfers=tuple(transfers),
            hidden=hidden,
            scratch=table + whole,
        )
        has_vocabulary = any(len(t.shape) > 1 and len(t) == vocabulary for t in last)
        head = self._head(tensor, num_tokens // (1 if self.setting.has_own_loss else context), width, has_vocabulary)
        gather = (Transfer("all_gather", full, False),) * splits_tokens
        head = dataclasses.replace(
            head,
            weights=weights(last - first),
            transfers=head.transfers + gather,
            hidden=hidden,
            scratch=head.scratch + whole,
        )
        return embedding, head, weights(first & last)

    def _head(self, tensor: int, num_tokens: int, width: int, has_vocabulary: bool) -> Usage:
        compute = self.setting.autocast or self.dtype
        size = compute.itemsize
        num_weights = weights_cost(self._last) / tensor
        is_trained = any(slot.get().requires_grad and slot.get().ndim > 1 for slot in self._last)
        product = Work(2 * num_weights * num_tokens, num_weights * size)
        rows = num_tokens * width * size
        norm = num_tokens * width * 8  # keeps its input and its scaled input, in fp32
        num_logits = num_tokens * num_weights / width if width and has_vocabulary else 0
        cast = num_weights * size * (compute != self.dtype)
        is_fused = self.setting.is_gpu and size == 2
        chunk = CHUNK_ELEMENTS * (GPU_CHUNK_FACTOR if is_fused else 1)
        traffic = 3 * size if is_fused else 8 * 4  # bytes for each logit, beside the products'
        is_chunked = False
        reads_logits = self.setting.has_own_loss and not self.setting.method.has_fused_head
        if reads_logits or not type(self.core).__name__.endswith(("ForCausalLM", "LMHeadModel")):
            # Full logits, their log-softmax in fp32, and a gradient for each.
            num_logits = num_logits * tensor
            traffic = 8 * 4
            kept = 4 * num_logits
            scratch = (8 + size) * num_logits
        elif is_chunked := num_logits > chunk:  # dX and dW are made in forward
            kept = 4 * num_weights * is_trained
            scratch = chunk * (size if is_fused or size == 4 else 8)
        else:
            kept = size * num_logits
            scratch = 4 * num_logits * (size < 4 and not is_fused)
        late = product * (not is_chunked)
        return Usage(
            Weights(),
            forward=product * (1 + is_chunked * (1 + is_trained)) + Work(0, traffic * num_logits + 2 * norm),
            backward_input=late + Work(0, 4 * norm + 3 * kept * is_chunked),
            backward_weight=late * is_trained,
            transfers=(Transfer("all_reduce", rows, True, 0, late.flops * is_trained),),
            saved=norm + rows + kept,
            deferred=(rows + kept) * (is_trained and not is_chunked),
            scratch=scratch + cast + 2 * rows,
        )


def first_sentence(problem: object) -> str:
    return (str(problem).strip() or type(problem).__name__).splitlines()[0].split(". ")[0].rstrip(".")
