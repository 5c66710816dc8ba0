"""What offloading and 8-bit state cost, in host memory, in buffers and on the link to the host."""

from collections.abc import Sequence

from strategies.costs import Device
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.profile import ChunkUsage
from trainer_ext.planner.usage import Setting, Usage, Weights
from trainer_ext.training.optimizers.bucketed_step import BUCKET_BYTES

_BUCKETS_AT_ONCE = 3  # one arrives, one is updated and one leaves


def layers_on_host(chunks: Sequence[ChunkUsage], choice: Choice) -> Weights:
    """A rank's shard of the layers' weights, if those are offloaded."""
    held = sum((chunk.in_layers for chunk in chunks), Weights())
    return held / choice.num_shards if "parameters" in choice.offload else Weights()


def update_buffers(shard: Weights, choice: Choice, setting: Setting) -> float:
    """Of a bucketed update. With 8-bit state, a tensor's owner holds it and its gradient twice: whole and in parts."""
    layout = choice.layout
    largest = setting.largest_trained
    is_whole = setting.has_8bit_state and choice.num_shards * layout.tensor * layout.expert > 1
    bucket = min(max(BUCKET_BYTES, largest if is_whole else largest / choice.num_shards), shard.trained)
    copies = setting.num_optimizer_states * ("optimizer" in choice.offload) + 2 * ("parameters" in choice.offload)
    return _BUCKETS_AT_ONCE * bucket * copies + 4 * largest * is_whole


def host_bytes(chunks: Sequence[ChunkUsage], choice: Choice, setting: Setting) -> float:
    """Of the average rank, with as many micro-batches in flight as fill a pipeline."""
    layout = choice.layout
    layers = layers_on_host(chunks, choice)
    shard = sum((chunk.in_layers + chunk.root for chunk in chunks), Weights()) / choice.num_shards
    saved = sum(chunk.saved_in_layers(choice.recomputes) for chunk in chunks)
    state = setting.optimizer_bytes(shard) * ("optimizer" in choice.offload)
    activations = saved * min(choice.num_micro_batches, layout.pipeline) * ("activations" in choice.offload)
    experts = host_bytes([chunk.experts for chunk in chunks], choice.of_experts, setting) if choice.of_experts else 0
    weights = layers.total * (1 + setting.method.frozen_share)
    return (state + weights + layers.trained + activations) / layout.pipeline + experts


def pass_seconds(computing: float, layer: Usage, choice: Choice, device: Device) -> float:
    """A layer's forward or backward, with its copies. FSDP2 fetches ahead only where it also gathers."""
    saved = (layer.hidden if choice.recomputes else layer.saved) * ("activations" in choice.offload)
    weights = layer.weights.total / choice.num_shards * ("parameters" in choice.offload)
    beside, before = (saved + weights, 0.0) if choice.num_shards > 1 else (saved, weights)
    return max(computing, beside / device.host_bytes_per_second) + before / device.host_bytes_per_second


def update_seconds(
    chunks: Sequence[ChunkUsage], shard: Weights, choice: Choice, device: Device, setting: Setting
) -> float:
    """State travels both ways at once. Offloaded gradients go to the host, and come back with their weights."""
    state = setting.optimizer_bytes(shard) * ("optimizer" in choice.offload)
    return (state + 3 * layers_on_host(chunks, choice).trained) / device.host_bytes_per_second
