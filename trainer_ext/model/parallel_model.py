"""Runs a model that has been parallelized: tells data parallelism where in a step it is, and completes gradients."""

import contextlib
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from strategies.ops.weight_gradients import Deferred
from strategies.parameters import gradient_sync
from strategies.parameters.placements import Placement
from strategies.pipeline.strategy import PipelineParallel
from strategies.sharding.base import DataParallel
from strategies.sharding.gradient_hooks import WholeGradientHooks
from strategies.strategy import Chunk, SplitModel
from trainer_ext.model.fast_paths.selection import FastPaths
from trainer_ext.model.planning.plan import ParallelPlan
from trainer_ext.model.running_state import RunningState


class ParallelModel:
    def __init__(self, plan: ParallelPlan, split: SplitModel, fast_paths: FastPaths, running: RunningState) -> None:
        self.running = running
        self.fast_paths = fast_paths
        self.plan = plan
        self.split = split
        self.placements = split.placements
        self.model = split.structure.model
        self.core = split.structure.core
        self.topology = split.placements.topology
        self.wrappers = plan.data_parallel.wrappers
        self.chunks = {
            index: chunk for index, chunk in enumerate(split.chunks) if chunk in self.wrappers
        }  # this rank's
        self.last_stage = split.chunks[-1].stage  # it runs the head and the loss
        # The rank within each replica that reports the loss and the logs.
        self.reporter = self.topology.layout.rank_at(self.topology.layout.model_axes, pipeline=self.last_stage)
        self._all_wrappers = list(dict.fromkeys(each for wrappers in self.wrappers.values() for each in wrappers))
        self._remaining: Counter[DataParallel] = Counter()
        self._hooks = WholeGradientHooks(split)
        self._reduces_early = True
        self._had_late_gradients = False
        self.produced: set[Placement] = set()  # those that have a gradient on any rank, until the update is over
        self._left_over: dict[Placement, Tensor] = {}

    @property
    def pipeline(self) -> PipelineParallel:
        assert self.plan.pipeline is not None
        return self.plan.pipeline

    def begin_step(self, num_micro_batches: int, reduces_early: bool) -> None:
        """`reduces_early`: each micro-batch has one backward of ours, so the last one can start the reduction."""
        self._reduces_early = reduces_early and not self._had_late_gradients
        self.release()
        # Gradients that no update has used are summed already, and one process would add to them.
        self._left_over = {p: p.tensor.grad for p in self.placements.parameters if p.tensor.grad is not None}
        for placement in self._left_over:
            placement.tensor.grad = None
        self._remaining = Counter(
            [each for wrappers in self.wrappers.values() for each in wrappers] * num_micro_batches
        )
        self.running.forget_tables()
        self._hooks.begin_step()
        for each in self._all_wrappers:
            each.begin_step()

    def agree_on_user_code(self) -> None:
        """Before a step. Some ranks alone may have hooks. Collective."""
        self.fast_paths.agree()
        self._hooks.agree()

    def expect_user_code(self) -> None:
        """In the step that has begun. It may run backward passes of its own, or take tensors out of the layers."""
        for each in self._all_wrappers:
            each.expect_user_code()

    def gather_root_weights(self, chunk: Chunk) -> None:
        for each in self.wrappers[chunk]:
            each.before_forward()

    def skip_forward(self, chunk: Chunk) -> None:
        for each in self.wrappers[chunk]:
            each.skip_forward()

    @contextlib.contextmanager
    def nested_call(self) -> Iterator[None]:
        """Wraps a call of the model from inside a backward pass, as gradient caching makes."""
        with contextlib.ExitStack() as contexts:
            for each in self._all_wrappers:
                contexts.enter_context(each.nested_call())
            yield

    def backward(
        self,
        chunk: Chunk,
        output: Tensor,
        gradient: Tensor | None = None,
        *,
        deferred: Deferred | None = None,
        **kwargs: Any,
    ) -> None:
        """With `deferred`, the matrices' weight gradients are left in it for `backward_weights`."""
        for each in self.wrappers[chunk]:
            is_complete = deferred is None
            output = each.before_backward(
                output, is_complete=is_complete, is_last=is_complete and self._count_down(each)
            )
        try:
            with self.split.state.gradients.accumulating(deferred):
                output.backward(gradient, **kwargs)
        except Exception:
            for each in self.wrappers[chunk]:
                each.after_failed_backward()
            raise

    def backward_weights(self, chunk: Chunk, deferred: Deferred) -> None:
        for each in self.wrappers[chunk]:
            own = [(weight, add) for weight, add in deferred if each.holds(weight)]
            each.run_deferred(own, is_last=self._count_down(each))

    def finish_step(self, flags: Sequence[bool], is_spoiled: bool = False) -> list[bool]:
        """Complete every gradient, or drop this step's if it `is_spoiled` on any rank. That and `flags` ride on the
        step's one all-reduce of flags; returns which any rank set."""
        self.fast_paths.finish_step()
        reached = set().union(*(each.finish_step() for each in self._all_wrappers))
        self._hooks.finish_step()
        parameters = self.placements.parameters
        is_late = True in map(operator.attrgetter("has_late_gradients"), self._all_wrappers)
        *flags, is_spoiled, is_late = self.topology.cpu_world.any(
            [*[p.tensor in reached for p in parameters], *flags, is_spoiled, is_late]
        )
        produced = set() if is_spoiled else set(itertools.compress(parameters, flags))
        gradient_sync.complete_gradients(self.placements, produced)
        self.produced |= produced
        while self._left_over:
            placement, earlier = self._left_over.popitem()
            placement.tensor.grad = earlier if placement.tensor.grad is None else placement.tensor.grad.add_(earlier)
        self.running.finish_step(is_spoiled)
        if is_late:  # a second round adds them to the sums. Later steps reduce once, when backward is over
            self._had_late_gradients = True
            self.begin_step(0, reduces_early=False)
            for each in self._all_wrappers:
                each.take_late_gradients()
            self.finish_step((), is_spoiled)
        return flags[len(parameters) :]

    def share_buffers(self) -> None:
        """Where replicas' buffers may drift apart, they evaluate with the first one's, which are the ones saved."""
        for placement in self.placements:
            if not placement.is_parameter and placement.tensor.is_contiguous():
                self.topology.batch.broadcast(placement.tensor, 0)

    def release(self) -> None:
        for each in self._all_wrappers:
            each.release()

    @contextlib.contextmanager
    def released_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.release()

    def _count_down(self, each: DataParallel) -> bool:
        self._remaining[each] -= 1
        return self._reduces_early and self._remaining[each] == 0
