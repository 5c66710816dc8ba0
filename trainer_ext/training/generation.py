"""`generate` on a split model."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import send_to_device

from trainer_ext.training.steps import Steps


@torch.no_grad()
def generate(steps: Steps, *args: Any, **kwargs: Any) -> Any:
    parallel, topology = steps.parallel, steps.topology
    model: Any = parallel.model
    args, kwargs = send_to_device((args, kwargs), topology.device)
    was_training = model.training
    model.eval()
    try:
        # All ranks must sample the same tokens, and stop together.
        with steps.accelerator.rng_tracker.common.active(), parallel.released_after():
            if topology.pipeline.size == 1:
                return steps.calls.run(parallel.chunks[0], lambda: model.generate(*args, **kwargs), is_guarded=False)
            with _through_pipeline(steps):
                # A cache takes its length from layer 0, which only the first stage fills.
                return model.generate(*args, **kwargs | {"use_cache": False})
    finally:
        model.train(was_training)


@contextlib.contextmanager
def _through_pipeline(steps: Steps) -> Iterator[None]:
    """Each forward passes through all stages, and every stage gets the logits."""
    parallel = steps.parallel
    core, own_forward = parallel.core, vars(parallel.core).get("forward")
    forward = core.forward

    @functools.wraps(forward)
    def pipelined(*args: Any, **kwargs: Any) -> Any:
        return steps.forward_only(lambda: forward(*args, **kwargs), is_guarded=False)

    core.forward = pipelined
    try:
        with steps.calls.managed():
            yield
    finally:
        del core.forward
        if own_forward is not None:
            core.forward = own_forward
