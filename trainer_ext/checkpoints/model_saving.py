"""The trainer's `save_model`, on any layout."""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer

from strategies.parameters.placements import Placements
from trainer_ext.checkpoints.export import replacing_model_in, write_weights_together
from trainer_ext.model.guards.refusals import Gathered
from trainer_ext.training.accelerator import ReplicaAccelerator
from trainer_ext.weights.errors import together
from trainer_ext.weights.files import Records, copy_file, files_in
from trainer_ext.weights.gathering import gathered
from trainer_ext.weights.pretrained import WEIGHTS
from trainer_ext.weights.state import has_adapters, primary_boxes, saved_names


class ModelSaving(Trainer):
    accelerator: ReplicaAccelerator
    _staging: Path | None = None  # of the checkpoint in work
    _staged: Records  # what this rank has written there

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder that plain `from_pretrained` loads. Where the model is split, call it on all ranks."""
        folder = Path(output_dir or str(self.args.output_dir))
        topology = self.accelerator.topology
        if folder == self._staging:  # a checkpoint has its weights in shards, and in full only for the Hub
            is_pushed = self.args.push_to_hub and self.args.hub_strategy != "end"
            self._staged = self._write_model(folder, with_weights=is_pushed and topology.layout.splits_model)
            return
        if not topology.layout.splits_model:
            return super().save_model(output_dir, _internal_call)
        with replacing_model_in(folder, topology.cpu_world) as (staging, written):
            written |= self._write_model(staging, with_weights=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _placements_at_rest(self) -> Placements:
        """With each tensor as it is between steps."""
        parallel = self.accelerator.get_parallel()
        parallel.release()
        return parallel.placements

    def _write_model(self, folder: Path, with_weights: bool) -> Records:
        """The config, the tokenizer and any adapters, and perhaps the weights. Returns this rank's files of those."""
        model = self.model
        cpu_group = self.accelerator.topology.cpu_world
        assert model is not None
        placements = self._placements_at_rest()
        state_dict = self._full_adapters(placements) if has_adapters(model) else Gathered()
        with together(cpu_group, saving=folder):
            if cpu_group.rank == 0:
                # Other libraries rename and rewrite their files, which an object store may not allow.
                with tempfile.TemporaryDirectory() as local:
                    self._save(local, state_dict)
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
