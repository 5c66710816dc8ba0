"""Runs the trainer's step functions, which are written for one process, on a layout.

The upstream loop hands over one micro-batch at a time. Without a pipeline each runs at once; with one they
wait for the step's last, and then run as the schedule says. Either way the step's full loss is
reported with its last micro-batch, the same on all ranks.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from strategies.modules.known_code import is_known_function
from strategies.refusal import Refusal
from strategies.tensors.host_copy import forget_values
from trainer_ext.model.guards.calls import ModelCalls
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.training.accelerator import ReplicaAccelerator
from trainer_ext.training.callbacks import may_decide
from trainer_ext.training.data.batch_copy import fresh_copy
from trainer_ext.training.data.dataloader import LoaderIterator
from trainer_ext.training.overrides import UserOverrides
from trainer_ext.training.pipeline.all_stages import AllStagesForward
from trainer_ext.training.pipeline.runner import Pipeline
from trainer_ext.training.replica_trial import ReplicaTrial
from trainer_ext.training.state import BatchInfo
from trainer_ext.training.step_loss import no_loss_yet, step_loss
from trainer_ext.training.users_step import UsersStep
from trainer_ext.upstream import activation_checkpointing
from trainer_ext.upstream.trainer import IGNORES_TP_SIZE

_NO_CONTEXT = contextlib.nullcontext()


class _LossIsKnown(BaseException):
    """Ends a trial's micro-batch. It is not an `Exception`, so that a handler in the user's step lets it pass."""


class Steps:
    def __init__(
        self,
        trainer: Trainer,
        accelerator: ReplicaAccelerator,
        parallel: ParallelModel,
        overrides: UserOverrides,
        frozen: list[AllStagesForward],
        frozen_parallels: Callable[[], list[ParallelModel]],
    ) -> None:
        self.trainer = trainer
        self.accelerator = accelerator
        self.parallel = parallel
        self.overrides = overrides
        self.calls = ModelCalls(parallel)
        self.topology = parallel.topology
        self.state = accelerator.step_state
        self.batch_infos: list[BatchInfo] = []  # of the running step
        self.epoch_share: float | None = None  # how far through the epoch the step's last batch is
        self.pipeline = Pipeline(trainer, accelerator, self.calls, frozen) if parallel.plan.pipeline else None
        self._queue: list[Callable[[], Tensor]] = []  # the micro-batches that wait for the pipeline
        self._losses: dict[int, Tensor] = {}  # by micro-batch
        self._num_started = 0
        self.is_open = False  # between a step's first forward and the end of its gradient reduction
        self._is_as_one = False
        self.replica_trial = ReplicaTrial(trainer, parallel, accelerator.rng_tracker.replica)
        self.users = UsersStep(self, frozen_parallels, lambda: getattr(trainer, "optimizer", None))

    @property
    def is_next_the_last(self) -> bool:
        """Of the step's micro-batches."""
        return self._num_started + 1 == len(self.batch_infos)

    @property
    def is_at_last_micro_batch(self) -> bool:
        return self._num_started == len(self.batch_infos)

    def place_in_step(self) -> tuple[int, int]:
        """The number of this replica's latest micro-batch, and how many the step has."""
        return self._num_started - 1, len(self.batch_infos)

    def fetch(
        self, get_batch_samples: Callable[..., Any], iterator: LoaderIterator, count: int, device: torch.device
    ) -> tuple[list, Any]:
        """A step's micro-batches, and its items counted over all replicas."""
        self.abandon()
        padding_batches = []

        def real_batches() -> Iterator[Any]:
            for batch in iterator:
                assert iterator.info is not None
                self.batch_infos.append(iterator.info)
                self.state.batch = None
                if iterator.info.is_padding:
                    padding_batches.append(batch)
                else:
                    yield batch

        # An override may take fewer, and those read ahead would count as trained on.
        iterator.read_ahead = count if getattr(get_batch_samples, "__func__", None) is Trainer.get_batch_samples else 1
        with self.state.restored():
            self.state.shares_batches = True
            self.state.is_local = True
            self.state.batch = None
            batches, num_items = get_batch_samples(real_batches(), count, device)
            if padding_batches:  # an override may run the model, and the others may have a count to add up
                unused = get_batch_samples(iter(padding_batches), 1, device)[1]
                num_items = num_items if batches or unused is None else unused * 0
        if num_items is not None:
            own = torch.as_tensor(num_items, dtype=torch.float32, device=device).clone()
            num_items = self.topology.batch.all_reduce(own).wait().clamp(min=1)
        self._check_batches(len(batches) + len(padding_batches))
        with contextlib.suppress(TypeError, IndexError):  # a stream has no length
            self.epoch_share = None
            self.epoch_share = self.batch_infos[-1].num_read / len(iterator.loader.loader)  # type: ignore[arg-type]
        return [*batches, *padding_batches], num_items

    def train(
        self, training_step: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self._num_started == len(self.batch_infos):  # called outside the upstream loop
            self.batch_infos = [BatchInfo(self.topology.batch.size, is_padding=False)]
            self._num_started = 0
        index = self._num_started
        self._num_started += 1
        if not self.is_open:
            self.begin()
        is_last = self.is_at_last_micro_batch

        def step(batch: Any) -> Tensor:
            return training_step(model, batch, *args, **kwargs)

        if self.pipeline is not None:
            inputs = self._prepared(self.pipeline, inputs, index)
            self._queue.append(lambda: step(fresh_copy(inputs)))
        with self._watching(step, inputs, index):
            if self.pipeline is None:
                self._run_unpipelined(functools.partial(step, inputs), index)
                if is_last and self.is_open:
                    self.finish()
            elif is_last:
                self._run_pipeline(self.pipeline)
        self.state.batch = self.batch_infos[index]  # the upstream loop goes on to count this batch's tokens
        if not is_last:
            return no_loss_yet(self.topology.device)
        losses = self._losses if self._is_reporter else {}
        self._queue = []
        self._losses = {}
        return step_loss(losses, self.trainer, self.topology)

    def predict(
        self, prediction_step: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self.pipeline is not None:
            inputs = self._prepared(self.pipeline, inputs, None)
        # The logits of a row that needs several ranks would fit on none.
        is_loss_only = kwargs.get("prediction_loss_only", args and args[0]) is True
        is_lazy = is_loss_only and self.topology.context.size > 1 and not (self.overrides.has_own_loss or self.is_open)
        loss = self.parallel.fast_paths.loss.without_logits() if is_lazy else contextlib.nullcontext()
        fast_paths = self.parallel.fast_paths.evaluating(self.overrides.reader, returns_outputs=not is_loss_only)
        with self.state.restored(), self.as_one_process(), fast_paths, loss:
            self.state.is_collecting = False
            if self.pipeline is None:
                with self.accelerator.rng_tracker.replica.active():
                    step = functools.partial(prediction_step, model, inputs, *args, **kwargs)
                    if self.overrides.has_unknown_loss:
                        step = functools.partial(self.users.predict, step)
                    return self.calls.run(self.parallel.chunks[0], step, is_guarded=self.overrides.has_own_loss)
            kind = getattr(prediction_step, "__name__", None), repr((args, kwargs))
            has_own_loss, is_users = self.overrides.has_own_loss, self.overrides.has_unknown_loss
            with self.users.voting() if is_users else _NO_CONTEXT:
                return self.pipeline.predict(
                    kind, lambda batch: prediction_step(model, batch, *args, **kwargs), inputs, has_own_loss, is_users
                )

    @contextlib.contextmanager
    def as_one_process(self) -> Iterator[None]:
        """Inside, the accumulation counts are those of the one process that a loss is written for."""
        trainer = self.trainer
        args = self.trainer.args
        steps = args.gradient_accumulation_steps
        averages_tokens = args.average_tokens_across_devices
        was_inside = self._is_as_one
        args.gradient_accumulation_steps = steps * (1 if was_inside else self.topology.batch.size)
        if IGNORES_TP_SIZE:  # the loss would be multiplied by the number of replicas
            args.average_tokens_across_devices = False
        self._is_as_one = True
        trainer.current_gradient_accumulation_steps = sum(info.num_real for info in self.batch_infos) or 1
        try:
            yield
        finally:
            args.gradient_accumulation_steps = steps
            args.average_tokens_across_devices = averages_tokens
            self._is_as_one = was_inside

    def holds(self, entry: dict[str, float]) -> bool:
        """Whether what the user's code logs now is dropped, or kept for later."""
        return self.replica_trial.is_running or (self.pipeline is not None and self.pipeline.holds(entry))

    def close(self) -> None:
        """Completes the gradients of the micro-batches so far. Any that follow add to them."""
        if self.is_open:
            self.is_open = False
            self.parallel.finish_step(())

    def go_on_from(self, earlier: "Steps") -> None:
        """Takes over the step that is under way."""
        self.batch_infos = earlier.batch_infos
        self.epoch_share = earlier.epoch_share
        self._losses = earlier._losses
        self._num_started = earlier._num_started

    def abandon(self) -> None:
        """Drop a step that a callback or an error broke off."""
        if self.is_open:
            self.close()
            self.parallel.model.zero_grad()
        self.parallel.produced = set()
        self.batch_infos = []
        self._queue = []
        self._losses = {}
        self._num_started = 0

    def begin(self) -> None:
        # The last backward may start the reduction only if it reaches each weight once.
        is_plain = not self.overrides.has_own_step and not (
            self.overrides.has_own_loss and activation_checkpointing.is_on(self.parallel.core)
        )
        if self.state.may_differ:
            self.parallel.agree_on_user_code()
        self.parallel.begin_step(len(self.batch_infos), reduces_early=is_plain)
        if self.overrides.handles_batches:
            forget_values()
        has_own_loss = self.overrides.has_own_loss
        has_code_within_step = has_own_loss or self.state.has_callbacks_within
        self.parallel.fast_paths.begin_step(has_own_loss, has_code_within_step, self.overrides.reader)
        if self._has_user_code:
            self.parallel.expect_user_code()
        self.is_open = True

    def _prepared(self, pipeline: Pipeline, inputs: Any, index: int | None) -> Any:
        """A trainer that generates its batch does so on all stages at once, before the pipeline starts."""
        if not pipeline.trl.is_online:
            return inputs
        with self.state.restored(), self.as_one_process():
            self.state.is_collecting = False
            self.state.batch = self.state.batch if index is None else self.batch_infos[index]
            with pipeline.together(index or 0), self.parallel.fast_paths.scoring(self.overrides.reader):
                return pipeline.trl.prepare_ahead(inputs, is_training=index is not None)

    def _check_batches(self, num_batches: int) -> None:
        if self.topology.batch.size == 1:
            self.batch_infos = self.batch_infos[-1:] * num_batches
        elif num_batches != len(self.batch_infos):
            raise Refusal(
                "With several replicas, get_batch_samples must return every batch that it takes, and no others. "
                "Filter the dataset instead."
            )
        elif self.batch_infos and self.batch_infos[0].num_read <= self.topology.batch.size:  # once an epoch
            firsts = self.topology.cpu_world.all_gather_object(self.batch_infos[0].first_indices)
            if any(indices != firsts[0] for indices in firsts):
                raise Refusal(
                    "The sampler gives the ranks different orders, so rows would be repeated and others dropped. "
                    "Seed its generator alike on all ranks, and don't split the data by rank."
                )

    def _run_micro_batch(self, step: Callable[[], Tensor], index: int, backward: Callable[..., None]) -> None:
        info = self.batch_infos[index]
        self.parallel.fast_paths.counts.is_real_batch = not info.is_padding
        num_calls = 0

        def weighted_backward(loss: Tensor, **kwargs: Any) -> None:
            nonlocal num_calls
            num_calls += 1
            if num_calls == 1:
                self.replica_trial.note(index, loss)
            with self.calls.unguarded():
                backward(loss * 0 if info.is_padding else loss, **kwargs)

        running = self.parallel.running
        recording = running.recording(index, info.is_padding) if running.is_needed else contextlib.nullcontext()
        with self.state.restored(), recording:
            self.state.backward = weighted_backward
            self.state.batch = info
            loss = step()
        if not num_calls and not self.topology.layout.is_plain:
            raise Refusal(
                "training_step must run backward through self.accelerator.backward(loss), which weights and sums it."
            )
        if not info.is_padding:
            self._losses[index] = loss.detach()

    def _run_unpipelined(self, step: Callable[[], Tensor], index: int) -> None:
        chunk = self.parallel.chunks[0]

        def backward(loss: Tensor, **kwargs: Any) -> None:
            if self.replica_trial.is_running:
                raise _LossIsKnown
            self.parallel.backward(chunk, loss, **kwargs)
            if self.overrides.has_own_step:  # which may go on to call the model again
                self.parallel.gather_root_weights(chunk)

        if self.overrides.has_unknown_loss and not self.topology.layout.is_plain:
            step = functools.partial(self.users.train, step, self.overrides.has_own_step)
        run = functools.partial(self._run_micro_batch, step, index, backward)
        with self.as_one_process(), self.parallel.fast_paths.active(), self.accelerator.rng_tracker.replica.active():
            self.calls.run(chunk, run, is_guarded=self.overrides.has_own_loss)

    def _run_pipeline(self, pipeline: Pipeline) -> None:
        while not self._attempt_pipeline(pipeline):
            self.begin()

    def _attempt_pipeline(self, pipeline: Pipeline) -> bool:
        """False if a stage lacked a tensor. The step has then been undone, and must run again."""

        def step(index: int) -> Tensor:
            losses: list[Tensor] = []
            self._run_micro_batch(self._queue[index], index, losses.append)
            return losses[0]

        rng_state = pipeline.rng.state
        restore_metrics = pipeline.trl.saved_metrics()
        voting: Any = _NO_CONTEXT
        if self.overrides.has_unknown_loss:
            voting = self.users.voting()
            pipeline.watch_loss_state()
        with self.as_one_process(), self.parallel.fast_paths.active(), voting:
            findings, logs = pipeline.train(step, len(self.batch_infos), self.overrides.has_own_loss)
        has_logs = self._is_reporter and bool(logs)
        changes = pipeline.loss_state.changes() if pipeline.loss_state and self._is_reporter else {}
        flags = findings.has_news, findings.needs_rerun, has_logs, bool(changes)
        has_findings, needs_rerun, has_logs, has_changes = self.finish(*flags, is_spoiled=findings.needs_rerun)
        if loss_state := pipeline.loss_state:
            pipeline.end_loss_state(changes, has_changes and not needs_rerun)
            if needs_rerun:
                loss_state.roll_back()
        if has_findings:
            pipeline.learn(findings)
        if needs_rerun:
            pipeline.rng.state = rng_state
            self._losses = {}
            restore_metrics()
        elif has_logs:
            for entry in self.topology.cpu_model.broadcast_object(logs, self.parallel.reporter):
                self.trainer.log(entry)
        return not needs_rerun

    def _watching(self, step: Callable[[Any], Tensor], inputs: Any, index: int) -> contextlib.AbstractContextManager:
        """Around the step's last micro-batch. The trial repeats that, or all that a pipeline runs with it."""
        trial = self.replica_trial
        if not (self.is_at_last_micro_batch and trial.is_due()):
            return _NO_CONTEXT

        def run_again(batch: Any = None) -> None:
            losses = self._losses
            self._losses = {}
            with self.parallel.fast_paths.counts.uncounted():
                self.begin()
                if self.pipeline is not None:
                    self._run_pipeline(self.pipeline)
                else:
                    with contextlib.suppress(_LossIsKnown):
                        self._run_unpipelined(functools.partial(step, batch), index)
                    self.finish()
            self._losses = losses

        if self.pipeline is not None:
            return trial.watching(self._has_user_code, run_again)
        return trial.watching_batch(self._has_user_code, run_again, inputs)

    @property
    def _has_user_code(self) -> bool:
        return self.overrides.has_unknown_loss or self.parallel.fast_paths.code.is_present

    @property
    def _is_reporter(self) -> bool:
        return self.topology.cpu_model.rank == self.parallel.reporter

    def finish(self, *flags: bool, is_spoiled: bool = False) -> list[bool]:
        """Returns which of the flags any rank has set."""
        self.is_open = False
        has_news = self.overrides.has_own_loss or self.state.has_late_flags or may_decide(self.trainer)
        callbacks = self.trainer.callback_handler.callbacks
        may_differ = self.overrides.has_own_loss or not all(is_known_function(type(each)) for each in callbacks)
        own = [*flags, has_news, may_differ, self._has_user_code]
        everyones = self.parallel.finish_step(own, is_spoiled or self.replica_trial.is_running)
        *agreed, self.state.needs_agreement, self.state.may_differ, self.replica_trial.is_watched = everyones
        return agreed
