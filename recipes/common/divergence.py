"""Ends a run whose weights are no longer finite, before they are saved."""

from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipes.common.mistakes import Mistake


class StopOnDivergence(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Decided by the step alone, since every rank must join the reduction.
        periods = [state.logging_steps, *([state.save_steps] if args.save_strategy == "steps" else [])]
        if state.global_step == state.max_steps or any(state.global_step % max(each, 1) == 0 for each in periods):
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer: Any = self._trainer
        weights = [weight.detach() for weight in trainer.model.parameters() if weight.requires_grad]
        if not torch.nn.utils.get_total_norm(weights, torch.inf).isfinite():
            getattr(trainer, "wait_for_checkpoint", lambda: None)()
            raise Mistake(
                f"Training diverged: after step {state.global_step} the weights are not finite, so the model was not "
                f"saved. Earlier checkpoints are as they were. Lower learning_rate from {args.learning_rate:g}, add "
                f"warmup_steps{', or use bf16 in place of fp16' if args.fp16 else ''}, and start again."
            )
