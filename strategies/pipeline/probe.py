"""Learns from tiny forwards where a model can be cut, which chunk needs which weights, and what crosses each boundary.

One forward of the whole model shows the order of its units. The chunks then run in turn, as they will in training,
and again with whatever they missed, until they give the whole model's outputs.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.costs import weights_cost
from strategies.modules.stack import ModelStructure, has_users_hooks
from strategies.parameters.placements import Slot, named_slots
from strategies.pipeline.chunk_modules import ChunkModules, PipelineModules
from strategies.pipeline.chunk_pass import Arguments, ChunkPass
from strategies.pipeline.record import LossPattern, MicroBatchRecord, ModelCall
from strategies.refusal import Refusal

Collected = Callable[[], Mapping[str, list[Any]]]


@dataclass
class ProbeResult:
    """Places are counted in layers. A layer's second half, such as its MLP, begins at its place plus 0.5."""

    pipeline_modules: PipelineModules
    positions: dict[Slot, set[float]]  # where each root weight was used
    unused_positions: dict[Slot, set[float]]  # where the others are taken to be
    first_halves: dict[int, list[nn.Module]] = field(default_factory=dict)  # of the layers that have two
    loss_pattern: LossPattern = field(default_factory=LossPattern)

    def cut_within(self, model: nn.Module, places: Collection[int]) -> None:
        old = self.pipeline_modules
        stacks: list[Any] = [model.get_submodule(old.units[stack[0]].rpartition(".")[0]) for stack in old.stacks]
        lengths = dict(enumerate(map(old.output_lengths.get, old.layers)))
        self.pipeline_modules = find_pipeline_modules(
            model, stacks, lengths, old.collected, {old.layers[place] for place in places}
        )
        for place in places:
            self.positions |= {slot: {place + 0.5} for _, slot in named_slots(old.layers[place])}
            self.positions |= {slot: {place} for each in self.first_halves[place] for _, slot in named_slots(each)}

    def chunk_modules(
        self, edges: Sequence[float], device: torch.device, holds_unused: bool = True
    ) -> list[ChunkModules]:
        """`edges` are the places at which the chunks begin."""
        layers = self.pipeline_modules.layers
        chunk_modules = []
        positions = (self.unused_positions if holds_unused else {}) | self.positions
        for chunk, (start, stop) in enumerate(zip(edges, [*edges[1:], math.inf], strict=True)):
            slots = {slot for slot, places in positions.items() if any(start <= place < stop for place in places)}
            own = [layer for place, layer in enumerate(layers) if start <= place < stop]
            chunk_modules.append(
                ChunkModules(
                    self.pipeline_modules, chunk, len(edges) - 1, own, slots, self.loss_pattern.readers, device
                )
            )
        return chunk_modules


def find_pipeline_modules(
    model: nn.Module,
    stacks: Sequence[nn.ModuleList],
    lengths: Mapping[int, int | None],
    collected: Collected,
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
    structure: ModelStructure, forward: Callable[[], Any], collected: Collected
) -> tuple[ProbeResult, list[Tensor]]:
    """`forward` runs the full model on a tiny input. Also returns its outputs."""
    model = structure.model
    stack_of = {layer: stack for stack in structure.stacks for layer in stack}
    units = find_pipeline_modules(model, structure.stacks, {0: None}, collected).units
    calls: list[tuple[nn.Module, int | None]] = []

    def note(unit: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        start = len(calls)
        output = run(*args, **kwargs)
        calls[start:] = [(unit, len(output) if isinstance(output, tuple | list) else None)]  # and none within it
        return output

    def note_part(part: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        called_parts[layer_of[part]].append(part)
        return run(*args, **kwargs)

    layer_of = {part: layer for layer in stack_of for part in _parts(layer)}
    called_parts: dict[nn.Module, list[nn.Module]] = defaultdict(list)
    with (
        _as_leaves(model),
        torch.no_grad(),
        compat.calls_through(units, note),
        compat.calls_through(layer_of, note_part),
    ):
        outputs = _tensors(forward())
    stacks = list(dict.fromkeys(stack_of[unit] for unit, _ in calls if unit in stack_of))
    place_of = {layer: place for place, layer in enumerate(layer for stack in stacks for layer in stack)}
    order = [place_of[unit] for unit, _ in calls if unit in place_of]
    if not order or order != sorted(set(order)):
        raise Refusal("its layers don't each run once, in order")
    pipeline_modules = find_pipeline_modules(
        model, stacks, {place_of[unit]: n for unit, n in calls if unit in place_of}, collected
    )
    positions: dict[Slot, set[float]] = defaultdict(set)
    place = 0
    for unit, _ in calls:
        place = place_of.get(unit, place - 1) + 1
        for _, slot in () if unit in place_of else named_slots(unit):
            positions[slot].add(len(place_of) if place > order[-1] else place)
    inner = (
        layer for stack in pipeline_modules.stacks for layer in stack[1:-1]
    )  # the others may pick or restore tokens
    halves = {place_of[layer]: half for layer in inner if (half := _first_half(layer, called_parts[layer]))}
    return ProbeResult(
        pipeline_modules, dict(positions), _unused_positions(structure, pipeline_modules), halves
    ), outputs


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from _parts(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _first_half(layer: nn.Module, called: list[nn.Module]) -> list[nn.Module]:
    """Up to its first module with matrices. Empty unless the layer only calls each of its modules once."""
    parts = list(_parts(layer))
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
    model: nn.Module, found: ProbeResult, edges: Sequence[float], forward: Callable[[], Any], expected: list[Tensor]
) -> None:
    """Completes `found`. Raises `Refusal` with the cause, for the caller to frame."""
    slot_of = {name: slot for slot, name in found.pipeline_modules.root_slots.items()}
    with _as_leaves(model) as leaves, torch.enable_grad():
        while True:
            record = MicroBatchRecord()
            result = None
            missed_weights = False
            in_transit: dict[Any, tuple[Tensor, int]] = {}
            for modules in found.chunk_modules(edges, expected[0].device, holds_unused=False):
                received = {
                    key: in_transit.pop(key)[0] for key in list(in_transit) if in_transit[key][1] == modules.chunk
                }
                chunk_pass, result = _run_chunk(modules, found.loss_pattern, record, received, forward, leaves)
                in_transit |= chunk_pass.outgoing
                for name in chunk_pass.missed_weights:
                    found.positions.setdefault(slot_of[name], set()).add(edges[modules.chunk])
                    missed_weights = True
                if record.is_abandoned:
                    break
            before = found.loss_pattern
            found.loss_pattern = found.loss_pattern | record.discovered
            if not record.needs_rerun or (found.loss_pattern == before and not missed_weights):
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
    """Autograd's graph shows whether it drew on anything but its own weights and what it was sent."""
    received = {key: tensor.detach().requires_grad_(tensor.requires_grad) for key, tensor in received.items()}
    chunk_pass = ChunkPass(
        [modules], loss_pattern, record, {key: tensor.clone() for key, tensor in received.items()}, _NoListener()
    )
    with modules.without_foreign_weights():
        result = chunk_pass.run(forward)
    slots = [*modules.slots, *(slot for layer in modules.layers for _, slot in named_slots(layer))]
    if not _leaves_behind(_tensors([result, chunk_pass.outgoing])) <= {*received.values(), *map(leaves.get, slots)}:
        raise Refusal("a layer takes state that is neither among its arguments nor in a list or mapping among them")
    return chunk_pass, result


def _is_close(got: Tensor, want: Tensor) -> bool:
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
    modes = {module: module.training for module in model.modules()}
    try:
        for slot, leaf in leaves.items():
            slot.set(leaf)
        for module in modes:
            module.training = False  # `eval()` would also make transformers swap kernels
        with torch.random.fork_rng(devices=[]):
            yield leaves
    finally:
        for slot in leaves:
            slot.set(originals[slot])
        for module, is_training in modes.items():
            module.training = is_training


def _tensors(outputs: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(outputs) if isinstance(leaf, Tensor)]


def _leaves_behind(tensors: list[Tensor]) -> set[Tensor]:
    found = {tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf}
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                found.add(node.variable)
    return found
