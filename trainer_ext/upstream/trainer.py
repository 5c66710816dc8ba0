"""The overrides of `Trainer`'s private loop. Each hands its work to a hook, which our subclasses implement."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers.trainer
from torch import Tensor, nn
from transformers import Trainer

from strategies.modules.patches import Patches
from trainer_ext.upstream.saving import SavingAdapter
from trainer_ext.upstream.versions import version_of

_VERSION = tuple(map(int, version_of("transformers").split(".")[:2]))
_SKIPS_SHORT_STEPS = _VERSION < (5, 27)
_HAS_RESUMED_DATALOADER = hasattr(Trainer, "get_resumed_dataloader")
# To undo DDP's averaging, `compute_loss` multiplies by the number of processes, and we sum. Newer versions divide that
# by `get_tp_size()`, which we override. Older ones do it unless `average_tokens_across_devices` is off.
IGNORES_TP_SIZE = "get_tp_size" not in Trainer.compute_loss.__code__.co_names
# The methods in whose overrides users look at weights and gradients. One that a version lacks is never overridden.
BETWEEN_STEPS = (
    *("train", "log", "evaluate", "predict", "evaluation_loop", "get_batch_samples", "create_optimizer"),
    *("save_model", "_save_checkpoint", "_load_from_checkpoint", "_load_best_model"),
    *("_maybe_log_save_evaluate", "_clip_grad_norm", "_get_grad_norm"),
)


@dataclasses.dataclass
class Epoch:
    """What the loop is told of one epoch. Batches are micro-batches of one replica."""

    loader: Any
    num_batches: int
    num_steps: int
    num_batches_done: int  # before the checkpoint that the run resumes from


class UnloggedLoss(NamedTuple):
    """The sum that the next logged loss starts from."""

    sum: float
    since_step: int


class TrainerAdapter(SavingAdapter):
    # The hooks. Where one takes a function, that is upstream's own method.
    _count_items: Callable[[Callable[[], Any]], Any]
    _start_of_training: Callable[[], tuple[int, int]]  # the epoch, and its micro-batches that are done
    _train_epoch: Callable[[Epoch, Callable[[Epoch], None]], None]
    _is_step_ending: Callable[[], bool]
    _between_steps: Callable[[Callable[[], None], Any], None]  # also takes the gradient's norm
    _before_training_ends: Callable[[], None]
    _after_best_model: Callable[[], None]  # where upstream deletes checkpoints for the last time

    # Overrides.

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The full model may not fit. `parallelize` moves this rank's part."""

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """`parallelize` compiles by layer, so accelerate must not compile the whole."""
        return super()._build_accelerator_args(**kwargs) | {"dynamo_plugin": None}

    def _get_num_items_in_batch(self, batch_samples: list, device: torch.device) -> Tensor | int | None:
        return self._count_items(functools.partial(super()._get_num_items_in_batch, batch_samples, device))

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **kwargs)
        self.state.train_batch_size = self._train_batch_size  # the checkpoint's may differ
        return self._start_of_training()

    def _run_epoch(self, *args: Any, **given: Any) -> None:
        run_upstream = super()._run_epoch

        def run(epoch: Epoch) -> None:
            length = _EpochLength(epoch.num_batches, self._is_step_ending) if _SKIPS_SHORT_STEPS else epoch.num_batches
            changed = {
                "train_dataloader": epoch.loader,
                "steps_in_epoch": length,
                "num_update_steps_per_epoch": epoch.num_steps,
            }
            with Patches() as patches:
                if not _HAS_RESUMED_DATALOADER and given["resume_from_checkpoint"] is not None:
                    why = "our loader skips what was read"
                    patches.set(transformers.trainer, "skip_first_batches", self.get_resumed_dataloader, why)
                run_upstream(*args, **given | changed)

        epoch = Epoch(
            loader=given["train_dataloader"],
            num_batches=given["steps_in_epoch"],
            num_steps=given["num_update_steps_per_epoch"],
            num_batches_done=given["steps_trained_in_current_epoch"],
        )
        self._train_epoch(epoch, run)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Our loader finds its place by itself."""
        return dataloader

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        run_upstream = functools.partial(super()._maybe_log_save_evaluate, tr_loss, grad_norm, *args, **kwargs)
        self._between_steps(run_upstream, grad_norm)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        def none_to_delete(*_: Any, **__: Any) -> list[str]:
            self._after_best_model()
            return []

        self._before_training_ends()
        with Patches() as patches:
            why = "upstream takes any folder named checkpoint-N for one of its own"
            patches.set(transformers.trainer, "sort_checkpoints", none_to_delete, why)
            return super()._finalize_training(*args, **kwargs)

    # Private attributes that our subclasses need.

    @property
    def _micro_batch_size(self) -> int:
        return self._train_batch_size

    @property
    def _step_of_last_log(self) -> int:
        return self._globalstep_last_logged

    def _get_unlogged_loss(self) -> UnloggedLoss:
        return UnloggedLoss(self._tr_loss.item(), self._globalstep_last_logged)

    def _restore_unlogged_loss(self, unlogged: UnloggedLoss) -> None:
        self._tr_loss += unlogged.sum
        self._total_loss_scalar = -unlogged.sum  # the final `train_loss` covers this call of `train` alone
        self._globalstep_last_logged = unlogged.since_step


def filtered_sum(trainer: Trainer, losses: list[float]) -> float:
    """What `logging_nan_inf_filter` would add to the running loss for these micro-batches, one after the other."""
    before = total = trainer._tr_loss.item()
    num_steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
    for loss in losses:
        total += loss if math.isfinite(loss) else total / num_steps
    return total - before


def prepares_inputs(trainer: Trainer) -> bool:
    """Whether a subclass or a patch changes batches on their way to the model."""
    return any(
        getattr(getattr(trainer, name), "__func__", None) is not getattr(Trainer, name)
        for name in ("_prepare_inputs", "_prepare_input")
    )


class _EpochLength(int):
    """Before 5.27, the loop updates after a short step only where its count of micro-batches equals this.

    Which steps are short depends on the number of replicas, so each must end in an update.
    """

    is_step_ending: Callable[[], bool]

    def __new__(cls, length: int, is_step_ending: Callable[[], bool]) -> "_EpochLength":
        self = super().__new__(cls, length)
        self.is_step_ending = is_step_ending
        return self

    def __eq__(self, count: object) -> bool:
        return self.is_step_ending()
