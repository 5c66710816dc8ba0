"""Range checks for numeric arguments. The upstream Trainer takes bad values, and then fails, hangs or idles."""

import math
from numbers import Integral, Real
from typing import Any

_MAX_CHUNKS, _MAX_PASSES = 4096, 2**20  # far above any model's layers, and any step's schedule

# Each field's least value, and whether it is whole. None stands for "not set" in all of them.
_LEAST = {
    **dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size", "global_batch_size"], (1, True)),
    **dict.fromkeys(["gradient_accumulation_steps", "eval_accumulation_steps"], (1, True)),
    "dataloader_num_workers": (0, True),
    **dict.fromkeys(["learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"], (0, False)),
    **dict.fromkeys(["warmup_steps", "logging_steps", "eval_steps", "save_steps"], (0, False)),
    **dict.fromkeys(
        ["max_grad_norm", "max_steps", "save_total_limit", "num_train_epochs"], (-math.inf, False)
    ),  # below 0 is "off"
    "label_smoothing_factor": (0, False),
    "ddp_timeout": (1, False),
}


def impossible_numbers(args: Any) -> list[str]:
    problems = []
    for name, (least, is_whole) in _LEAST.items():
        value = getattr(args, name, None)
        is_number = isinstance(value, Integral if is_whole else Real)
        is_unclipped = name == "max_grad_norm" and value == math.inf
        if not (value is None or is_unclipped or (is_number and least <= value < math.inf)):  # type: ignore[operator]
            bound = f" from {least} up" if least > -math.inf else ""
            problems.append(
                f"{name}={value!r} is impossible. Give a {'whole' if is_whole else 'finite'} number{bound}."
            )
    return problems


def schedule_size_problems(num_stages: int, num_chunks: int, num_micro_batches: int) -> list[str]:
    """Checking a schedule builds it, which takes time and memory for each pass."""
    given = f"pipeline_parallel_degree={num_stages} and virtual_pp_degree={num_chunks}"
    if num_stages * num_chunks > _MAX_CHUNKS:
        return [f"{given} make {num_stages * num_chunks} chunks, and each needs a layer. Lower them."]
    if num_stages * num_chunks * num_micro_batches > _MAX_PASSES:
        return [
            f"gradient_accumulation_steps={num_micro_batches} with {given} makes over {_MAX_PASSES} forward passes "
            "in a step. Lower it."
        ]
    return []
