"""Runs GRPO, RLOO and distillation, which generate their own batches, as one process would.

Each replica generates and scores its share of the prompts. The shares are then joined, and on every replica TRL
shuffles, sorts and cuts the whole as in one process. Replica r of R trains on micro-batches r, r + R and so on, with
one process's counts. So a loss that depends on which completions share a micro-batch or a step is one process's too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor

from strategies.compat import tree_map_only
from strategies.modules.patches import Patches
from strategies.refusal import Refusal
from trainer_ext.upstream.trl.joined_batches import join_batches

_WHY = "the step runs as one process's"
_PER_TOKEN_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")
_LARGE = {"pixel_values"}  # those of all replicas wait in host memory


class Prepared(dict[str, Any]):
    """A batch that has been generated and scored, for a loss that is run later, or again."""

    step: int  # one process's count of micro-batches before it
    ends_step: bool

    @classmethod
    def just_now(cls, trainer: Any, micro_batch: dict[str, Any]) -> Self:
        prepared = cls(micro_batch)
        prepared.step = trainer._step
        prepared.ends_step = trainer.accelerator.sync_gradients
        return prepared


def prepare_ahead(trainer: Any, inputs: Any, is_training: bool) -> Prepared:
    """What the trainer does first in a step. A pipeline runs the rest once for each chunk."""
    if is_training:
        trainer.model.train()
    with _one_process_counts(trainer):
        prepared = Prepared.just_now(trainer, trainer._prepare_inputs(inputs))
    trainer._step += trainer.accelerator.topology.batch.size * is_training
    return prepared


def noting_prepared(trainer: Any, note: Callable[[Prepared], None]) -> Patches:
    """Inside, `note` gets each micro-batch on its way to the loss."""
    prepare = trainer._prepare_inputs

    def prepare_and_note(inputs: Any) -> Any:
        micro_batch = prepare(inputs)
        note(Prepared.just_now(trainer, micro_batch))
        return micro_batch

    patches = Patches()
    patches.set(trainer, "_prepare_inputs", prepare_and_note, "a loss may be run again, without generating")
    return patches


class OnlineSteps:
    """Its wrappers run inside a step, where `gradient_accumulation_steps` is one process's and gathers are local."""

    def __init__(self, trainer: Any, gathered: Callable[[], contextlib.AbstractContextManager]) -> None:
        """Inside `gathered()`, replicas need not call the model equally often."""
        self.trainer = trainer
        self.gathered = gathered
        self.accelerator = trainer.accelerator
        self.replicas = trainer.accelerator.topology.batch
        self._cutting: contextlib.ExitStack | None = None  # open while TRL prepares a micro-batch for training

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        wrappers: dict[str, Callable[..., Any]] = {
            "training_step": self._training_step,
            "_prepare_inputs": self._prepare_inputs,
        }
        if self.replicas.size > 1:
            wrappers |= {"_generate_and_score_completions": self._generate_and_join, "_generate": self._generate}
        return wrappers

    def _training_step(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        if self.accelerator.step_state.batch.num_real < self.replicas.size:
            raise Refusal("This trainer needs a batch for every replica. Have the sampler drop a short last round.")
        with _one_process_counts(trainer), self._pooled_entropy():
            if isinstance(inputs, Prepared):
                with self._as_when_prepared(inputs):
                    return method(model, inputs, *args, **kwargs)
            loss = method(model, inputs, *args, **kwargs)
        trainer._step += self.replicas.size - 1  # the other replicas' micro-batches
        return loss

    @contextlib.contextmanager
    def _as_when_prepared(self, inputs: Prepared) -> Iterator[None]:
        trainer = self.trainer
        now = trainer._step, self.accelerator.sync_gradients
        trainer._step, self.accelerator.sync_gradients = inputs.step, inputs.ends_step
        try:
            yield
        finally:
            trainer._step, self.accelerator.sync_gradients = now

    def _pooled_entropy(self) -> Patches:
        """GRPO adapts `entropy_coef` to the entropy of a whole step. That one sum must span the replicas."""
        reduce = self.accelerator.reduce
        state = self.accelerator.step_state

        def reduce_window(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            with state.restored():
                state.is_local &= tensor is not self.trainer._entropy_window_stats
                return reduce(tensor, *args, **kwargs)

        patches = Patches()
        if getattr(self.trainer, "use_adaptive_entropy", False):
            patches.set(self.accelerator, "reduce", reduce_window, _WHY)
        return patches

    def _prepare_inputs(self, method: Callable[..., Any], inputs: Any) -> Any:
        trainer = self.trainer
        if isinstance(inputs, Prepared):
            return inputs
        if self.replicas.size == 1 or not trainer.model.training or self.accelerator.step_state.batch is None:
            return method(inputs)
        # TRL generates where its count is a multiple of the period, and then takes the micro-batch of that count. So a
        # replica moves on to its own count at once, or once it has generated.
        num_micro_batches = getattr(trainer.args, "steps_per_generation", trainer.args.gradient_accumulation_steps)
        period = num_micro_batches * getattr(trainer, "num_iterations", 1)
        is_due = trainer._buffered_inputs is None or trainer._step % period == 0
        trainer._step += 0 if is_due else self.replicas.rank
        try:
            with contextlib.ExitStack() as self._cutting:
                micro_batch = method(inputs)
        finally:
            self._cutting = None
            trainer._step -= trainer._step % self.replicas.size  # back to the first replica's count
        return micro_batch | {name: micro_batch[name].to(self.accelerator.device) for name in _LARGE & {*micro_batch}}

    def _generate_and_join(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._cutting is None:  # in evaluation, a replica's batch is one of one process's
            return method(*args, **kwargs)
        trainer = self.trainer
        state = self.accelerator.step_state
        with state.restored(), Patches() as patches:
            state.is_local = False  # a group's completions may be on several replicas
            if (score := getattr(trainer, "_get_per_token_logps_and_entropies", None)) is not None:
                patches.set(trainer, "_get_per_token_logps_and_entropies", functools.partial(self._score, score), _WHY)
            share = method(*args, **kwargs)
        shares = self.replicas.all_gather_object(tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), share))
        joined = join_batches(shares, trainer._tokenizer.pad_token_id)
        trainer._step += self.replicas.rank
        self._cutting.enter_context(self.accelerator.rng_tracker.common.active())  # for one process's shuffle
        return joined | send_to_device({name: joined[name] for name in joined.keys() - _LARGE}, self.accelerator.device)

    def _score(
        self, score: Callable[..., Any], model: Any, ids: Tensor, mask: Tensor, num_kept: int, *args: Any, **kwargs: Any
    ) -> Any:
        """TRL counts positions from the first column, so prompts must be padded as they will be in training."""
        width = ids.shape[1] - num_kept
        padding = (max(self.replicas.all_gather_object(width)) - width, 0)
        ids = F.pad(ids, padding, value=self.trainer._tokenizer.pad_token_id)
        given = [name for name in _PER_TOKEN_ARGUMENTS if kwargs.get(name) is not None]
        kwargs |= {name: F.pad(kwargs[name], padding) for name in given}
        return score(model, ids, F.pad(mask, padding), num_kept, *args, **kwargs)

    def _generate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Tools and rollout functions call `generate` as often as each replica's texts need."""
        is_uneven = getattr(self.trainer, "tools", None) or getattr(self.trainer, "rollout_func", None)
        with self.gathered() if is_uneven else contextlib.nullcontext():
            return method(*args, **kwargs)


def _one_process_counts(trainer: Any) -> Patches:
    """The arguments count one replica's micro-batches. The step has seen to `gradient_accumulation_steps`."""
    patches = Patches()
    if (count := getattr(trainer.args, "steps_per_generation", None)) is not None:
        patches.set(trainer.args, "steps_per_generation", count * trainer.accelerator.topology.batch.size, _WHY)
    return patches
