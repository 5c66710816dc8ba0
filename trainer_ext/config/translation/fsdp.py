"""What `fsdp=` and the keys of `fsdp_config=` mean, for both versions of FSDP."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from trainer_ext.config.translation.tables import (
    Table,
    Translation,
    choose,
    if_true,
    load,
    parsed,
    source_name,
    tuning,
    unsupported,
    use_checkpointing,
)

# Each one's stage, and whether it shards within a machine alone. accelerate also numbers them, from 1.
_STRATEGIES = {
    "full_shard": ("stage3", False),
    "shard_grad_op": ("stage2", False),
    "no_shard": (None, False),
    "hybrid_shard": ("stage3", True),
    "hybrid_shard_zero2": ("stage2", True),
}


def read_fsdp(translation: Translation, options: Any, config: Any) -> None:
    if not parsed(options):
        if config:
            translation.problems.append("fsdp_config does nothing without fsdp=True. Set that too, or leave it out.")
        return
    with translation.source("fsdp"):
        if parsed(options) is not True:
            words = options.split() if isinstance(options, str) else [getattr(each, "value", each) for each in options]
            translation.read({str(word).lower(): True for word in words}, _OPTIONS)
        shard_by_default(translation)
    if config:
        with translation.source(source_name("fsdp_config", config)):
            config = load(config)
            if isinstance(config, Mapping):
                config = {str(key).removeprefix("fsdp_"): value for key, value in config.items()}
            translation.read(config, TABLE)


def shard_by_default(translation: Translation) -> None:
    """FSDP shards fully unless some key says otherwise, and keeps fp32 weights under mixed precision."""

    def settle() -> None:
        if "sharding" not in translation.settings:
            translation.set("sharding", "stage3")
        if "parameters" in translation.options.offloaded and translation["sharding"] == "stage2":
            translation.settings["sharding"] = "stage3"  # offloaded weights are fetched for each use

    translation.later(settle)
    translation.set("amp_master_weights", True)


def _strategy(translation: Translation, value: Any) -> None:
    """FSDP2 has a flag in place of FSDP1's names."""
    flags = {"true": _STRATEGIES["full_shard"], "false": _STRATEGIES["shard_grad_op"]}
    stage, is_hybrid = choose(value, {**_STRATEGIES, **flags, **dict(enumerate(_STRATEGIES.values(), 1))})
    translation.set("sharding", stage)
    if is_hybrid:
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", translation.world_size))
        translation.later(
            lambda: translation.set("sharding_parallel_degree", max(local_size // translation.ranks_per_replica, 1))
        )


def _offload(translation: Translation) -> None:
    translation.offload("optimizer", "parameters")  # FSDP keeps the optimizer's state where the weights are


_OPTIONS: Table = {
    **{name: if_true(functools.partial(_strategy, value=name)) for name in _STRATEGIES},
    "offload": if_true(_offload),
    **tuning("auto_wrap"),
}
TABLE: Table = {
    "sharding_strategy": _strategy,
    "reshard_after_forward": _strategy,
    "cpu_offload": if_true(_offload),
    "offload_params": if_true(_offload),
    "activation_checkpointing": if_true(use_checkpointing),
    "activation_checkpointing_offload": if_true(lambda translation: translation.offload("activations")),
    "xla": unsupported("trainer-ext runs on GPUs and CPUs."),
    **tuning(
        "version auto_wrap_policy min_num_params transformer_layer_cls_to_wrap transformer_cls_to_wrap ignored_modules "
        "backward_prefetch backward_prefetch_policy forward_prefetch limit_all_gathers use_orig_params "
        "sync_module_states cpu_ram_efficient_loading state_dict_type final_state_dict_type cpu_offload_pin_memory "
        "xla_fsdp_v2 xla_fsdp_grad_ckpt xla_fsdp_settings"
    ),
}
