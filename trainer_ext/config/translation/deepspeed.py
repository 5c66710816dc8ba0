"""What the keys of a DeepSpeed configuration mean. `deepspeed_optimizer` has the optimizer and the scheduler."""

import functools
from typing import Any

from trainer_ext.config.translation.deepspeed_optimizer import read_optimizer, read_scheduler
from trainer_ext.config.translation.tables import (
    Meaning,
    Table,
    Translation,
    as_count,
    as_flag,
    choose,
    degree,
    if_true,
    load,
    not_needed,
    read_elsewhere,
    source_name,
    tuning,
    unsupported,
    use_checkpointing,
    use_precision,
)


def read_deepspeed(translation: Translation, config: Any) -> None:
    with translation.source(source_name("deepspeed", config)):
        translation.read(load(config), _TABLE)
        translation.set("amp_master_weights", True)


def zero_stage(translation: Translation, stage: Any) -> None:
    translation.set("sharding", choose(stage, {0: None, 1: "stage1", 2: "stage2", 3: "stage3"}))


def offload_device(kind: str) -> Meaning:
    def read(translation: Translation, device: Any) -> None:
        if device == "nvme":
            raise ValueError('offloading to a disk is not supported. Use "cpu", or more ranks.')
        choose(device, {"cpu": None, "none": None})
        _offload(translation, kind)

    return read


def _offload(translation: Translation, kind: str) -> None:
    def at_its_stage() -> None:
        if kind != "parameters" or translation["sharding"] == "stage3":  # DeepSpeed ignores it at the others
            translation.offload(kind)

    translation.later(at_its_stage)


def count(name: str) -> Meaning:
    return lambda translation, value: translation.set(name, as_count(value))


def _precision(name: str) -> Meaning:
    return lambda translation, is_on: (
        use_precision(translation, name) if as_flag(is_on) else translation.set(name, False)
    )


def _autocast(translation: Translation, section: Any) -> None:
    table = {"enabled": read_elsewhere, "dtype": read_elsewhere} | tuning("lower_precision_safe_modules")
    translation.read(section, table, "torch_autocast.")
    if section.get("enabled") is True:
        dtype = str(section.get("dtype", "float16")).removeprefix("torch.")
        use_precision(translation, choose(dtype, _HALF_PRECISIONS))


def _offloaded_checkpoints(translation: Translation) -> None:
    use_checkpointing(translation)
    translation.offload("activations")


def _global_batch(translation: Translation, value: Any) -> None:
    total = as_count(value)

    def fill_in() -> None:
        """As in DeepSpeed, two of the three sizes give the third."""
        num_replicas = max(translation.world_size // translation.ranks_per_replica, 1)
        names = ("gradient_accumulation_steps", "per_device_train_batch_size")
        steps, rows = (as_count(translation[name]) for name in names)
        for name, other in zip(names, (rows, steps), strict=True):
            if translation.is_open(name) and total % (other * num_replicas) == 0:
                translation.set(name, total // (other * num_replicas))
                return
        if total != rows * steps * num_replicas:
            raise ValueError(
                f"per_device_train_batch_size={rows} and gradient_accumulation_steps={steps} on {num_replicas} "
                f'replicas make {rows * steps * num_replicas}. Change one of them, or write "auto".'
            )

    translation.later(fill_in)


_HALF_PRECISIONS = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16"}
_IN_FP32 = unsupported("Weights and optimizer state stay in fp32. Remove it.")
_LOSSY = unsupported("It would round weights or gradients to a few bits. Remove it.")
_OFFLOAD_TUNING = tuning(
    "pin_memory nvme_path buffer_count buffer_size max_in_cpu pipeline_read pipeline_write fast_init ratio "
    "super_offload cpuadam_cores_perc"
)
_STAGE3_TUNING = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
    "max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save "
    "module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"
)
_ZERO: Table = {
    "stage": zero_stage,
    "offload_optimizer": {"device": offload_device("optimizer"), **_OFFLOAD_TUNING},
    "offload_param": {"device": offload_device("parameters"), **_OFFLOAD_TUNING},
    "cpu_offload": if_true(functools.partial(_offload, kind="optimizer")),
    "cpu_offload_param": if_true(functools.partial(_offload, kind="parameters")),
    "cpu_offload_params": if_true(functools.partial(_offload, kind="parameters")),
    "mics_shard_size": degree("sharding_parallel_degree"),
    "zero_quantized_weights": _LOSSY,
    "zero_quantized_nontrainable_weights": _LOSSY,
    "zero_quantized_gradients": _LOSSY,
    "zeropp_loco_param": _LOSSY,
    "zenflow": unsupported("It delays the updates of most weights. Remove it."),
    **tuning(
        "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions "
        "allgather_bucket_size overlap_comm load_from_fp32_weights elastic_checkpoint sub_group_size legacy_stage1 "
        "cpu_offload_use_pin_memory ignore_unused_parameters round_robin_gradients zero_hpz_partition_size leaf_module "
        "mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint override_module_apply "
        "log_trace_cache_warnings enable_sanity_checks"
    ),
    **{prefix + key: not_needed for key in _STAGE3_TUNING.split() for prefix in ("", "stage3_")},
}
_BF16: Table = {
    "enabled": _precision("bf16"),
    "bf16_master_weights_and_grads": _IN_FP32,
    "bf16_optimizer_states": _IN_FP32,
    **tuning("immediate_grad_update check_grad_overflow"),
}
# PyTorch's GradScaler finds the loss scale. People copy these keys into the bf16 section too.
_LOSS_SCALING = tuning(
    "auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale"
)
_TABLE: Table = {
    "zero_optimization": _ZERO,
    "tensor_parallel": {
        "autotp_size": degree("tensor_parallel_degree"),
        "tp": {"tp_size": degree("tensor_parallel_degree"), **tuning("tp_grain_size")},
        **tuning("tp_overlap_comm partition_config preset_model keep_module_on_host"),
    },
    "sequence_parallel_size": degree("context_parallel_degree"),
    "bf16": {**_BF16, **_LOSS_SCALING},
    "bfloat16": {**_BF16, **_LOSS_SCALING},
    "fp16": {"enabled": _precision("fp16"), "fp16_master_weights_and_grads": _IN_FP32, **_LOSS_SCALING},
    "torch_autocast": _autocast,
    "data_types": tuning("grad_accum_dtype"),
    "activation_checkpointing": {
        "partition_activations": if_true(use_checkpointing),
        "cpu_checkpointing": if_true(_offloaded_checkpoints),
        **tuning("number_checkpoints contiguous_memory_optimization synchronize_checkpoint_boundary profile"),
    },
    "gradient_clipping": "max_grad_norm",
    "train_micro_batch_size_per_gpu": count("per_device_train_batch_size"),
    "gradient_accumulation_steps": count("gradient_accumulation_steps"),
    "train_batch_size": _global_batch,
    "optimizer": read_optimizer,
    "scheduler": read_scheduler,
    "amp": unsupported("Use the bf16 or the fp16 section."),
    "pipeline": unsupported("Use pipeline_parallel_degree."),
    "expert_parallel": unsupported("Use expert_parallel_degree."),
    "autotuning": unsupported("Use auto_parallel=True."),
    **dict.fromkeys(
        (
            *("sparse_attention", "progressive_layer_drop", "curriculum_learning", "data_efficiency", "elasticity"),
            *("compression_training", "quantize_training", "weight_quantization", "eigenvalue", "hybrid_engine"),
        ),
        unsupported("It changes what is computed. Remove it."),
    ),
    **tuning(
        "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler comms_logger "
        "comms_config monitor_config tensorboard wandb csv_monitor comet zero_allow_untested_optimizer "
        "zero_force_ds_cpu_optimizer communication_data_type seq_parallel_communication_data_type prescale_gradients "
        "gradient_predivide_factor sparse_gradients disable_allgather graph_harvesting compile aio checkpoint nebula "
        "dataloader_drop_last"
    ),
}
