"""Where checkpoints meet `Trainer`'s loop."""

import contextlib
import dataclasses
import functools
import math
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from strategies.refusal import Refusal
from trainer_ext.checkpoints import changes, history, resuming, trainer_format
from trainer_ext.checkpoints.divergence import Divergence
from trainer_ext.checkpoints.manifest import TRAINER_STATE, Manifest, open_checkpoint
from trainer_ext.checkpoints.model_saving import ModelSaving
from trainer_ext.checkpoints.optimizer_state import NamedOptimizer
from trainer_ext.checkpoints.position import Position, TrainingLoader, capture_rng_states
from trainer_ext.checkpoints.preemption import SaveOnSigterm, shield_workers
from trainer_ext.checkpoints.saving import Contents, Saver
from trainer_ext.runtime.logs import logger
from trainer_ext.training.callbacks import CallbackSync
from trainer_ext.weights.errors import together
from trainer_ext.weights.index import gather_distinct
from trainer_ext.weights.pretrained import WEIGHTS
from trainer_ext.weights.state import (
    extra_states,
    has_adapters,
    learns_prompts,
    load_weights,
    primary_boxes,
    saved_names,
)
from trainer_ext.weights.storage import SHARDS, StoredTensors
from trainer_ext.weights.values import encode, read_json

_SKIPS_SHORT_STEPS = transformers.__version__.startswith("5.26.")


class _EpochLength(int):
    """transformers 5.26 updates after a short step only where its count of micro-batches equals this.

    Which steps are short depends on the number of replicas, so each must end in an update, as from 5.27 on.
    """

    is_step_ending: Callable[[], bool]

    def __new__(cls, length: int, is_step_ending: Callable[[], bool]) -> "_EpochLength":
        self = super().__new__(cls, length)
        self.is_step_ending = is_step_ending
        return self

    def __eq__(self, count: object) -> bool:
        return self.is_step_ending()


class Checkpointing(ModelSaving):
    _is_step_ending: Callable[[], bool]
    _callback_sync: CallbackSync

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        topology = self.accelerator.topology
        self._cpu_group = topology.cpu_world
        self._saver = Saver(topology, getattr(self.args, "async_save", False))
        self._preemption: Any = contextlib.nullcontext()
        if self.args.enable_jit_checkpoint:
            self._preemption = SaveOnSigterm.replace_upstream(self, self._cpu_group)
        self._launch_marks: list[str] = []
        self._resumed_folder: Path | None = None
        self._resumed: Manifest | None = None  # None also for the upstream Trainer's
        self._run = ""  # names the run in its checkpoints, through all its resumptions
        self._described: Manifest = {}  # as training began, which is when a resume compares it
        self._divergence: Divergence | None = None
        self._has_diverged = False
        self._loader: TrainingLoader | None = None
        self._step_shift = 0  # steps by which earlier global batch sizes put the run ahead of the present one

    def wait_for_checkpoint(self) -> None:
        """With `async_save`, block until the last checkpoint is on disk. `train` does before it returns."""
        self._saver.wait()

    # Overrides of Trainer's public methods.

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.train`. `resume_from_checkpoint="auto"` takes the newest checkpoint if there is one."""
        self._saver.wait()
        if learns_prompts(self.model) and self.accelerator.topology.layout.splits_model:
            raise Refusal(
                "peft runs a prompt encoder to save it, which needs the full model. Use LoRA, or don't split."
            )
        self._divergence = None
        self._has_diverged = False
        with contextlib.closing(self._saver):
            chosen = self._begin_run(resume_from_checkpoint, Path(self._get_output_dir(trial)))
            with self._preemption:
                return super().train(chosen, trial, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.args.enable_jit_checkpoint:
            shield_workers(dataloader._source)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """After a change of the global batch, the epochs that are left take another number of steps."""
        num_epochs, steps_per_epoch, num_examples, num_samples, batch_size, num_batches, max_steps = (
            super().set_initial_training_values(args, dataloader)
        )
        self._loader = loader = TrainingLoader(dataloader, lambda: self.state.global_step, None)
        self._data = resuming.describe_data(loader, self._train_batch_size, batch_size)
        self._step_shift = 0
        self._is_epoch_resumed = self._resumed_folder is not None
        if self._resumed_folder is not None:
            with together(self._cpu_group):
                resumed = resuming.read_resumption(self._resumed_folder, self._resumed, self._data, loader, args)
            self._loader = loader = TrainingLoader(dataloader, loader.get_step, resumed)
            self._step_shift = resuming.step_shift(
                self._resumed_folder, self._resumed, self._data, loader, args, steps_per_epoch
            )
            if args.max_steps < 0:
                max_steps += self._step_shift
            elif loader.has_length:  # the loop ends at max_steps, however many epochs that takes
                num_epochs = max(math.ceil((max_steps - self._step_shift) / steps_per_epoch), num_epochs)
        if args.enable_jit_checkpoint:
            shield_workers(loader._source)
        if self._cpu_group.rank == 0 and (self._may_save or self._resumed):
            settings = changes.run_settings(args, getattr(dataloader, "dataset", None))
            self._described = {"model": changes.model_settings(self.model), "settings": settings}
            self._say_changes(changes.differences((self._resumed or {}).get("settings", {}), settings))
        return num_epochs, steps_per_epoch, num_examples, num_samples, batch_size, num_batches, max_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A `TrainingLoader` finds its place by itself."""
        return dataloader

    # Overrides of Trainer's private methods. A test checks each against upstream.

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        if self.control.should_log:  # which reads the norm from the device anyway
            is_suspect = grad_norm is not None and not math.isfinite(grad_norm)
            if self._cpu_group.any([is_suspect])[0]:
                self._stops_if_diverged()
        work = functools.partial(super()._maybe_log_save_evaluate, tr_loss, grad_norm, *args, **kwargs)
        self._preemption.between_steps(work, self) if self.args.enable_jit_checkpoint else work()

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._stops_if_diverged():
            return
        run_dir = Path(self._get_output_dir(trial))
        folder = run_dir / f"checkpoint-{self.state.global_step}"
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._staging = staging = self._saver.stage(folder)
        try:
            self._staged = {}
            self.save_model(str(staging), _internal_call=True)
            self._update_state(folder)
            best = self.state.best_model_checkpoint

            def tidy_up() -> None:
                if self.args.push_to_hub:
                    self._push_from_checkpoint(str(folder))
                history.rotate(run_dir, self.args.save_total_limit, best)

            with together(self._cpu_group, saving=folder):
                if self._cpu_group.rank == 0:
                    self.state.save_to_json(str(staging / TRAINER_STATE))
            self._saver.save(staging, folder, self._contents(), tidy_up)
        except OSError:
            self._saver.discard(staging)
            raise
        finally:
            self._staging = None
            if not self.is_in_train:
                self._saver.close()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        folder = Path(resume_from_checkpoint)
        placements = self._placements_at_rest()
        is_resuming = folder == self._resumed_folder and self._divergence is None  # so it was checked just now
        manifest = open_checkpoint(folder, self._cpu_group, verifies=not is_resuming)
        with together(self._cpu_group):
            saved = changes.saved_model_settings(folder, manifest, self.model) if is_resuming else {}
            changed = changes.differences(saved, changes.model_settings(self.model))
            misfits = [text for key, text in changed.items() if not changes.is_tunable(key)]
            if manifest is None and learns_prompts(self.model):
                super()._load_from_checkpoint(resume_from_checkpoint, model)
            elif manifest is None:
                trainer_format.load_upstream_weights(folder, self.model, placements, misfits)
            else:
                needs_all = not has_adapters(self.model)
                required = [p for p in placements if needs_all or p.tensor.requires_grad]
                load_weights(StoredTensors(folder, "model"), placements, required, folder, misfits)
                for name, state in read_json(folder / SHARDS / "values.json")["modules"].items():
                    self.accelerator.get_parallel().model.get_submodule(name).set_extra_state(state)
        self._say_changes(changed)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        assert checkpoint is not None and self.lr_scheduler is not None
        folder = Path(checkpoint)
        optimizer = self._named_optimizer()
        with together(self._cpu_group):
            if self._resumed is None:
                trainer_format.load_upstream_optimizer(folder, optimizer, self.lr_scheduler)
                return
            values = read_json(folder / SHARDS / "values.json")
            optimizer.load(values["optimizer"], StoredTensors(folder, "optimizer"), values["optimizer_state"], folder)
            self.lr_scheduler.load_state_dict(values["scheduler"])
            if self.accelerator.scaler is not None and values["loss_scale"]:
                self.accelerator.scaler.load_state_dict(values["loss_scale"])

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **kwargs)
        self.state.train_batch_size = self._train_batch_size
        assert self._loader is not None
        position = self._loader.position()
        return position.epoch, position.num_steps * self.args.gradient_accumulation_steps

    def _run_epoch(self, *args: Any, **loop: Any) -> None:
        loader = self._loader
        state = self.state
        accumulation = self.args.gradient_accumulation_steps
        assert loader is not None
        self._divergence = self._divergence or Divergence(self._placements_at_rest())
        if self._may_save and not self.args.save_only_model:
            encode(self._training_values())  # what cannot be saved is refused now, not after the work
        if self._is_epoch_resumed:
            self._is_epoch_resumed = False
            if state.global_step >= state.max_steps:
                self.control.should_training_stop = True
                return
            if loader.has_length:
                num_left = loader.num_batches_after(loader.position())
                loop["steps_in_epoch"] = loop["steps_trained_in_current_epoch"] + num_left
                loop["num_update_steps_per_epoch"] = math.ceil(loop["steps_in_epoch"] / accumulation)
            if self._resumed is not None:
                unlogged = self._resumed["unlogged_loss"]
                self._tr_loss += unlogged["sum"]
                self._total_loss_scalar = -unlogged["sum"]
                self._globalstep_last_logged = unlogged["since_step"]
            loader.begin_resuming()
        if _SKIPS_SHORT_STEPS:
            loop["steps_in_epoch"] = _EpochLength(loop["steps_in_epoch"], self._is_step_ending)
        with contextlib.closing(loader):
            super()._run_epoch(*args, **loop | {"train_dataloader": loader})

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        assert self._loader is not None
        self._loader.stop_workers()
        self._saver.wait()
        self._stops_if_diverged()
        return super()._finalize_training(*args, **kwargs)

    # Ours.

    @property
    def _may_save(self) -> bool:
        return self.args.save_strategy != "no" or self.args.enable_jit_checkpoint

    def _begin_run(self, given: Any, run_dir: Path) -> str | None:
        """Take the folder, and choose the checkpoint to go on from."""
        cpu_group = self._cpu_group
        if self._may_save:
            self._saver.open(run_dir)
        self._launch_marks = resuming.launch_marks(cpu_group)
        chosen = resuming.choose_checkpoint(given, run_dir, self._launch_marks, cpu_group, self._may_save)
        self._resumed_folder = folder = Path(chosen) if chosen else None
        self._resumed = open_checkpoint(folder, cpu_group, verifies=False) if folder else None
        if folder and not ("position" in self._resumed if self._resumed else (folder / "optimizer.pt").exists()):
            raise Refusal(
                f"{folder} holds only weights, as save_only_model leaves them, so training cannot go on as it was. "
                f"To start anew from them, load what `trainer-ext export {folder} OUT` writes."
            )
        self._run = (self._resumed or {}).get("run", "") if folder else uuid.uuid4().hex
        with together(cpu_group, saving=run_dir):
            if self._may_save and cpu_group.rank == 0:
                history.mark_present_run(run_dir, self._run, history.newest_first(run_dir))
        return chosen

    def _say_changes(self, changed: dict[str, str]) -> None:
        if changed and self._cpu_group.rank == 0:
            logger.warning(f"This run differs from the one in {self._resumed_folder}: {'; '.join(changed.values())}.")

    def _stops_if_diverged(self) -> bool:
        """No update brings such weights back. Collective."""
        if self._divergence and not self._has_diverged:
            name = self._divergence.find(self._placements_at_rest(), self._cpu_group)
            self._has_diverged = name is not None
            if name and self._cpu_group.rank == 0:
                logger.error(
                    f"After step {self.state.global_step}, {name} is no longer finite. Training stops, and saves no "
                    "more checkpoints, so the last good one is kept. Try a lower learning_rate, or check the data."
                )
        self.control.should_training_stop |= self._has_diverged
        return self._has_diverged

    def _named_optimizer(self) -> NamedOptimizer:
        assert self.optimizer is not None
        return NamedOptimizer(self.optimizer, self._placements_at_rest())

    def _update_state(self, folder: Path) -> None:
        state = self.state
        callbacks = [*self.callback_handler.callbacks, self.control]
        best = folder.with_name(f"checkpoint-{state.best_global_step}")
        if self._cpu_group.broadcast_object(best == folder or best.exists(), 0):
            state.best_model_checkpoint = str(best)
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

    def _contents(self) -> Contents:
        model: Any = self.model
        placements = self._placements_at_rest()
        cpu_group = self._cpu_group
        layout = self.accelerator.topology.layout
        names = cpu_group.broadcast_object(saved_names(model, placements) if cpu_group.rank == 0 else None, 0)
        saved = [placement for placement in placements if placement.name in names]
        manifest: dict[str, Any] = {
            "layout": dataclasses.asdict(layout),
            "run": self._run,
            "launch": self._launch_marks,
            **self._described,
            "has_adapters": has_adapters(model),
            "ties": {name: placement.name for placement in saved for name in placement.names[1:]},
        }
        weights = {p.name: primary_boxes(placements, p, p.tensor) for p in saved}
        contents = Contents(manifest, {"model": weights}, {}, self._staged)
        if not layout.splits_model and not has_adapters(model):
            contents.model_file = WEIGHTS  # rank 0 writes all tensors in full, so from_pretrained can read them too
        values: dict[str, Any] = {"modules": extra_states(model)}
        if not self.args.save_only_model and self._loader is not None:
            contents.tensors["optimizer"], own = self._named_optimizer().own_share()
            everyones = {key: value for share, _ in gather_distinct(own, cpu_group) for key, value in share.items()}
            values |= self._training_values() | {"optimizer_state": everyones}
            contents.values[f"random-{cpu_group.rank:05}.json"] = capture_rng_states(self._loader)
            manifest |= {
                "position": dataclasses.asdict(self._position(self._loader)),
                "data": self._data | {"step_shift": self._step_shift},
                "unlogged_loss": {"sum": self._tr_loss.item(), "since_step": self._globalstep_last_logged},
            }
        if cpu_group.rank == 0:
            contents.values["values.json"] = values
        return contents

    def _position(self, loader: TrainingLoader) -> Position:
        position = loader.position()
        if not (position.is_spent or self.control.should_epoch_stop):
            return position
        return (
            dataclasses.replace(position, is_spent=True)
            if self._callback_sync.is_in_epoch
            else Position(position.epoch + 1)
        )
