"""On a GPU, small batches wait for the host. So a layer may cost it no more than under the upstream Trainer."""

import functools
import sys
import tempfile

import pytest
import torch
import transformers
from parity import ADAMW, STAGE3, Script, text_rows, tiny_model
from ranks import run_ranks, use_native_collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

DEPTHS = (1, 2)
MICRO_BATCHES = 4  # in a step, on each rank
FULL_ROWS, RAGGED_ROWS = (8, 9), (4, 14)  # ranges of lengths
CASES = {
    "fp32": {"bf16": False, "lengths": FULL_ROWS, "lora": None},
    "bf16": {"bf16": True, "lengths": FULL_ROWS, "lora": None},
    "bf16, padded": {"bf16": True, "lengths": RAGGED_ROWS, "lora": None},
    "bf16, padded, LoRA": {"bf16": True, "lengths": RAGGED_ROWS, "lora": {"target_modules": "all-linear"}},
}


class CallCounter(transformers.TrainerCallback):
    """Of the second step, since the first also sets things up."""

    num_calls = 0

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            sys.setprofile(self._count)

    def on_step_end(self, *_, **__):
        sys.setprofile(None)

    def _count(self, frame, event, _):
        self.num_calls += event == "call"


def shard_with_fsdp2(trainer):
    """By hand, since accelerate offers FSDP2 on GPUs alone. Like stage 3, it reduces each micro-batch."""
    model, mesh = trainer.model, init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if trainer.args.bf16 else None)
    layers = [module for module in model.modules() if type(module).__name__ == "LlamaDecoderLayer"]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    model._is_accelerate_prepared = True  # or DistributedDataParallel would wrap it


def calls_in_a_step(layout, ranks, depth, bf16, lengths, lora):
    script = Script(
        model=functools.partial(tiny_model, num_hidden_layers=depth, use_cache=False, lora=lora),
        rows=text_rows(64, lengths=lengths),
        args=ADAMW | {"use_cpu": True, "bf16": bf16, "max_steps": 2, "max_grad_norm": 1.0},
        micro_batches=MICRO_BATCHES * (1 if layout is None else ranks),
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = script.trainer(layout, folder)
        if layout is None and ranks > 1:
            shard_with_fsdp2(trainer)
        trainer.add_callback(counter := CallCounter())
        trainer.train()
    return counter.num_calls


def calls_for_a_layer(layout, ranks):
    """What one more layer adds to one micro-batch, by case."""
    use_native_collectives()
    torch.Tensor.is_cpu = False  # so the norms and the embedding take their GPU branches
    counts = {}
    for name, case in CASES.items():
        shallow, deep = (calls_in_a_step(layout, ranks, depth, **case) for depth in DEPTHS)
        counts[name] = (deep - shallow) / (DEPTHS[1] - DEPTHS[0]) / MICRO_BATCHES
    return counts


@pytest.mark.parametrize(("layout", "ranks"), [({}, 1), (STAGE3, 2)], ids=["one-process", "stage3"])
def test_a_layer_makes_no_more_python_calls_than_upstream(layout, ranks):
    ours, upstream = (run_ranks(ranks, calls_for_a_layer, each, ranks, device="cpu")[0] for each in (layout, None))
    for name in CASES:
        assert 0 < ours[name] <= upstream[name], f"{name}: {ours} against {upstream}"
