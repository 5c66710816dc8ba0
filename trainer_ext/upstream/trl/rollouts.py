"""Has rewards, tools, environments and rollout functions run once for each replica, and its ranks share the result.

A judge or a timed test answers differently each time. If each rank asked for itself, the parts of one model would train
on different rewards.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from strategies.modules.patches import Patches

_WHY = "it runs once for each replica"
_PENDING_LOGS = ("_pending_extra_logs", "_pending_metrics")  # where a reward's `log_extra` and `log_metric` write


class SharedRollouts:
    """`once(function)` runs it on the replica's first rank, and gives all of them its result."""

    def __init__(self, trainer: Any, once: Callable[..., Any]) -> None:
        self.trainer = trainer
        self.once = once

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        wrappers: dict[str, Callable[..., Any]] = {
            "_generate_and_score_completions": self._generate_and_score,
            "_calculate_rewards": self._calculate_rewards,
            "_tool_call_loop": self._run,
        }
        return {name: wrapper for name, wrapper in wrappers.items() if hasattr(self.trainer, name)}

    def _generate_and_score(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        with Patches() as patches:
            if (rollout := getattr(trainer, "rollout_func", None)) is not None:
                patches.set(trainer, "rollout_func", functools.partial(self._roll_out, rollout), _WHY)
            if getattr(trainer, "environment_factories", None):
                self._share_environments(patches)
            batch = method(*args, **kwargs)
        # A subclass may have added something of its own that differs between the ranks.
        return self.once(lambda: batch, may_call_models=False)

    def _run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.once(functools.partial(method, *args, **kwargs))

    def _calculate_rewards(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self.trainer)
        rewards, logs = self.once(lambda: (method(*args, **kwargs), {name: attributes[name] for name in _PENDING_LOGS}))
        attributes.update(logs)
        return rewards

    def _roll_out(self, rollout: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Its extra fields are for the rewards, on the first rank, and may be handles that cannot leave it."""
        output: dict[str, Any] = {}

        def sendable_fields() -> dict[str, Any]:
            output.update(rollout(*args, **kwargs))
            return {name: value for name, value in output.items() if _can_pickle(value)}

        return self.once(sendable_fields) | output

    def _share_environments(self, patches: Patches) -> None:
        """Their tools run in the loop of tool calls. What is left is making one, its `reset` and its `get_reward`."""
        trainer = self.trainer
        pools = trainer._environment_pool
        is_first_rank = trainer.accelerator.topology.cpu_model.rank == 0

        def shared(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return self.once(functools.partial(method, *args, **kwargs), may_call_models=False)

        def adopted(environment: Any) -> Any:
            for name in ("reset", "get_reward"):
                if method := getattr(environment, name, None):
                    patches.set(environment, name, functools.partial(shared, method), _WHY)
            return environment

        def make(name: str | None, factory: Callable[[], Any]) -> Any:
            # The other ranks never run an environment, so the one that TRL has inspected stands for all.
            return adopted(factory()) if is_first_rank else pools[name][0]

        for environment in {id(each): each for pool in pools.values() for each in pool}.values():
            adopted(environment)
        factories = {name: functools.partial(make, name, each) for name, each in trainer.environment_factories.items()}
        patches.set(trainer, "environment_factories", factories, _WHY)


def _can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False
    return True
