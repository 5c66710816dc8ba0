"""What the planner predicts for the layouts of published runs.

Those runs used other programs, with fused kernels, so this shows the scale of the predictions and no more. The 13B
layout is predicted not to fit under trainer-ext, which keeps the residual stream in fp32.

The torchtitan runs are from its docs/performance.md at commit 0413364. The Megatron-LM layouts are from its
examples/sc21/run_table_1.sh. Their rates are Table 1 of arXiv:2104.04473, as third-party notes on the paper quote it,
turned into tokens by the paper's formula.
"""

from typing import NamedTuple

from transformers import GPT2Config, LlamaConfig, PreTrainedConfig

from benchmarks.report import Report
from trainer_ext import plan


class Published(NamedTuple):
    name: str
    config: PreTrainedConfig
    world_size: int
    seq_len: int
    global_batch: int
    layout: dict
    tokens_per_gpu: float  # a second


def _titan(name: str, sizes: tuple[int, ...], seq_len: int, rows: int, checkpoints: bool, rate: float) -> Published:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = LlamaConfig(**dict(zip((*names, "vocab_size"), sizes, strict=True)))
    layout = _layout(1, 1, 1, rows, checkpoints) | {"sharding": "stage3", "sharding_parallel_degree": 64}
    return Published(f"torchtitan, {name}", config, 64, seq_len, 64 * rows, layout, rate)


def _megatron(name: str, sizes: tuple[int, ...], layout: dict, world_size: int, batch: int, tflops: float) -> Published:
    """The paper reports FLOP/s by its own count of a step, which includes the recomputed forward."""
    (width, depth, num_heads), seq_len, vocabulary = sizes, 2048, 51200
    config = GPT2Config(n_embd=width, n_layer=depth, n_head=num_heads, vocab_size=vocabulary, n_positions=seq_len)
    config.activation_function = "gelu_pytorch_tanh"  # one kernel, like theirs
    flops_per_token = 96 * depth * width**2 * (1 + seq_len / (6 * width) + vocabulary / (16 * depth * width))
    layout |= {"sharding": "none", "sequence_parallel": False}
    return Published(
        f"Megatron-LM, GPT {name}", config, world_size, seq_len, batch, layout, tflops * 1e12 / flops_per_token
    )


def _layout(tensor: int, pipeline: int, chunks: int, rows: int, checkpoints: bool = True) -> dict:
    return {
        "tensor_parallel_degree": tensor,
        "pipeline_parallel_degree": pipeline,
        "virtual_pp_degree": chunks,
        "pipeline_schedule_mode": "VPP" if chunks > 1 else None,
        "per_device_train_batch_size": rows,
        "activation_checkpointing": checkpoints,
    }


def published_runs() -> list[Published]:
    return [
        _titan("Llama 2 13B", (5120, 13824, 40, 40, 40, 32000), 4096, 2, False, 2162),
        _titan("Llama 2 70B", (8192, 28672, 80, 64, 8, 32000), 4096, 2, True, 353),
        _titan("Llama 3 70B", (8192, 28672, 80, 64, 8, 128256), 8192, 1, True, 331),
        _megatron("1.7B", (2304, 24, 24), _layout(1, 1, 1, 16), 32, 512, 137),
        _megatron("18B", (6144, 40, 48), _layout(8, 1, 1, 8), 256, 1024, 135),
        _megatron("145B", (12288, 80, 96), _layout(8, 8, 2, 2), 1536, 2304, 148),
    ]


def compare_with_published(report: Report) -> None:
    columns = ["run", "GPUs", "published", "predicted", "ratio", "predicted GiB"]
    report.start_table("Tokens a second on each A100 80GB. Nothing here was run on a GPU.", columns)
    for run in published_runs():
        sizes = {"world_size": run.world_size, "seq_len": run.seq_len, "global_batch": run.global_batch}
        (best,) = plan(run.config, **sizes, device="a100-80g", memory_gb=1000, top=1, **run.layout)
        rate = run.global_batch * run.seq_len / best.step_seconds / run.world_size
        figures = (
            f"{run.tokens_per_gpu:,.0f}",
            f"{rate:,.0f}",
            f"{rate / run.tokens_per_gpu:.2f}",
            f"{best.memory_gb:.0f}",
        )
        report.add_row([run.name, str(run.world_size), *figures], row="published", name=run.name, predicted=best)
