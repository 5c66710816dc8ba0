"""Reads safetensors files of transformers' format under the names that the model has in memory.

Most tensors are only renamed, and a rank reads just its boxes of them. A few families fuse or reshape
tensors as they load; those are converted in full, one at a time.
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
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from trainer_ext.weights.index import Boxes
from trainer_ext.weights.tensor_files import box_reader, read_meta_state_dict

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"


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
    converter: WeightConverter
    sources: list[tuple[str, str]]  # keys in the files, each with the pattern that it matched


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
        self.meta_state_dict = dict(self._stored)

    def rename(self, names: dict[str, str]) -> None:
        """Offer only the keys in `names`, each under its value."""
        self._sources = {name: key for key, name in names.items() if key in self._stored}
        self.meta_state_dict = {name: self._stored[key] for key, name in names.items() if key in self._stored}

    def convert_for(self, model: PreTrainedModel, transforms: Sequence[Any], own: dict[str, Tensor]) -> None:
        """Follow `from_pretrained`'s rules to the names in `own`, which has a meta tensor for each."""
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        names, groups = {}, defaultdict(list)
        for key in sorted(self._stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
            if name not in own and key in own:
                name, pattern = key, None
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
            results = self._convert(conversion, self._stored.__getitem__)
            self.meta_state_dict |= results
            self._sources |= dict.fromkeys(results, conversion)

    def read_into(self, tensors: dict[str, Boxes]) -> None:
        with box_reader() as read:

            def read_full(key: str) -> Tensor:
                full = torch.empty_like(self._stored[key], device="cpu")
                read(self._file_of[key], key, (), full)
                return full

            for name, boxes in tensors.items():
                source, converted = self._sources[name], None
                for box, part in boxes.slices():
                    if isinstance(source, str):
                        read(self._file_of[source], source, box, part)
                    else:
                        converted = self._convert(source, read_full)[name] if converted is None else converted
                        part.copy_(converted[box])

    def _convert(self, conversion: _Conversion, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(conversion.converter)
        for key, pattern in conversion.sources:
            converter.add_tensor(conversion.name, key, pattern, read(key))
        results = converter.convert(conversion.name, model=self._model, config=self._model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class _Shapes(NamedTuple):
    config: Any
    tensors: dict[str, Tensor]

    def get_parameter(self, name: str) -> Tensor:
        return self.tensors[name]
