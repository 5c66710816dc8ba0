"""The trainer's `save_model`, on any layout."""

from pathlib import Path
from typing import Any

from transformers import Trainer

from strategies.placements import Placements
from trainer_ext.checkpoints.export import Read, on_first_rank, replacing_model_in, write_weights
from trainer_ext.model.patches import Gathered
from trainer_ext.training.accelerator import ReplicaAccelerator
from trainer_ext.weights.errors import together
from trainer_ext.weights.pretrained import WEIGHTS
from trainer_ext.weights.state import has_adapters, meta_state_dict_of, saved_names


class ModelSaving(Trainer):
    accelerator: ReplicaAccelerator
    _staging: Path | None = None  # of the checkpoint in work

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder that plain `from_pretrained` loads. Where the model is split, call it on all ranks."""
        folder, topology = Path(output_dir or str(self.args.output_dir)), self.accelerator.topology
        if folder == self._staging:
            return self._save_beside_shards(folder)
        if not topology.layout.splits_model:
            return super().save_model(output_dir, _internal_call)

        def write(read: Read) -> None:
            with replacing_model_in(folder) as staging:
                self._write_model(staging, read, with_weights=True)

        on_first_rank(self._placements_at_rest(), folder, write)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _placements_at_rest(self) -> Placements:
        """With each tensor as it is between steps."""
        parallel = self.accelerator.get_parallel()
        parallel.release()
        return parallel.placements

    def _save_beside_shards(self, staging: Path) -> None:
        """A checkpoint also gets the config, the tokenizer and any adapters, and full weights for the Hub."""
        topology, args = self.accelerator.topology, self.args
        if topology.layout.splits_model:
            is_pushed = args.push_to_hub and args.hub_strategy != "end"
            on_first_rank(self._placements_at_rest(), staging, lambda read: self._write_model(staging, read, is_pushed))
            return
        with together(topology.cpu_world, saving=staging):
            if topology.rank == 0:
                self._save(str(staging), None if has_adapters(self.model) else {})

    def _write_model(self, folder: Path, read: Read, with_weights: bool) -> None:
        model: Any = self.model
        placements = self.accelerator.get_parallel().placements
        if has_adapters(model):
            names = saved_names(model, placements)
            full_tensors = {placement: read(placement.name) for placement in placements if placement.name in names}
            self._save(str(folder), Gathered({name: full for p, full in full_tensors.items() for name in p.names}))
            return
        self._save(str(folder), Gathered())
        (folder / WEIGHTS).unlink(missing_ok=True)  # a plain module's, without tensors
        if with_weights:
            write_weights(folder, model, meta_state_dict_of(placements), read)
