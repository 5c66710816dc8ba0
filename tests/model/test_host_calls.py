"""On a GPU, small batches wait for the host. So a layer may cost it no more than under the upstream Trainer."""

import functools
import sys
import tempfile

import pytest
import torch
import transformers
from parity import (
    ADAMW,
    STAGE3,
    Script,
    assert_alike,
    assert_matches_reference,
    assert_same_updates,
    family,
    on_ranks,
    text_rows,
    tiny_model,
)
from ranks import GPU, run_ranks, use_native_collectives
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


def drop_last_tokens(batch, view):
    view(batch["attention_mask"])[:, 3:] = 0
    view(batch["labels"])[:, 3:] = -100


def model_that_edits_its_batch():
    model = tiny_model(num_hidden_layers=1)
    model.register_forward_pre_hook(
        lambda _, __, batch: drop_last_tokens(batch, lambda tensor: tensor), with_kwargs=True
    )
    return model


class EditsThroughData:
    def _prepare_inputs(self, inputs):
        inputs = super()._prepare_inputs(inputs)
        drop_last_tokens(inputs, lambda tensor: tensor.data)
        return inputs


@pytest.mark.parametrize(
    "script",
    [Script(model_that_edits_its_batch), family("llama", num_hidden_layers=1).but(mixin=EditsThroughData)],
    ids=["in-place", "through-data"],
)
def test_a_batch_that_changed_on_the_device_is_read_again(script, tmp_path):
    """The host keeps the loader's masks and labels, to spare itself a wait."""
    script = script.but(args={"max_steps": 1})
    (want,) = run_ranks(1, script.outcome, None, tmp_path / "upstream", device="cpu")
    (got,) = run_ranks(1, script.outcome, {"skip_padding": True}, tmp_path / "ours", device=GPU)
    assert_alike(got, want)
    assert_same_updates(tmp_path / "ours", tmp_path / "upstream", 1e-3)


def test_a_module_that_left_training_mode_is_put_back():
    """`model.train()` is skipped only where it would change nothing."""

    class Evaluates(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            model.model.layers[0].self_attn.eval()

    script = family("llama", num_hidden_layers=1, dropout=0.5).but(extras={"callbacks": [Evaluates()]})
    same_masks = {"skip_padding": False}
    assert_matches_reference(script.but(args={"max_steps": 1}), same_masks, ranks=1)


def test_gradients_in_a_bucket_are_aligned():
    """For cuBLAS, which writes dW into them. The vocabulary is odd, and so is the length of the head's bias."""

    def misalignments(trainer):
        trainer.args.max_steps = 1
        gradients = []

        class Collects(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, model, **__):
                gradients.extend(parameter.grad for parameter in model.parameters())

        trainer.add_callback(Collects())
        trainer.train()
        assert len({each.untyped_storage().data_ptr() for each in gradients}) == 1 < len(gradients)
        return {each.storage_offset() * each.itemsize % 256 for each in gradients}

    assert on_ranks(family("phi", num_hidden_layers=1), {}, misalignments) == [{0}, {0}]
