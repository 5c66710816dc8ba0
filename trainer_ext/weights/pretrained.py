"""Reads safetensors files of transformers' format under the names that the model has in memory.

Most tensors are only renamed, and a rank reads just its boxes of them. A few families fuse or reshape
tensors as they load; those are converted in full, one at a time. Experts are converted one by one, so a rank reads
only its own.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainer_ext.upstream import internals
from trainer_ext.weights.index import Boxes
from trainer_ext.weights.tensor_files import box_reader, read_meta_state_dict

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / WEIGHTS_INDEX).exists():
        return [folder / name for name in files_in_index(folder / WEIGHTS_INDEX)]
    return []


def files_in_index(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_text())["weight_map"].values()))


class _Conversion(NamedTuple):
    name: str  # of its first result
    converter: Any  # a `WeightConverter`
    sources: list[tuple[str, str]]  # keys in the files, each with the pattern that it matched

    @property
    def stacks(self) -> bool:
        """The files have a tensor for each expert."""
        return isinstance(first := self.converter.operations[0], internals.MergeModulelist) and first.dim == 0

    def keeps_experts_apart(self, result: Tensor) -> bool:
        """Each index of the result's dim 0 is made from that index of the sources alone."""
        return result.ndim == 3 and all(
            (type(op) is internals.Concatenate and op.dim > 0)
            or (type(op) is internals.Transpose and min(op.dim0, op.dim1) > 0)
            for op in self.converter.operations[self.stacks :]
        )

    def of_expert(self, expert: int) -> "_Conversion":
        by_pattern = defaultdict(list)
        for source in self.sources:
            by_pattern[source[1]].append(source)
        return self._replace(sources=[each[expert] for each in by_pattern.values()]) if self.stacks else self


class PretrainedTensors:
    """`meta_state_dict` has a meta tensor for each name that `read_into` can fill."""

    def __init__(self, files: Sequence[Path]) -> None:
        meta_state_dicts = {file: read_meta_state_dict(file) for file in files}
        self._file_of = {key: file for file, meta_state_dict in meta_state_dicts.items() for key in meta_state_dict}
        self._stored = {
            key: like for meta_state_dict in meta_state_dicts.values() for key, like in meta_state_dict.items()
        }
        self._sources: dict[str, str | _Conversion] = {key: key for key in self._stored}
        self._model: Any = None
        self.identity = repr([(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        self.meta_state_dict = dict(self._stored)

    def rename(self, names: dict[str, str]) -> None:
        """Offer only the keys in `names`, each under its value."""
        self._sources = {name: key for key, name in names.items() if key in self._stored}
        self.meta_state_dict = {name: self._stored[key] for key, name in names.items() if key in self._stored}

    def convert_for(self, model: PreTrainedModel, transforms: Sequence[Any], own: dict[str, Tensor]) -> None:
        """Follow `from_pretrained`'s rules to the names in `own`, which has a meta tensor for each."""
        renamings = [transform for transform in transforms if isinstance(transform, internals.WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, internals.WeightConverter)]
        names = {}
        groups = defaultdict(list)
        for key in sorted(self._stored, key=internals.dot_natural_key):
            name, pattern = internals.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
            if name not in own and key in own:
                name = key
                pattern = None
            if name in own and pattern is None:
                names[key] = name
            elif name in own and pattern is not None:
                groups[name].append((key, pattern))
        self.rename(names)
        # Some converters read shapes from the model, which may be split by the time that they run.
        self._model = _Shapes(model.config, own)
        for name, sources in groups.items():
            converter = next(each for each in converters if sources[0][1] in each.source_patterns)
            conversion = _Conversion(name, converter, sources)
            results = self._convert(conversion, self._stored.__getitem__, self._model)
            self.meta_state_dict |= results
            self._sources |= dict.fromkeys(results, conversion)

    def read_into(self, tensors: dict[str, Boxes]) -> None:
        with box_reader() as read:

            def read_rows(key: str, rows: slice | None = None) -> Tensor:
                box = () if rows is None else (rows,)
                out = torch.empty_like(self._stored[key][box], device="cpu")
                read(self._file_of[key], key, box, out)
                return out

            for name, boxes in tensors.items():
                source = self._sources[name]
                if isinstance(source, str):
                    for box, part in boxes.slices():
                        read(self._file_of[source], source, box, part)
                elif source.keeps_experts_apart(self.meta_state_dict[name]):
                    for box, part in boxes.slices():
                        for expert, room in zip(range(box[0].start, box[0].stop), part, strict=True):
                            room.copy_(self._convert_expert(source, expert, read_rows)[name][0][box[1:]])
                elif boxes.parts:
                    converted = self._convert(source, read_rows, self._model)[name]
                    for box, part in boxes.slices():
                        part.copy_(converted[box])

    def _convert_expert(self, conversion: _Conversion, expert: int, read: Callable[..., Tensor]) -> dict[str, Tensor]:
        """As a stack of one."""
        rows = None if conversion.stacks else slice(expert, expert + 1)
        shapes = self._model._replace(tensors={conversion.name: self._model.tensors[conversion.name][:1]})
        return self._convert(conversion.of_expert(expert), lambda key: read(key, rows), shapes)

    def _convert(self, conversion: _Conversion, read: Callable[[str], Tensor], model: "_Shapes") -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(conversion.converter)
        for key, pattern in conversion.sources:
            converter.add_tensor(conversion.name, key, pattern, read(key))
        results = converter.convert(conversion.name, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class _Shapes(NamedTuple):
    config: Any
    tensors: dict[str, Tensor]

    def get_parameter(self, name: str) -> Tensor:
        return self.tensors[name]
