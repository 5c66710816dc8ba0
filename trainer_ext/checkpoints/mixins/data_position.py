"""Gives the training loop a loader that knows its position, and counts a resumed run's steps from there."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from trainer_ext.checkpoints import resuming
from trainer_ext.checkpoints.manifest import Manifest
from trainer_ext.checkpoints.mixins.divergence import DivergenceGuard
from trainer_ext.checkpoints.position import Position, TrainingLoader
from trainer_ext.checkpoints.streams import BOOKMARK
from trainer_ext.training.callbacks import CallbackSync
from trainer_ext.upstream.trainer import Epoch, UnloggedLoss
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.remote import Location
from trainer_ext.weights.storage import SHARDS


class DataPosition(DivergenceGuard):
    _callback_sync: CallbackSync
    _resumed_folder: Location | None = None
    _resumed_manifest: Manifest | None = None  # None also for a checkpoint of the upstream Trainer's
    _training_loader: TrainingLoader | None = None
    _step_shift = 0  # steps by which earlier global batch sizes put the run ahead of the present one

    @property
    def _may_save(self) -> bool:
        return self.args.save_strategy != "no" or self.args.enable_jit_checkpoint

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """After a change of the global batch, the epochs that are left take another number of steps."""
        num_epochs, steps_per_epoch, num_examples, num_samples, batch_size, num_batches, max_steps = (
            super().set_initial_training_values(args, dataloader)
        )
        folder = self._resumed_folder
        manifest = self._resumed_manifest
        loader = TrainingLoader(dataloader, lambda: self.state.global_step, None)
        self._batching = resuming.describe_data(loader, self._micro_batch_size, batch_size)
        self._step_shift = 0
        self._is_epoch_resumed = folder is not None
        if folder is not None:
            with sharing_errors(self._cpu_group):
                step = resuming.read_step(folder)
                if manifest is not None and manifest.get("step", step) != step:
                    manifest |= resuming.position_at(step, self._batching, loader, args, steps_per_epoch)
                    manifest["files"].pop(f"{SHARDS}/{BOOKMARK}", None)
                resumed = resuming.read_resumption(folder, manifest, self._batching, loader, args)
            loader = TrainingLoader(dataloader, loader.get_step, resumed)
            self._step_shift = resuming.step_shift(step, manifest, self._batching, loader, args, steps_per_epoch)
            if args.max_steps < 0:
                max_steps += self._step_shift
            elif loader.has_length:  # the loop ends at max_steps, however many epochs that takes
                num_epochs = max(math.ceil((max_steps - self._step_shift) / steps_per_epoch), num_epochs)
        if self._may_save or folder is not None:
            loader.keep_bookmarks(args.gradient_accumulation_steps)
        self._training_loader = loader
        return num_epochs, steps_per_epoch, num_examples, num_samples, batch_size, num_batches, max_steps

    def _start_of_training(self) -> tuple[int, int]:
        assert self._training_loader is not None
        position = self._training_loader.position()
        return position.epoch, position.num_steps * self.args.gradient_accumulation_steps

    def _train_epoch(self, epoch: Epoch, run: Callable[[Epoch], None]) -> None:
        assert self._training_loader is not None
        epoch.loader = loader = self._training_loader
        self._watch_weights()
        if self._is_epoch_resumed:
            self._is_epoch_resumed = False
            if self.state.global_step >= self.state.max_steps:
                self.control.should_training_stop = True
                return
            if loader.has_length:
                epoch.num_batches = epoch.num_batches_done + loader.num_batches_after(loader.position())
                epoch.num_steps = math.ceil(epoch.num_batches / self.args.gradient_accumulation_steps)
            if self._resumed_manifest is not None:
                self._restore_unlogged_loss(UnloggedLoss(**self._resumed_manifest["unlogged_loss"]))
            loader.begin_resuming()
        with contextlib.closing(loader):
            run(epoch)

    def _describe_position(self, loader: TrainingLoader) -> Manifest:
        """The manifest's entries from which a run goes on."""
        position = loader.position()
        if position.is_spent or self.control.should_epoch_stop:
            # Until on_epoch_end has run, a resumed run still owes the callbacks that event.
            is_in_epoch = self._callback_sync.is_in_epoch
            position = dataclasses.replace(position, is_spent=True) if is_in_epoch else Position(position.epoch + 1)
        return {
            "position": dataclasses.asdict(position),
            "data": self._batching | {"step_shift": self._step_shift},
            "unlogged_loss": self._get_unlogged_loss()._asdict(),
        }
