"""Makes the metrics that a TRL trainer logs those of one process.

One process records a value for each micro-batch, and logs their mean. TRL would pool a micro-batch of each replica into
one value, which weights them otherwise. So each replica records its own, and the lists are joined once a step.
"""

import copy
import functools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

_RECORDS = ("_metrics", "_stored_metrics")  # by mode and name, a list of numbers. ORPO has the second
_TOKENS = "_total_train_tokens"
_ADAPTED_ENTROPY = ("entropy_coef", "_last_world_entropy")
RECORDED = (*_RECORDS, _TOKENS, *_ADAPTED_ENTROPY, "_entropy_window_stats")  # the attributes that a loss writes


def saved_metrics(trainer: Any) -> Callable[[], None]:
    """Returns a function that drops all that the trainer's loss records from now on."""
    attributes = vars(trainer)
    return functools.partial(
        attributes.update, {name: _copy(attributes[name]) for name in RECORDED if name in attributes}
    )


class PooledMetrics:
    """Its methods go around the trainer's steps, outside of all that a layout does to them."""

    def __init__(self, trainer: Any, times_steps: bool) -> None:
        self.trainer = trainer
        self.times_steps = times_steps
        self._recorded = defaultdict[tuple[str, str], list[float]](list)  # by mode and name, since the last pooling
        self._num_tokens = 0
        self._seconds = 0.0

    def training_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        loss = self._recording(method, *args, **kwargs)
        self._seconds += time.perf_counter() - start
        if self.trainer.accelerator.sync_gradients:
            if self.times_steps:  # TRL's own clock misses what a pipeline does ahead, and counts one process's calls
                self._recorded["train", "step_time"] = [self._seconds]
            self._seconds = 0.0
            self._pool()
            self._share_adapted_entropy()
        return loss

    def prediction_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._recording(method, *args, **kwargs)
        self._pool()
        return result

    def _share_adapted_entropy(self) -> None:
        """A pipeline's last stage alone adapts the coefficient, and the first saves it."""
        attributes = vars(self.trainer)
        accelerator = self.trainer.accelerator
        if attributes.get("use_adaptive_entropy"):
            own = {name: attributes[name] for name in _ADAPTED_ENTROPY}
            attributes |= accelerator.topology.cpu_model.broadcast_object(own, accelerator.get_parallel().reporter)

    @property
    def _name(self) -> str:
        return next(name for name in _RECORDS if name in vars(self.trainer))

    def _recording(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self.trainer)
        pooled = attributes[self._name]
        num_tokens = attributes.get(_TOKENS, 0)
        attributes[self._name] = {mode: defaultdict(list) for mode in ("train", "eval")}
        try:
            return method(*args, **kwargs)
        finally:
            for mode, lists in attributes[self._name].items():
                for name, values in lists.items():
                    self._recorded[mode, name] += values
            attributes[self._name] = pooled
            if _TOKENS in attributes:
                self._num_tokens += attributes[_TOKENS] - num_tokens
                attributes[_TOKENS] = num_tokens

    def _pool(self) -> None:
        attributes = vars(self.trainer)
        reports = self.trainer.accelerator.topology.batch.all_gather_object((self._recorded, self._num_tokens))
        self._recorded = defaultdict(list)
        self._num_tokens = 0
        if _TOKENS in attributes:
            attributes[_TOKENS] += sum(count for _, count in reports)
        for recorded, _ in reports:
            for (mode, name), values in recorded.items():
                lists = attributes[self._name][mode]
                if name == "num_tokens":  # a running total. Trainers that generate keep theirs over all replicas
                    lists[name] = [attributes.get(_TOKENS) or values[-1]]
                else:
                    lists[name] += values


def _copy(metrics: Any) -> Any:
    """Lists of numbers, in mappings. They may be long, and `deepcopy` would visit each number."""
    other = copy.copy(metrics)
    if isinstance(metrics, dict):
        other.update({key: _copy(value) for key, value in metrics.items()})
    return other
