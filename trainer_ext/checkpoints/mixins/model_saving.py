"""The trainer's `save_model`, on any layout, to a folder or a URL."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from strategies.mesh.collectives import Group
from strategies.modules.patches import Patches
from strategies.parameters.placements import Placements
from trainer_ext.checkpoints import local_files
from trainer_ext.checkpoints.export import is_weights, replacing_model_in, write_weights_together
from trainer_ext.checkpoints.whole_model import WholeModel
from trainer_ext.model.guards.equal_copies import check_equal_copies
from trainer_ext.model.guards.refusals import Gathered, NeedsWholeModel
from trainer_ext.model.guards.weight_view import stepping_aside
from trainer_ext.runtime.credentials import pickled_without_credentials
from trainer_ext.training.applied_layout import AppliedLayout
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.files import FileRecords, copy_file, files_in, record_of
from trainer_ext.weights.gathering import gathered
from trainer_ext.weights.pretrained import WEIGHTS
from trainer_ext.weights.remote import Location, is_url, locate
from trainer_ext.weights.state import has_adapters, primary_boxes, saved_names


class _Destination(NamedTuple):
    """Of a save that we have begun, and in which users' overrides take part."""

    local: Path  # the folder that they are given
    for_weights: Location | None  # None leaves the full weights out
    written: FileRecords  # this rank's files of those


class ModelSaving(AppliedLayout):
    _patches: Patches
    _whole_model: Callable[[], WholeModel]
    _destination: _Destination | None = None
    _has_users_weights = False  # in the latest save, an override of `_save` wrote the weights in its own way

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._wrap_saving(self._patches)

    @property
    def _cpu_group(self) -> Group:
        return self.accelerator.topology.cpu_world

    def _around_pickling(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with pickled_without_credentials(self.args):
            return save(*args, **kwargs)

    def _around_save_model(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("output_dir")
        if not is_url(given):
            return save(*args, **kwargs)
        kwargs.pop("output_dir", None)
        is_split = self.accelerator.topology.layout.splits_model
        writers = self._cpu_group if is_split else Group()  # else, as upstream, rank 0 may call it alone
        with sharing_errors(writers):
            target = locate(str(given))
        with local_files.folder_for(target) as local:
            if local == target or not (is_split or self.args.should_save):
                return save(str(local), *args[1:], **kwargs)
            with replacing_model_in(target, writers) as (staging, written):
                with self._saving_to(local, staging, written) if is_split else contextlib.nullcontext():
                    result = save(str(local), *args[1:], **kwargs)
                uploaded = local_files.upload(local, files_in(local), staging, writers)
                written |= {name: record for name, record in uploaded.items() if is_weights(name)}
        return result

    @contextlib.contextmanager
    def _saving_to(self, local: Path, for_weights: Location | None, written: FileRecords) -> Iterator[None]:
        outer = self._destination
        self._destination = _Destination(local, for_weights, written)
        try:
            yield
        finally:
            self._destination = outer

    def _write_full_model(self, output_dir: str | None, save_upstream: Callable[[], None], is_users_call: bool) -> None:
        folder = Path(output_dir or str(self.args.output_dir))
        topology = self.accelerator.topology
        destination = self._destination
        if destination and folder == destination.local:
            destination.written.update(self._write_model(folder, destination.for_weights))
        elif topology.layout.splits_model:
            check_equal_copies(self._placements_at_rest())
            with replacing_model_in(folder, topology.cpu_world) as (staging, written):
                written |= self._write_model(staging, staging)
        else:
            return save_upstream()
        if self.args.push_to_hub and is_users_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _placements_at_rest(self) -> Placements:
        """Reshards first, so that each tensor is this rank's part, as it is between steps."""
        parallel = self.accelerator.get_parallel()
        parallel.release()
        return parallel.placements

    def _write_model(self, folder: Location, for_weights: Location | None) -> FileRecords:
        """The config, the tokenizer and any adapters, and perhaps the weights. Returns this rank's files of those."""
        model = self.model
        cpu_group = self._cpu_group
        assert model is not None
        if for_weights is not None:
            require(Feature.EXPORT)
        placements = self._placements_at_rest()
        state_dict = self._full_adapters(placements) if has_adapters(model) else Gathered()
        weights = self._write_files(folder, state_dict)
        if weights is None:
            with Patches() as patches:
                patches.set(self, "model", self._whole_model().on_first_rank(), "an override of _save needs all of it")
                weights = self._write_files(folder, None)
        self._has_users_weights = bool(weights)
        if weights:
            is_noted_here = cpu_group.rank == 0 and folder == for_weights
            return {name: record_of(folder / name) for name in weights if is_noted_here}
        if for_weights is None or has_adapters(model):
            return {}
        return write_weights_together(for_weights, model, placements)

    def _write_files(self, folder: Location, state_dict: dict[str, Tensor] | None) -> list[str] | None:
        """Runs `_save` on rank 0. Returns the files of weights that it wrote, or None if it needs the whole model."""
        cpu_group = self._cpu_group
        weights = None
        with sharing_errors(cpu_group, saving=folder), contextlib.suppress(NeedsWholeModel), stepping_aside():
            if cpu_group.rank == 0:
                # Other libraries rename and rewrite their files, which an object store may not allow.
                with tempfile.TemporaryDirectory() as local:
                    self._write_model_files(local, state_dict)
                    names = [name for name in files_in(Path(local)) if name != WEIGHTS or _has_tensors(local, name)]
                    for name in names:
                        copy_file(Path(local, name), folder / name)
                    weights = list(filter(is_weights, names))
        return cpu_group.broadcast_object(weights, 0)

    def _full_adapters(self, placements: Placements) -> dict[str, Tensor] | None:
        """On rank 0. None where the model has them in full."""
        if not placements.topology.layout.splits_model:
            return None
        cpu_group = placements.topology.cpu_world
        model = self.model
        names: Any = cpu_group.broadcast_object(saved_names(model, placements) if cpu_group.rank == 0 else None, 0)
        saved = [placement for placement in placements if placement.name in names]
        own = {p.name: primary_boxes(placements, p, p.tensor) for p in saved}
        (full,) = map(dict, gathered(own, {0: [list(own)]}, cpu_group))
        return Gathered({name: full[p.name] for p in saved if p.name in full for name in p.names})


def _has_tensors(folder: str, name: str) -> bool:
    """Upstream writes a plain module's file even for an empty state dict."""
    with safe_open(Path(folder, name), "pt") as file:
        return bool(file.keys())
