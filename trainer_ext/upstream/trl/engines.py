"""Routes the generation of GRPO, RLOO and distillation through an `Engine`, where their arguments ask for one."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from strategies.modules.patches import Patches


def engine_wrappers(trainer: Any, engine: Any) -> dict[str, Callable[..., Any]]:
    """All ranks enter `_generate`, which holds every turn of a conversation. So one load serves them all."""
    args = trainer.args
    wrappers: dict[str, Callable[..., Any]] = {
        "_generate": functools.partial(_inside, engine.ready),
        "evaluation_loop": functools.partial(_inside, engine.fixed_weights),
    }
    if not args.use_vllm:
        wrappers["_generate_single_turn"] = functools.partial(_with_stand_in, trainer, engine)
    elif args.vllm_mode == "server" and hasattr(trainer, "_tool_call_loop"):
        wrappers["_tool_call_loop"] = functools.partial(_with_all_replicas, trainer)
    return wrappers


class _StandIn(nn.Module):
    """What TRL takes for the model as it starts continuous batching.

    It casts that to 16 bits in place, and leaves it in training mode. The trained model must suffer neither.
    """

    is_activation_checkpointing = is_gradient_checkpointing = False
    activation_checkpointing_enable = activation_checkpointing_disable = None
    gradient_checkpointing_enable = gradient_checkpointing_disable = None

    def __init__(self, model: nn.Module, engine: Any) -> None:
        super().__init__()
        self.lm_head = nn.Identity()
        self.engine = engine
        vars(self)["trained"] = model  # no submodule, which `to` would reach

    def __getattr__(self, name: str) -> Any:
        """A subclass of the trainer may want more of the model."""
        return super().__getattr__(name) if name == "lm_head" else getattr(self.trained, name)

    def generate_batch(
        self, inputs: list[list[int]], generation_config: Any, continuous_batching_config: Any, **_: Any
    ) -> dict[int, Any]:
        return dict(enumerate(self.engine.generate(inputs, (generation_config, continuous_batching_config))))


def _inside(context: Callable[[], Any], method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with context():
        return method(*args, **kwargs)


def _with_stand_in(trainer: Any, engine: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with Patches() as patches:
        patches.set(trainer, "model_wrapped", _StandIn(trainer.model, engine), "the engine generates")
        return method(*args, **kwargs)


def _with_all_replicas(trainer: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A server takes all replicas' prompts at once, so each stays in the loop until none has a tool to call."""
    state = trainer.accelerator.step_state
    with state.restored():
        state.is_local = False
        state.batch = None
        return method(*args, **kwargs)
