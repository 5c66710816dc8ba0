"""Collects what a checkpoint holds from the trainer, and hands it to the `Saver`."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from trainer_ext.checkpoints import history
from trainer_ext.checkpoints.manifest import TRAINER_STATE, Manifest
from trainer_ext.checkpoints.mixins.data_position import DataPosition
from trainer_ext.checkpoints.optimizer_state import NamedOptimizer
from trainer_ext.checkpoints.position import capture_rng_states
from trainer_ext.checkpoints.preemption import SaveOnSigterm, shield_workers
from trainer_ext.checkpoints.saving import CheckpointContents, Saver
from trainer_ext.upstream.trainer import Epoch
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.index import gather_distinct
from trainer_ext.weights.pretrained import WEIGHTS
from trainer_ext.weights.state import extra_states, has_adapters, primary_boxes, saved_names
from trainer_ext.weights.values import encode


class CheckpointSaving(DataPosition):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._saver = Saver(self.accelerator.topology, getattr(self.args, "async_save", False))
        self._preemption: SaveOnSigterm | None = None
        if self.args.enable_jit_checkpoint:
            self._preemption = SaveOnSigterm.replace_upstream(self, self._cpu_group)
        self._run_id = ""  # names the run in its checkpoints, through all its resumptions
        self._launch_marks: list[str] = []
        self._settings_at_start: Manifest = {}  # as training began, which is when a resume compares them

    def wait_for_checkpoint(self) -> None:
        """With `async_save`, block until the last checkpoint is on disk. `train` does before it returns."""
        self._saver.wait()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._preemption or contextlib.nullcontext():
            return super().train(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._preemption:
            shield_workers(dataloader.source_loader)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    @property
    def _may_save(self) -> bool:
        return self.args.save_strategy != "no" or self.args.enable_jit_checkpoint

    def _train_epoch(self, epoch: Epoch, run: Callable[[Epoch], None]) -> None:
        if self._preemption and self._training_loader is not None:
            shield_workers(self._training_loader.source_loader)
        if self._may_save and not self.args.save_only_model:
            encode(self._training_values())  # what cannot be saved is refused now, not after the work
        super()._train_epoch(epoch, run)

    def _before_training_ends(self) -> None:
        assert self._training_loader is not None
        self._training_loader.stop_workers()
        self._saver.wait()  # upstream goes on to load the best checkpoint, and to delete others
        self._stop_if_diverged()

    def _write_checkpoint(self, trial: Any) -> None:
        if self._stop_if_diverged():
            return
        run_dir = Path(self._run_dir(trial))
        folder = run_dir / f"checkpoint-{self.state.global_step}"
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._staging = staging = self._saver.stage(folder)
        try:
            self._staged = {}
            self._save_model_for_checkpoint(str(staging))
            self._update_trainer_state(folder)
            best = self.state.best_model_checkpoint  # now, since `push_and_rotate` may run steps later

            def push_and_rotate() -> None:
                if self.args.push_to_hub:
                    self._push_checkpoint(str(folder))
                history.rotate(run_dir, self.args.save_total_limit, best)

            with sharing_errors(self._cpu_group, saving=folder):
                if self._cpu_group.rank == 0:
                    self.state.save_to_json(str(staging / TRAINER_STATE))
            self._saver.save(staging, folder, self._checkpoint_contents(), push_and_rotate)
        except OSError:
            self._saver.discard(staging)
            raise
        finally:
            self._staging = None
            if not self.is_in_train:
                self._saver.close()

    def _named_optimizer(self) -> NamedOptimizer:
        assert self.optimizer is not None
        return NamedOptimizer(self.optimizer, self._placements_at_rest())

    def _update_trainer_state(self, folder: Path) -> None:
        """As upstream does before it saves: the best checkpoint's path, and the callbacks' state."""
        state = self.state
        best = folder.with_name(f"checkpoint-{state.best_global_step}")
        if self._cpu_group.broadcast_object(best == folder or best.exists(), 0):
            state.best_model_checkpoint = str(best)
        callbacks = [*self.callback_handler.callbacks, self.control]
        exportable: Any = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks

    def _training_values(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        scheduler = self.lr_scheduler
        return {
            "optimizer": self._named_optimizer().settings(),
            "scheduler": scheduler and scheduler.state_dict(),
            "loss_scale": scaler and scaler.state_dict(),
        }

    def _checkpoint_contents(self) -> CheckpointContents:
        model: Any = self.model
        placements = self._placements_at_rest()
        cpu_group = self._cpu_group
        layout = self.accelerator.topology.layout
        names = cpu_group.broadcast_object(saved_names(model, placements) if cpu_group.rank == 0 else None, 0)
        saved = [placement for placement in placements if placement.name in names]
        manifest: Manifest = {
            "layout": dataclasses.asdict(layout),
            "run": self._run_id,
            "launch": self._launch_marks,
            **self._settings_at_start,
            "has_adapters": has_adapters(model),
            "ties": {name: placement.name for placement in saved for name in placement.names[1:]},
        }
        weights = {p.name: primary_boxes(placements, p, p.tensor) for p in saved}
        contents = CheckpointContents(manifest, {"model": weights}, {}, self._staged)
        if not layout.splits_model and not has_adapters(model):
            contents.model_file = WEIGHTS  # rank 0 writes all tensors in full, so from_pretrained can read them too
        values: dict[str, Any] = {"modules": extra_states(model)}
        loader = self._training_loader
        if not self.args.save_only_model and loader is not None:
            contents.tensors["optimizer"], own = self._named_optimizer().own_share()
            everyones = {key: value for share, _ in gather_distinct(own, cpu_group) for key, value in share.items()}
            values |= self._training_values() | {"optimizer_state": everyones}
            contents.values[f"random-{cpu_group.rank:05}.json"] = capture_rng_states(loader)
            manifest |= self._describe_position(loader)
        if cpu_group.rank == 0:
            contents.values["values.json"] = values
        return contents
