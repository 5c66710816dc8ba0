"""The trainer's `save_model`, on any layout."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from strategies.mesh.collectives import Group
from strategies.parameters.placements import Placements
from trainer_ext.checkpoints.export import replacing_model_in, write_weights_together
from trainer_ext.model.guards.refusals import Gathered
from trainer_ext.training.accelerator import ReplicaAccelerator
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.upstream.trainer import TrainerAdapter
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.files import FileRecords, copy_file, files_in
from trainer_ext.weights.gathering import gathered
from trainer_ext.weights.pretrained import WEIGHTS
from trainer_ext.weights.state import has_adapters, primary_boxes, saved_names


class ModelSaving(TrainerAdapter):
    accelerator: ReplicaAccelerator
    _staging: Path | None = None  # the folder of the checkpoint that is being written
    _staged: FileRecords  # what this rank has written there

    @property
    def _cpu_group(self) -> Group:
        return self.accelerator.topology.cpu_world

    def _write_full_model(self, output_dir: str | None, save_upstream: Callable[[], None], is_users_call: bool) -> None:
        folder = Path(output_dir or str(self.args.output_dir))
        topology = self.accelerator.topology
        if folder == self._staging:  # a checkpoint has its weights in shards, and in full only for the Hub
            is_pushed = self.args.push_to_hub and self.args.hub_strategy != "end"
            self._staged = self._write_model(folder, with_weights=is_pushed and topology.layout.splits_model)
            return
        if not topology.layout.splits_model:
            return save_upstream()
        require(Feature.EXPORT)
        with replacing_model_in(folder, topology.cpu_world) as (staging, written):
            written |= self._write_model(staging, with_weights=True)
        if self.args.push_to_hub and is_users_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _placements_at_rest(self) -> Placements:
        """Reshards first, so that each tensor is this rank's part, as it is between steps."""
        parallel = self.accelerator.get_parallel()
        parallel.release()
        return parallel.placements

    def _write_model(self, folder: Path, with_weights: bool) -> FileRecords:
        """The config, the tokenizer and any adapters, and perhaps the weights. Returns this rank's files of those."""
        model = self.model
        cpu_group = self._cpu_group
        assert model is not None
        placements = self._placements_at_rest()
        state_dict = self._full_adapters(placements) if has_adapters(model) else Gathered()
        with sharing_errors(cpu_group, saving=folder):
            if cpu_group.rank == 0:
                # Other libraries rename and rewrite their files, which an object store may not allow.
                with tempfile.TemporaryDirectory() as local:
                    self._write_model_files(local, state_dict)
                    for name in set(files_in(Path(local))) - {WEIGHTS}:  # a plain module's, without tensors
                        copy_file(Path(local, name), folder / name)
        return write_weights_together(folder, model, placements) if with_weights and not has_adapters(model) else {}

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
