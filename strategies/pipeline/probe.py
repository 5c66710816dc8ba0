"""Learns from tiny forwards where a model can be cut, which chunk needs which weights, and what crosses each boundary.

One forward of the whole model shows the order of its units. The chunks then run one after another, as they will in
training, and again with whatever they missed, until they give the whole model's outputs.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.costs import weights_cost
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure, has_users_hooks, hidden_input, hidden_output
from strategies.parameters.placements import Slot, named_slots
from strategies.pipeline.chunk_modules import ChunkModules, CollectedOutputs, PipelineModules
from strategies.pipeline.chunk_pass import Arguments, ChunkPass
from strategies.pipeline.interception import intercept_calls
from strategies.pipeline.record import LossPattern, MicroBatchRecord, ModelCall
from strategies.refusal import Refusal


@dataclass
class ProbeResult:
    """Places are counted in layers. A layer's second half, such as its MLP, begins at its place plus 0.5."""

    pipeline_modules: PipelineModules
    positions: dict[Slot, set[float]]  # where each root weight was used
    unused_positions: dict[Slot, set[float]]  # where the others are taken to be
    first_halves: dict[int, list[nn.Module]] = field(default_factory=dict)  # of the layers that have two
    loss_pattern: LossPattern = field(default_factory=LossPattern)

    def cut_within(self, model: nn.Module, places: Collection[int]) -> None:
        """Cuts the layers at `places` in two. Their weights are root weights from then on."""
        old = self.pipeline_modules
        stacks: list[Any] = [model.get_submodule(old.units[stack[0]].rpartition(".")[0]) for stack in old.stacks]
        lengths = dict(enumerate(map(old.output_lengths.get, old.layers)))
        cut_layers = {old.layers[place] for place in places}
        self.pipeline_modules = find_pipeline_modules(model, stacks, lengths, old.collected, cut_layers)
        for place in places:
            self.positions |= {slot: {place + 0.5} for _, slot in named_slots(old.layers[place])}
            self.positions |= {slot: {place} for each in self.first_halves[place] for _, slot in named_slots(each)}

    def chunk_modules(
        self, edges: Sequence[float], device: torch.device, holds_unused: bool = True
    ) -> list[ChunkModules]:
        """`edges` are the places at which the chunks begin."""
        layers = self.pipeline_modules.layers
        readers = self.loss_pattern.readers
        last_chunk = len(edges) - 1
        chunk_modules = []
        positions = (self.unused_positions if holds_unused else {}) | self.positions
        for chunk, (start, stop) in enumerate(zip(edges, [*edges[1:], math.inf], strict=True)):
            slots = {slot for slot, places in positions.items() if any(start <= place < stop for place in places)}
            own = [layer for place, layer in enumerate(layers) if start <= place < stop]
            chunk_modules.append(ChunkModules(self.pipeline_modules, chunk, last_chunk, own, slots, readers, device))
        return chunk_modules


def find_pipeline_modules(
    model: nn.Module,
    stacks: Sequence[nn.ModuleList],
    lengths: Mapping[int, int | None],
    collected: CollectedOutputs,
    cut_layers: Collection[nn.Module] = (),
) -> PipelineModules:
    """`lengths` are those of the layers' outputs, by their place in `stacks`. A missing one is like the first."""
    layers = [layer for stack in stacks for layer in stack]
    inside = {module for layer in layers if layer not in cut_layers for module in layer.modules()}
    outside = {module: name for name, module in model.named_modules() if module not in inside}
    parents = [module for module in outside if any(each in stacks for each in module.modules())]
    units = {
        module: name
        for module, name in outside.items()
        if module not in parents and (isinstance(module, nn.Dropout) or next(module.parameters(), None) is not None)
    }
    names = {module: name for name, module in model.named_modules()}
    units |= {layer: names[layer] for layer in layers}
    slots = {
        slot: name
        for name, slot in named_slots(model)
        if slot.module in outside and slot.name in slot.module._parameters
    }
    output_lengths = {layer: lengths.get(index, lengths[min(lengths)]) for index, layer in enumerate(layers)}
    return PipelineModules(
        parents, units, [list(stack) for stack in stacks], set(cut_layers), slots, output_lengths, collected
    )


def probe_model(
    structure: ModelStructure, forward: Callable[[], Any], collected: CollectedOutputs
) -> tuple[ProbeResult, list[Tensor]]:
    """`forward` runs the full model on a tiny input. Also returns its outputs."""
    calls, called_children, outputs = _watch_forward(structure, forward, collected)
    stack_of = {layer: stack for stack in structure.stacks for layer in stack}
    stacks = list(dict.fromkeys(stack_of[unit] for unit, _ in calls if unit in stack_of))
    place_of = {layer: place for place, layer in enumerate(itertools.chain(*stacks))}
    order = [place_of[unit] for unit, _ in calls if unit in place_of]
    if not order or order != sorted(set(order)):
        raise Refusal("its layers don't each run once, in order")
    if not outputs or outputs[0].is_meta:
        raise Refusal("its forward returns no tensor with values, alone or in a tuple or a mapping")
    lengths = {place_of[unit]: length for unit, length in calls if unit in place_of}
    pipeline_modules = find_pipeline_modules(structure.model, stacks, lengths, collected)

    # A root weight belongs at the place of the layer that runs next, or after all the layers.
    positions: dict[Slot, set[float]] = defaultdict(set)
    place = 0
    for unit, _ in calls:
        if unit in place_of:
            place = place_of[unit] + 1
            continue
        for _, slot in named_slots(unit):
            positions[slot].add(len(place_of) if place > order[-1] else place)

    # A stack's first and last layers are never cut, since they may drop or restore tokens.
    inner = [layer for stack in pipeline_modules.stacks for layer in stack[1:-1]]
    halves = {place_of[layer]: half for layer in inner if (half := _first_half(layer, called_children[layer]))}
    unused_positions = _unused_positions(structure, pipeline_modules)
    return ProbeResult(pipeline_modules, dict(positions), unused_positions, halves), outputs


def _watch_forward(
    structure: ModelStructure, forward: Callable[[], Any], collected: CollectedOutputs
) -> tuple[list[tuple[nn.Module, int | None]], dict[nn.Module, list[nn.Module]], list[Tensor]]:
    """The units as they ran, with their outputs' lengths; each layer's children as they ran; and the outputs."""
    model = structure.model
    units = find_pipeline_modules(model, structure.stacks, {0: None}, collected).units
    layers = set(structure.layers)
    layer_of = {child: layer for layer in structure.layers for child in _weighted_children(layer)}
    calls: list[tuple[nn.Module, int | None]] = []
    called_children: dict[nn.Module, list[nn.Module]] = defaultdict(list)

    def note_unit(unit: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        start = len(calls)
        output = run(*args, **kwargs)
        if unit in layers and not _passes_hidden_state(args, kwargs, output):
            raise Refusal("its layers don't take the hidden state first or as `hidden_states`, and return it first")
        length = len(output) if isinstance(output, tuple | list) else None
        calls[start:] = [(unit, length)]  # in place of the units within it
        return output

    def note_child(child: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        called_children[layer_of[child]].append(child)
        return run(*args, **kwargs)

    with _as_leaves(model), torch.no_grad(), Patches() as patches:
        intercept_calls(patches, units, note_unit, "the probe notes the order of the modules")
        intercept_calls(patches, layer_of, note_child, "the probe looks for a layer's halves")
        outputs = _tensors(forward())
    return calls, called_children, outputs


def _passes_hidden_state(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> bool:
    try:
        return isinstance(hidden_input(args, kwargs), Tensor) and isinstance(hidden_output(output), Tensor)
    except (LookupError, TypeError):
        return False


def _weighted_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from _weighted_children(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _first_half(layer: nn.Module, called: list[nn.Module]) -> list[nn.Module]:
    """Its modules up to the first with matrices. Empty unless the layer does no more than call each module once."""
    parts = list(_weighted_children(layer))
    if len(called) != len(parts) or set(called) != set(parts) or layer._parameters or has_users_hooks([layer]):
        return []
    costly = [index for index, part in enumerate(called) if weights_cost(slot for _, slot in named_slots(part))]
    return called[: costly[0] + 1] if len(costly) > 1 else []


def _unused_positions(structure: ModelStructure, pipeline_modules: PipelineModules) -> dict[Slot, set[float]]:
    """What a multimodal model doesn't use for text, such as its towers, runs before the layers. Anything else may be
    needed at either end."""
    is_multimodal = bool(getattr(structure.config, "sub_configs", None)) and structure.base is not structure.core
    for_media = set(structure.base.modules()) if is_multimodal else set()
    return {
        slot: {0} if slot.module in for_media else {0, len(pipeline_modules.layers)}
        for slot in pipeline_modules.root_slots
    }


def try_chunks(
    model: nn.Module, probed: ProbeResult, edges: Sequence[float], forward: Callable[[], Any], expected: list[Tensor]
) -> None:
    """Adds to `probed` what the chunks miss, until they give `expected`. Otherwise raises `Refusal`."""
    slot_of = {name: slot for slot, name in probed.pipeline_modules.root_slots.items()}
    with _as_leaves(model) as leaves, torch.enable_grad():
        while True:
            record = MicroBatchRecord()
            result = None
            missed_weights = False
            in_transit: dict[Any, tuple[Tensor, int]] = {}
            for modules in probed.chunk_modules(edges, expected[0].device, holds_unused=False):
                arrived = [key for key, (_, target) in in_transit.items() if target == modules.chunk]
                received = {key: in_transit.pop(key)[0] for key in arrived}
                chunk_pass, result = _run_chunk(modules, probed.loss_pattern, record, received, forward, leaves)
                in_transit |= chunk_pass.outgoing
                for name in chunk_pass.missed_weights:
                    probed.positions.setdefault(slot_of[name], set()).add(edges[modules.chunk])
                    missed_weights = True
                if record.is_abandoned:
                    break
            before = probed.loss_pattern
            probed.loss_pattern = probed.loss_pattern | record.discovered
            has_learned = missed_weights or probed.loss_pattern != before
            if not (record.needs_rerun and has_learned):
                break
    actual = _tensors(result)
    if record.needs_rerun or len(actual) != len(expected) or not all(map(_is_close, actual, expected)):
        raise Refusal("its chunks, run in turn, don't give its outputs, so state crosses its layers unseen")


class _NoListener:
    def begin_call(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Any]:
        return (args, kwargs), (None, None)

    def enter_stack(self, number: int, call: ModelCall, hidden: Tensor) -> None: ...

    def end_call(self, number: int, call: ModelCall) -> None: ...


def _run_chunk(
    modules: ChunkModules,
    loss_pattern: LossPattern,
    record: MicroBatchRecord,
    received: dict[Any, Tensor],
    forward: Callable[[], Any],
    leaves: dict[Slot, Tensor],
) -> tuple[ChunkPass, Any]:
    """Autograd's graph shows whether the chunk used anything but its own weights and what it was sent."""
    received = {key: tensor.detach().requires_grad_(tensor.requires_grad) for key, tensor in received.items()}
    copies = {key: tensor.clone() for key, tensor in received.items()}  # a leaf could not be changed in place
    chunk_pass = ChunkPass([modules], loss_pattern, record, copies, _NoListener())
    with modules.without_foreign_weights():
        result = chunk_pass.run(forward)
    slots = [*modules.slots, *(slot for layer in modules.layers for _, slot in named_slots(layer))]
    allowed = {*received.values(), *map(leaves.get, slots)}
    if not _graph_leaves(_tensors([result, chunk_pass.outgoing])) <= allowed:
        raise Refusal("a layer takes state that is neither among its arguments nor in a list or mapping among them")
    return chunk_pass, result


def _is_close(got: Tensor, want: Tensor) -> bool:
    """Element by element and not by the norm, since outputs may hold infinities."""
    return got.shape == want.shape and torch.allclose(got, want, rtol=1e-3, atol=1e-3, equal_nan=True)


@contextlib.contextmanager
def _as_leaves(model: nn.Module) -> Iterator[dict[Slot, Tensor]]:
    """Eval mode, with a leaf of its own in every parameter's slot, so that frozen and tied ones show too."""
    originals = {slot: slot.get() for _, slot in named_slots(model)}
    leaves: dict[Slot, Tensor] = {
        slot: nn.Parameter(tensor.detach())
        for slot, tensor in originals.items()
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    }
    try:
        for slot, leaf in leaves.items():
            slot.set(leaf)
        with Patches() as patches:
            for module in model.modules():  # `eval()` would also make transformers swap kernels
                patches.set(module, "training", False, "the probe runs without dropout")
            yield leaves
    finally:
        for slot in leaves:
            slot.set(originals[slot])


def _tensors(outputs: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(outputs) if isinstance(leaf, Tensor)]


def _graph_leaves(tensors: list[Tensor]) -> set[Tensor]:
    leaves = {tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf}
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves
