"""Runs a step whose loss is a user's own, which may read on some ranks only, run backward, or read gradients."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from strategies import compat
from strategies.modules.patches import Patches
from strategies.refusal import Refusal
from trainer_ext.model.guards.calls import ModelCalls
from trainer_ext.model.guards.weight_view import WeightView
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.runtime.callers import users_line
from trainer_ext.training.state import StepState

_ENDS_STEP = "ends its step"


class OpenStep(Protocol):
    """What is needed of `Steps`."""

    calls: ModelCalls
    state: StepState
    is_open: bool

    @property
    def is_at_last_micro_batch(self) -> bool: ...
    def begin(self) -> None: ...
    def close(self) -> None: ...
    def finish(self) -> object: ...


class UsersStep:
    def __init__(
        self, steps: OpenStep, frozen: Callable[[], list[ParallelModel]], optimizer: Callable[[], Any]
    ) -> None:
        self.steps = steps
        self.calls = steps.calls
        self.parallel = steps.calls.parallel
        self.lockstep = steps.calls.lockstep
        self.view = WeightView(lambda: [self.parallel, *frozen()], optimizer, self.complete_gradients)
        self.view.learn_parameters()
        self._looking = contextlib.ExitStack()  # open while a `training_step` may look at the gradients

    def voting(self) -> contextlib.AbstractContextManager[None]:
        return self.lockstep.voting(self.calls.forward_needs_replicas or self.calls.backward_needs_replicas)

    def train(self, training_step: Callable[[], Tensor], is_overridden: bool) -> Tensor:
        """One micro-batch, without a pipeline."""
        state = self.steps.state
        assert state.backward is not None and state.batch is not None
        state.backward = functools.partial(self._backward, state.backward, is_overridden)
        state.complete_gradients = self.complete_gradients
        self.calls.num_calls = 0
        with self.voting():
            with _WeightlessBackward() if state.batch.is_padding else contextlib.nullcontext(), self._looking:
                loss = training_step()
            if self.steps.is_open:  # or `complete_gradients` has said so
                self.lockstep.leave(_ENDS_STEP)
        return loss

    def predict(self, prediction_step: Callable[[], Any]) -> Any:
        """Without a pipeline."""
        with self.voting():
            result = prediction_step()
            self.lockstep.leave(_ENDS_STEP)
        return result

    def complete_gradients(self) -> None:
        """For code that reads a gradient in the middle of a step."""
        steps = self.steps
        layout = self.calls.layout
        if not steps.is_open:
            return
        if layout.pipeline > 1 or (layout.num_replicas > 1 and not steps.is_at_last_micro_batch):
            raise Refusal(
                f"{users_line()} reads a gradient before the step's last micro-batch has run, when no rank has one "
                "process's sum. Read it in the callback on_pre_optimizer_step, and clip with max_grad_norm."
            )
        with self.calls.unguarded():
            if steps.is_at_last_micro_batch:  # ranks that read nothing do the same next
                self.lockstep.leave(_ENDS_STEP)
                steps.finish()
            else:
                self.lockstep.meet("reads a gradient")
                steps.close()

    def _backward(self, backward: Callable[..., None], may_look: bool, loss: Tensor, **kwargs: Any) -> None:
        self._stop_looking()
        with self.calls.unguarded():
            if not self.calls.num_calls and not self.calls.forward_needs_replicas:
                self.parallel.skip_forward(self.parallel.chunks[0])
            self.lockstep.leave("runs backward")
        backward(loss, **kwargs)
        if may_look:
            self._looking.enter_context(self.view.active(leaves_graphs_alone=True))
            patches = self._looking.enter_context(Patches())
            for module in {self.parallel.model, self.parallel.split.structure.base}:
                patches.keep(module.register_forward_pre_hook(self._before_next_call, prepend=True), "ends the view")

    def _before_next_call(self, *_: Any) -> None:
        self._stop_looking()
        with self.calls.unguarded():  # a look at the weights releases them
            self.parallel.gather_root_weights(self.parallel.chunks[0])

    def _stop_looking(self) -> None:
        self._looking.close()
        if self.steps.is_open:
            return
        if self.calls.layout.num_replicas > 1:
            raise Refusal(
                f"training_step has read the gradients, and goes on at {users_line()}. It got the sum of all replicas' "
                "micro-batches, where one process would show it one. Take an activation's gradient with "
                "torch.autograd.grad, or use a layout with one replica, such as tensor parallelism."
            )
        with self.calls.unguarded():
            self.steps.begin()


class _WeightlessBackward(TorchFunctionMode):
    """For a padding batch. A `backward` that the loss starts itself runs all its collectives, from a zero gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            with torch.enable_grad():  # an autograd function's forward may be the caller
                args = (compat.tree_map_only(Tensor, lambda root: root * 0, args[0]), *args[1:])
        return func(*args, **kwargs or {})
