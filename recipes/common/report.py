"""What a run shows: one progress bar, logs with speed and memory, a closing summary and a loss plot."""

import re
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# NVIDIA's peak for dense bf16 and fp16 products, by a part of the card's name. The first match counts.
_PEAK_TFLOPS = {"A100": 312, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}


def peak_flops(args: TrainingArguments) -> float | None:
    """Of all ranks together, or None where the device or the precision has no known peak."""
    if args.device.type != "cuda" or not (args.bf16 or args.fp16):
        return None
    name = torch.cuda.get_device_name(args.device)
    tflops = next((peak for card, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{card}\b", name)), None)
    if tflops is None or "MIG" in name:  # a slice of a card
        return None
    return tflops * 1e12 * (dist.get_world_size() if dist.is_initialized() else 1)


class RunReport(TrainerCallback):
    """Adds to logs `tokens_per_second` and `mfu` (since the last log), and `peak_memory_gib` (of the fullest rank)."""

    def __init__(self, peak_flops: float | None = None) -> None:
        self._peak_flops = peak_flops
        self._flops_logged = 0.0
        self._bar: tqdm | None = None
        self._peak_memory_gib = 0.0
        self._seconds = self._seconds_logged = self._step_start = 0.0
        self._first_token = self._tokens_logged = 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_token = self._tokens_logged = state.num_input_tokens_seen
        self._seconds = self._seconds_logged = 0.0
        self._flops_logged = state.total_flos
        self._step_start = time.perf_counter()
        if state.is_world_process_zero and not args.disable_tqdm:
            self._bar = tqdm(
                desc="Training",
                total=state.max_steps,
                initial=state.global_step,
                unit="step",
                dynamic_ncols=True,
            )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Decided by the step alone, since every rank must join the reduction.
        if state.global_step in (1, state.max_steps) or state.global_step % max(state.logging_steps, 1) == 0:
            self._peak_memory_gib = _peak_memory_gib(args.device)
        now = time.perf_counter()
        self._seconds += now - self._step_start
        self._step_start = now
        if self._bar is not None:
            self._bar.update()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._step_start = time.perf_counter()  # evaluating and saving are not training

    on_save = on_evaluate

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" in logs and self._seconds > self._seconds_logged:
            seconds = self._seconds - self._seconds_logged
            speed = (state.num_input_tokens_seen - self._tokens_logged) / seconds
            added = {"tokens_per_second": speed, "peak_memory_gib": self._peak_memory_gib}
            if self._peak_flops and (share := _share_computed(kwargs["model"])):
                added["mfu"] = share * (state.total_flos - self._flops_logged) / seconds / self._peak_flops
            self._tokens_logged = state.num_input_tokens_seen
            self._seconds_logged = self._seconds
            self._flops_logged = state.total_flos
            logs.update(added)
            state.log_history[-1].update(added)
        shown = [form.format(logs[key]) for key, form in _SHOWN.items() if logs.get(key) is not None]
        if shown and state.is_world_process_zero:
            tqdm.write("  ".join([f"step {state.global_step:>{len(str(state.max_steps))}}", *shown]))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._peak_memory_gib = _peak_memory_gib(args.device)
        if self._bar is not None:
            self._bar.close()

    def summary(self, state: TrainerState) -> dict[str, str]:
        lines = {}
        for title, key in _curves(state).items():
            if losses := [entry[key] for entry in state.log_history if key in entry]:
                lines[title] = f"{losses[0]:.3f} -> {losses[-1]:.3f}" if losses[1:] else f"{losses[0]:.3f}"
        if self._seconds:
            num_tokens = state.num_input_tokens_seen - self._first_token
            lines["speed"] = f"{num_tokens / self._seconds:,.0f} tokens/s ({num_tokens:,} in {self._seconds:,.0f} s)"
        lines["peak memory"] = f"{self._peak_memory_gib:.2f} GiB on one rank"
        return lines


_SHOWN = {
    "loss": "loss {:.3f}",
    "eval_loss": "held-out loss {:.3f}",
    "reward": "reward {:.3f}",
    "eval_reward": "held-out reward {:.3f}",
    "grad_norm": "grad norm {:.2f}",
    "learning_rate": "lr {:.1e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.0%}",
    "peak_memory_gib": "peak {:.2f} GiB",
}


def measure_of(state: TrainerState) -> str:
    """What shows a run's progress. A loss from rewards stays near zero, however much the model learns."""
    return "reward" if any("reward" in entry or "eval_reward" in entry for entry in state.log_history) else "loss"


def _curves(state: TrainerState) -> dict[str, str]:
    measure = measure_of(state)
    return {f"held-out {measure}": f"eval_{measure}", f"training {measure}": measure}


def ending(state: TrainerState) -> str:
    if state.global_step < state.max_steps:
        return f"Stopped short of {state.max_steps} steps, at step {state.global_step}"
    return f"Finished at step {state.global_step}"


def plot_losses(state: TrainerState, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and only one rank draws

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (title, key), style in zip(_curves(state).items(), ("o--", ".-"), strict=True):
        if entries := [entry for entry in state.log_history if key in entry]:
            axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], style, label=title)
            axes.legend()
    axes.set(xlabel="step", ylabel=measure_of(state))
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def _share_computed(model: torch.nn.Module) -> float | None:
    """Of `total_flos`, which takes three products for each weight and token. Unknown where tokens choose experts."""
    if any("expert" in name for name, _ in model.named_parameters()):
        return None
    return 2 / 3 if hasattr(model, "peft_config") else 1.0  # a frozen weight needs no gradient


def _peak_memory_gib(device: torch.device) -> float:
    """Allocated tensors on an accelerator; the whole process on a CPU."""
    if device.type in ("cpu", "mps"):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    else:
        peak = torch.accelerator.max_memory_allocated(device)
    gib = torch.tensor(peak / 2**30, device=device)
    if dist.is_initialized():
        dist.all_reduce(gib, op=dist.ReduceOp.MAX)
    return gib.item()
