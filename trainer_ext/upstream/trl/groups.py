"""Keeps a prompt's completions in one micro-batch, in GRPO and RLOO, so that the layers compute the prompt once.

TRL shuffles a step's completions and sorts them by length. Where the loss is a sum over rows with a divisor that is
fixed for the step, the rows of one optimizer step may change micro-batches, and the gradient stays the same. The
metrics would not, since they are means of each micro-batch's mean. So as the step ends, TRL's loss runs again on its
own micro-batches, with the scores that their rows got, and records them. That calls no model.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.modules.patches import Patches
from strategies.tensors.host_copy import to_device
from trainer_ext.upstream.trl.joined_batches import Batch, join_batches

_SUMS_OVER_ROWS = {"dapo", "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"}
_NOT_ONLY_TOKENS = {"pixel_values", "token_type_ids", "mm_token_type_ids"}  # nothing is shared then
_PLACE = "regrouped"  # in a batch of ours: the number of its window, and its own number there
_WHY = "a prompt's completions stay together"
Scores = tuple[Tensor, Tensor]  # the log-probability and the entropy of each completion token


@dataclass
class _Window:
    """Consecutive micro-batches of TRL's, which train in one optimizer step."""

    counts: range  # of one process's micro-batches before each
    originals: list[Batch]
    joined: Batch
    order: Tensor  # the rows of `joined`, as (micro-batches, rows) on the CPU
    widths: Tensor  # the completion columns that each row of `joined` needs, on the CPU
    scores: dict[int, Scores] = field(default_factory=dict)  # by the number of a micro-batch of ours

    @classmethod
    def of(cls, counts: range, originals: list[Batch], pad_token_id: int) -> "_Window":
        joined = join_batches(originals, pad_token_id)
        # In the order of a dictionary, so prompts that merely begin alike are neighbours too.
        ranks = joined["prompt_ids"].cpu().unique(dim=0, return_inverse=True)[1]
        mask = joined["completion_mask"].cpu() != 0
        widths = (mask * torch.arange(1, mask.shape[1] + 1, device="cpu")).amax(1)
        return cls(counts, originals, joined, ranks.argsort(stable=True).view(len(originals), -1), widths)

    def micro_batch(self, number: int, width_multiple: int) -> Batch:
        rows = self.order[number]
        width = -(-max(int(self.widths[rows].max()), 1) // width_multiple) * width_multiple
        rows = to_device(rows, self.joined["prompt_ids"].device)

        def cut(name: str, value: Tensor) -> Tensor:
            if value.ndim == 0:
                return value
            return value[rows] if value.ndim == 1 or name.startswith("prompt_") else value[rows, :width]

        return {name: cut(name, value) for name, value in self.joined.items()}

    def scores_by_original(self, scores: dict[int, Scores]) -> list[Scores]:
        """From those of all our micro-batches. Scores are zero beyond a completion's end."""
        width = self.joined["completion_ids"].shape[1]
        places = self.order.flatten().argsort()
        by_kind = []
        for parts in zip(*(scores[number] for number in range(len(self.originals))), strict=True):
            in_our_order = torch.cat([F.pad(part, (0, width - part.shape[1])) for part in parts])
            by_kind.append(in_our_order[places].chunk(len(self.originals)))
        widths = [batch["completion_ids"].shape[1] for batch in self.originals]
        return [(a[:, :width], b[:, :width]) for a, b, width in zip(*by_kind, widths, strict=True)]


class KeptGroups:
    """`may_move_rows` says whether the loss is TRL's own, and the model shares prefixes and treats each row by itself.

    `place_in_step` gives the number of this replica's running micro-batch, and how many the step has.
    """

    def __init__(
        self, trainer: Any, may_move_rows: Callable[[], bool], place_in_step: Callable[[], tuple[int, int]]
    ) -> None:
        self.trainer = trainer
        self.may_move_rows = may_move_rows
        self.place_in_step = place_in_step
        names = {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")}
        self._applies = not names.isdisjoint({"GRPOTrainer", "RLOOTrainer"})
        self._windows: list[_Window] = []  # of the running step
        self._stays_until = 0  # the count at which a window that keeps TRL's micro-batches ends

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        """They go below all others, where the trainer's counts are one process's."""
        return {"_prepare_inputs": self._prepare_inputs, "_compute_loss": self._compute_loss} if self._applies else {}

    def outer_wrappers(self) -> dict[str, Callable[..., Any]]:
        """It goes around the layout's step, and inside the pooling of the replicas' metrics."""
        return {"training_step": self._training_step} if self._applies else {}

    def _prepare_inputs(self, method: Callable[..., Any], inputs: Any) -> Any:
        trainer = self.trainer
        batch = method(inputs)
        if not trainer.model.training or trainer.accelerator.step_state.batch is None:
            return batch
        count = trainer._step
        index, num_rounds = self.place_in_step()
        if index == 0:
            self._windows = []
            self._stays_until = 0
        is_covered = count < self._stays_until or (self._windows and count in self._windows[-1].counts)
        if not is_covered:
            self._open_window(count, num_rounds - index)
        if count < self._stays_until:
            return batch
        window = self._windows[-1]
        number = window.counts.index(count)
        return window.micro_batch(number, trainer.pad_to_multiple_of or 1) | {_PLACE: (len(self._windows) - 1, number)}

    def _open_window(self, count: int, num_rounds_left: int) -> None:
        """It ends with the optimizer step, or with the generated batch. Collective."""
        trainer = self.trainer
        topology = trainer.accelerator.topology
        first = count - count % topology.batch.size
        start = first % len(trainer._buffered_inputs)
        originals = trainer._buffered_inputs[start : start + num_rounds_left * topology.batch.size]
        counts = range(first, first + len(originals))
        may_move = len(originals) > 1 and self._sums_over_rows() and _have_only_tokens(originals)
        if may_move and not topology.cpu_world.any([not self.may_move_rows()])[0]:
            self._windows.append(_Window.of(counts, originals, trainer._tokenizer.pad_token_id))
        else:
            self._stays_until = counts.stop

    def _sums_over_rows(self) -> bool:
        trainer = self.trainer
        has_entropy_settings = getattr(trainer, "_entropy_bonus_enabled", False)
        has_entropy_settings |= getattr(trainer, "top_entropy_quantile", 1) < 1
        loss_type = getattr(trainer, "loss_type", "grpo")  # RLOO's is a mean over rows, as that one is
        return loss_type in _SUMS_OVER_ROWS and not (has_entropy_settings or trainer.aux_loss_enabled)

    def _compute_loss(self, method: Callable[..., Any], model: Any, inputs: Batch) -> Any:
        if _PLACE not in inputs:
            return method(model, inputs)
        trainer = self.trainer
        window, number = inputs[_PLACE]
        score = trainer._get_per_token_logps_and_entropies

        def score_and_keep(*args: Any, **kwargs: Any) -> Any:
            results = score(*args, **kwargs)
            self._windows[window].scores[number] = results[0].detach(), results[1].detach()
            return results

        with Patches() as patches:
            patches.set(trainer, "_get_per_token_logps_and_entropies", score_and_keep, _WHY)
            patches.set(trainer, "_metrics", defaultdict(functools.partial(defaultdict, list)), _WHY)
            return method(model, inputs)

    def _training_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = method(*args, **kwargs)
        index, num_rounds = self.place_in_step()
        if index + 1 == num_rounds:
            for window in self._windows:
                if window.scores:  # a pipeline's last stage alone has them
                    self._record_metrics(window)
            self._windows = []
        return loss

    def _record_metrics(self, window: _Window) -> None:
        """Of the micro-batches that TRL would have given this replica."""
        trainer = self.trainer
        replicas = trainer.accelerator.topology.batch
        device = trainer.accelerator.device
        own = {number: (a.cpu(), b.cpu()) for number, (a, b) in window.scores.items()}
        scores = {number: each for found in replicas.all_gather_object(own) for number, each in found.items()}
        pairs = list(zip(window.originals, window.scores_by_original(scores), strict=True))
        state = trainer.accelerator.step_state
        for batch, (log_probabilities, entropies) in pairs[replicas.rank :: replicas.size]:
            results = to_device(log_probabilities.contiguous(), device), to_device(entropies.contiguous(), device), None
            with state.restored(), Patches() as patches, torch.no_grad():
                state.is_local = True
                patches.set(trainer, "_get_per_token_logps_and_entropies", functools.partial(_return, results), _WHY)
                trainer._compute_loss(trainer.model, batch)


def _return(results: Any, *_: Any, **__: Any) -> Any:
    return results


def _have_only_tokens(batches: list[Batch]) -> bool:
    """And prompts of one width, so that no token's position changes."""
    shapes = {batch["prompt_ids"].shape for batch in batches}
    are_tensors = all(isinstance(value, Tensor) for batch in batches for value in batch.values())
    return len(shapes) == 1 and are_tensors and _NOT_ONLY_TOKENS.isdisjoint(batches[0])
