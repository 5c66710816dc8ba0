"""Starts a run in its output folder, and loads the weights and the optimizer from the checkpoint that it resumes."""

import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from strategies.refusal import Refusal
from trainer_ext.checkpoints import changes, history, resuming, trainer_format
from trainer_ext.checkpoints.manifest import open_checkpoint
from trainer_ext.checkpoints.mixins.saving import CheckpointSaving
from trainer_ext.runtime.logs import logger
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.state import has_adapters, learns_prompts, load_weights
from trainer_ext.weights.storage import SHARDS, StoredTensors
from trainer_ext.weights.values import read_json


class Resuming(CheckpointSaving):
    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.train`. `resume_from_checkpoint="auto"` takes the newest checkpoint if there is one."""
        self._saver.wait()
        if learns_prompts(self.model) and self.accelerator.topology.layout.splits_model:
            raise Refusal(
                "peft runs a prompt encoder to save it, which needs the full model. Use LoRA, or don't split."
            )
        with contextlib.closing(self._saver):
            chosen = self._begin_run(resume_from_checkpoint, Path(self._run_dir(trial)))
            return super().train(chosen, trial, *args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        manifest = self._resumed_manifest or {}
        if self._cpu_group.rank == 0 and (self._may_save or manifest):
            settings = changes.run_settings(args, getattr(dataloader, "dataset", None))
            self._settings_at_start = {"model": changes.model_settings(self.model), "settings": settings}
            self._warn_of_changes(changes.differences(manifest.get("settings", {}), settings))
        return values

    def _begin_run(self, resume_from_checkpoint: Any, run_dir: Path) -> str | None:
        """FolderClaim the folder, and choose the checkpoint to go on from."""
        cpu_group = self._cpu_group
        if self._may_save:
            self._saver.open(run_dir)
        self._launch_marks = marks = resuming.launch_marks(cpu_group)
        chosen = resuming.choose_checkpoint(resume_from_checkpoint, run_dir, marks, cpu_group, self._may_save)
        self._resumed_folder = None
        self._resumed_manifest = None
        self._run_id = uuid.uuid4().hex
        if chosen:
            self._resume_from(Path(chosen))
        with sharing_errors(cpu_group, saving=run_dir):
            if self._may_save and cpu_group.rank == 0:
                history.mark_present_run(run_dir, self._run_id, history.newest_first(run_dir))
        return chosen

    def _resume_from(self, folder: Path) -> None:
        require(Feature.RESUMING)
        manifest = open_checkpoint(folder, self._cpu_group, verifies=False)  # `choose_checkpoint` has verified it
        has_training_state = "position" in manifest if manifest else (folder / "optimizer.pt").exists()
        if not has_training_state:
            raise Refusal(
                f"{folder} holds only weights, as save_only_model leaves them, so training cannot go on as it was. "
                f"To start anew from them, load what `trainer-ext export {folder} OUT` writes."
            )
        self._resumed_folder = folder
        self._resumed_manifest = manifest
        self._run_id = manifest.get("run", "") if manifest else ""

    def _read_weights(self, checkpoint: str, load_upstream: Callable[[], None]) -> None:
        folder = Path(checkpoint)
        placements = self._placements_at_rest()
        # Otherwise it is the best checkpoint, at the end of training, and its files have not been verified yet.
        is_resuming = folder == self._resumed_folder and self._infinite_at_start is None
        manifest = open_checkpoint(folder, self._cpu_group, verifies=not is_resuming)
        if manifest is None:
            require(Feature.RESUMING_STOCK)
        with sharing_errors(self._cpu_group):
            saved = changes.saved_model_settings(folder, manifest, self.model) if is_resuming else {}
            changed = changes.differences(saved, changes.model_settings(self.model))
            misfits = [text for key, text in changed.items() if not changes.is_tunable(key)]
            if manifest is None and learns_prompts(self.model):
                load_upstream()
            elif manifest is None:
                trainer_format.load_upstream_weights(folder, self.model, placements, misfits)
            else:
                needs_all = not has_adapters(self.model)
                required = [p for p in placements if needs_all or p.tensor.requires_grad]
                load_weights(StoredTensors(folder, "model"), placements, required, folder, misfits)
                for name, state in read_json(folder / SHARDS / "values.json")["modules"].items():
                    self.accelerator.get_parallel().model.get_submodule(name).set_extra_state(state)
        self._warn_of_changes(changed)

    def _read_optimizer(self, checkpoint: str) -> None:
        """With the scheduler and the loss scale."""
        assert self.lr_scheduler is not None
        folder = Path(checkpoint)
        optimizer = self._named_optimizer()
        with sharing_errors(self._cpu_group):
            if self._resumed_manifest is None:
                trainer_format.load_upstream_optimizer(folder, optimizer, self.lr_scheduler)
                return
            values = read_json(folder / SHARDS / "values.json")
            optimizer.load(values["optimizer"], StoredTensors(folder, "optimizer"), values["optimizer_state"], folder)
            self.lr_scheduler.load_state_dict(values["scheduler"])
            if self.accelerator.scaler is not None and values["loss_scale"]:
                self.accelerator.scaler.load_state_dict(values["loss_scale"])

    def _warn_of_changes(self, changed: dict[str, str]) -> None:
        if changed and self._cpu_group.rank == 0:
            logger.warning(f"This run differs from the one in {self._resumed_folder}: {'; '.join(changed.values())}.")
