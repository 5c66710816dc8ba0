"""Gives an override of `get_batch_samples` the same random numbers on all ranks.

It may decide at random whether to run the model, as on-policy distillation does, and all ranks must decide alike.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from trainer_ext.runtime.rng import RngScope, RngState, RngTracker


def alike_on_all_ranks(get_batch_samples: Callable[..., Any], tracker: RngTracker, key: object) -> Callable[..., Any]:
    """One replica gets one process's numbers. Several get a state that `key` seeds, as they may draw unequally many."""
    scope = tracker.common
    if tracker.replica is not scope:
        scope = RngScope(scope.device)
        scope.state = RngState.seeded(scope.device, key)

    def scoped(batches: Iterator[Any], *args: Any) -> Any:
        def read_outside() -> Iterator[Any]:
            """The loader saves and restores the tracker's states, which it cannot while one is active."""
            done = object()
            while True:
                stack.close()
                batch = next(batches, done)
                stack.enter_context(scope.active())
                if batch is done:
                    return
                yield batch

        with contextlib.ExitStack() as stack:
            stack.enter_context(scope.active())
            return get_batch_samples(read_outside(), *args)

    return scoped
