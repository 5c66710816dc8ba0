"""Starts a run in its folder, and loads the weights and the optimizer from the checkpoint that it resumes."""

import contextlib
import json
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from strategies.refusal import Refusal, refuse
from trainer_ext.checkpoints import changes, folders, history, local_files, resuming, trainer_format
from trainer_ext.checkpoints.manifest import TRAINER_STATE, Manifest, open_checkpoint
from trainer_ext.checkpoints.mixins.saving import CheckpointSaving
from trainer_ext.runtime.logs import logger
from trainer_ext.runtime.restarts import launch_marks
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.weights.errors import Damaged, sharing_errors
from trainer_ext.weights.remote import Location, RemotePath, locate
from trainer_ext.weights.state import has_adapters, learns_prompts, load_weights
from trainer_ext.weights.storage import SHARDS, StoredTensors
from trainer_ext.weights.values import read_json


class Resuming(CheckpointSaving):
    _run_folder: Location
    _download: tuple[Path, Location] | None = None  # the folder that stands for a URL, and that URL
    _resumed_best: Location | None = None  # the best checkpoint beside the URL that the run resumes from

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.train`. `resume_from_checkpoint="auto"` takes the newest checkpoint if there is one."""
        self._saver.wait()
        if learns_prompts(self.model) and self.accelerator.topology.layout.splits_model:
            raise Refusal(
                "peft runs a prompt encoder to save it, which needs the full model. Use LoRA, or don't split."
            )
        is_split = self.accelerator.topology.layout.splits_model
        if is_split and (self._may_save or resume_from_checkpoint):
            refuse(
                f"{method} handles the weights or the optimizer by itself, and here a rank has only a part of them. "
                "Have it call super() for those, and add only files of its own."
                for method in self._overrides_that_need_whole_state()
            )
        self._run_folder = self._checkpoints_of(trial)
        self._launch_marks = launch_marks(self._cpu_group)
        damaged: dict[Location, str] = {}
        with contextlib.closing(self._saver):
            while True:
                chosen = self._begin_run(resume_from_checkpoint, damaged)
                with self._resuming_from(chosen) as local:
                    try:
                        return super().train(local, trial, *args, **kwargs)
                    except Damaged as damage:  # behind a URL, tensors are checked only as they are loaded
                        has_begun = self._infinite_at_start is not None
                        if has_begun or not isinstance(chosen, RemotePath):
                            raise
                        damaged[chosen] = str(damage)
                        self._undo_start_of_training()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        manifest = self._resumed_manifest or {}
        if self._cpu_group.rank == 0 and (self._may_save or manifest):
            settings = changes.run_settings(args, getattr(dataloader, "dataset", None))
            self._settings_at_start = {"model": changes.model_settings(self.model), "settings": settings}
            self._warn_of_changes(changes.differences(manifest.get("settings", {}), settings))
        return values

    def _begin_run(self, resume_from_checkpoint: Any, damaged: dict[Location, str]) -> Location | None:
        """Claim the folder, and choose the checkpoint to go on from."""
        cpu_group = self._cpu_group
        run_dir = self._run_folder
        if self._may_save:
            self._saver.open(run_dir)
        chosen = resuming.choose_checkpoint(
            resume_from_checkpoint, run_dir, self._launch_marks, cpu_group, self._may_save, damaged
        )
        self._resumed_folder = self._resumed_manifest = self._resumed_best = None
        self._run_id = uuid.uuid4().hex
        if chosen:
            self._resume_from(chosen)
        with sharing_errors(cpu_group, saving=run_dir):
            if self._may_save and cpu_group.rank == 0:
                history.mark_present_run(run_dir, self._run_id, history.newest_first(run_dir))
        return chosen

    def _resume_from(self, folder: Location) -> None:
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

    @contextlib.contextmanager
    def _resuming_from(self, folder: Location | None) -> Iterator[str | None]:
        """Gives upstream's `resume_from_checkpoint`."""
        if not isinstance(folder, RemotePath):
            yield str(folder) if folder else None
            return
        with self._downloaded(folder, self._resumed_manifest, self._reads_from_checkpoints) as local:
            with sharing_errors(self._cpu_group):
                # Upstream would look for the best checkpoint on the disk, and forget it.
                state = json.loads((local / TRAINER_STATE).read_bytes())
                if best := state.pop("best_model_checkpoint", None):
                    beside = folder.with_name(Path(best).name)
                    self._resumed_best = beside if folders.holds_save(beside) else None
                (local / TRAINER_STATE).write_text(json.dumps(state))
            if self._resumed_manifest is None:
                self._resumed_folder = local
            yield str(local)

    @contextlib.contextmanager
    def _downloaded(self, folder: Location, manifest: Manifest | None, with_users_files: bool) -> Iterator[Path]:
        outer = self._download
        with local_files.folder_for(folder) as local:
            with sharing_errors(self._cpu_group):
                if local != folder:
                    local_files.download(folder, manifest, local, with_users_files)
            self._download = (local, folder) if manifest else None
            try:
                yield local
            finally:
                self._download = outer

    def _source_of(self, checkpoint: str) -> Location:
        local, source = self._download or (None, None)
        return source if source and Path(checkpoint) == local else Path(checkpoint)

    def _start_of_training(self) -> tuple[int, int]:
        if self._resumed_best is not None:
            self.state.best_model_checkpoint = str(self._resumed_best)
        return super()._start_of_training()

    def _best_folder(self) -> Location:
        """The state has its URL without the credentials."""
        best = str(self.state.best_model_checkpoint)
        known = self._run_folder / Path(best).name, self._resumed_best
        return next((folder for folder in known if folder and str(folder) == best), None) or locate(best)

    def _read_best_weights(self, load_upstream: Callable[[str], None]) -> None:
        best = self._best_folder()
        with self._downloaded(best, open_checkpoint(best, self._cpu_group, verifies=False), False) as local:
            self._read_weights(str(local), lambda: load_upstream(str(local)))

    def _after_best_model(self) -> None:
        if self._may_save and self.args.save_total_limit == 1 and self.state.best_model_checkpoint is not None:
            best = self._best_folder()
            with sharing_errors(self._cpu_group):
                if self._cpu_group.rank == 0 and best.parent.resolve() == self._run_folder.resolve():
                    history.keep_only(best)

    def _read_weights(self, checkpoint: str, load_upstream: Callable[[], None]) -> None:
        local = Path(checkpoint)
        folder = self._source_of(checkpoint)
        placements = self._placements_at_rest()
        # Otherwise it is the best checkpoint, at the end of training, and its files have not been verified yet.
        is_resuming = folder == self._resumed_folder and self._infinite_at_start is None
        manifest = open_checkpoint(folder, self._cpu_group, verifies=not is_resuming)
        if manifest is None:
            require(Feature.RESUMING_STOCK)
        with sharing_errors(self._cpu_group):
            saved = changes.saved_model_settings(local, manifest, self.model) if is_resuming else {}
            changed = changes.differences(saved, changes.model_settings(self.model))
            misfits = [text for key, text in changed.items() if not changes.is_tunable(key)]
            if manifest is None and learns_prompts(self.model):
                load_upstream()
            elif manifest is None:
                trainer_format.load_upstream_weights(local, self.model, placements, misfits)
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
        folder = self._source_of(checkpoint)
        optimizer = self._named_optimizer()
        with sharing_errors(self._cpu_group):
            if self._resumed_manifest is None:
                trainer_format.load_upstream_optimizer(Path(checkpoint), optimizer, self.lr_scheduler)
                return
            values = read_json(folder / SHARDS / "values.json")
            optimizer.load(values["optimizer"], StoredTensors(folder, "optimizer"), values["optimizer_state"], folder)
            self.lr_scheduler.load_state_dict(values["scheduler"])
            if self.accelerator.scaler is not None and values["loss_scale"]:
                self.accelerator.scaler.load_state_dict(values["loss_scale"])

    def _warn_of_changes(self, changed: dict[str, str]) -> None:
        if changed and self._cpu_group.rank == 0:
            logger.warning(f"This run differs from the one in {self._resumed_folder}: {'; '.join(changed.values())}.")
