"""What users attach to a model survives the split: gradient hooks, shared storage, several dtypes."""

import functools
import tempfile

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
    assert_alike,
    assert_matches_reference,
    assert_refused,
    tiny_model,
)
from ranks import DEVICE, run_ranks

from strategies.parameters.aliases import find_aliases

pytestmark = pytest.mark.parity

ZBH1 = PP2 | {"pipeline_schedule_mode": "ZBH1"}


def normalize(gradient):
    """Right only for the whole gradient of one micro-batch."""
    return gradient / gradient.norm()


def mask_rows(gradient):
    return gradient * (torch.arange(len(gradient), device=gradient.device) % 3 == 0)[:, None]


def mask_in_place(parameter):
    parameter.grad[::2] = 0


def halve_in_place(parameter):
    parameter.grad.mul_(0.5)


def hooked_model():
    """With one key-value head, which tensor ranks copy. Under sequence parallelism a norm's gradient is in terms."""
    model = tiny_model(tie_word_embeddings=True, num_key_value_heads=1)
    model.lm_head.weight.register_hook(mask_rows)
    layer = model.model.layers[2]
    for module in (layer.self_attn.k_proj, layer.mlp.up_proj, layer.mlp.down_proj, layer.input_layernorm):
        module.weight.register_hook(normalize)
    layer.self_attn.o_proj.weight.register_post_accumulate_grad_hook(mask_in_place)
    model.handle = layer.mlp.gate_proj.weight.register_hook(normalize)
    return model


def change_hooks_between_steps(trainer):
    def on_step_end(*_, **__):
        trainer.model.handle.remove()
        trainer.model.model.layers[1].mlp.up_proj.weight.register_hook(normalize)

    trainer.add_callback(type("Changing", (transformers.TrainerCallback,), {"on_step_end": on_step_end}))
    trainer.train()


def test_gradient_hooks_see_each_micro_batchs_whole_gradient():
    assert_matches_reference(Script(hooked_model, run=change_hooks_between_steps), {}, STAGE1, STAGE3, TP2, SP2, ZBH1)


@pytest.mark.wide
def test_gradient_hooks_under_sharding_and_tensor_parallelism_together():
    assert_matches_reference(Script(hooked_model), STAGE2 | SP2, ranks=4)


@pytest.mark.parametrize(
    ("register", "hook", "layout", "advice"),
    [
        ("register_hook", lambda gradient: gradient.clamp(-5, 5), PP2, "in place of the pipeline"),
        ("register_post_accumulate_grad_hook", halve_in_place, {}, "on_pre_optimizer_step"),
    ],
)
def test_a_hook_that_needs_a_sum_which_no_rank_has_is_refused(register, hook, layout, advice):
    def model():
        model = tiny_model(tie_word_embeddings=True)
        getattr(model.lm_head.weight, register)(hook)
        return model

    assert_refused(Script(model), layout, "model.embed_tokens.weight", advice)


def with_dtypes(in_float32):
    model = tiny_model().to(DEVICE, torch.bfloat16)
    for name, parameter in model.named_parameters():
        if any(part in name for part in in_float32):
            parameter.data = parameter.data.float()
    return model


def test_a_layer_with_two_dtypes():
    """Norms and one matrix in fp32. The step is large, or rounding the bf16 weights would drown it."""
    model = functools.partial(with_dtypes, ("norm", "2.mlp.up_proj"))
    script = Script(model, args={"bf16": True, "learning_rate": 30.0, "max_steps": 1})
    assert_matches_reference(script, STAGE3, PP2, tolerance=1e-2)


def test_a_layer_with_two_dtypes_exactly():
    """Unlike bf16, fp64 beside fp32 leaves no rounding to hide behind."""

    def model():
        model = tiny_model()
        for layer in model.model.layers[1:]:
            for module in (layer.mlp.up_proj, layer.self_attn.o_proj):
                module.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
                module.register_forward_hook(lambda _, __, output: output.float())
        return model

    assert_matches_reference(Script(model, args={"max_grad_norm": 0.3}), STAGE2, STAGE3 | ZBH1, ranks=4)


def tied_lora():
    """The head's adapter is a transposed view of the embedding's."""
    lora = {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}
    model = tiny_model(tie_word_embeddings=True, lora=lora)
    assert len(find_aliases(model.parameters())) == 2
    return model


def tied_by_data():
    model = tiny_model().to(DEVICE)
    model.lm_head.weight.data = model.model.embed_tokens.weight.data
    return model


def test_adapters_that_are_views_of_each_other_stay_tied():
    assert_matches_reference(Script(tied_lora), STAGE3, TP2, PP2)


def assert_same_state(script, *layouts, ranks=2):
    """`save_pretrained` drops or refuses a tensor that shares its memory, so the files cannot be compared."""

    def state(layout, folder):
        trainer = script.trainer(layout, folder)
        trainer.train()
        return dict(trainer.accelerator.get_state_dict(trainer.model))

    with tempfile.TemporaryDirectory() as folder:
        (want,) = run_ranks(1, state, None, folder)
        for states in run_ranks(ranks, lambda: [state(layout, folder) for layout in layouts]):
            assert_alike(states, [want] * len(layouts), 1e-5)


def test_weights_that_share_their_memory_get_both_updates():
    adamw = ADAMW if DEVICE == "cpu" else {}  # a GPU's AdamW would write the two at once
    assert_same_state(Script(tied_by_data, args=adamw | {"max_grad_norm": 0.3}), STAGE2 | TP2, STAGE3 | PP2, ranks=4)


def test_slices_of_one_buffer_are_no_aliases():
    buffer = torch.zeros(4, 6)
    left, right, top = map(torch.nn.Parameter, (buffer[:, :3], buffer[:, 3:], buffer[:1, :2].T))
    assert find_aliases([left, right]) == []
    assert [list(map(id, group)) for group in find_aliases([left, right, top])] == [[id(left), id(top)]]


def test_layers_that_share_their_memory_are_sharded_or_refused():
    def model():
        model = tiny_model().to(DEVICE)
        model.model.layers[3].mlp.down_proj.weight.data = model.model.layers[0].mlp.up_proj.weight.data.T
        return model

    assert_same_state(Script(model), STAGE3)
    assert_refused(Script(model), TP2, "share their memory")
    assert_refused(Script(model), PP2, "its layers share weights")
