"""What CUDA's own debugging tools see in a step: the host's waits for the device, and races between streams."""

import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from parity import ADAMW, Script
from transformers import TrainerCallback

from benchmarks.gpu_report.cases import Attempt, Case
from benchmarks.gpu_report.layouts import OFFLOAD

SCRIPT = Script(args=ADAMW | {"bf16": True, "max_grad_norm": 0.5, "max_steps": 3})


class _WarnOfWaits(TrainerCallback):
    """For one whole turn of the loop, from the second step's start to the third's."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch.cuda.set_sync_debug_mode("warn" if state.global_step == 1 else "default")


def _waits(layout: dict[str, Any] | None) -> Counter[str]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = SCRIPT.but(extras={"callbacks": [_WarnOfWaits]}).trainer(layout, folder)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train()
    waits = (each for each in caught if "called a synchronizing" in str(each.message))
    return Counter(f"{'/'.join(Path(each.filename).parts[-2:])}:{each.lineno}" for each in waits)


def _compare_waits(attempt: Attempt) -> dict[str, Any]:
    ((upstream, ours),) = attempt.on_ranks(1, lambda: (_waits(None), _waits({})))
    assert upstream, "the upstream Trainer reads its loss, and no wait was reported"
    assert ours.total() <= upstream.total(), f"we wait at {ours}, and the upstream Trainer at {upstream}"
    return {"ours": dict(ours), "upstream": dict(upstream)}


def _train_under_sanitizer() -> None:
    from torch.cuda import _sanitizer

    _sanitizer.enable_cuda_sanitizer()  # it raises at a race
    with tempfile.TemporaryDirectory() as folder:
        SCRIPT.trainer(OFFLOAD, folder).train()


def cases(is_tiny: bool) -> list[Case]:
    """The pretend GPU looks for races itself, in every case."""
    races = Case("host/races with offload", lambda attempt: attempt.on_ranks(1, _train_under_sanitizer)[0])
    return [Case("host/waits", _compare_waits), *[races] * (not is_tiny)]
