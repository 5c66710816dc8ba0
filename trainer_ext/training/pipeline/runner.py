"""What the trainer calls to use a pipeline: for a training step, an evaluation batch, or code for all stages."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from transformers import Trainer

from strategies.pipeline.executor import Executor
from strategies.pipeline.record import LossPattern
from trainer_ext.model.guards.calls import ModelCalls
from trainer_ext.training.accelerator import ReplicaAccelerator
from trainer_ext.training.data.batch_copy import fresh_copy
from trainer_ext.training.data.dataloader import ReplicaLoader
from trainer_ext.training.loss_state import LossState
from trainer_ext.training.pipeline.all_stages import AllStagesForward, from_stage
from trainer_ext.training.pipeline.chunk_runner import ChunkRunner, is_in_last_chunk
from trainer_ext.training.pipeline.evaluation import EvalBatch, EvalQueue, ReadAheadLoader
from trainer_ext.training.pipeline.training import Findings, TrainingWork, on_all_stages, rehearse
from trainer_ext.upstream.trl_rules import TrlRules

Logs = list[dict[str, float]]


class Pipeline:
    def __init__(
        self, trainer: Trainer, accelerator: ReplicaAccelerator, calls: ModelCalls, frozen: list[AllStagesForward]
    ) -> None:
        """`frozen` are the other models that are cut into the same chunks, and more may join it."""
        self.trainer = trainer
        self.state = accelerator.step_state
        self.rng = accelerator.rng_tracker.replica
        self.parallel = calls.parallel
        self.topology = calls.parallel.topology
        self.frozen = frozen
        self.all_stages = AllStagesForward(calls)
        self.trl = TrlRules(trainer)
        self._held_logs: Logs | None = None  # what a loss logs inside a chunk
        self.last_executor: Executor | None = None
        self._queue: EvalQueue | None = None
        self.forget_loss_pattern()

    def forget_loss_pattern(self) -> None:
        """The loss may have changed."""
        self._training = LossPattern(skips=self.parallel.pipeline.probed.loss_pattern.skips)
        self._evaluation: dict[Any, LossPattern] = {}
        self.loss_state: LossState | None = None  # of the running step or evaluation, if the loss is a user's
        self._has_state = False
        self._first_step: int | None = None

    def watch_loss_state(self) -> None:
        skipped = {module for each in self._models for module in each.parallel.model.modules()}
        skipped -= {each.parallel.model for each in self._models}
        self.loss_state = LossState(self.trainer, skipped, max(self.parallel.chunks))

    def end_loss_state(self, changes: dict[Any, Any], has_changes: bool) -> None:
        """Gives all stages the last one's `changes`. Collective, if there are any."""
        if has_changes and self.loss_state:
            changes = self.topology.cpu_model.broadcast_object(changes, self.parallel.reporter)
            self._has_state |= bool(changes)
            if self.topology.pipeline.rank != self.parallel.last_stage:
                self.loss_state.adopt(changes, self.topology.device)
        self.loss_state = None

    def train(self, step: Callable[[int], Tensor], count: int, is_guarded: bool) -> tuple[Findings, Logs]:
        """Forward and backward of `count` micro-batches."""
        loss_pattern = self._training
        rehearsals = []
        if loss_pattern.is_chained:
            for index in range(count):
                with self._holding_logs(), self.trl.metrics_restored(), self.together(index, is_guarded):
                    rehearsals.append(rehearse(self._models, loss_pattern, functools.partial(step, index)))
            if self.loss_state:
                self.loss_state.roll_back()
        runner = self._runner(loss_pattern, is_guarded)
        step_number = self.trainer.state.global_step
        self._first_step = step_number if self._first_step is None else self._first_step
        # It waits for the device, so it stops once a step has shown that the loss keeps nothing.
        runner.compares_first_call &= self._has_state or self._first_step == step_number
        work = TrainingWork(runner, step, self.rng, self._key, rehearsals)
        strategy = self.parallel.pipeline
        self.last_executor = Executor(strategy.stage_of, self.topology, work)
        with self._holding_logs() as logs:
            self.last_executor.run(strategy.program(count, loss_pattern.skips)[self.topology.pipeline.rank])
        return work.findings, logs

    def learn(self, findings: Findings) -> None:
        """Adds what a step showed of the loss. Collective. Raises what a chunk refused."""
        self._training = findings.settle(self._training, self.topology, self.parallel.plan.instead())

    def predict(self, kind: Any, step: Callable[[Any], Any], inputs: Any, is_guarded: bool, is_users: bool) -> Any:
        """Every stage gets `step(inputs)`. Steps of one `kind` call the model alike. Collective."""
        queue = self._queue
        if queue is None or not queue.batches or queue.batches[0].inputs is not inputs or queue.is_served:
            queue = EvalQueue([EvalBatch(inputs, self.state.batch)])

        if is_users and (self.loss_state is None or not queue.is_started):
            self.watch_loss_state()
        elif self.loss_state:
            self.loss_state.mark()

        def run(batch: EvalBatch) -> Any:
            with self.state.restored(), self._holding_logs() as logs:
                self.state.batch = batch.info
                return step(fresh_copy(batch.inputs)), logs

        while not (loss_pattern := self._evaluation.setdefault(kind, LossPattern())).is_chained:
            restore_metrics = self.trl.saved_metrics()
            result, findings = queue.run_due(self._runner(loss_pattern, is_guarded), run, self.rng, self._key)
            if not self.topology.cpu_world.any([findings.has_news])[0]:
                result, logs = from_stage(self.topology, self.parallel.last_stage, result)
                if len(queue.batches) == 1:
                    self._share_rng_state()
                    if self.loss_state:
                        self.end_loss_state(self.loss_state.changes(), has_changes=True)
                for entry in logs:
                    self.trainer.log(entry)
                return result
            # A chunk lacked something. All ranks learn of it, and the batch runs again.
            queue.restart(self.rng)
            restore_metrics()
            if self.loss_state:
                self.loss_state.roll_back()
            self._evaluation[kind] = findings.settle(loss_pattern, self.topology, self.parallel.plan.instead())
            self._share_rng_state()
        with self.together(0, is_guarded):  # the loss's calls depend on each other
            return step(inputs)

    def holds(self, entry: dict[str, float]) -> bool:
        """Holds back what a loss logs in a chunk, and says if it did. All ranks log the last chunk's entries later."""
        if self._held_logs is not None and is_in_last_chunk():
            self._held_logs.append(entry)
        return self._held_logs is not None

    def reading_ahead(self, loader: ReplicaLoader) -> Any:
        return ReadAheadLoader(loader, len(self.parallel.split.chunks), functools.partial(setattr, self, "_queue"))

    @contextlib.contextmanager
    def together(self, micro_batch: int, is_guarded: bool = False) -> Iterator[None]:
        """Inside, all stages run the same code, and each gets what a model returns, without a gradient."""
        with self.rng.active(), on_all_stages(self._models, self._key, micro_batch, is_guarded):
            yield

    @property
    def _models(self) -> list[AllStagesForward]:
        return [self.all_stages, *self.frozen]

    @property
    def _key(self) -> object:
        """Seeds dropout, differently for each step and replica."""
        return self.trainer.args.seed, self.trainer.state.global_step, self.topology.batch.rank

    def _runner(self, loss_pattern: LossPattern, is_guarded: bool) -> ChunkRunner:
        runner = ChunkRunner([each.calls for each in self._models], loss_pattern, is_guarded)
        runner.loss_state = self.loss_state
        runner.compares_first_call = self.loss_state is not None
        return runner

    def _share_rng_state(self) -> None:
        """Broadcasts it from the first chunk's stage, which alone has advanced it through the batches."""
        layout = self.topology.layout
        first = layout.rank_at(layout.model_axes, pipeline=self.parallel.split.chunks[0].stage)
        self.rng.state = self.topology.cpu_model.broadcast_object(self.rng.state, first)

    @contextlib.contextmanager
    def _holding_logs(self) -> Iterator[Logs]:
        before = self._held_logs
        self._held_logs = []
        try:
            yield self._held_logs
        finally:
            self._held_logs = before
