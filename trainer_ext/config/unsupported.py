"""The `TrainingArguments` fields that cannot keep their meaning on some layouts, and what to do instead."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from strategies.mesh.layout import Layout
from trainer_ext.config.numbers import impossible_numbers
from trainer_ext.config.options import ParallelOptions
from trainer_ext.config.translation import TRANSLATED_FIELDS
from trainer_ext.config.translation.launcher import launched_engines
from trainer_ext.runtime.credentials import without_credentials
from trainer_ext.weights.remote import is_url

ALWAYS = "always"
PROCESSES = "several processes"
REPLICAS = "several replicas"
SPLIT = "a split model"


class Rule(NamedTuple):
    field: str
    scope: str
    is_refused: Callable[[Any], object]
    advice: str


def accelerator_option(name: str) -> Callable[[Any], object]:
    return lambda config: config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)


def _steps_in_backward(optim: Any) -> bool:
    name = getattr(optim, "value", optim)
    return "lomo" in name or name.endswith("layerwise")


RULES = [
    Rule(
        "ddp_static_graph",
        ALWAYS,
        bool,
        "Gradients are reduced without DistributedDataParallel. Leave it out.",
    ),
    Rule(
        "accelerator_config",
        REPLICAS,
        accelerator_option("split_batches"),
        "With split_batches a replica would get a part of a micro-batch. Divide per_device_train_batch_size instead.",
    ),
    Rule(
        "accelerator_config",
        PROCESSES,
        accelerator_option("dispatch_batches"),
        "Each replica reads its own batches. Leave dispatch_batches out.",
    ),
    Rule(
        "average_tokens_across_devices",
        REPLICAS,
        lambda value: value is False,
        "A loss averaged on each replica depends on the layout. Leave it at True.",
    ),
    Rule(
        "eval_do_concat_batches",
        REPLICAS,
        lambda value: value is False,
        "The replicas' batches are gathered together. Leave it at True, or use batch_eval_metrics.",
    ),
    Rule(
        "auto_find_batch_size",
        PROCESSES,
        bool,
        "One rank would retry while the others wait. Set per_device_train_batch_size yourself.",
    ),
    Rule(
        "dataloader_in_order",
        PROCESSES,
        lambda value: not value,
        "Ranks must agree on the batches' order. Leave it at True.",
    ),
    Rule(
        "optim",
        PROCESSES,
        _steps_in_backward,
        "It updates weights during backward, before gradients are summed. Use AdamW.",
    ),
    Rule(
        "save_on_each_node",
        PROCESSES,
        bool,
        "Each rank saves its own part, and may need any other to resume. Give a URL as checkpoint_dir.",
    ),
    Rule(
        "fp16_full_eval",
        SPLIT,
        bool,
        "It would cast the master weights. Use fp16, which evaluates under autocast.",
    ),
    Rule(
        "bf16_full_eval",
        SPLIT,
        bool,
        "It would cast the master weights. Use bf16, which evaluates under autocast.",
    ),
    Rule(
        "liger_kernel_config",
        SPLIT,
        lambda config: config and config.get("fused_linear_cross_entropy"),
        "Liger's loss would read a part of the head. Leave that key out, and trainer-ext's fused loss serves.",
    ),
    Rule(
        "debug",
        SPLIT,
        lambda value: "underflow_overflow" in (value or ""),
        "The overflow tracer reads full weights. Debug in one process, or with plain data parallelism.",
    ),
]


def refused_fields(args: Any, world_size: int) -> list[str]:
    options = ParallelOptions.of(args)
    ranks_per_replica = math.prod(options.degrees(Layout().model_axes).values())
    is_split = ranks_per_replica > 1 or options.shards or options.degrees(["expert"])["expert"] > 1
    applies = {
        ALWAYS: True,
        PROCESSES: world_size > 1,
        REPLICAS: world_size > ranks_per_replica,
        SPLIT: (world_size > 1 and is_split) or "parameters" in options.offloaded,
    }
    problems = impossible_numbers(args) + [
        f"{rule.field}={getattr(args, rule.field)!r} is refused"
        + ("" if rule.scope == ALWAYS else f" with {rule.scope}")
        + f". {rule.advice}"
        for rule in RULES
        if applies[rule.scope] and rule.is_refused(getattr(args, rule.field))
    ]
    if is_url(args.output_dir):
        problems.append(
            f"output_dir={without_credentials(args.output_dir)!r} is a URL, and logs need a folder. Give the URL as "
            "checkpoint_dir, and to save_model."
        )
    if options.offloaded and args.torch_compile_mode in ("reduce-overhead", "max-autotune"):
        problems.append(
            f"torch_compile_mode={args.torch_compile_mode!r} is refused with offload, since a CUDA graph keeps its "
            'tensors in place. Use "max-autotune-no-cudagraphs".'
        )
    if "activations" in options.offloaded and getattr(args, "activation_offloading", False):
        problems.append('offload="activations" and activation_offloading=True do the same job. Leave one of them out.')
    if options.recompute:
        problems += [
            f'recompute="selective" cannot be combined with {name}, {why}. Leave one of them out.'
            for name, why in (
                ("use_liger_kernel", "whose kernels overwrite the results that are kept"),
                ("activation_checkpointing_kwargs", "which it would replace"),
                ("gradient_checkpointing_kwargs", "which it would replace"),
            )
            if getattr(args, name, None)
        ]
    if applies[SPLIT] and args.torch_compile_mode in ("reduce-overhead", "max-autotune") and torch.cuda.is_available():
        problems.append(
            f"torch_compile_mode={args.torch_compile_mode!r} is refused with {SPLIT}, whose weights and collectives "
            'a CUDA graph cannot replay. Use "max-autotune-no-cudagraphs".'
        )
    untranslated = [name for name in TRANSLATED_FIELDS if getattr(args, name)]
    untranslated += [f"accelerate launch's {name}" for name in launched_engines()]
    return problems + [
        f"{type(args).__name__} would hand {name} to another engine. Use AutoParallelArguments, which translates it."
        for name in untranslated
    ]
