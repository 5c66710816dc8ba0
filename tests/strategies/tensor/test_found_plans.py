"""Models without a plan, whose split a trial finds."""

import functools
import tempfile

import pytest
import torch
import transformers
from families import small, small_model
from parity import (
    CP2,
    PP2,
    SIZES,
    SP2,
    STAGE3,
    TP2,
    Script,
    assert_alike,
    assert_matches_reference,
    collate,
    compare_all,
    on_ranks,
    tiny_model,
)
from ranks import run_ranks
from torch import nn

from strategies.modules.stack import ModelStructure
from strategies.parameters.placements import Span
from strategies.refusal import Refusal
from trainer_ext.model.planning.tensor_plan import plan_chooser
from trainer_ext.model.summary import describe

pytestmark = pytest.mark.parity
wide = pytest.mark.wide

TWO = {"num_hidden_layers": 2}
HYBRID = TWO | {"layer_types": ["linear_attention", "full_attention"]}
AUXILIARY = TWO | {"output_router_logits": True, "router_aux_loss_coef": 0.1}


def plans(model, degree=2, styles=None, splits_tokens=False):
    chooser = plan_chooser(ModelStructure.of(model), styles)
    return list(chooser.choose(degree, splits_tokens=splits_tokens).values())


def split_names(model, **settings):
    """Of the first layer: the linear layers in its blocks, and those outside any."""
    names, plan = (
        {module: name.rpartition(".")[2] for name, module in model.named_modules()},
        plans(model, **settings)[0],
    )
    lone = {names[each.module] for each in (*plan.lone_columns, *plan.lone_rows)}
    return {names[each.module] for each in plan.linears} - lone, lone


def test_each_kind_of_attention_and_experts(tmp_path):
    scripts = {
        "gated delta": small("qwen3_5_text", **HYBRID),
        "latent": small("deepseek_v3", **TWO),
        "sinks and biased experts": small("gpt_oss", **AUXILIARY),
        "relative and cross": small("t5", num_layers=2, num_decoder_layers=2),
    }
    compare_all(scripts, [SP2], tmp_path, ranks=2)


@wide
def test_more_kinds_on_uneven_ranks(tmp_path):
    six = {"num_attention_heads": 6, "hidden_size": 48}
    scripts = {
        "alibi": small("bloom", n_head=4),
        "alibi as a bias": small("mpt"),
        "multi-query": small("gpt_bigcode"),
        "alibi in the mask": small("falcon", alibi=True, multi_query=False),
        "fewer key heads than ranks": small("qwen3_5_text", **HYBRID, **six),
        "latent": small("deepseek_v3", **TWO),
        "shared keys": small("gemma4_text"),
        "streams": small("gemma3n_text"),
        "norm over all heads": small("olmo3", **TWO, **six),
        "dense experts": small("llama4_text", **TWO),
        "mamba": small("jamba", **TWO),
        "bart": small("bart"),
        "a block in two modules": small("roberta-prelayernorm", **TWO, is_decoder=True),
    }
    three = {"tensor_parallel_degree": 3}
    compare_all(scripts, [three, three | {"sequence_parallel": True}], tmp_path, ranks=3)


@wide
def test_adapters(tmp_path):
    everywhere = {"target_modules": "all-linear"}
    on_experts = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    latent = {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]}
    scripts = {
        "latent": small("deepseek_v3", **TWO, lora=latent),
        "latent, DoRA": small("deepseek_v3", **TWO, lora=latent | {"use_dora": True}),
        "gated delta": small("qwen3_5_text", **HYBRID, lora=everywhere),
        "lone, DoRA": small("mamba2", **TWO, lora={"target_modules": ["in_proj"], "use_dora": True}),
        "multi-query": small("falcon", **TWO, lora=everywhere),
        "experts": small("qwen3_moe", **TWO, lora=on_experts),
        "square, transposed experts": small("gpt_oss", **TWO, intermediate_size=32, lora=on_experts),
    }
    compare_all(scripts, [TP2, SP2], tmp_path, ranks=2)


@wide
@pytest.mark.parametrize("other", [STAGE3, PP2, CP2], ids=str)
def test_with_other_axes(other, tmp_path):
    clipped = {"max_grad_norm": 0.5, "activation_checkpointing": True}
    scripts = {"latent": small("deepseek_v3", clipped, **TWO), "multi-query": small("falcon", clipped, **TWO)}
    compare_all(scripts, [SP2 | other], tmp_path, ranks=4)
    assert_matches_reference(small("qwen3_5_text", clipped, **HYBRID), TP2 | other, ranks=4)


def generate(trainer):
    trainer.train()
    ids = torch.tensor([[5, 6, 7], [8, 9, 10]], device=trainer.args.device)
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "use_cache": True}
    return torch.stack(trainer.model.eval().generate(input_ids=ids, **settings).logits).cpu().numpy()


@wide
def test_generation_with_a_cache(tmp_path):
    families = ("qwen3_5_text", "deepseek_v3", "gemma4_text", "bloom", "gpt_bigcode", "t5", "jamba", "lfm2")
    compare_all({name: small(name).but(run=generate) for name in families}, [TP2, SP2], tmp_path, ranks=2)


@wide
def test_dropout_keeps_the_ranks_alike_and_survives_checkpointing():
    adapters = {"target_modules": "all-linear", "lora_dropout": 0.3}
    scripts = [
        small("t5", dropout_rate=0.3),
        small("qwen3_5_text", **HYBRID, attention_dropout=0.3, lora=adapters),
        small("jamba", **TWO, attention_dropout=0.3),
        small("mixtral", **TWO, attention_dropout=0.3, router_jitter_noise=0.3),
    ]

    def outcomes():
        found = []
        for script, layout in ((script, layout) for script in scripts for layout in (TP2, SP2)):
            with tempfile.TemporaryDirectory() as folder:
                found.append(script.outcome(layout, folder))
                recomputed = script.but(args=script.args | {"activation_checkpointing": True})
                assert_alike(recomputed.outcome(layout, folder), found[-1], 1e-5)
        return found

    first, second = run_ranks(2, outcomes, limit_s=600)
    assert first == second


def test_a_rank_holds_half_and_the_last_norm_sees_its_tokens():
    def observe(trainer):
        norm, seen = trainer._get_parallel().plan.structure.base.norm.forward, set()
        inner = norm.forward
        norm.forward = lambda hidden: (seen.add(len(hidden)), inner(hidden))[1]
        trainer.train()
        return (
            sum(each.numel() for each in trainer.model.parameters()),
            seen,
            describe(trainer._get_parallel(), trainer.args),
        )

    whole = small_model("qwen3_moe", **TWO, moe_intermediate_size=32).num_parameters()
    for count, num_rows, table in on_ranks(small("qwen3_moe", **TWO, moe_intermediate_size=32), SP2, observe):
        assert count < 0.52 * whole and num_rows == {1}
        assert "tensor 2 (sequence parallel, 1% of the weights whole)" in table


def test_a_fused_projection_is_cut_by_head_and_a_shared_key_is_copied():
    (column,) = plans(small_model("gpt_bigcode", num_hidden_layers=1))[0].blocks[0].all_columns
    assert column.shares == ((Span(0, 16), Span(32, 16)), (Span(16, 16), Span(32, 16, is_primary=False)))


@pytest.mark.parametrize("family", ["llama", "olmo2", "phi3", "gpt2"])
@pytest.mark.parametrize("degree", [2, 3])
def test_the_trial_agrees_with_the_registered_plans(family, degree):
    def features(plan):
        return {
            each.module: [
                {i for span in spans for i in range(span.start, span.start + span.length)} for spans in each.shares
            ]
            for each in plan.linears
        }

    chooser = plan_chooser(ModelStructure.of(small_model(family, num_hidden_layers=1)), None)
    (found,) = chooser._finder.find(degree, None, splits_tokens=False, splits_experts=False).values()
    (read,) = chooser.choose(degree, splits_tokens=False).values()
    assert features(found) == features(read)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "glm4", "olmo3", "llama4_text"])
def test_transformers_own_styles_are_followed(family):
    model = small_model(family)
    names = [name for name, _ in (*model.base_model.named_modules(), *model.base_model.named_parameters())]
    present = {".".join("*" if part.isdigit() else part for part in name.split(".")) for name in names}
    styles = {pattern: style for pattern, style in model.config.base_model_tp_plan.items() if pattern in present}
    split = {each.module for plan in plans(model, styles=styles) for each in plan.linears}
    for name, module in model.base_model.named_modules():
        style = styles.get(".".join("*" if part.isdigit() else part for part in name.split(".")), "")
        assert module in split or "wise" not in style or not isinstance(module, nn.Linear), name


def test_a_given_plan_says_what_is_split():
    styles = {"h.*.mlp.dense_h_to_4h": "colwise", "h.*.mlp.dense_4h_to_h": "rowwise"}
    styles["h.*.self_attention.dense"] = "rowwise_split_input"
    assert split_names(small_model("bloom"), styles=styles) == ({"dense_h_to_4h", "dense_4h_to_h"}, {"dense"})


class Mlp(nn.Module):
    def __init__(self, between, returns=None):
        super().__init__()
        self.up, self.down, self.between, self.returns = nn.Linear(32, 64), nn.Linear(64, 32), between, returns

    def forward(self, hidden):
        inner = self.up(hidden)
        output = self.down(self.between(inner))
        return output if self.returns is None else self.returns(self, hidden, inner, output)


def with_mlp(*args):
    model = tiny_model("stablelm", num_hidden_layers=1)
    model.model.layers[0].mlp = Mlp(*args)
    return model


def keep_the_largest(inner):
    return inner * (inner >= inner.detach().topk(min(128, inner.shape[-1])).values[..., -1:])


TRAPS = {
    "mixes features": (lambda inner: inner.softmax(-1),),
    "mixes them without a gradient": (lambda inner: inner / inner.detach().abs().amax(-1, keepdim=True),),
    "mixes only their gradients": (lambda inner: inner + (inner - inner.detach()).mean(-1, keepdim=True),),
    "selects, in a trial, all": (keep_the_largest,),
    "reads them elsewhere": (torch.tanh, lambda _, __, inner, output: output + 1e-6 * inner.mean(-1, keepdim=True)),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_what_only_looks_like_a_block_is_split_layer_by_layer(trap):
    assert split_names(with_mlp(*TRAPS[trap])) == ({"q_proj", "k_proj", "v_proj", "o_proj"}, {"up", "down"})


def test_a_weight_that_others_read_stays_whole():
    model = with_mlp(torch.tanh, lambda mlp, hidden, _, output: output + hidden @ mlp.up.weight[:32])
    assert split_names(model)[1] == {"down"} and "up" not in split_names(model)[0]


def test_tokens_are_never_cut_between_a_column_and_its_row():
    (plan,) = plans(small_model("roberta-prelayernorm", num_hidden_layers=1, is_decoder=True), splits_tokens=True)
    assert not plan.tokens.gathered and [each.splits_tokens for each in plan.linears] == [True] * 6


def test_a_module_that_mixes_tokens_gets_them_all():
    shifts = functools.partial(with_mlp, torch.tanh, lambda _, hidden, __, output: output + hidden.roll(1, 1))
    assert_matches_reference(small("stablelm").but(model=shifts), SP2)


def test_a_model_that_no_trial_can_run_needs_a_plan():
    model = small_model("bloom")
    model.main_input_name = "waves"
    with pytest.raises(Refusal, match=r'(?s)no tensor plan for BloomModel.*waves.*register\("tensor_plan", "bloom"\)'):
        plans(model)
    styles = {"h.*.mlp.dense_h_to_4h": "column", "h.*.mlp.dense_4h_to_h": "row"}
    assert split_names(model, styles=styles) == ({"dense_h_to_4h", "dense_4h_to_h"}, set())


def qwen3_vl():
    torch.manual_seed(0)
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {name: SIZES[name] for name in SIZES if "token" not in name} | {"rope_parameters": rotary}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {
        "patch_size": 2,
        "temporal_patch_size": 1,
        "num_position_embeddings": 4,
        "deepstack_visual_indexes": [0, 1],
    }
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=2, video_token_id=1)
    return transformers.Qwen3VLForConditionalGeneration(config)


def with_some_images(rows):
    batch = collate(rows)
    if len(rows[0]["input_ids"]) % 2:
        return batch
    batch["input_ids"][0, 1] = 2
    image = {"pixel_values": torch.linspace(-1, 1, 48).view(4, 12), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    return batch | image | {"mm_token_type_ids": (batch["input_ids"] == 2).int()}


def test_image_features_that_join_between_layers():
    assert_matches_reference(Script(qwen3_vl, extras={"data_collator": with_some_images}), SP2)
