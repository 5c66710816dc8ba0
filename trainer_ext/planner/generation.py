"""The memory and the time that generating adds to a step of GRPO and its kin, with each engine.

A token is one pass over the weights and the cache, for all rows at once. Every completion is taken to be full length.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from strategies.costs import Device, Work
from trainer_ext.model.whole_weights import BUCKET_BYTES
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.profile import ChunkUsage
from trainer_ext.planner.usage import Generation, Setting

_CALLS_PER_LAYER = 50  # into PyTorch, for one token. vLLM replays a graph instead


class EngineMemory(NamedTuple):
    """A rank's, in bytes."""

    weights: float = 0.0
    cache: float = 0.0
    in_transit: float = 0.0
    stays: bool = False  # through training too


def engine_memory(choice: Choice, setting: Setting) -> EngineMemory:
    generation = setting.method.generation
    if generation is None:
        return EngineMemory()
    layout = choice.layout
    is_split = layout.splits_model or bool(choice.offload)
    in_transit = 2 * min(BUCKET_BYTES, generation.weight_bytes) * is_split  # a bucket, and the tensors made of it
    row = generation.cache_bytes * setting.seq_len
    match generation.engine:
        case "model":
            return EngineMemory(cache=_num_rows(choice, generation) * row / (layout.tensor * layout.pipeline))
        case "vllm_server":
            return EngineMemory(in_transit=in_transit)
        case "continuous_batching":
            weights = generation.weight_bytes * (is_split or generation.needs_cast)
            return EngineMemory(weights, _rows_at_once(choice, generation, setting) * row, in_transit)
    cache = generation.memory_share * generation.device_bytes - generation.weight_bytes  # it takes its whole share
    return EngineMemory(generation.weight_bytes, cache, in_transit, stays=generation.engine == "vllm_colocate")


def generation_seconds(
    chunks: Sequence[ChunkUsage], choice: Choice, device: Device, setting: Setting, is_half: bool
) -> float:
    """For each optimizer step. `chunks` are the whole model's."""
    generation = setting.method.generation
    if generation is None:
        return 0.0
    layout = choice.layout
    layers = [(usage, count) for chunk in chunks for usage, count in chunk.layers]
    num_layers = sum(count for _, count in layers)
    flops = sum(usage.forward.flops * count for usage, count in layers)
    flops += sum(end.forward.flops for chunk in chunks for end in chunk.ends)
    num_tokens = choice.num_rows * setting.seq_len * setting.real_share  # that those are for
    flops_per_token = flops * layout.tensor * layout.context / num_tokens

    is_model = generation.engine == "model"
    degree = layout.tensor if is_model else 1  # stages take turns, so only tensor ranks share a token's work
    num_rows = _num_rows(choice, generation)
    at_once = num_rows if is_model else _rows_at_once(choice, generation, setting)
    num_new = min(generation.num_new_tokens, setting.seq_len)
    read = generation.weight_bytes + at_once * generation.cache_bytes * (setting.seq_len - num_new / 2)
    calls = _CALLS_PER_LAYER * num_layers * (not generation.engine.startswith("vllm"))
    token = device.seconds(Work(at_once * flops_per_token / degree, read / degree, calls), is_half)
    prompts = device.seconds(Work(num_rows * (setting.seq_len - num_new) * flops_per_token / degree), is_half)

    everyone = device.link(1, layout.world_size)
    if is_model:
        token += 2 * num_layers * device.inside.seconds("all_reduce", 0, layout.tensor)
        token += everyone.latency * (len(chunks) + 1) * (layout.pipeline > 1)  # down the stages, and the logits back
        num_holders = choice.num_shards if choice.sharding == "stage3" else 1
    else:
        num_holders = layout.world_size if layout.splits_model else 1
    refresh = everyone.seconds("all_gather", generation.weight_bytes, num_holders)
    if generation.engine == "vllm_server":
        refresh += device.between.send_seconds(generation.weight_bytes)
    seconds = refresh + prompts + math.ceil(num_rows / at_once) * num_new * token
    return seconds / (generation.steps_at_once * generation.num_uses)


def _num_rows(choice: Choice, generation: Generation) -> int:
    """That one engine is asked for at a time."""
    layout = choice.layout
    of_replica = choice.num_rows * choice.num_micro_batches * generation.steps_at_once
    if generation.engine == "model":
        return math.ceil(of_replica)
    num_engines = 1 if generation.engine == "vllm_server" else layout.world_size
    return math.ceil(of_replica * layout.num_replicas / num_engines)


def _rows_at_once(choice: Choice, generation: Generation, setting: Setting) -> int:
    """The others wait for room in the cache."""
    if generation.engine == "continuous_batching":  # its share is of what is free, and training may hold half
        room = generation.memory_share * (generation.device_bytes - generation.weight_bytes) / 2
    elif generation.engine == "vllm_server":  # whoever runs it has given it enough
        return _num_rows(choice, generation)
    else:
        room = generation.memory_share * generation.device_bytes - generation.weight_bytes
    fitting = int(room / max(generation.cache_bytes * setting.seq_len, 1))
    return max(min(_num_rows(choice, generation), fitting), 1)
