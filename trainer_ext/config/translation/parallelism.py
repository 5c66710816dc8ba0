"""What the fields of accelerate's `ParallelismConfig` mean."""

import dataclasses
from typing import Any

from trainer_ext.config.translation.fsdp import shard_by_default
from trainer_ext.config.translation.tables import (
    Table,
    Translation,
    as_count,
    degree,
    load,
    parsed,
    read_elsewhere,
    tuning,
)


def read_parallelism(translation: Translation, config: Any) -> None:
    with translation.source("parallelism_config"):
        if dataclasses.is_dataclass(config):
            config = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        read_sizes(translation, load(config))


def read_sizes(translation: Translation, config: Any) -> None:
    translation.read(config, _TABLE)
    num_groups, num_shards = (as_count(parsed(config.get(name)) or 1) for name in _DATA_SIZES)

    def settle() -> None:
        needed = num_groups * num_shards * translation.ranks_per_replica
        if needed != translation.world_size:
            raise ValueError(
                f"its sizes need {needed} processes, and there are {translation.world_size}. Start that many, or "
                "change dp_replicate_size or dp_shard_size."
            )
        translation.set("sharding_parallel_degree", num_shards)
        if num_shards > 1 and not translation["sharding"]:
            shard_by_default(translation)

    if num_groups * num_shards > 1:  # otherwise the ranks that are left over become replicas
        translation.later(settle)


_DATA_SIZES = ("dp_replicate_size", "dp_shard_size")
_TABLE: Table = {
    **dict.fromkeys(_DATA_SIZES, read_elsewhere),
    "tp_size": degree("tensor_parallel_degree"),
    "cp_size": degree("context_parallel_degree"),
    "sp_size": degree("context_parallel_degree"),  # DeepSpeed's Ulysses, which also shares a row's tokens out
    **tuning(
        "tp_handler cp_handler sp_handler cp_backend sp_backend cp_comm_strategy sp_seq_length "
        "sp_seq_length_is_variable sp_attn_implementation"
    ),
}
