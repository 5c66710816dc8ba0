"""What only a GPU shows. `make test-gpu` runs these beside the reference run tests."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
import transformers
from kernel_calls import FAST_KERNELS, counting_kernel_calls
from parity import (
    ADAMW,
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    assert_alike,
    assert_matches_reference,
    collate,
    family,
    packed,
    text_rows,
)
from ranks import run_ranks

from strategies.ops import cross_entropy
from strategies.ops.attention import has_varlen_attention
from strategies.ops.cross_entropy import has_fused_loss
from strategies.ops.matmul import has_wide_products
from trainer_ext.training.optimizers import bucketed_step

pytestmark = [pytest.mark.parity, pytest.mark.cuda]
ZBV = PP2 | {"virtual_pp_degree": 2, "pipeline_schedule_mode": "ZBV"}


def trial_verdicts(dtype):
    trials = has_wide_products, has_fused_loss, has_varlen_attention
    return [passes(torch.device("cuda", 0), dtype) for passes in trials]


def called_by_any_rank(calls):
    """A pipeline has the loss on one stage alone."""
    everyones = [set(calls)]
    if dist.is_initialized():
        everyones *= dist.get_world_size()
        dist.all_gather_object(everyones, set(calls))
    return set().union(*everyones)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("fp16", 2e-3)])
def test_mixed_precision_with_fused_adamw_and_clipping(precision, tolerance):
    script = Script(args=ADAMW | {precision: True, "max_grad_norm": 0.5, "adam_epsilon": 0.1})
    assert_matches_reference(script, {}, STAGE1, STAGE2, STAGE3, TP2, SP2, CP2, PP2, ZBV, tolerance=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gpu_kernels_pass_their_trials(dtype):
    """Or the tests below would compare the plain path with itself."""
    assert run_ranks(1, trial_verdicts, dtype) == [[True] * 3]


@pytest.mark.parametrize("collator", [functools.partial(collate, side="left"), packed], ids=["padded", "packed"])
@pytest.mark.parametrize("layouts", [[{}], [STAGE3, SP2, CP2, ZBV]], ids=["one rank", "split"])
def test_the_fast_kernels_are_called_and_keep_the_result(layouts, collator):
    def in_chunks(trainer):
        cross_entropy.CHUNK_ELEMENTS = 67
        with counting_kernel_calls() as calls:
            trainer.train()
        if type(trainer) is not transformers.Trainer:
            assert called_by_any_rank(calls) == FAST_KERNELS

    # Gemma 2 also caps its attention scores, which no kernel does.
    script = family("gemma3_text", sliding_window=5, final_logit_softcapping=5.0)
    script = script.but(args={"bf16": True}, extras={"data_collator": collator}, run=in_chunks)
    assert_matches_reference(script, *layouts, ranks=2 if layouts[0] else 1, tolerance=1e-2)


def test_experts_in_bf16_take_the_grouped_kernel(tmp_path):
    """Only bf16 weights have one. Their updates are too coarse to compare, so this compares the gradient's norm."""

    def first_step(layout):
        trainer = script.trainer(layout, tmp_path)
        with counting_kernel_calls() as calls:
            trainer.train()
        assert layout is None or calls["grouped product"]
        return [trainer.state.log_history[0][key] for key in ("loss", "grad_norm")]

    # Each token takes both experts, so that no rounding can change its route.
    mixture = family("mixtral", num_local_experts=2, num_hidden_layers=2, intermediate_size=48)
    script = mixture.but(model=lambda: mixture.model().bfloat16(), args={"max_steps": 1})
    layouts = [{"expert_parallel_degree": 2} | each for each in ({}, STAGE3, TP2)]
    (want,) = run_ranks(1, first_step, None)
    assert_alike(run_ranks(2, lambda: [first_step(each) for each in layouts]), [[want] * 3] * 2, 2e-2)


@pytest.mark.real_gpu
def test_layers_compiled_by_inductor():
    script = family("llama", num_hidden_layers=2).but(
        rows=text_rows(lengths=(8, 9)), args={"torch_compile": True, "tf32": False}
    )
    assert_matches_reference(script, STAGE3, SP2, PP2)


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [({"pipeline_parallel_degree": 4}, 4), (PP2 | {"virtual_pp_degree": 2}, 2), (ZBV | STAGE3, 4)],
    ids=str,
)
def test_pipelines_whose_activations_exceed_nccls_buffers(layout, ranks):
    """32 MiB each. NCCL buffers a small send, which would hide a deadlock."""
    script = family("llama", hidden_size=4096, initializer_range=0.01).but(
        rows=text_rows(512, lengths=(60, 65)),
        args={"per_device_train_batch_size": 32, "learning_rate": 0.005},
        micro_batches=8,
    )
    assert_matches_reference(script, layout, ranks=ranks)


@pytest.mark.real_gpu
@pytest.mark.parametrize("layout", [STAGE3 | PP2, {"pipeline_parallel_degree": 4}, TP2], ids=str)
def test_every_communicator_exists_once_the_first_trainer_is_built(layout, tmp_path):
    def count():
        log = tmp_path / f"nccl-{os.environ['RANK']}"
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(log))
        build = functools.partial(family("gpt2").but(args={"max_steps": 1}).trainer, layout, tmp_path)
        trainer = build()
        at_start = log.read_text().count("Init COMPLETE")
        trainer.train()
        trainer.evaluate(text_rows(4))
        build().train()
        return at_start, log.read_text().count("Init COMPLETE")

    assert all(at_start == at_end > 0 for at_start, at_end in run_ranks(4, count))


def test_ranks_on_the_cpu_of_a_machine_with_a_gpu():
    def run(trainer):
        trainer.train()
        assert not torch.cuda.memory_allocated()

    assert_matches_reference(Script(args={"use_cpu": True}, run=run), STAGE3, SP2, PP2)


@pytest.mark.real_gpu
@pytest.mark.parametrize("layout", [{}, STAGE3, SP2, ZBV], ids=str)
def test_offloading_while_the_device_is_busy(layout):
    """Tensors of megabytes, so that a copy which nobody waited for would still be under way."""

    def run(trainer):
        bucketed_step.BUCKET_BYTES = 2**22
        trainer.train()
        if getattr(trainer.args, "offload", None):
            state = [tensor for each in trainer.optimizer.state.values() for tensor in each.values()]
            weights = [p for name, p in trainer.model.named_parameters() if ".layers." in name and not p.is_meta]
            assert all(tensor.is_pinned() or not tensor.numel() for tensor in state)
            assert state and all(weight.is_cpu for weight in weights)

    script = family("llama", hidden_size=2048, intermediate_size=2048, initializer_range=0.01, tie_word_embeddings=True)
    args = ADAMW | {"per_device_train_batch_size": 32, "learning_rate": 1e-3, "max_grad_norm": 0.5, "tf32": False}
    script = script.but(rows=text_rows(256, lengths=(60, 65)), args=args, run=run)
    assert_matches_reference(script, layout | {"offload": "optimizer,parameters,activations"}, ranks=2 if layout else 1)
