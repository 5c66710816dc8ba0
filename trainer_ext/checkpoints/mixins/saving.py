"""Collects what a checkpoint holds from the trainer, and hands it to the `Saver`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from strategies.refusal import Refusal
from trainer_ext.checkpoints import folders, history, local_files
from trainer_ext.checkpoints.manifest import TRAINER_STATE, Manifest
from trainer_ext.checkpoints.mixins.data_position import DataPosition
from trainer_ext.checkpoints.optimizer_state import NamedOptimizer
from trainer_ext.checkpoints.position import capture_rng_states
from trainer_ext.checkpoints.preemption import SaveOnSigterm, shield_workers
from trainer_ext.checkpoints.saving import CheckpointContents, Draft, Saver
from trainer_ext.checkpoints.streams import BOOKMARK
from trainer_ext.upstream.trainer import Epoch
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.files import copy_file, delete_if_empty, delete_tree, files_in
from trainer_ext.weights.index import gather_distinct
from trainer_ext.weights.pretrained import WEIGHTS
from trainer_ext.weights.remote import Location, locate
from trainer_ext.weights.state import extra_states, has_adapters, primary_boxes, saved_names
from trainer_ext.weights.storage import SHARDS
from trainer_ext.weights.values import encode


class CheckpointSaving(DataPosition):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._saver = Saver(self.accelerator.topology, getattr(self.args, "async_save", False))
        self._preemption: SaveOnSigterm | None = None
        if self.args.enable_jit_checkpoint:
            self._preemption = SaveOnSigterm.replace_upstream(self, self._cpu_group)
        with sharing_errors(self._cpu_group):
            given = getattr(self.args, "checkpoint_dir", None)
            self._checkpoint_dir = locate(given) if given else None
        self._closing_steps: contextlib.ExitStack | None = None  # of a save, for when its overrides have returned
        self._users_files: local_files.UsersFiles | None = None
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

    def _checkpoints_of(self, trial: Any) -> Location:
        """Where the run's checkpoints go. A trial of a hyperparameter search has a folder inside."""
        run_dir = Path(self._run_dir(trial))
        if self._checkpoint_dir is None:
            return run_dir
        is_whole_run = run_dir == Path(str(self.args.output_dir))
        return self._checkpoint_dir if is_whole_run else self._checkpoint_dir / run_dir.name

    def _around_checkpoint(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An override may add files after `super()`, as TRL's do. Until it returns, no older checkpoint is deleted."""
        outer = self._closing_steps
        with contextlib.ExitStack() as self._closing_steps:
            self._closing_steps.callback(setattr, self, "_closing_steps", outer)
            return save(*args, **kwargs)

    def _write_checkpoint(self, trial: Any) -> None:
        if self._closing_steps is None:  # called through the class
            return self._around_checkpoint(self._write_checkpoint, trial)
        if self._stop_if_diverged():
            return
        if not self.is_in_train:
            self._closing_steps.callback(self._saver.close)
        name = f"checkpoint-{self.state.global_step}"
        folder = self._checkpoints_of(trial) / name
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        is_past_resumed = self.is_in_train and self._resumed_folder not in (None, folder)
        draft = self._saver.stage(folder, self._run_id if is_past_resumed else None)
        self._closing_steps.enter_context(self._left_open(draft, Path(self._run_dir(trial), name)))
        try:
            with local_files.folder_for(draft.staging) as local:
                self._write_added_files(draft, local)
                self._saver.save(draft, local, self._checkpoint_contents())
        except OSError:
            self._saver.discard(draft)
            raise

    def _write_added_files(self, draft: Draft, local: Path) -> None:
        """All but the shards, through the methods that upstream calls, so that their overrides add theirs."""
        is_pushed = self.args.push_to_hub and self.args.hub_strategy != "end"
        needs_full_weights = is_pushed and self.accelerator.topology.layout.splits_model
        with self._saving_to(local, draft.staging if needs_full_weights else None, draft.written):
            self._save_model_for_checkpoint(str(local))
            self._update_trainer_state(draft.folder)
            if not self.args.save_only_model:
                self._save_training_state(str(local))
        with sharing_errors(self._cpu_group, saving=draft.folder):
            if self._cpu_group.rank == 0:
                self.state.save_to_json(str(local / TRAINER_STATE))

    def _write_training_state(self, output_dir: str, save_upstream: Callable[[], None]) -> None:
        if self._destination and Path(output_dir) == self._destination.local:
            return  # it goes into the shards
        if self.accelerator.topology.layout.splits_model:
            raise Refusal("A split model's optimizer is saved only as a part of a checkpoint. Call _save_checkpoint.")
        save_upstream()

    @contextlib.contextmanager
    def _left_open(self, draft: Draft, users_folder: Path) -> Iterator[None]:
        """From the start of a save until its overrides have returned. They write in `users_folder`."""
        folder = draft.folder
        cpu_group = self._cpu_group
        mark = folder.with_name(folders.OPEN + folder.name)
        is_marked = cpu_group.rank == 0 and self._adds_to_checkpoints and not draft.is_replacing
        is_apart = users_folder.resolve() != folder.resolve()
        with sharing_errors(cpu_group, saving=folder):
            if is_marked:
                mark.write_bytes(b"")
            if is_apart or (getattr(self.args, "async_save", False) and cpu_group.rank == 0):
                users_folder.mkdir(parents=True, exist_ok=True)
        try:
            yield
            if is_apart:
                self._users_files = local_files.UsersFiles(users_folder, folder, draft.added_files, cpu_group)
                self._users_files.send_new()
            cpu_group.any([False])  # the other ranks' overrides have returned too
        except BaseException:
            with contextlib.suppress(OSError):
                if is_marked:
                    mark.unlink()
            raise
        with sharing_errors(cpu_group, saving=folder):
            if is_marked:
                mark.unlink()
        best = self.state.best_model_checkpoint  # now, since `push_and_rotate` may run steps later

        def push_and_rotate() -> None:
            if self.args.push_to_hub:
                self._push_to_hub_from(folder)
            deleted = history.rotate(folder.parent, self.args.save_total_limit, best and Path(best).name)
            for twin in map(users_folder.with_name, deleted if is_apart else ()):
                if not folders.holds_save(twin):
                    delete_tree(twin)

        self._saver.once_saved(push_and_rotate)

    def _send_users_files(self) -> None:
        """Those that `on_save` has written. Collective."""
        users_files = self._users_files
        self._users_files = None
        if users_files is not None:
            users_files.send_new()
            delete_if_empty(users_files.local)

    def _push_to_hub_from(self, folder: Location) -> None:
        """Upstream pushes from a folder, and goes on reading it in the background."""
        if isinstance(folder, Path):
            return self._push_checkpoint(str(folder))
        is_busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if self.args.hub_strategy == "end" or (is_busy and not self.args.hub_always_push):
            return
        copies = Path(str(self.args.output_dir), "_for-hub")
        if not is_busy:
            delete_tree(copies)
        for name in files_in(folder):
            if self.args.hub_strategy != "every_save" or not name.startswith(f"{SHARDS}/"):
                copy_file(folder / name, copies / folder.name / name)
        self._push_checkpoint(str(copies / folder.name))

    def _named_optimizer(self) -> NamedOptimizer:
        assert self.optimizer is not None
        return NamedOptimizer(self.optimizer, self._placements_at_rest())

    def _update_trainer_state(self, folder: Location) -> None:
        """As upstream does before it saves: the best checkpoint's path, and the callbacks' state."""
        state = self.state
        best = folder.with_name(f"checkpoint-{state.best_global_step}")
        is_there = best == folder
        with sharing_errors(self._cpu_group, saving=folder):
            if self._cpu_group.rank == 0 and state.best_global_step and not is_there:
                is_there = folders.holds_save(best)
        if self._cpu_group.broadcast_object(is_there, 0):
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
            "step": self.state.global_step,
            "launch": self._launch_marks,
            **self._settings_at_start,
            "has_adapters": has_adapters(model),
            "ties": {name: placement.name for placement in saved for name in placement.names[1:]},
        }
        weights = {p.name: primary_boxes(placements, p, p.tensor) for p in saved}
        contents = CheckpointContents(manifest, {"model": weights}, {})
        if self._has_users_weights:
            manifest["has_users_weights"] = True
        elif not layout.splits_model and not has_adapters(model):
            contents.model_file = WEIGHTS  # rank 0 writes all tensors in full, so from_pretrained can read them too
        values: dict[str, Any] = {"modules": extra_states(model)}
        loader = self._training_loader
        if not self.args.save_only_model and loader is not None:
            contents.tensors["optimizer"], own = self._named_optimizer().own_share()
            everyones = {key: value for share, _ in gather_distinct(own, cpu_group) for key, value in share.items()}
            values |= self._training_values() | {"optimizer_state": everyones}
            contents.values[f"random-{cpu_group.rank:05}.json"] = capture_rng_states(loader)
            manifest |= self._describe_position(loader)
            if cpu_group.rank == 0 and (bookmark := loader.bookmark()):
                contents.values[BOOKMARK] = bookmark
        if cpu_group.rank == 0:
            contents.values["values.json"] = values
        return contents
