"""`enable_jit_checkpoint`: SIGTERM on any rank saves at the end of the step, and ends training.
An evaluation between steps is broken off for it.

The upstream callback saves on the rank that got the signal, in the middle of a step if need be.
"""

import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState

from strategies.mesh.collectives import Group
from trainer_ext.upstream import internals


class _Preempted(Exception):
    pass


class SaveOnSigterm(TrainerCallback):
    def __init__(self, cpu_group: Group) -> None:
        self.cpu_group = cpu_group
        self._is_signalled = self._is_stopping = False
        self._may_interrupt = False
        self._previous_handler: Any = None

    @classmethod
    def replace_upstream(cls, trainer: Trainer, cpu_group: Group) -> "SaveOnSigterm":
        upstream: Any = trainer.pop_callback(internals.JITCheckpointCallback)
        upstream.on_train_end(trainer.args, trainer.state, trainer.control)  # gives the signal back
        trainer.add_callback(own := cls(cpu_group))
        return own

    def __enter__(self) -> None:
        self._is_signalled = self._is_stopping = False
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("Only the main thread gets signals. With enable_jit_checkpoint, call train() there.")
        self._previous_handler = signal.signal(signal.SIGTERM, self._note_signal)

    def __exit__(self, *error: Any) -> None:
        signal.signal(signal.SIGTERM, self._previous_handler or signal.SIG_DFL)

    def between_steps(self, log_save_evaluate: Callable[[], None], trainer: Trainer) -> None:
        """Runs the loop's work between two steps, without the rest of its evaluation once the signal has come."""
        self._may_interrupt = trainer.control.should_evaluate
        try:
            log_save_evaluate()
        except _Preempted:
            self._may_interrupt = False
            self._stop(trainer.control)
            log_save_evaluate()
            self.on_epoch_end(trainer.args, trainer.state, trainer.control)  # which may have passed
        finally:
            self._may_interrupt = False

    def on_prediction_step(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._may_interrupt and self.cpu_group.any([self._is_signalled])[0]:
            raise _Preempted

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.cpu_group.any([self._is_signalled])[0]:
            self._stop(control)

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._is_stopping:
            control.should_save = control.should_evaluate = False
            # A run that ends with a best checkpoint and save_total_limit=1 deletes every other one.
            state.best_model_checkpoint = None

    def _stop(self, control: TrainerControl) -> None:
        self._is_stopping = control.should_save = control.should_training_stop = True
        control.should_evaluate = False  # SIGKILL is on its way

    def _note_signal(self, *_: Any) -> None:
        self._is_signalled = True


def shield_workers(loader: object) -> None:
    """Launchers signal a rank's whole process group, and the step cannot end if the loader's workers die."""
    is_shielded = getattr(getattr(loader, "worker_init_fn", None), "func", None) is _obey_parent_alone
    if isinstance(loader, DataLoader) and hasattr(signal, "sigwaitinfo") and not is_shielded:
        loader.worker_init_fn = functools.partial(_obey_parent_alone, os.getpid(), loader.worker_init_fn)


def _obey_parent_alone(parent: int, initialize: Any, worker: int) -> None:
    def await_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=await_parent, daemon=True).start()
    if initialize is not None:
        initialize(worker)
