"""One rank's part of `check`: trains a few steps with settings that hide no fault, and records every gradient."""

import contextlib
import functools
import io
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from strategies.modules.dropouts import Dropouts
from strategies.modules.patches import Patches
from strategies.parameters.placements import local_part
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.summary import describe
from trainer_ext.runtime.process_group import has_gpu_for_each, num_ranks
from trainer_ext.trainer import AutoParallelTrainer

NUM_STEPS = 3
# For each parameter, the boxes of the original that a rank holds, and their values.
Parts = dict[str, list[tuple[tuple[slice, ...], Tensor]]]


@dataclass
class TrainingTrace:
    layout: str
    num_micro_batches: int  # in a step, over all replicas
    start: Parts
    end: Parts = field(default_factory=dict)
    gradients: list[Parts] = field(default_factory=list)  # of each step; one that is None has no boxes
    logs: list[dict[str, float]] = field(default_factory=list)
    backward_order: dict[str, None] = field(default_factory=dict)


def trial_settings(given: Mapping[str, Any], folder: str, nproc: int, num_micro_batches: int | None) -> dict[str, Any]:
    """What overrides the user's arguments. With `num_micro_batches`, for the run in one process."""
    settings = {
        "output_dir": folder,
        "max_steps": NUM_STEPS,
        "use_cpu": given.get("use_cpu", False) or not has_gpu_for_each(nproc),
        # Clipping would hide a wrong scale, and rounding to 16 bits a small fault.
        **{"max_grad_norm": 0.0, "bf16": False, "fp16": False, "tf32": None, "neftune_noise_alpha": None},
        **{"warmup_steps": 0, "lr_scheduler_type": "constant", "lr_scheduler_kwargs": None},
        **{"logging_strategy": "steps", "logging_steps": 1, "report_to": "none", "disable_tqdm": True},
        **{"save_strategy": "no", "eval_strategy": "no", "eval_on_start": False, "load_best_model_at_end": False},
        **{"push_to_hub": False, "resume_from_checkpoint": None, "checkpoint_dir": None},
    }
    optimizer = given.get("optim", "adamw_torch")
    optimizer_name = getattr(optimizer, "value", optimizer).removeprefix("paged_")
    if optimizer_name.startswith("adamw"):  # it would blow rounding errors up into whole steps
        settings |= {"optim": "sgd", "optim_args": None, "learning_rate": 0.01}
    if num_micro_batches is not None:
        settings |= vars(ParallelOptions(fused_grad_accumulation=False, skip_padding=False))
        settings |= {"gradient_accumulation_steps": num_micro_batches, "torch_compile": False}
        settings |= {"torch_compile_backend": None, "torch_compile_mode": None}
    return settings


@torch.no_grad()
def expose_faults(model: nn.Module) -> None:
    """Zeros and ones, as in biases, norms and LoRA's B, hide faults. Dropout would differ between layouts."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.min() == parameter.max():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            parameter.add_(torch.randn(parameter.shape, generator=generator).to(parameter), alpha=0.1)
    for module, name in Dropouts([nn.Module.float(model)]).rates:
        setattr(module, name, 0.0)


def record(trainer: AutoParallelTrainer, train: Callable[[], object]) -> TrainingTrace:
    parallel = trainer.accelerator.get_parallel()
    args = trainer.args
    placements = parallel.placements
    trained = [p for p in placements.parameters if p.tensor.requires_grad and placements.is_held(p)]

    def parts(read: Callable[[Tensor], Tensor | None]) -> Parts:
        return {
            placement.name: [
                (piece.full, local_part(tensor)[piece.local].to("cpu", copy=True))
                for piece in pieces
                if (tensor := read(placement.tensor)) is not None
            ]
            for placement in trained
            if (pieces := placements.pieces(placement))
        }

    num_micro_batches = args.gradient_accumulation_steps * parallel.topology.batch.size
    result = TrainingTrace(describe(parallel, args), num_micro_batches, parts(lambda weight: weight))

    class Watcher(TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            result.gradients.append(parts(lambda weight: weight.grad))

    def note_order(name: str, _: Tensor) -> None:
        result.backward_order.setdefault(name)

    trainer.add_callback(Watcher())
    with Patches() as patches, contextlib.redirect_stdout(io.StringIO()):
        if num_ranks(args) == 1:
            for placement in trained:
                hook = functools.partial(note_order, placement.name)
                patches.keep(placement.tensor.register_post_accumulate_grad_hook(hook), "a check notes their order")
        train()
    result.end = parts(lambda weight: weight)
    result.logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return result
