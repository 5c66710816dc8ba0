"""Fewer kernels for the same result: norms, activations, rotary embeddings, and products that share an input."""

import importlib

import pytest
import torch
from families import small_model
from parity import assert_matches_reference, family, on_ranks, tiny_model

from strategies.layers.fused_modules import FusedRMSNorm, use_fused_modules
from strategies.layers.rotary import FusedRotary
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from trainer_ext.model.fast_paths.linear_trial import try_linear_layers

pytestmark = pytest.mark.parity
ONE_LAYER = family("llama", num_hidden_layers=1)


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("llama", {"FusedRMSNorm"}),
        ("gemma2", {"FusedOffsetRMSNorm", "FusedTanhGELU"}),
        ("gpt2", {"FusedTanhGELU"}),
        ("gpt_neox", set()),
    ],
)
def test_fused_kernels_are_used_where_they_compute_alike(name, fused):
    use_fused_modules(model := tiny_model(name), None, Patches())
    assert {type(vars(each)["forward"]).__name__ for each in model.modules() if "forward" in vars(each)} == fused


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5)])
def test_the_cpus_rms_norm_has_first_and_second_derivatives(shape):
    def normalize(inputs, weight):
        norm = torch.nn.RMSNorm(5, eps=0.1)
        norm._parameters["weight"] = weight
        return FusedRMSNorm(norm, None)(inputs)

    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (shape, 5)]
    assert torch.autograd.gradcheck(normalize, inputs) and torch.autograd.gradgradcheck(normalize, inputs)


@pytest.mark.parametrize(
    ("name", "dtype", "table_width", "is_fused"),
    [
        ("llama", torch.float32, 8, True),
        ("llama", torch.bfloat16, 8, True),
        ("gpt_neox", torch.float32, 8, True),
        ("gpt_neox", torch.float32, 4, False),  # turns a part of each head
        ("cohere", torch.float32, 8, False),  # turns neighbouring features
        ("olmo2", torch.bfloat16, 8, False),  # casts its result back
    ],
)
def test_rotary_is_fused_where_it_computes_alike(name, dtype, table_width, is_fused):
    file = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    own, rotary = file.apply_rotary_pos_emb, FusedRotary(list(small_model(name).base_model.layers))
    heads = [torch.randn(2, 5, count, 8).to(dtype).transpose(1, 2).requires_grad_() for count in (4, 2)]
    tables = torch.randn(2, 1, 5, table_width)

    def results():
        outputs = file.apply_rotary_pos_emb(*heads, *tables)
        first = torch.autograd.grad(sum(each.sin().sum() for each in outputs), heads, create_graph=True)
        return [*outputs, *first, *torch.autograd.grad(sum(each.sum() for each in first), heads)]

    with rotary.active(), rotary.active():
        got = results()
    assert file.apply_rotary_pos_emb is own
    assert got[0].grad_fn.name().startswith("_Rotate") == is_fused
    for one, other in zip(got, results(), strict=True):
        assert one.dtype == other.dtype and (one - other).norm() <= 4 * torch.finfo(dtype).eps * other.norm()


def test_a_users_rotary_function_stays(monkeypatch):
    file, layers = importlib.import_module("transformers.models.llama.modeling_llama"), tiny_model().model.layers
    own, before = file.apply_rotary_pos_emb, FusedRotary(list(layers))
    monkeypatch.setattr(file, "apply_rotary_pos_emb", users := lambda *args: own(*args))
    with before.active(), FusedRotary(list(layers)).active():
        assert file.apply_rotary_pos_emb is users


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", ["q_proj k_proj v_proj", "gate_proj up_proj"] * 4),
        ("gpt2", []),
        ("bart", ["q_proj k_proj v_proj"] * 4 + ["q_proj k_proj v_proj", "k_proj v_proj"] * 4),
        # Its last two layers take the keys and values of earlier ones.
        ("gemma3n_text", ["q_proj k_proj v_proj", "gate_proj up_proj"] * 2 + ["gate_proj up_proj"] * 2),
    ],
)
def test_a_trial_finds_the_linear_layers_that_share_an_input(name, expected):
    model = small_model(name)
    names = {module: path.rpartition(".")[2] for path, module in model.named_modules()}
    siblings = try_linear_layers(ModelStructure.of(model)).siblings
    assert sorted(" ".join(map(names.get, each)) for each in siblings) == sorted(expected)


def test_a_layer_has_four_products_and_one_rotation():
    def count(trainer):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            trainer.train()
        names = [event.name for event in profiler.events()]
        return names.count("_Multiply"), names.count("_Rotate")

    assert on_ranks(ONE_LAYER.but(args={"max_steps": 1}, micro_batches=1), {}, count, ranks=1) == [(4, 1)]


def test_a_hook_may_change_a_weight_between_siblings():
    def shrink(module, _):
        module.weight.data.mul_(0.9)

    def run(trainer):
        trainer.model.model.layers[0].self_attn.v_proj.register_forward_pre_hook(shrink)
        trainer.model.model.layers[0].mlp.gate_proj.requires_grad_(False)
        return trainer.train().training_loss

    assert_matches_reference(ONE_LAYER.but(run=run), {}, ranks=1)
