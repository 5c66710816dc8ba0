import functools
import itertools
import tempfile

import pytest
import torch
import transformers
from instruments import count_as_known
from parity import (
    PP2,
    SP2,
    STAGE2,
    TP2,
    Script,
    assert_alike,
    assert_matches_reference,
    collate,
    compare_all,
    family,
    on_ranks,
    packed,
    text_rows,
    tiny_model,
)
from ranks import run_ranks

import trainer_ext
from strategies.mesh.layout import Layout
from strategies.ops import cross_entropy
from strategies.ops.functions import JoinAlong
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.planning.plan import plan_model

pytestmark = pytest.mark.parity

SPLIT_FORWARD = SP2 | {"tensor_parallel_split_forward": True}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "intermediate_size": 43},
    "gpt2": {},
    "mistral": {"sliding_window": 3},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {"sliding_window": 3, "final_logit_softcapping": 1.0},
    "gemma3_text": {"sliding_window": 3},
    "phi3": {},
    "olmo2": {},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "gpt_neox": {},
    "bert": {"task": "MaskedLM"},
    "cohere": {},  # these two by trial
    "starcoder2": {},
}


@pytest.mark.wide
def test_families_with_and_without_sequence_parallelism(tmp_path):
    scripts = {name: family(name, num_hidden_layers=2, **config) for name, config in FAMILIES.items()}
    scripts["bert-classifier"] = family("bert", task="SequenceClassification")
    scripts["nine-heads"] = family("llama", num_attention_heads=9, num_key_value_heads=3, hidden_size=36)
    compare_all(scripts, [TP2, SP2], tmp_path, ranks=2)


@pytest.mark.wide
def test_fewer_key_value_heads_than_ranks(tmp_path):
    settings = {"num_hidden_layers": 2, "num_attention_heads": 6, "hidden_size": 48, "attention_bias": True}
    scripts = {name: family(name, **settings).but(args={"max_grad_norm": 0.5}) for name in ("llama", "phi3", "olmo2")}
    layouts = [{"tensor_parallel_degree": 3}, SPLIT_FORWARD | {"tensor_parallel_degree": 3}]
    compare_all(scripts, layouts, tmp_path, ranks=3)


def test_a_shared_key_value_head_under_sharding():
    script = family("phi3", num_attention_heads=3, num_key_value_heads=1, hidden_size=24)
    assert_matches_reference(script.but(args={"max_grad_norm": 0.5}), SP2 | STAGE2, ranks=4)


def test_any_length_padding_and_packing(tmp_path):
    single = family("llama", task="SequenceClassification").but(args={"per_device_train_batch_size": 1})
    scripts = {
        "one-token": single.but(rows=text_rows(task="SequenceClassification", lengths=(1, 2))),
        "prime": Script(rows=text_rows(lengths=(7, 8)), args={"per_device_train_batch_size": 1}),
        "left": Script(extras={"data_collator": functools.partial(collate, side="left")}),
        "packed": Script(extras={"data_collator": packed}),
    }
    compare_all(scripts, [SP2, SPLIT_FORWARD], tmp_path, ranks=2)


def losses_and_gradients(script, layout):
    with tempfile.TemporaryDirectory() as folder:
        trainer, seen = script.trainer(layout, folder), []
        trainer.create_optimizer().register_step_pre_hook(
            lambda *_: seen.extend(p.grad.clone() for p in trainer.model.parameters())
        )
        trainer.train()
    return [*seen, torch.tensor([log["loss"] for log in trainer.state.log_history[:-1]], dtype=torch.float64)]


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}], ids=str)
@pytest.mark.wide
def test_overlap_keeps_every_bit_and_the_other_switches_are_independent(precision):
    script = family("llama", num_hidden_layers=2, dropout=0.1).but(args=precision | {"max_steps": 3}, micro_batches=2)

    def compare():
        for base in (TP2, SP2):
            results = {}
            for master, fused in itertools.product((True, False), repeat=2):
                layout = base | {"amp_master_grad": master, "fused_grad_accumulation": fused}
                on, off = (losses_and_gradients(script, layout | {"tensor_parallel_overlap": o}) for o in (True, False))
                assert len(on) == len(off) > 20 and all(map(torch.equal, on, off)), layout
                results[master, fused] = on[1]
            for gradient in results.values():
                assert (gradient - results[True, True]).norm() < (0.02 if precision else 1e-5) * gradient.norm()
            assert torch.equal(results[True, True], results[False, True]) == (not precision)

    run_ranks(2, compare)


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite"])
def test_the_models_own_loss_gathers_no_logits(name):
    class Chunked(Script):
        def trainer(self, layout, folder):
            cross_entropy.CHUNK_ELEMENTS = 200
            JoinAlong.forward = None
            return super().trainer(layout, folder)

    assert_matches_reference(Chunked(family(name, **FAMILIES[name]).model), TP2, {})


class SumOfSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (logits,) = ctx.saved_tensors
        return grad * 2 * logits / logits.numel()


class ReadsLogits:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        with torch.no_grad():
            self.log({"best": outputs.logits.argmax(-1).sum().item(), "width": outputs.logits.shape[-1]})
        return loss + (outputs["logits"].float() * 0.5).logsumexp(-1).mean() + SumOfSquares.apply(outputs.logits)


def test_a_subclass_that_reads_the_logits_gets_them_whole():
    assert_matches_reference(family("gemma2", **FAMILIES["gemma2"]).but(mixin=ReadsLogits), TP2, SP2, PP2)


def test_a_layer_saves_at_most_six_tenths_of_one_process():
    def saved_in_a_layer(trainer):
        count_as_known(__name__)  # a layer with a user's hook would run whole
        layer, storages, is_inside = trainer.model.model.layers[1], {}, []
        layer.register_forward_pre_hook(lambda *_: is_inside.append(True))
        layer.register_forward_hook(lambda *_: is_inside.clear())

        def pack(tensor):
            if is_inside and not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().size()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            trainer.train()
        return sum(storages.values())

    script = family("llama", hidden_size=64, intermediate_size=176, num_attention_heads=8, num_key_value_heads=4)
    script = script.but(rows=text_rows(lengths=(32, 33)), args={"max_steps": 1}, micro_batches=1)
    (whole,) = on_ranks(script, None, saved_in_a_layer, ranks=1)
    assert all(0.4 < saved / whole < 0.6 for saved in on_ranks(script, SP2, saved_in_a_layer))


class ProbesGradients:
    """Runs two backward passes that end early: one between a row layer and its columns, and one below them."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        mlp, seen = model.model.layers[1].mlp, []
        with (
            mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
            mlp.down_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        ):
            loss = super().compute_loss(model, inputs, False, num_items_in_batch)
        for tensor in seen:
            torch.autograd.grad(loss, tensor, retain_graph=True)
        return loss


def with_frozen_columns():
    model = tiny_model("qwen3")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("q_norm" in name or "o_proj" in name)
    return model


@pytest.mark.parametrize("script", [Script(mixin=ProbesGradients), Script(with_frozen_columns)])
def test_the_early_gather_suits_a_column_that_runs_no_backward_or_several(script):
    assert_matches_reference(script, SP2)


def test_a_pipeline_carries_the_local_tokens_only():
    def sent_shapes(trainer):
        group, shapes = trainer.accelerator.topology.pipeline, set()
        send = group.send
        group.send = lambda tensor, peer: (shapes.add(tuple(tensor.shape)), send(tensor, peer))[1]
        trainer.train()
        return shapes

    assert on_ranks(Script(rows=text_rows(lengths=(7, 8))), SP2 | PP2, sent_shapes, ranks=4) == [{(1, 7, 32)}] * 4


class DrawsOnOneRank(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            torch.rand(3)


def dropout_masks(trainer):
    """Of the embedding, the attention weights and a residual branch, for each micro-batch."""
    masks, real = [], torch.nn.functional.dropout

    def recording(tensor, p, training, inplace=False):
        output = real(torch.ones_like(tensor), p, training)
        masks.append((output != 0).flatten()[:200].tolist())
        return tensor * output

    count_as_known(__name__)
    torch.nn.functional.dropout = recording
    trainer.add_callback(DrawsOnOneRank)
    trainer.model.set_attn_implementation("eager")
    trainer.train()
    return [masks[start : start + 3] for start in range(0, len(masks), 4)]


@pytest.mark.parametrize("layout", [TP2, SP2], ids=str)
def test_dropout_masks_agree_only_where_activations_are_replicated(layout):
    script = family("gpt2", dropout=0.5, num_hidden_layers=1).but(rows=text_rows(lengths=(10, 11)))
    first, partner, other_replica, _ = on_ranks(script, layout, dropout_masks, ranks=4)
    assert len({str(mask) for masks in first for mask in masks}) == 3 * len(first) == 12
    for own, partners, others in zip(first, partner, other_replica, strict=True):
        assert [a == b for a, b in zip(own, partners, strict=True)] == [True, False, layout is TP2]
        assert all(a != b for a, b in zip(own, others, strict=True))


@pytest.mark.wide
def test_dropout_masks_survive_activation_checkpointing():
    script = family("gpt2", dropout=0.3, num_hidden_layers=2)

    def compare():
        for layout, is_reentrant in itertools.product((TP2, SP2, PP2), (False, True)):
            args = {
                "activation_checkpointing": True,
                "activation_checkpointing_kwargs": {"use_reentrant": is_reentrant},
            }
            with tempfile.TemporaryDirectory() as folder:
                assert_alike(script.but(args=args).outcome(layout, folder), script.outcome(layout, folder), 1e-5)

    run_ranks(2, compare)


def test_a_users_plan_and_layer():
    class WithPlugIn(Script):
        def trainer(self, layout, folder):
            if layout is None:
                return super().trainer(layout, folder)

            @trainer_ext.register("layer", "counted")
            class Counted(trainer_ext.ColumnLinear):
                def __call__(self, inputs):
                    self.module.num_calls = getattr(self.module, "num_calls", 0) + 1
                    return super().__call__(inputs)

            plan = {"h.*.mlp.fc_in": "counted", "h.*.mlp.fc_out": "row"}
            return Script.trainer(self.but(extras={"tensor_plan": plan}), layout, folder)

    def train(trainer):
        trainer.train()
        first = trainer.model.transformer.h[0].mlp.fc_in
        if isinstance(trainer, trainer_ext.AutoParallelTrainer):
            assert (first.num_calls, first.weight.shape) == (8, (64, 32))

    assert_matches_reference(WithPlugIn(functools.partial(tiny_model, "gptj", rotary_dim=4), run=train), TP2)


@pytest.mark.parametrize(
    ("model", "settings", "plan", "message"),
    [
        ({}, {}, {"layers.*.mlp": "diagonal"}, r"(?s)styles that trainer-ext doesn't know: diagonal.*register\("),
        ({}, {"tensor_parallel_degree": 8}, None, r"^layers.\*.self_attn has 4 heads, too few"),
        ({}, {}, {"layers.*.mlp.fc": "column"}, "matches no module"),
        ({}, {}, {"layers.*.mlp.up_proj": "column", "layers.*.mlp.down_proj": "row"}, "gate_proj.weight lies between"),
        ({"lora": {"target_modules": ["q_proj"], "alora_invocation_tokens": [5]}}, {}, None, "plain LoRA"),
    ],
)
def test_what_cannot_be_split_is_refused(model, settings, plan, message):
    options = ParallelOptions(**TP2 | settings)
    with pytest.raises(ValueError, match=message):
        plan_model(tiny_model(**model), options, Layout(tensor=options.tensor_parallel_degree), plan)
