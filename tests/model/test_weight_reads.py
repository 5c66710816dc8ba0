"""Code that computes with a weight gets all of it or a refusal, wherever that code lives."""

import tempfile

import peft
import pytest
import torch
import transformers
from instruments import count_as_known
from parity import PP2, SP2, STAGE2, STAGE3, TP2, Script, assert_matches_reference, compare_all, tiny_model
from ranks import run_ranks
from torch.overrides import _get_current_function_mode

from trainer_ext import Refusal

pytestmark = pytest.mark.parity


def penalty(model):
    return 0.01 * sum(layer.mlp.up_proj.weight.norm() for layer in model.model.layers)


def subclassed(extra):
    class Subclass(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            outputs = super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **kwargs)
            outputs.loss = None if labels is None else outputs.loss + extra(self)
            return outputs

    def build():
        model = tiny_model()
        model.__class__ = Subclass
        return model

    return build


def with_hook(name, hook):
    def build():
        model = tiny_model()
        model.get_submodule(name).register_forward_hook(hook)
        return model

    return build


def scaled_layers():
    class Scaled(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) / self.mlp.up_proj.weight.norm()

    model = tiny_model()
    for layer in model.model.layers:
        layer.__class__ = Scaled
    return model


def add_penalty(model, _, outputs):
    outputs.loss = None if outputs.loss is None else outputs.loss + penalty(model)


def on_the_instance(trainer):
    own = trainer.compute_loss
    trainer.compute_loss = lambda model, inputs, **kwargs: own(model, inputs, **kwargs) + penalty(model)
    trainer.train()


def adalora():
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", init_r=4, target_r=2, total_step=4, target_modules=["q_proj"])
    return peft.get_peft_model(tiny_model(), config)


def test_a_part_of_a_weight_is_refused_wherever_it_is_read():
    cases = [
        *((Script(subclassed(penalty)), layout, "up_proj.weight") for layout in (STAGE3, TP2, PP2)),
        (Script(subclassed(lambda model: model.model.embed_tokens.weight.sum())), PP2, "embed_tokens.weight"),
        (Script(subclassed(lambda model: model.model.layers[0].input_layernorm.weight.sum())), SP2, "layernorm"),
        (Script(with_hook("", add_penalty)), TP2, "`penalty` reads"),
        (Script(run=on_the_instance), TP2, "up_proj.weight"),
        *((Script(adalora), layout, "`AdaLoraModel.forward` reads") for layout in (STAGE2, PP2)),
    ]

    def attempts(folder):
        for script, layout, phrase in cases:
            trainer = script.trainer(layout, folder)
            with pytest.raises(Refusal, match=phrase):
                script.run(trainer) if script.run else trainer.train()
            assert trainer.state.global_step == 0 and _get_current_function_mode() is None

    with tempfile.TemporaryDirectory() as folder:
        run_ranks(2, attempts, folder)


@pytest.mark.wide
def test_code_in_a_layer_reads_its_whole_weights(tmp_path):
    scales = with_hook("model.layers.1.mlp.up_proj", lambda linear, _, output: output / linear.weight.norm())
    scripts = {"hook": Script(scales), "subclass": Script(scaled_layers)}
    compare_all(scripts, [TP2, TP2 | {"torch_compile": True, "torch_compile_backend": "eager"}], tmp_path, ranks=2)


def test_whole_weights_and_metadata_are_not_refused():
    def reads(model):
        weights = [layer.mlp.up_proj.weight for layer in model.model.layers]
        facts = [
            (w.is_leaf, w.grad_fn, w.layout, w.is_contiguous(), w.element_size(), w.requires_grad) for w in weights
        ]
        assert facts == [(True, None, torch.strided, True, 4, True)] * 4
        whole = model.lm_head.weight.square().sum() + model.model.norm.weight.square().sum()
        return whole / sum(w.numel() + w.shape[0] + w.size(0) for w in weights)

    def model():
        model = subclassed(reads)()
        norm = model.model.layers[1].input_layernorm
        norm.register_forward_hook(lambda norm, _, output: output * norm.weight)
        return model

    assert_matches_reference(Script(model), STAGE3, SP2, PP2)


def test_the_guard_is_off_in_transformers_own_code():
    def modes(folder):
        count_as_known(__name__)
        seen = []
        for script in (Script(), Script(subclassed(lambda _: 0))):
            trainer = script.but(args={"max_steps": 1}, micro_batches=1).trainer(TP2, folder)
            activation = trainer.model.model.layers[0].mlp.act_fn
            forward = activation.forward
            activation._call_impl = lambda x, run=forward: seen.append(_get_current_function_mode()) or run(x)
            trainer.train()
        return seen

    with tempfile.TemporaryDirectory() as folder:
        assert [set(seen) for seen in run_ranks(2, modes, folder)] == [{None}] * 2
