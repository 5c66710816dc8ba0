"""Refuses a user's code whose memory of earlier batches feeds the loss, where replicas run those side by side.

In one process, a micro-batch finds what the one before has left. So where a step has changed such state, each replica
computes its loss once more, from the state that the first replica has left. An equal loss shows that the state is only
a record, such as a list of metrics. The trial leaves no gradient, and no change to the state.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from strategies.mesh.topology import CPU
from strategies.refusal import Refusal
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.runtime.rng import RngScope, RngState
from trainer_ext.training.data.batch_copy import fresh_copy
from trainer_ext.training.loss_state import LossState, Values
from trainer_ext.upstream.trl.online import noting_prepared
from trainer_ext.upstream.trl_rules import TrlRules

_TOLERANCE_ON_GPUS = 1e-3  # some kernels add in no fixed order
_STEPS_BETWEEN_WATCHES = 16  # after as many steps that changed nothing, since a watch copies the state

Losses = dict[int, Tensor]  # by micro-batch


class ReplicaTrial:
    def __init__(self, trainer: Any, parallel: ParallelModel, rng: RngScope) -> None:
        self.trainer = trainer
        self.parallel = parallel
        self.rng = rng
        self.topology = topology = parallel.topology
        # Whoever sets that argument has chosen DistributedDataParallel's way, where each replica has its own state.
        self._is_needed = topology.layout.num_replicas > 1 and trainer.args.ddp_broadcast_buffers is None
        self._replicas = topology.along(topology.layout.batch_axes, CPU) if self._is_needed else Group()
        self._generates = TrlRules(trainer).is_online
        self.is_watched = False  # on any rank. The ranks agree on it as a step ends
        self.is_running = False
        self._losses: Losses | None = None  # while a step is watched or tried
        self.start_over()

    def start_over(self) -> None:
        self._num_steps = 0
        self._next_watch = 0
        self._first_counts: Values = {}

    def is_due(self) -> bool:
        """Call it once a step. All ranks get the same answer."""
        self._num_steps += 1
        return self._is_needed and self._num_steps >= self._next_watch

    def note(self, index: int, loss: Tensor) -> None:
        """The first loss that micro-batch `index` gives to backward."""
        if self._losses is not None:
            self._losses[index] = loss.detach().clone()

    @contextlib.contextmanager
    def watching_batch(self, has_user_code: bool, run_again: Callable[[Any], None], batch: Any) -> Iterator[None]:
        """As `watching`, for a step that is given `batch` itself. A trainer that generates one does so only once."""
        rng_state = self.rng.state

        def keep(given: Any) -> None:
            nonlocal batch
            batch = fresh_copy(given) if has_user_code else given

        def keep_generated(generated: Any) -> None:
            nonlocal rng_state
            rng_state = RngState.capture(self.topology.device)
            keep(generated)

        def run_on_copy() -> None:
            self.rng.state = rng_state
            run_again(fresh_copy(batch))

        keep(batch)
        noting = noting_prepared(self.trainer, keep_generated) if self._generates else contextlib.nullcontext()
        with self.watching(has_user_code, run_on_copy), noting:
            yield

    @contextlib.contextmanager
    def watching(self, has_user_code: bool, run_again: Callable[[], None]) -> Iterator[None]:
        """Around what `run_again` repeats, up to the end of the step. Collective."""
        before = self._snapshot() if has_user_code else None
        rng_state = self.rng.state
        losses: Losses = {}
        self._losses = losses if has_user_code else None
        try:
            yield
        finally:
            self._losses = None
        if not self.is_watched:
            return

        def gives_other_loss() -> bool:
            self.rng.state = rng_state
            again = self._losses_of(run_again)
            differs = any(not _are_equal(losses[index], again[index]) for index in losses.keys() & again.keys())
            return self.topology.cpu_world.any([differs])[0]

        changes = before.changes(with_generators=False) if before else {}
        if self.topology.cpu_world.any([bool(changes)])[0]:
            self._try(before or self._snapshot(), changes, gives_other_loss)
            self._next_watch = 2 * self._num_steps
        elif self._num_steps >= _STEPS_BETWEEN_WATCHES:
            self._next_watch = self._num_steps + _STEPS_BETWEEN_WATCHES

    def _try(self, before: LossState, own: Values, gives_other_loss: Callable[[], bool]) -> None:
        after = self._snapshot()
        if self.topology.cpu_world.any([after.has_iterator])[0]:
            return
        have_changes = self._replicas.all_gather_object(bool(own))
        changes = self._replicas.broadcast_object(own, have_changes.index(any(have_changes)))
        rng_state = self.rng.state
        try:
            before.roll_back(keeps_memory=True)
            # A count may matter only once it has passed a threshold, so later trials set it back.
            before.adopt(changes | self._first_counts, self.topology.device)
            tried = self._snapshot()
            if not gives_other_loss():
                counts = {place: changes.get(place) for place in tried.changes() if type(changes.get(place)) is int}
                self._first_counts = counts | self._first_counts
                return
            before.roll_back()
            if gives_other_loss():  # from the same state too, as where the loss asks a server
                self._is_needed = False
                return
        finally:
            after.roll_back()
            self.rng.state = rng_state
        raise Refusal(
            "Your loss or your code in the model keeps state that feeds the loss, such as a count of its calls or a "
            "running mean. Replicas run a step's micro-batches side by side, so none would have one process's values. "
            "Count with self.state.global_step, update a statistic in the callback on_step_end, or use one replica. "
            "To let each replica keep its own, as DistributedDataParallel does, set ddp_broadcast_buffers=True."
        )

    def _losses_of(self, run_again: Callable[[], None]) -> Losses:
        losses: Losses = {}
        self._losses = losses
        self.is_running = True
        try:
            run_again()
        finally:
            self._losses = None
            self.is_running = False
        return losses

    def _snapshot(self) -> LossState:
        parallel = self.parallel
        unknown = parallel.fast_paths.code.modules
        modules = {name: each for name, each in parallel.model.named_modules() if each in unknown} if unknown else {}
        saved_buffers = [each.tensor for each in parallel.placements if not each.is_parameter]  # see `RunningState`
        return LossState(self.trainer, saved_buffers, others=modules | {"the control": self.trainer.control})


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-6 if first.is_cpu else _TOLERANCE_ON_GPUS, atol=0, equal_nan=True)
