"""A user's hooks and modules see whole values on every layout, and cost no more than they must."""

import collections
import functools
import sys
import sysconfig
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import CP2, PP2, SP2, STAGE3, TP2, Script, assert_matches_reference, assert_refused, on_ranks, tiny_model
from ranks import GPU, run_ranks
from torch import nn
from torch.nn.utils import prune
from transformers.models.llama import modeling_llama

from strategies.modules.known_code import CodeWatch

EP2 = {"expert_parallel_degree": 2}
ZBH1 = PP2 | {"pipeline_schedule_mode": "ZBH1"}
SMALL = functools.partial(tiny_model, num_hidden_layers=2)
MIXTURE = functools.partial(SMALL, "mixtral", num_local_experts=4, intermediate_size=48)


class Penalized:
    """Keeps activations in a list that it empties after the loss, and a sum in an attribute that it resets before."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.kept = []
        for name, module in self.model.named_modules():
            if name.endswith("act_fn"):
                module.register_forward_hook(lambda _, inputs, output: self.kept.append(output))
            if name.endswith("layers.0.self_attn.k_proj"):
                module.register_forward_hook(self.add_keys)
                module.register_full_backward_pre_hook(lambda _, grads: (grads[0] + grads[0].roll(1, -2),))

    def add_keys(self, module, inputs, output):
        self.total += output.flip(-1).mul(output).mean()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.total = 0.0
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + self.total + sum(each.square().mean().sqrt() for each in self.kept)
        self.kept.clear()
        return (loss, outputs) if return_outputs else loss


PENALIZED = Script(SMALL, mixin=Penalized, micro_batches=2)


@pytest.mark.parity
def test_hooks_feed_the_loss():
    assert_matches_reference(PENALIZED, SP2, CP2, PP2)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("script", "layouts", "ranks"),
    [
        (PENALIZED.but(model=MIXTURE), [TP2, EP2, EP2 | STAGE3], 2),
        (PENALIZED.but(model=MIXTURE), [EP2 | TP2, EP2 | CP2], 4),
        (PENALIZED.but(model=functools.partial(SMALL, "qwen3", num_key_value_heads=1)), [TP2 | STAGE3, SP2 | CP2], 4),
        (PENALIZED.but(model=functools.partial(SMALL, lora={"target_modules": "all-linear"})), [TP2, SP2, PP2], 2),
        (PENALIZED.but(model=tiny_model), [PP2 | {"virtual_pp_degree": 2}, ZBH1], 2),
    ],
    ids=["mixture", "mixture on two axes", "a shared key head", "LoRA", "schedules"],
)
def test_hooks_feed_the_loss_with_the_rest(script, layouts, ranks):
    assert_matches_reference(script, *layouts, ranks=ranks)


class KeepsAnywhere:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.file = file = types.ModuleType("another_file")
        file.kept = []
        self.slots, self.lists, self.recent = [None, None], ([], []), collections.deque(maxlen=2)

        def keep(number, module, inputs, output):
            file.kept.append(output.sin())
            file.last = output.cos() if number == 0 else file.last
            self.slots[number] = output.abs()
            self.lists[number].append(output.square())
            self.recent.append(output.tanh())

        for number, layer in enumerate(self.model.model.layers):
            layer.mlp.register_forward_hook(functools.partial(keep, number))

    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs, **kwargs)
        kept = [*self.file.kept, self.file.last, *self.slots, *(each.pop() for each in self.lists), *self.recent]
        self.file.kept.clear()
        return loss + sum(each.mean() for each in kept)


@pytest.mark.wide
def test_what_a_hook_keeps_crosses_the_stages_from_any_container():
    assert_matches_reference(Script(SMALL, mixin=KeepsAnywhere), PP2)


INSTALLED = """
class Tracker:
    def __init__(self):
        self.by_name, self.num_added = {"terms": []}, 0

    def add(self, term):
        self.by_name["terms"].append(term)
        self.num_added += 1

kept, hidden, tracker = [], Tracker(), Tracker()

def add(term):
    hidden.by_name["terms"].append(term)
"""


class KeepsInAPackage:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.package = package = sys.modules["installed"] = types.ModuleType("installed")
        package.__file__ = f"{sysconfig.get_path('purelib')}/installed.py"
        exec(INSTALLED, vars(package))
        add, tracker = package.add, package.tracker

        def keep(module, inputs, output):
            package.kept.append(output.sin())
            add(output.cos())
            tracker.add(output.abs())

        for layer in self.model.model.layers:
            layer.mlp.register_forward_hook(keep)

    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs, **kwargs)
        for kept in (self.package.kept, self.package.hidden.by_name["terms"], self.package.tracker.by_name["terms"]):
            loss = loss + sum(each.mean() for each in kept)
            kept.clear()
        return loss


@pytest.mark.wide
def test_what_a_hook_keeps_in_an_installed_package_crosses_the_stages():
    assert_matches_reference(Script(SMALL, mixin=KeepsInAPackage), PP2)


def with_hook(path, hook, build=SMALL):
    model = build()
    model.get_submodule(path).register_forward_hook(hook)
    return model


def mix_features(module, inputs, output):
    return output + output.flip(-1)


HOOKED = Script(functools.partial(with_hook, "model.layers.0.mlp.act_fn", mix_features), micro_batches=2)


@pytest.mark.wide
@pytest.mark.parametrize(
    "args",
    [
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"torch_compile": True, "torch_compile_backend": "aot_eager"},
    ],
    ids=["checkpointing", "reentrant", "compiled"],
)
def test_a_whole_layer_is_recomputed_whole(args):
    other = CP2 if args.get("activation_checkpointing") else SP2 | {"recompute": "selective"}
    assert_matches_reference(HOOKED.but(args=args), SP2, other)


def test_whole_layers_on_a_gpu(tmp_path):
    def train():
        script = HOOKED.but(args={"use_cpu": False, "bf16": True, "max_steps": 1})
        return [script.trainer(layout, tmp_path).train().training_loss for layout in (SP2, STAGE3)]

    (split, sharded), _ = run_ranks(2, train, device=GPU)
    assert split == pytest.approx(sharded, rel=1e-2)


def with_patched_functions():
    """One that transformers wraps in a module, and one that torch calls again for a `TorchFunctionMode`."""
    llama = transformers.models.llama.modeling_llama
    model = SMALL()
    if not hasattr(llama, "own_rotate_half"):
        llama.own_rotate_half, embedding = llama.rotate_half, F.embedding
        llama.rotate_half = lambda heads: llama.own_rotate_half(heads) * (1 + (heads.shape[-2] > 5))
        F.embedding = lambda *args, **kwargs: embedding(*args, **kwargs).roll(1, -1)
    return model


def with_bounded_weights():
    model = SMALL()
    for linear in (model.lm_head, model.model.layers[1].mlp.down_proj):
        linear.register_forward_pre_hook(lambda module, _: (module.weight.data.clamp_(-0.1, 0.1), None)[1])
    return model


@pytest.mark.wide(but=["patched"])
@pytest.mark.parametrize("model", [with_patched_functions, with_bounded_weights])
def test_changes_that_leave_no_mark_on_a_module(model):
    assert_matches_reference(Script(model, micro_batches=2), STAGE3, TP2)


def whole_layers(trainer):
    trainer.train()
    split = trainer._get_parallel().split
    return [number for number, layer in enumerate(split.structure.layers) if layer in split.state.whole]


def test_only_a_hook_that_would_see_a_part_costs_the_split(tmp_path):
    def counts(module, inputs, output):
        module.num_calls = getattr(module, "num_calls", 0) + 1

    cases = [("mlp.act_fn", mix_features), ("mlp.act_fn", counts), ("mlp", mix_features)]

    def find():
        models = (functools.partial(with_hook, f"model.layers.1.{path}", hook) for path, hook in cases)
        scripts = (Script(model, args={"max_steps": 1}, micro_batches=1) for model in models)
        return [whole_layers(script.trainer(TP2, tmp_path)) for script in scripts]

    assert run_ranks(2, find) == [[[1], [], []]] * 2


def test_a_layer_is_split_again_once_its_hook_is_gone():
    def train_twice(trainer):
        with trainer.model.model.layers[0].mlp.up_proj.register_forward_hook(mix_features):
            with_it = whole_layers(trainer)
        return with_it, whole_layers(trainer)

    assert on_ranks(Script(SMALL, args={"max_steps": 1}, micro_batches=1), TP2, train_twice) == [([0], [])] * 2


def remote_llama(is_sparse_in_evaluation):
    """Its classes are this file's, as those of remote code are its own."""
    llama = transformers.models.llama.modeling_llama

    class Mlp(llama.LlamaMLP):
        def forward(self, hidden):
            features = self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden)
            if is_sparse_in_evaluation and not self.training:
                features = features * (features > features.mean(-1, keepdim=True))
            return self.down_proj(features)

    model = SMALL()
    model.model.__class__ = type("Model", (llama.LlamaModel,), {"__module__": __name__})
    layer_class = type("Layer", (llama.LlamaDecoderLayer,), {"__module__": __name__})
    for layer in model.model.layers:
        layer.__class__ = layer_class
        layer.mlp.__class__ = Mlp
    return model


@pytest.mark.wide(but=["False"])
@pytest.mark.parametrize("is_sparse_in_evaluation", [False, True])
def test_a_model_that_is_all_its_own_is_split_unless_it_evaluates_otherwise(is_sparse_in_evaluation):
    script = Script(functools.partial(remote_llama, is_sparse_in_evaluation), args={"max_steps": 1}, micro_batches=1)
    assert on_ranks(script, TP2, whole_layers) == [[0, 1] * is_sparse_in_evaluation] * 2


@pytest.mark.wide
def test_a_hook_on_a_class_that_the_trials_vouch_for_gets_whole_values():
    def centre(module, inputs, output):
        return output - output.mean(-2, keepdim=True)

    model = functools.partial(with_hook, "model.layers.0.mlp", centre, functools.partial(remote_llama, False))
    assert_matches_reference(Script(model, micro_batches=2), SP2, CP2)


@pytest.mark.wide
def test_a_pruned_weight_passes_the_trials():
    def pruned():
        model = SMALL()
        prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.3)
        return model

    assert_matches_reference(Script(pruned, micro_batches=2), CP2)


def test_the_libraries_that_we_test_keep_every_fast_path(tmp_path):
    def quantized():
        import peft

        SMALL().save_pretrained(tmp_path / "base")
        config = transformers.BitsAndBytesConfig(load_in_4bit=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", use_dora=True))

    def unknown_code():
        args = {"max_steps": 1, "bf16": True, "activation_checkpointing": True}
        found = []
        for model in (quantized, functools.partial(SMALL, lora={"modules_to_save": ["lm_head"]}), MIXTURE):
            trainer = Script(model, args=args, micro_batches=1).trainer({}, tmp_path)
            trainer.train()
            found += trainer._get_parallel().fast_paths.code.modules.values()
        return found

    assert run_ranks(1, unknown_code) == [[]]


class GradientPenalty:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        embeddings = model.get_input_embeddings()(inputs.pop("input_ids"))
        loss = model(**inputs, inputs_embeds=embeddings, num_items_in_batch=num_items_in_batch).loss
        (gradient,) = torch.autograd.grad(loss, embeddings, create_graph=True)
        return loss + gradient.square().sum()


def eager():
    model = SMALL()
    model.set_attn_implementation("eager")
    return model


PENALTY = Script(eager, mixin=GradientPenalty, args={"learning_rate": 0.01}, micro_batches=2)


def test_second_derivatives_with_data_parallelism():
    assert_matches_reference(PENALTY, {})


@pytest.mark.wide(but=["stage3"])
@pytest.mark.parametrize("layout", [STAGE3, TP2, CP2], ids=str)
def test_second_derivatives_are_refused_on_a_split_model(layout):
    assert_refused(PENALTY, layout, "plain data parallelism")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, hidden):
        self.largest.copy_(self.largest.maximum(hidden.detach().max()))
        return hidden / self.largest.clone()


def test_a_buffer_that_forward_updates_is_refused_with_replicas():
    def build():
        model = SMALL()
        model.model.norm = nn.Sequential(model.model.norm, Counting())
        return model

    assert_refused(Script(build), {}, "model.norm.1.largest", "ddp_broadcast_buffers=True")


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "linear", "embedding", "silu"])
def test_a_patched_function_of_torch_is_noticed_however_it_is_reached(name, monkeypatch):
    watch = CodeWatch(SMALL())
    functions = {"attention": transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]}
    watch.refresh(functions)
    assert not watch.modules and watch.functions["attention"]
    own = getattr(F, name)
    monkeypatch.setattr(F, name, functools.wraps(own)(lambda *args, **kwargs: own(*args, **kwargs)))
    watch.refresh(functions)
    assert watch.modules or not watch.functions["attention"]


def with_pruned_second_layer():
    model = SMALL()
    prune.l1_unstructured(model.model.layers[1].self_attn.q_proj, "weight", 0.3)
    return model


@pytest.mark.wide
def test_a_pruned_layer_does_not_take_the_plan_of_the_first():
    assert_refused(Script(with_pruned_second_layer), TP2, "pruned", "q_proj")


def with_patched_kernels():
    """GPT-2's layers call neither, though what we put in their place computes the same."""
    if not hasattr(F, "own_linear"):
        F.own_linear, gelu = F.linear, F.gelu
        F.linear = lambda *args: F.own_linear(*args) * 1.5
        F.gelu = lambda *args, **kwargs: gelu(*args, **kwargs) * 1.5
    return SMALL("gpt2")


def test_a_patched_function_reaches_only_the_code_that_calls_it():
    assert_matches_reference(Script(with_patched_kernels, micro_batches=2), {}, TP2)


@pytest.mark.wide
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_layers_class_may_be_patched_after_a_model_was_sharded(checkpoints):
    def run(trainer):
        layer = modeling_llama.LlamaDecoderLayer
        own = layer.forward
        first = trainer.train().training_loss
        with mock.patch.object(layer, "forward", lambda *args, **kwargs: own(*args, **kwargs).flip(-1)):
            return first, trainer.train().training_loss

    args = {"activation_checkpointing": checkpoints}
    assert_matches_reference(Script(SMALL, args=args, run=run, micro_batches=2), STAGE3)
