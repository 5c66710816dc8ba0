"""Data parallelism and sharding stages 1 to 3."""

import collections
import functools

import pytest
import torch
import transformers
from parity import (
    ADAMW,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    WithNativeCollectives,
    assert_matches_reference,
    collate,
    family,
    on_ranks,
    saved_weights,
    text_rows,
    tiny_model,
)
from ranks import run_ranks
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from strategies.parameters.placements import local_part

pytestmark = pytest.mark.parity


def test_one_process_matches_the_upstream_trainer_even_with_dropout():
    same_masks = {"skip_padding": False}
    unfused = same_masks | {"fused_grad_accumulation": False}
    assert_matches_reference(family("gpt2", dropout=0.1), same_masks, unfused, ranks=1)


@pytest.mark.parametrize("script", [Script(), family("gpt2").but(args=ADAMW | {"max_grad_norm": 0.3})])
def test_every_stage_matches_one_process(script):
    assert_matches_reference(script, {}, STAGE1, STAGE2, STAGE3, STAGE3 | {"fused_grad_accumulation": False})


@pytest.mark.wide
def test_sharding_beside_a_data_degree_and_in_both_rank_orders():
    hybrid = [stage | {"sharding_parallel_degree": 2} for stage in (STAGE1, STAGE2, STAGE3)]
    ordered = STAGE2 | PP2 | {"hybrid_parallel_topo_order": "sharding_first"}
    script = Script(args={"max_grad_norm": 0.3, "ddp_bucket_cap_mb": 0.01}, micro_batches=8)
    assert_matches_reference(script, {}, *hybrid, ordered, STAGE3 | TP2, ranks=4)


def test_three_ranks_and_weights_with_fewer_rows_than_that():
    script = family("bert", task="SequenceClassification").but(micro_batches=6)
    assert_matches_reference(script, {}, STAGE1, STAGE3, ranks=3)


def test_an_encoder_decoder_is_sharded():
    script = Script(functools.partial(tiny_model, "t5", "Seq2SeqLM", d_ff=16, d_kv=8, decoder_start_token_id=0))
    assert_matches_reference(script, STAGE3)


class Routed(torch.nn.Module):
    """Each batch uses one of the first two heads, and none uses the third."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(67, 8)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(8, 1) for _ in range(3))

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.heads[input_ids[0, 0] % 2](self.embedding(input_ids)).square().mean()}


def test_replicas_that_use_different_parameters():
    script = Script(Routed, args=ADAMW | {"max_steps": 6}, micro_batches=2)
    assert_matches_reference(script, {}, STAGE1, STAGE2, STAGE3)


def test_fsdps_own_collectives_match_one_process():
    script = WithNativeCollectives(family("gpt2").model, args={"max_grad_norm": 0.3}, micro_batches=8)
    deferring = PP2 | {"pipeline_schedule_mode": "ZBH1"}
    assert_matches_reference(
        script, STAGE1, STAGE2 | {"sharding_parallel_degree": 2}, STAGE3 | SP2, STAGE3 | deferring, ranks=4
    )


@pytest.mark.parametrize(("stage", "gathers", "reductions"), [(STAGE1, 1, 1), (STAGE2, 1, 3), (STAGE3, 6, 3)])
def test_each_stage_sends_what_it_promises_and_keeps_half(stage, gathers, reductions):
    def count(trainer):
        calls = collections.Counter()

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                if func is torch.ops.c10d._allgather_base_.default:
                    calls[args[0].numel(), True] += 1
                elif func is torch.ops.c10d._reduce_scatter_base_.default:
                    calls[args[1].numel(), False] += 1
                return NotImplemented if DTensor in types else func(*args, **kwargs or {})

        with Counting():
            trainer.train()
        layer = sum(p.numel() for p in trainer.model.model.layers[0].parameters())
        held = [*trainer.model.parameters(), *(s["exp_avg"] for s in trainer.optimizer.state.values())]
        share = sum(local_part(tensor).numel() for tensor in held) / (2 * trainer.model.num_parameters())
        return calls[layer, True] / 4, calls[layer, False] / 4, round(share, 1)

    script = WithNativeCollectives(args=ADAMW | {"max_steps": 1}, micro_batches=6)
    assert on_ranks(script, stage, count) == [(gathers, reductions, 0.5)] * 2


def test_gradients_that_no_update_used_are_added_to():
    def run(trainer):
        trainer.create_optimizer()
        for rows in (text_rows(2), text_rows(2, seed=1)):
            share = getattr(trainer.args, "dataset_world_size", 1)
            trainer.current_gradient_accumulation_steps = 1
            trainer.training_step(trainer.model, collate(rows), torch.tensor(10.0 * share, device=trainer.args.device))
        trainer.optimizer.step()

    assert_matches_reference(Script(run=run), {}, STAGE2, SP2, PP2)


def test_plain_arguments_mean_data_parallelism_from_one_set_of_weights(tmp_path):
    def train():
        import os

        from trainer_ext import AutoParallelTrainer

        args = transformers.TrainingArguments(tmp_path, max_steps=2, per_device_train_batch_size=2, save_strategy="no")
        model = tiny_model(seed=int(os.environ["RANK"]))
        trainer = AutoParallelTrainer(model, args, collate, text_rows())
        start = model.lm_head.weight.detach().clone()
        trainer.train()
        trainer.save_model()
        return args.world_size, start, model.lm_head.weight.detach()

    (size, start, end), (_, other_start, other_end) = run_ranks(2, train)
    assert size == 2
    assert torch.equal(start, other_start) and torch.equal(start, tiny_model().lm_head.weight)
    assert torch.equal(end, other_end) and not torch.equal(end, start)
    assert torch.equal(saved_weights(tmp_path)["lm_head.weight"], end)


def test_the_layout_is_printed_once_and_the_saved_model_loads(tmp_path):
    def train(trainer):
        import contextlib
        import io

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            trainer.train()
        trainer.save_model(tmp_path)
        rows = text_rows(2, lengths=(6, 7))
        return printed.getvalue(), trainer.predict(rows).predictions, collate(rows)["input_ids"]

    (table, logits, ids), *others = on_ranks(family("gpt2"), PP2 | STAGE1, train, ranks=4)
    assert table.splitlines() == [
        "ranks         4 = data 1 x sharding 2 (stage1) x tensor 1 x pipeline 2 (1F1B)",
        "global batch  8 = rows 2 x micro-batches 2 x replicas 2",
        "stage         layers      parameters",
        "0             0-1             29,600",
        "1             2-3             27,616",
    ]
    assert [printed for printed, _, _ in others] == [""] * 3
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(loaded(ids).logits, torch.tensor(logits))
