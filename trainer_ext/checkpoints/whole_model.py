"""The trained model in one piece: as a stream of tensors under their saved names, or as an ordinary model."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from strategies.modules.stack import ModelStructure
from strategies.ops.quantized import packing_of
from strategies.parameters.placements import Placement, named_slots
from strategies.refusal import Refusal
from trainer_ext.checkpoints.export import MAX_SHARD_SIZE, ModelFiles
from trainer_ext.model import whole_weights
from trainer_ext.model.full_state import refuse_unless_it_fits
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.model.quantization import packed_weight
from trainer_ext.model.skeleton import Skeleton, copy_sharing_hooks
from trainer_ext.upstream import loading
from trainer_ext.weights.state import adapter_keys, has_adapters, learns_prompts

Tensors = dict[str, Tensor]


class WholeModel:
    """All of its methods are collective."""

    def __init__(self, parallel: ParallelModel, skeleton: Skeleton) -> None:
        self.parallel = parallel
        self.skeleton = skeleton
        self.placement_of = {name: placement for placement in parallel.placements for name in placement.names}
        self.is_shared = not parallel.topology.layout.splits_model  # gathered tensors are the model's own then

    def saved_tensors(self, merge_adapters: bool, dtype: torch.dtype | None) -> Iterator[Tensors]:
        """A few at a time, under the names that `save_pretrained` gives them."""
        model: Any = self.parallel.model
        if learns_prompts(model):
            raise Refusal("peft computes a learned prompt as it saves, and cannot merge one. Call trainer.save_model.")
        stream = self._adapters() if has_adapters(model) and not merge_adapters else self._saved_weights()
        return ({name: _cast(tensor, dtype) for name, tensor in tensors.items()} for tensors in stream)

    def in_host_memory(self) -> nn.Module:
        num_bytes = sum(tensor.nbytes for tensor in self.skeleton.model.parameters())
        refuse_unless_it_fits(num_bytes, self.parallel.topology.cpu_world)
        tensors = ((names, tensor.to("cpu", copy=self.is_shared)) for names, tensor in self._all_tensors())
        return self.skeleton.filled(tensors, self.parallel.model).cpu()

    def on_first_rank(self) -> nn.Module | None:
        """In host memory. The other ranks keep nothing, and get None."""
        if self.parallel.topology.rank != 0:
            deque(self._all_tensors(), maxlen=0)
            return None
        tensors = ((names, tensor.cpu()) for names, tensor in self._all_tensors())
        return self.skeleton.filled(tensors, self.parallel.model).cpu()

    def on_device(self, dtype: torch.dtype | None) -> nn.Module:
        """For inference. Of a model that is not split, it shares the tensors that need no cast."""
        tensors = ((names, _cast(tensor, dtype)) for names, tensor in self._all_tensors(dtype))
        return self.skeleton.filled(tensors, self.parallel.model).to(self.parallel.topology.device)

    def bytes_on_device(self, dtype: torch.dtype | None) -> int:
        """The memory that `on_device` takes, at its peak. It is not collective."""
        sizes = [
            weight.numel() * (dtype or weight.dtype).itemsize
            for name, weight in self.skeleton.model.named_parameters()
            if not self.is_shared or name in self.skeleton.packings or dtype not in (None, weight.dtype)
        ]
        in_transit = 0 if self.is_shared else min(sum(sizes), max(whole_weights.BUCKET_BYTES, *sizes))
        return sum(sizes) + in_transit

    def _all_tensors(self, dtype: torch.dtype | None = None) -> Iterator[tuple[list[str], Tensor]]:
        placements = list(self.parallel.placements)
        stream = self._read([[each.name] for each in placements], dtype)
        return ((each.names, tensors[each.name]) for each, tensors in zip(placements, stream, strict=True))

    def _adapters(self) -> Iterator[Tensors]:
        model: Any = self.parallel.model
        active = model.active_adapters
        (adapter, *_) = active() if callable(active) else active  # a method in transformers, a property in peft
        cpu_group = self.parallel.topology.cpu_world
        keys = adapter_keys(model, self.parallel.placements, adapter) if cpu_group.rank == 0 else {}
        names = cpu_group.broadcast_object({key: placement.name for key, placement in keys.items()}, 0)
        for (key, name), tensors in zip(names.items(), self._read([[each] for each in names.values()]), strict=True):
            yield {key: tensors[name]}

    def _saved_weights(self) -> Iterator[Tensors]:
        """Tensors that are fused on disk, or merged with the same adapters, are read together."""
        merging = _Merging(self.skeleton.model, self.parallel.model)
        core = merging.core
        sources = ModelFiles.plan(core, merging.meta_state_dict, MAX_SHARD_SIZE).sources
        by_inputs = defaultdict[tuple[str, ...], list[str]](list)
        for group in dict.fromkeys(map(tuple, sources.values())):
            inputs = dict.fromkeys(each for name in group for each in merging.inputs[name])
            by_inputs[tuple(inputs)] += group
        for names, tensors in zip(by_inputs.values(), self._read(list(by_inputs)), strict=True):
            merged = merging.merge(names, tensors)
            yield loading.as_saved(core, merged) if isinstance(core, PreTrainedModel) else merged

    def _read(self, groups: Sequence[Sequence[str]], dtype: torch.dtype | None = None) -> Iterator[Tensors]:
        """Under the names that the model has in memory, with quantized matrices unpacked."""
        placements = [[self.placement_of[name] for name in group] for group in groups]
        for group, whole in zip(groups, whole_weights.whole_tensors(self.parallel, placements, dtype), strict=True):
            yield {name: self._unpacked(self.placement_of[name], whole[self.placement_of[name]]) for name in group}

    def _unpacked(self, placement: Placement, tensor: Tensor) -> Tensor:
        if (packing := self.skeleton.packings.get(placement.name)) is None:
            return tensor
        layer = placement.slots[0].module
        return packing.unpack(tensor if packing_of(layer) else packed_weight(layer, packing), self.skeleton.dtype)


class _Merging:
    """Relates the tensors of a model without its adapters to those of the model that has them.

    peft's own code does the merging, on a copy of one adapted layer at a time.
    """

    def __init__(self, skeleton: nn.Module, trained: nn.Module) -> None:
        self.trained = trained
        self.core = ModelStructure.of(skeleton).core
        root = next(f"{name}.".lstrip(".") for name, module in skeleton.named_modules() if module is self.core)
        self.meta_state_dict: Tensors = {}
        self.inputs: dict[str, list[str]] = {}  # the trained model's names, for each of those
        self._layer_of: dict[str, tuple[str, nn.Module]] = {}
        self._root = root
        adapted = dict(_adapted_layers(self.core, ""))
        prefixes = tuple(f"{path}." for path in adapted)
        for name, slot in named_slots(self.core):
            if not name.startswith(prefixes):
                self.meta_state_dict[name] = slot.get()
                self.inputs[name] = [root + name]
        for path, layer in adapted.items():
            inputs = [f"{root}{path}.{name}" for name, _ in named_slots(layer)]
            for name, slot in named_slots(_unloaded(copy_sharing_hooks(layer), adapters=None)):
                self.meta_state_dict[f"{path}.{name}"] = slot.get()  # a copy, so it is tied to nothing
                self.inputs[f"{path}.{name}"] = inputs
                self._layer_of[f"{path}.{name}"] = path, layer

    @torch.no_grad()
    def merge(self, names: list[str], tensors: Tensors) -> Tensors:
        merged = {name: tensors[self._root + name] for name in names if name not in self._layer_of}
        for path, layer in dict(self._layer_of[name] for name in names if name in self._layer_of).items():
            layer = copy_sharing_hooks(layer)
            for name, slot in named_slots(layer):
                tensor = tensors[f"{self._root}{path}.{name}"].clone()  # peft merges in place
                slot.set(nn.Parameter(tensor, False) if isinstance(slot.get(), nn.Parameter) else tensor)
            active: Any = self.trained.get_submodule(self._root + path).active_adapters
            merged |= {f"{path}.{name}": slot.get().detach() for name, slot in named_slots(_unloaded(layer, active))}
        return {name: merged[name] for name in names}


def _adapted_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones, by their names."""
    for name, child in module.named_children():
        if hasattr(child, "unload_and_optionally_merge_module") or hasattr(child, "get_base_layer"):
            yield prefix + name, child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _unloaded(layer: Any, adapters: list[str] | None) -> nn.Module:
    """The plain layer, with `adapters` merged into it."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=bool(adapters), safe_merge=False, adapter_names=adapters)
    if adapters:
        layer.merge(adapter_names=adapters)
    return layer.get_base_layer()


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
