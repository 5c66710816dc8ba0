"""Keeps an inference engine's weights current, and deals the prompts out to it.

A model that is split for training is the wrong shape for generating. So the engine gets whole weights, and the ranks
of a replica, which all have the same prompts, each generate for a share of them and exchange the results. A server is
one engine for all ranks, and rank 0 talks to it.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from strategies.mesh.topology import Topology
from trainer_ext.runtime.rng import RngState
from trainer_ext.training.generation import Wrapper
from trainer_ext.training.steps import Steps
from trainer_ext.weights.errors import sharing_errors


class Backend(Protocol):
    is_server: bool

    def load(self, whole_model: Any) -> None:
        """Takes the present weights from a `WholeModel`. Collective where the model is split, or for a server."""

    def run(self, prompts: Sequence[Any], settings: Any) -> list[Any]:
        """One result for each prompt, on this rank alone."""

    def park(self) -> bool:
        """Frees what it can for training. Returns whether it still holds the weights."""


class Engine:
    """`watched` wraps a call that all ranks must make."""

    def __init__(
        self, backend: Backend, get_steps: Callable[[], Steps], whole_model: Callable[[], Any], watched: Wrapper
    ) -> None:
        self.backend = backend
        self.get_steps = get_steps
        self.whole_model = whole_model
        self.watched = watched
        self._is_ready = False
        self._are_weights_fixed = False
        self._is_current = False  # only while they are fixed
        self._num_calls: Counter[tuple[int, bool]] = Counter()

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Inside, the engine has the model's present weights. Collective.

        They are loaded each time. Counting steps would miss a resume, the best model, and a callback's changes.
        """
        if self._is_ready:
            yield
            return
        self._is_ready = True
        try:
            if not self._is_current:
                self._load()
            yield
        finally:
            self._is_ready = False
            holds_weights = self.backend.park()
        self._is_current = holds_weights and self._are_weights_fixed

    @contextlib.contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """For an evaluation, whose batches can share one load."""
        self._are_weights_fixed = True
        try:
            yield
        finally:
            self._are_weights_fixed = self._is_current = False

    def refresh(self) -> None:
        """For code that goes on to use the backend itself. Collective."""
        if not self._is_ready:
            self._load()

    def generate(self, prompts: Sequence[Any], settings: Any) -> list[Any]:
        """The ranks of a replica pass the same prompts, and each gets the results for all of them. Collective."""
        steps = self.get_steps()
        with self.ready(), steps.calls.unguarded():
            if self.backend.is_server:
                return self._on_server(steps.topology, prompts, settings)
            return self._in_shares(steps, prompts, settings)

    def _in_shares(self, steps: Steps, prompts: Sequence[Any], settings: Any) -> list[Any]:
        group = steps.topology.cpu_model
        # Neighbours stay together, since a prompt's copies can share its cache.
        start, stop = (len(prompts) * rank // group.size for rank in (group.rank, group.rank + 1))
        with sharing_errors(group), self._own_random_numbers(steps):
            results = self.backend.run(prompts[start:stop], settings) if start < stop else []
        return [result for share in group.all_gather_object(results) for result in share]

    def _on_server(self, topology: Topology, prompts: Sequence[Any], settings: Any) -> list[Any]:
        world = topology.cpu_world
        by_rank = world.all_gather_object(prompts if topology.cpu_model.rank == 0 else None)
        by_replica = [each for each in by_rank if each is not None]
        everyones = [prompt for each in by_replica for prompt in each]
        with sharing_errors(world):
            results = self.backend.run(everyones, settings) if world.rank == 0 and everyones else []
        start = sum(map(len, by_replica[: topology.batch.rank]))
        return world.broadcast_object(results, 0)[start : start + len(prompts)]

    def _load(self) -> None:
        steps = self.get_steps()
        calls = steps.calls
        is_split = steps.topology.layout.splits_model

        def generate() -> None:  # as the watchdog names the call
            with calls.unguarded():
                self.backend.load(self.whole_model())
                # Reading the shards has dropped the gathered weights that the running micro-batch relies on.
                if is_split and calls.is_managed and steps.pipeline is None:
                    steps.parallel.gather_root_weights(steps.parallel.chunks[0])

        may_be_alone = not calls.is_managed and (is_split or self.backend.is_server)
        (self.watched(generate) if may_be_alone else generate)()

    @contextlib.contextmanager
    def _own_random_numbers(self, steps: Steps) -> Iterator[None]:
        """The ranks of a replica draw the same numbers. They must sample other texts, and stay in step.

        The seed follows from the step, so a resumed run samples the same texts, with or without an evaluation before.
        """
        trainer = steps.trainer
        topology = steps.topology
        phase = trainer.state.global_step, steps.parallel.model.training
        self._num_calls[phase] += 1
        shared = RngState.capture(topology.device)
        key = trainer.args.seed, topology.rank, phase, self._num_calls[phase]
        RngState.seeded(topology.device, key).restore(topology.device)
        try:
            yield
        finally:
            shared.restore(topology.device)
