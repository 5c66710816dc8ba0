"""What a save of Llama 3 70B with AdamW costs beside its bytes, on 1,024 simulated ranks.

Each rank's part of the planning runs in turn, on meta tensors, and its messages are recorded. Rank 0, which has the
most to do, is then timed with those messages in place of the network.
"""

import functools
import itertools
import pickle
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from strategies.parameters.placements import Span, Split, cut_pieces
from trainer_ext.checkpoints.export import MAX_SHARD_SIZE, ModelFiles
from trainer_ext.weights.index import Boxes, Index
from trainer_ext.weights.storage import SHARDS, StoredTensors, write_index

NUM_LAYERS, NUM_RANKS = 80, 1024
LAYOUTS = {"stage 3": (1, 1), "tensor 8, pipeline 8, stage 3": (8, 8)}
KINDS = {"model": [""], "optimizer": ["/exp_avg", "/exp_avg_sq"]}


class Costs(NamedTuple):
    planning_seconds: float
    received_bytes: int
    peak_bytes: int
    index_bytes: int
    reading_seconds: float


class Recording:
    """A group in which a rank hears only itself."""

    def __init__(self) -> None:
        self.gathered: list[bytes] = []
        self.offered: Any = None

    def all_gather_object(self, value: Any) -> list[Any]:
        self.gathered.append(pickle.dumps(value))
        return [value]

    def broadcast_object(self, value: Any, source: int) -> Any:
        self.offered = pickle.dumps(value)
        return {}  # a rank's own index is of no interest


class Replay:
    def __init__(self, ranks: list[Recording]) -> None:
        self.ranks, self.turns, self.num_bytes = ranks, itertools.count(), 0

    def all_gather_object(self, value: Any) -> list[Any]:
        turn = next(self.turns)
        messages = [rank.gathered[turn] for rank in self.ranks]
        self.num_bytes += max(map(len, messages)) * len(messages)  # torch pads them
        return list(map(pickle.loads, messages))

    def broadcast_object(self, value: Any, source: int) -> Any:
        self.num_bytes += len(self.ranks[source].offered)
        return pickle.loads(self.ranks[source].offered)


@functools.cache
def skeleton(num_layers: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(vocab_size=128256, num_hidden_layers=num_layers, **sizes))


def share_of(shapes: dict[str, torch.Size], rank: int, num_ranks: int, tensor: int, pipeline: int) -> dict[str, Boxes]:
    num_shards = num_ranks // tensor // pipeline
    stage, shard, column = rank // tensor // num_shards, rank // tensor % num_shards, rank % tensor

    @functools.cache
    def boxes(shape: torch.Size, dim: int) -> Boxes:
        width = shape[dim] // tensor
        splits = [Split(dim, (Span(column * width, width),))] if len(shape) > 1 else []
        pieces = cut_pieces(shape, splits, shard, num_shards) if splits or column == 0 else []
        full = torch.empty(shape, device="meta")
        return Boxes(shape, {torch.Size(side.start for side in piece.full): full[piece.full] for piece in pieces})

    names = list(shapes)[len(shapes) * stage // pipeline : len(shapes) * (stage + 1) // pipeline]
    return {name: boxes(shapes[name], int("o_proj" in name or "down_proj" in name)) for name in names}


def simulate(folder: Path, num_layers: int, num_ranks: int, tensor: int = 1, pipeline: int = 1) -> Costs:
    shapes = {name: weight.shape for name, weight in skeleton(num_layers).state_dict().items()}

    def arguments(kind: str, rank: int) -> tuple[dict[str, Boxes], str]:
        share = share_of(shapes, rank, num_ranks, tensor, pipeline)
        tensors = {name + suffix: boxes for name, boxes in share.items() for suffix in KINDS[kind]}
        return tensors, f"{SHARDS}/{kind}-{rank:05}.safetensors"

    recorded: dict[str, list[Any]] = {kind: [Recording() for _ in range(num_ranks)] for kind in KINDS}
    for kind, rank in itertools.product(KINDS, range(num_ranks)):
        Index.of_all_ranks(*arguments(kind, rank), recorded[kind][rank])

    def plan() -> tuple[int, int]:
        num_received = num_written = 0
        for kind in KINDS:
            group: Any = Replay(recorded[kind])
            index = Index.of_all_ranks(*arguments(kind, 0), group)
            num_written += write_index(folder / SHARDS / f"{kind}.json", index)["size"]
            num_received += group.num_bytes
        return num_received, num_written

    def read() -> None:
        for kind in KINDS:
            index = StoredTensors(folder, kind).index
            assert all(map(index.tiles, index.meta_state_dict))

    seconds, (num_received, num_written) = timed(plan)
    return Costs(seconds, num_received, max(map(peak_bytes, (plan, read))), num_written, timed(read)[0])


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def peak_bytes(function: Callable[[], Any]) -> int:
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    print("| layout | planning, CPU s | received, MB | peak memory, MB | index, MB | reading it, CPU s |")
    print("| --- " * 6 + "|")
    for name, degrees in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            costs = simulate(Path(folder), NUM_LAYERS, NUM_RANKS, *degrees)
        sizes = " | ".join(f"{size / 1e6:.1f}" for size in costs[1:4])
        print(f"| {name} | {costs.planning_seconds:.2f} | {sizes} | {costs.reading_seconds:.2f} |", flush=True)
    model = skeleton(NUM_LAYERS)
    seconds, files = timed(lambda: ModelFiles.plan(model, model.state_dict(), MAX_SHARD_SIZE))
    shares = files.assign_files(list(range(NUM_RANKS)))
    largest = max(sum(like.nbytes for file in own for like in files.tensors[file].values()) for own in shares.values())
    print(f"\n`save_model` in fp32 plans for {seconds:.1f} CPU s. {len(shares)} ranks write at once, ", end="")
    print(f"at most {largest / 1e9:.1f} GB each.")


if __name__ == "__main__":
    main()
