"""On a version that the tests have not run on, compares one accumulated step with the upstream `Trainer`'s.

A release can change how the loop scales a loss and rename nothing, and that shows only with several replicas. So our
trainer runs here as the first of two replicas that have equal data. The second is never started: its term in every
sum equals the first's. Each rank does this alone, on the CPU.
"""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer, TrainingArguments

from strategies.mesh.collectives import Group, Pending
from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.refusal import Refusal
from strategies.trials.harness import Failure, is_close, run_trial
from trainer_ext.runtime.rng import RngScope, RngState
from trainer_ext.upstream import versions
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.upstream.processes import as_only_process

_NUM_REPLICAS = 2
# One replica's micro-batches. They differ in their number of labels, so a mean of means would show.
_MICRO_BATCHES = [
    {"input_ids": [0, 1, 2, 3], "labels": [1, 2, 3, 0]},
    {"input_ids": [3, 1, 0, 2], "labels": [-100, -100, -100, 1]},
]
_failures: dict[str, Failure | None] = {}  # by the versions, so that a process runs the check once


def check_step(trainer_class: type[Trainer], args: TrainingArguments) -> None:
    """Call it right after `Trainer` has seeded the generators with `args.seed`."""
    if versions.are_tested():
        return
    require(Feature.STEP_CHECK)
    installed = versions.installed()
    if installed not in _failures:
        rng = RngScope(args.device)
        rng.state = RngState.seeded(args.device)
        # Each trainer seeds all GPUs. With the user's seed, that leaves the other GPUs' generators as they are.
        with rng.active(), as_only_process(), _without_logging():
            _failures[installed] = run_trial(lambda: _compare(trainer_class, args.seed))
    if (failure := _failures[installed]) is not None:
        raise Refusal(
            f"With {installed}, {Feature.TRAINING} is not available. A tiny step with gradient accumulation was "
            f"compared with the upstream Trainer's: {failure.reason}. {versions.advice()}"
        )


def _compare(trainer_class: type[Trainer], seed: int) -> None:
    class FirstReplica(trainer_class):  # type: ignore[misc,valid-type]
        def _choose_layout(self) -> Layout:
            return Layout(data=_NUM_REPLICAS)

        def _connect_ranks(self, layout: Layout) -> Topology:
            return _MirrorTopology(layout, self.args.device)

        def _check_torch(self, plan: Any) -> None:
            """That check gives the replicas different data."""

        def is_world_process_zero(self) -> bool:
            return False  # so it prints no table

    # Upstream scales a loss in two ways: by the step's number of labels, or by its number of micro-batches.
    for counts_labels in (True, False):
        want = _train(Trainer, TrainingArguments, _NUM_REPLICAS * len(_MICRO_BATCHES), counts_labels, seed)
        got = _train(FirstReplica, _MirrorArguments, len(_MICRO_BATCHES), counts_labels, seed)
        for name in want:
            if not is_close(got[name], want[name], 1e-5):
                raise Refusal(f"on two replicas, its {name} was {got[name].norm() / want[name].norm():.3g} times that")


def _train(trainer_class: Any, args_class: Any, accumulation: int, counts_labels: bool, seed: int) -> dict[str, Tensor]:
    """One step of SGD without clipping, which would hide a wrong scale."""
    model = _Bigrams(counts_labels)
    with tempfile.TemporaryDirectory() as folder:
        args = args_class(
            output_dir=folder,
            use_cpu=True,
            seed=seed,
            max_steps=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=accumulation,
            train_sampling_strategy="sequential",
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0.0,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = [row for row in _MICRO_BATCHES for _ in range(_NUM_REPLICAS)]
        trainer = trainer_class(model=model, args=args, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train(resume_from_checkpoint=False).training_loss
    return {"update": model.logits.detach(), "loss": torch.tensor(loss)}


class _Bigrams(nn.Module):
    """Its weights start at zero, so after a step they are the update."""

    def __init__(self, counts_labels: bool) -> None:
        super().__init__()
        self.accepts_loss_kwargs = counts_labels
        self.logits = nn.Parameter(torch.zeros(4, 4, dtype=torch.float32, device="cpu"))

    def forward(self, input_ids: Tensor, labels: Tensor, num_items_in_batch: Any = None, **_: Any) -> dict[str, Tensor]:
        total = F.cross_entropy(self.logits[input_ids.flatten()], labels.flatten(), reduction="sum")
        return {"loss": total / ((labels != -100).sum() if num_items_in_batch is None else num_items_in_batch)}


class _MirrorArguments(TrainingArguments):
    @property
    def world_size(self) -> int:
        return _NUM_REPLICAS


class _MirrorGroup(Group):
    """The first of two ranks that always hold the same values."""

    def __init__(self) -> None:
        super().__init__()
        self.size = _NUM_REPLICAS

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Pending:
        return Pending(tensor.mul_(self.size) if op == dist.ReduceOp.SUM else tensor)

    def all_gather(self, part: Tensor, out: Tensor | None = None) -> Pending:
        return Pending(torch.cat([part] * self.size, out=out))

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value] * self.size

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        return tensor


class _MirrorTopology(Topology):
    def along(self, axes: Sequence[str], device: torch.device | None = None, thread: str = "main") -> Group:
        """Groups that name their device carry flags and checksums, on which equal ranks always agree."""
        return _MirrorGroup() if device is None and self.layout.size(axes) > 1 else Group()

    def mesh_over(self, **dims: Sequence[str]) -> Any:
        return None


@contextlib.contextmanager
def _without_logging() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
