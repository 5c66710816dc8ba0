"""Synchronises `TrainerControl` across ranks, so that all stop, save or evaluate when a callback asks on one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler

from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.training.state import StepState

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
# Events that all ranks reach together. A subclass may log on one rank alone, so on_log is not among them.
_COLLECTIVE = ("on_train_begin", "on_epoch_begin", "on_step_end", "on_epoch_end", "on_evaluate", "on_save")
_WITHIN_STEP = ("on_step_begin", "on_substep_end")
_AROUND_UPDATE = ("on_pre_optimizer_step", "on_optimizer_step", "on_step_end")


def _runs_within_steps(handler: CallbackHandler) -> bool:
    return _listens(handler.callbacks, _WITHIN_STEP)


def may_decide(trainer: Trainer) -> bool:
    """Whether this rank could end the step with other flags than the rest. transformers' own flow is alike on all."""
    others = [
        each for each in trainer.callback_handler.callbacks if type(each).__module__ != TrainerCallback.__module__
    ]
    return _listens(others, _AROUND_UPDATE) or any(getattr(trainer.control, name) for name in _FLAGS)


def _users_events(callbacks: list[Any]) -> set[str]:
    """TRL's callbacks count as a user's, since they are written for whole weights too."""
    users = [each for each in callbacks if not type(each).__module__.startswith(("transformers.", "trainer_ext."))]
    return {name for name in vars(TrainerCallback) if name.startswith("on_") and _listens(users, (name,))}


def _listens(callbacks: list[Any], events: tuple[str, ...]) -> bool:
    return any(
        getattr(getattr(callback, event, None), "__func__", None) is not getattr(TrainerCallback, event)
        for callback in callbacks
        for event in events
    )


class CallbackSync:
    """Stands in for the callback handler's `call_event`. `before_event` is the trainer's own part in an event."""

    def __init__(
        self,
        handler: CallbackHandler,
        get_parallel: Callable[[], ParallelModel],
        step_state: StepState,
        before_event: Callable[[str], None],
        showing_whole_model: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.handler = handler
        self.call_event = handler.call_event
        self.get_parallel = get_parallel
        self.before_event = before_event
        self.showing_whole_model = showing_whole_model
        self._callbacks: list[Any] = []
        self._users_events: set[str] = set()  # those that the user's among `_callbacks` listen to
        self.expects_report = False  # all ranks are about to log the upstream loop's loss or metrics
        self.is_in_epoch = False
        self._step_state = step_state
        self._late_flags: set[str] = set()

    def __call__(
        self, event: str, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl:
        logs = kwargs.get("logs", {})
        is_report = self.expects_report and any(key == "loss" or key.endswith("_runtime") for key in logs)
        if is_report:
            self.expects_report = False
            self._take_logs_from_last_stage(state, logs)
        elif event in ("on_epoch_begin", "on_epoch_end"):
            self.is_in_epoch = event == "on_epoch_begin"
        self.before_event(event)
        skips_sync = event == "on_step_end" and self._defer_late_flags(control)
        if self.handler.callbacks != self._callbacks:
            self._callbacks = list(self.handler.callbacks)
            self._users_events = _users_events(self._callbacks)
        if event in self._users_events:
            with self.showing_whole_model():
                control = self.call_event(event, args, state, control, **kwargs)
        else:
            control = self.call_event(event, args, state, control, **kwargs)
        if (
            is_report
            or (event in _COLLECTIVE and not skips_sync)
            or (event == "on_substep_end" and self._step_state.has_callbacks_within)
        ):
            self._sync_flags(control)
        return control

    def _defer_late_flags(self, control: TrainerControl) -> bool:
        """Whether this step can skip the all-reduce of the flags.

        The ranks decided that as backward ended. A flag that a signal handler has set since waits for the next step.
        """
        skips_sync = not self._step_state.needs_agreement and self.get_parallel().topology.world.size > 1
        flags = self._late_flags | {name for name in _FLAGS if getattr(control, name)}
        for name in flags:
            setattr(control, name, not skips_sync)
        self._late_flags = flags if skips_sync else set()
        self._step_state.has_late_flags = bool(self._late_flags)
        return skips_sync

    def _sync_flags(self, control: TrainerControl) -> None:
        """After a micro-batch this makes the replicas wait, so there it starts only once a callback needs it."""
        own = [_runs_within_steps(self.handler), *(bool(getattr(control, flag)) for flag in _FLAGS)]
        self._step_state.has_callbacks_within, *flags = self.get_parallel().topology.cpu_world.any(own)
        for name, is_set in zip(_FLAGS, flags, strict=True):
            setattr(control, name, is_set)

    def _take_logs_from_last_stage(self, state: TrainerState, logs: dict[str, Any]) -> None:
        """Only the last stage reaches the end of the loss, where a subclass collects what it logs."""
        parallel = self.get_parallel()
        topology = parallel.topology
        if topology.pipeline.size > 1:
            logs.update(topology.cpu_model.broadcast_object(logs, parallel.reporter))
            state.log_history[-1].update(logs)
