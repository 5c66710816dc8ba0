"""`check`: trains a small model for a few steps on a layout and in one process, and compares them."""

import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from strategies.modules.stack import ModelStructure
from trainer_ext.arguments import AutoParallelArguments
from trainer_ext.checking.recording import NUM_STEPS, TrainingTrace, expose_faults, record, trial_settings
from trainer_ext.checking.verdict import Verdict, compare
from trainer_ext.config.translation import translate
from trainer_ext.planner.models import ModelSource, build, read_config, shrink
from trainer_ext.runtime.launcher import launch
from trainer_ext.trainer import AutoParallelTrainer

SMALL_VOCABULARY = 263  # a prime, so that no degree divides it
_SEQ_LEN = 19


def check(
    model: ModelSource,
    arguments: Mapping[str, Any],
    *,
    nproc: int,
    trainer_class: type[AutoParallelTrainer] = AutoParallelTrainer,
    arguments_class: type[AutoParallelArguments] = AutoParallelArguments,
    **trainer_inputs: Any,
) -> Verdict:
    """Whether the layout in `arguments` gives, on `nproc` local ranks, the gradients of one process.

    It trains three steps each way. The losses must agree, and each rank's part of every gradient and update, to 1e-3 of
    the tensor's norm. AdamW and clipping would hide a wrong scale, so it trains in fp32 with SGD, without clipping or
    dropout, and with noise on biases, norms and LoRA's B. It saves nothing, and takes the CPU if GPUs are too few.

    Several replicas draw other random numbers than one process, so check a random collator or loss with tensor or
    pipeline parallelism alone.

    Args:
        model: A name, a folder or a configuration of a transformer over text, which is shrunk to the same heads with
            8 features each and a few layers. Or a small model of any kind, which is copied.
        arguments: Fields of `arguments_class`, such as `{"tensor_parallel_degree": 2}`.
        nproc: The number of ranks. Registered plug-ins reach them.
        trainer_class: Your subclass of `AutoParallelTrainer`.
        arguments_class: Your subclass of `AutoParallelArguments`.
        **trainer_inputs: For `trainer_class`. Without a `train_dataset`, the rows are random tokens and have no images.
    """
    if not isinstance(arguments, Mapping):
        raise ValueError('arguments must be a dictionary of fields, such as {"tensor_parallel_degree": 2}.')
    if not issubclass(trainer_class, AutoParallelTrainer):
        raise ValueError(f"{trainer_class.__name__} must derive from AutoParallelTrainer to run on a layout.")
    changes, _ = translate(arguments, arguments_class, nproc)  # first, so that the trial's settings override them
    arguments = {**arguments, **changes}
    has_data = "train_dataset" in trainer_inputs
    if not isinstance(model, nn.Module):
        model = small_model(read_config(model), layers_needed(arguments, nproc), None if has_data else SMALL_VOCABULARY)
    if not has_data:
        rows = arguments.get("per_device_train_batch_size", 8) * arguments.get("gradient_accumulation_steps", 1)
        rows_in_step = arguments.get("global_batch_size") or rows * nproc
        trainer_inputs["train_dataset"] = _random_rows(model, NUM_STEPS * rows_in_step)

    def train(folder: str, num_micro_batches: int | None) -> TrainingTrace:
        args = arguments_class(**{**arguments, **trial_settings(arguments, folder, nproc, num_micro_batches)})
        inputs = trainer_inputs | ({} if num_micro_batches is None else {"tensor_plan": None})
        expose_faults(model)
        trainer = trainer_class(model=model, args=args, **{k: v for k, v in inputs.items() if v is not None})
        return record(trainer, trainer.train)

    return compare_runs(train, nproc)


def compare_runs(train: Callable[[str, int | None], TrainingTrace], nproc: int) -> Verdict:
    """`train` takes a scratch folder and, in the one process, the count of micro-batches in a step."""
    with tempfile.TemporaryDirectory(prefix="trainer-ext-") as folder:
        ranks = launch(train, folder, None, nproc=nproc)
        (alone,) = launch(train, folder, ranks[0].num_micro_batches, nproc=1)
    return compare(ranks, alone)


def layers_needed(arguments: Mapping[str, Any], nproc: int) -> int | None:
    """None means all of them."""
    num_stages = nproc if arguments.get("auto_parallel") else max(arguments.get("pipeline_parallel_degree", 1), 1)
    return None if arguments.get("pipeline_layers") else num_stages * max(arguments.get("virtual_pp_degree", 1), 1)


def small_model(config: PreTrainedConfig, num_layers: int | None, vocab_size: int | None) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return build(shrink(config, num_layers, vocab_size))


def _random_rows(model: Any, count: int) -> list[dict[str, Tensor]]:
    """They differ in length and in their number of labels."""
    core = ModelStructure.of(model).core
    is_language_model = type(core).__name__.endswith(("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration"))
    if not is_language_model or core.main_input_name != "input_ids":
        raise ValueError(
            f"Random tokens suit a language model, and this is a {type(core).__name__}. Pass train_dataset."
        )
    generator = torch.Generator().manual_seed(0)
    positions = torch.arange(_SEQ_LEN)
    rows = []
    for _ in range(count):
        ids = torch.randint(core.config.get_text_config().vocab_size, (_SEQ_LEN,), generator=generator)
        first, stop = torch.randint(_SEQ_LEN // 3, (2,), generator=generator) * torch.tensor([1, -1])
        is_real = positions < _SEQ_LEN + stop
        labels = ids.where(is_real & (positions >= first), -100)
        rows.append({"input_ids": ids, "attention_mask": is_real.long(), "labels": labels})
    return rows
