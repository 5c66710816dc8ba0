"""Context parallelism, beside the upstream Trainer in one process."""

import dataclasses
import functools
import itertools
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from instruments import count_as_known
from parity import (
    ADAMW,
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE3,
    TP2,
    Script,
    assert_matches_reference,
    assert_refused,
    collate,
    compare_all,
    family,
    on_ranks,
    packed,
    text_rows,
    tiny_model,
)
from ranks import DEVICE, run_ranks
from torch.utils._python_dispatch import TorchDispatchMode

from strategies.context import masks, tiles
from strategies.context.exchange import Exchange
from strategies.context.mixers import MixerFinder
from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import WeightGradients
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.planning.plan import plan_model
from trainer_ext.model.summary import describe

pytestmark = pytest.mark.parity
LEFT = {"data_collator": functools.partial(collate, side="left")}
TWO = {"num_hidden_layers": 2}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 4, "linear_value_head_dim": 6, "linear_num_key_heads": 3, "linear_num_value_heads": 6},
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def with_small_tiles(script):
    """So that rows of a dozen tokens take the paths of long ones."""

    def build():
        masks.TILE_ELEMENTS, tiles.TILE_TOKENS = 1, 3
        return script.model()

    return script.but(model=build)


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        other = model(input_ids=inputs["input_ids"][:, 1:]).logits  # another length is in flight
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / 40
        return loss + 0.1 * other.square().mean()


def test_the_exchanges_are_each_others_adjoints():
    def check():
        torch.distributed.init_process_group("gloo")
        group = Topology(Layout(context=3), torch.device("cpu")).context
        exchange, source = Exchange(group, LayerState(WeightGradients(is_fused=False))), random.Random(0)
        for _ in range(20):
            rows, length, edges = source.randint(1, 2), source.randint(3, 9), sorted(source.sample(range(1, 7), 2))
            spans = source.choice([[(0, 7)] * 3, list(itertools.pairwise([0, *edges, 7]))])
            whole = torch.arange(rows * length * 7.0).view(rows, length, 7)
            own = exchange.cut(whole).clone().requires_grad_()
            traded = exchange.to_rows(own, spans, length)
            assert torch.equal(traded, whole[..., slice(*spans[group.rank])])
            traded.backward(traded.detach())
            assert torch.equal(own.grad, own * spans.count(spans[0]))

    run_ranks(3, check)


def test_padding_on_either_side_and_packed_documents(tmp_path):
    script = family("qwen3", **TWO)
    scripts = {
        "right": script,
        "left": with_small_tiles(script.but(extras=LEFT)),
        "packed": script.but(extras={"data_collator": packed}),
        "shorter than the degree": script.but(rows=text_rows(lengths=(2, 6))),
    }
    compare_all(scripts, [CP2, CP2 | {"skip_padding": False}], tmp_path, 2)


def test_heads_that_dont_divide_and_fewer_key_value_heads_than_ranks():
    script = family("llama", **TWO).but(args=ADAMW | {"max_grad_norm": 0.5})
    assert_matches_reference(script, {"sep_parallel_degree": 3}, {"context_parallel_degree": 3} | STAGE3, ranks=3)


def test_windows_sinks_alibi_and_hybrids(tmp_path):
    scripts = {
        "window and cap": family("gemma2", sliding_window=3, **TWO),
        "sinks": family("gpt_oss", sliding_window=3, **EXPERTS, **TWO),
        "alibi": family("bloom", **TWO),
        "gated delta": family("qwen3_5_text", **LINEAR, **TWO),
        "convolution": family("lfm2", layer_types=["conv", "full_attention"], **TWO),
        "both directions": family("bert", task="SequenceClassification", **TWO),
    }
    compare_all({name: with_small_tiles(each.but(extras=LEFT)) for name, each in scripts.items()}, [CP2], tmp_path, 2)


def test_a_kernel_that_takes_padding_and_positions_as_flash_attention_does():
    def kernel(module, query, key, value, is_real, position_ids, **_):
        documents = (position_ids == 0).cumsum(1)
        is_seen = (documents[:, :, None] == documents[:, None]).tril() & (True if is_real is None else is_real[:, None])
        return F.scaled_dot_product_attention(query, key, value, is_seen[:, None], enable_gqa=True).transpose(
            1, 2
        ), None

    def build():
        transformers.AttentionInterface.register("own", kernel)
        transformers.AttentionMaskInterface.register("own", transformers.masking_utils.flash_attention_mask)
        model = tiny_model(**TWO)
        model.set_attn_implementation("own")
        return model

    for collator in (collate, packed):
        assert_matches_reference(Script(build, extras={"data_collator": collator}), CP2)


def test_scaling_that_begins_at_long_positions():
    """The trial's rows end before it does."""
    settings = {"floor_scale": 50, "attn_scale": 2.0, "no_rope_layers": [1, 0], "intermediate_size_mlp": 24}
    script = family("llama4_text", attention_chunk_size=16, **settings, **EXPERTS, **TWO)
    assert_matches_reference(script.but(rows=text_rows(lengths=(55, 64)), args={"max_steps": 1}), CP2)


@pytest.mark.parametrize(
    ("name", "settings", "gathered"),
    [
        ("llama", {}, None),
        ("qwen3_5_text", LINEAR, None),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "Lfm2ShortConv on gathered rows"),
        ("bloom", {}, "BloomAttention on gathered rows"),
    ],
)
def test_what_runs_on_gathered_rows(name, settings, gathered):
    plan = plan_model(tiny_model(name, **settings, **TWO), ParallelOptions(), Layout(context=2))
    assert plan.model_parallel[0].describe() == gathered


def test_the_start_up_table_names_it():
    tables = on_ranks(family("bloom", **TWO), CP2, lambda trainer: describe(trainer._get_parallel(), trainer.args))
    assert "context 2 (BloomAttention on gathered rows)" in tables[0]


def test_with_the_other_axes_and_checkpointing():
    script = with_small_tiles(family("llama").but(args={"activation_checkpointing": True}, micro_batches=2))
    zbv = PP2 | {"virtual_pp_degree": 2, "pipeline_schedule_mode": "ZBV"}
    assert_matches_reference(script, *(CP2 | other for other in ({}, STAGE1, TP2, SP2, PP2 | STAGE3, zbv)), ranks=4)


def test_reentrant_checkpointing_of_a_gathered_module():
    args = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}
    assert_matches_reference(family("bloom", **TWO).but(args=args, mixin=OwnLoss), CP2)


def test_own_loss_lora_and_selective_recomputation():
    script = family("llama", lora={"target_modules": "all-linear"}, **TWO).but(mixin=OwnLoss)
    assert_matches_reference(script, CP2, CP2 | STAGE3 | {"recompute": "selective"})


def test_evaluation_generation_and_outputs_that_need_whole_rows():
    def run(trainer):
        trainer.train()
        rows, prompt = text_rows(4, lengths=(9, 10)), torch.tensor([[3, 4, 5, 6, 7]], device=DEVICE)
        generated = trainer.model.generate(prompt, max_new_tokens=3, do_sample=False)
        return trainer.evaluate(text_rows(4))["eval_loss"], trainer.predict(rows).predictions, generated.cpu()

    class HiddenStates:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                outputs = model(**inputs, output_hidden_states=True)
            assert any("computes whole rows" in str(each.message) for each in caught) == hasattr(self, "generate")
            return outputs.loss + outputs.hidden_states[1].square().mean()

    assert_matches_reference(with_small_tiles(family("llama", **TWO).but(run=run)), CP2, CP2 | STAGE3)
    assert_matches_reference(family("llama", **TWO).but(mixin=HiddenStates), CP2)


def test_a_gradient_hook_sees_the_whole_gradient():
    def build():
        model = tiny_model(**TWO)
        model.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
        return model

    assert_matches_reference(Script(build), CP2, CP2 | STAGE3)


def test_ranks_draw_other_dropout_masks_and_keep_one_generator():
    def run(trainer):
        count_as_known(__name__)  # a layer with a user's hook would run whole
        masks_drawn, draws, layer = [], [], trainer.model.transformer.h[0]
        layer.mlp.dropout.register_forward_hook(lambda _, __, output: masks_drawn.append(output[0, 0] == 0))
        trainer.model.register_forward_hook(lambda *_: draws.append(torch.rand((), device=DEVICE)))
        trainer.train()
        return masks_drawn[0], torch.stack(draws)

    first, second = on_ranks(family("gpt2", dropout=0.5, **TWO), CP2, run)
    assert not torch.equal(first[0], second[0])
    assert torch.equal(first[1], second[1])


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.wide(but=["llama"])
def test_no_tensor_is_square_in_the_length_or_holds_whole_logits(name):
    length = 256

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes() // result.element_size())
            return result

    def run(trainer):
        with Largest() as largest:
            trainer.train()
            trainer.evaluate(trainer.train_dataset[:2])
        return largest.size

    rows, args = text_rows(4, lengths=(length - 9, length)), {"max_steps": 1}
    script = with_small_tiles(family(name, sliding_window=99, **TWO).but(rows=rows, args=args, micro_batches=1))
    assert max(on_ranks(script, CP2, run)) < 2 * length * 40  # the embeddings have 32 columns, and logits 67


def test_the_trial_at_the_start_catches_a_fault_on_the_last_rank():
    def build():
        def forget_mixers(self, run=MixerFinder.run):
            return dataclasses.replace(run(self), mixers=set())  # the convolution then starts anew at the cut

        MixerFinder.run = forget_mixers
        return tiny_model("lfm2", layer_types=["conv", "full_attention"], **TWO)

    assert_refused(Script(build), CP2, "gave other outputs or gradients")


@pytest.mark.parametrize(
    ("model", "layout", "phrase"),
    [
        ({}, Layout(tensor=2, context=4), "needs an attention head for each rank, and LlamaForCausalLM has 2"),
        ({"family": "t5", "task": "Seq2SeqLM"}, Layout(context=2), "not one stack of layers"),
    ],
)
def test_refusals(model, layout, phrase):
    with pytest.raises(ValueError, match=phrase):
        plan_model(tiny_model(**model), ParallelOptions(), layout, may_refuse=lambda _: True)
