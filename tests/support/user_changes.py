"""Seeded cases: a family, a kind of batch, and one to three of the changes that users make to a model.

Each change brings in code that no fast path could have foreseen, such as mixing neighbouring tokens.
"""

import contextlib
import functools
import os
import random
import sys
import tempfile
import traceback
import types
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from parity import Script, collate, packed, text_rows, tiny_model
from peft_methods import adapted
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers.loss import loss_utils

from trainer_ext import Refusal

FAMILIES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "gpt2": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 2, "intermediate_size": 48},
}
FUNCTIONS = ["linear", "embedding", "scaled_dot_product_attention", "layer_norm", "gelu", "silu", "softmax", "dropout"]
PEFT_METHODS = ["LORA", "DoRA", "activated LoRA", "IA3", "LOHA", "PROMPT_TUNING", "PREFIX_TUNING", "LN_TUNING"]


def labels_on_padding(rows):
    batch = collate(rows)
    return batch | {"labels": batch["input_ids"]}


BATCHES = {
    "right padding": collate,
    "left padding": functools.partial(collate, side="left"),
    "labels on padding": labels_on_padding,
    "packed": packed,
}
MIXES = {
    "shifts tokens": lambda values: values + 0.3 * values.roll(1, -2),
    "centres rows": lambda values: values - 0.5 * values.mean(-2, keepdim=True),
    "mixes rows": lambda values: values + 0.3 * values.mean(0, keepdim=True),
    "counts positions": lambda values: values * torch.linspace(0.5, 1.5, values.shape[-2])[:, None],
    "mixes features": lambda values: values + 0.3 * values.flip(-1),
}


class User:
    """What a change draws from, and leaves its traces in."""

    def __init__(self, seed, undo):
        self.random = random.Random(seed)
        self.undo = undo  # for changes to classes and functions
        self.story = []
        self.loss_terms = []
        self.around_calls = []  # of the model, by the loss
        self.step = 0

    def module(self, model, fits=lambda module: True):
        """The upper modules are as likely as all the rest."""
        called = [(name, each) for name, each in model.named_modules() if fits(each) and is_called(each)]
        upper = [pair for pair in called if pair[0].count(".") < 3]
        name, module = self.random.choice(upper if upper and self.random.random() < 0.4 else called)
        self.story.append(f"at {name or 'the root'}")
        return module

    def mix(self):
        """A function that changes the first float tensor in what it is given, from some step on."""
        name, first_step = self.random.choice(list(MIXES)), self.random.choice([0, 0, 1])
        self.story.append(f"{name} from step {first_step}")

        def mix(value):
            if isinstance(value, tuple) and value:
                return (mix(value[0]), *value[1:])
            if isinstance(value, transformers.utils.ModelOutput):
                key = "logits" if "logits" in value else "last_hidden_state"
                value[key] = mix(value[key])
                if "loss" in value:
                    value["loss"] = value["loss"] + 0.01 * value[key].square().mean()
            fits = isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1
            return MIXES[name](value) if fits and self.step >= first_step else value

        return mix

    def patch(self, owner, name, wrap):
        own = getattr(owner, name)
        self.undo.enter_context(mock.patch.object(owner, name, functools.wraps(own)(wrap(own))))


def is_called(module):
    return type(module).forward is not nn.Module.forward


def is_linear(module):
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def is_linear_or_norm(module):
    return is_linear(module) or "Norm" in type(module).__name__


def mixing_output(mix):
    return lambda own: lambda *args, **kwargs: mix(own(*args, **kwargs))


def forward_hook(model, user):
    mix = user.mix()
    user.module(model).register_forward_hook(lambda module, args, output: mix(output))


def forward_pre_hook(model, user):
    mix = user.mix()
    user.module(model).register_forward_pre_hook(lambda module, args: mix(args))


def hook_that_reads_the_mask(model, user):
    def scale(module, args, kwargs, output):
        mask = kwargs.get("attention_mask")
        return output if mask is None else (output[0] * (1 + mask.float().mean()), *output[1:])

    user.module(model, lambda each: "Attention" in type(each).__name__).register_forward_hook(scale, with_kwargs=True)


def backward_hook(model, user):
    mix = user.mix()
    module = user.module(model, is_linear_or_norm)
    if user.random.random() < 0.5:
        module.register_full_backward_hook(lambda module, grad_inputs, grad_outputs: mix(grad_inputs))
    else:
        module.register_full_backward_pre_hook(lambda module, grad_outputs: mix(grad_outputs))


def global_hook(model, user):
    mix, target = user.mix(), user.module(model)
    hook = nn.modules.module.register_module_forward_hook(lambda each, _, out: mix(out) if each is target else None)
    user.undo.enter_context(hook)


def gradient_hook(model, user):
    weight = user.module(model, is_linear).weight
    if weight.requires_grad:
        weight.register_hook(lambda gradient: gradient.clamp(-0.003, 0.003))


def subclass(model, user):
    mix, module = user.mix(), user.module(model, lambda each: not isinstance(each, transformers.PreTrainedModel))
    base = type(module)
    forward = functools.wraps(base.forward)(mixing_output(mix)(base.forward))
    module.__class__ = type(base.__name__, (base,), {"forward": forward})


def patched_forward(model, user):
    mix, module = user.mix(), user.module(model)
    own = type(module).forward if "forward" not in vars(module) and user.random.random() < 0.5 else module.forward
    wrapper = functools.wraps(own)(mixing_output(mix)(own))
    module.forward = (
        wrapper if hasattr(own, "__self__") or "forward" in vars(module) else types.MethodType(wrapper, module)
    )


def patched_class(model, user):
    mix = user.mix()
    user.patch(type(user.module(model)), "forward", mixing_output(mix))


def patched_function(model, user):
    file = sys.modules[next(type(each).__module__ for each in model.modules() if "Attention" in type(each).__name__)]
    places = [(file, name) for name in ("rotate_half", "apply_rotary_pos_emb") if hasattr(file, name)]
    places += [(F, name) for name in FUNCTIONS]
    owner, name = user.random.choice(places)
    user.story.append(name)
    user.patch(owner, name, mixing_output(user.mix()))


def patched_attention(model, user):
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    registry["sdpa"] = mixing_output(user.mix())(registry["sdpa"])
    user.undo.callback(registry.__delitem__, "sdpa") if "sdpa" not in user.story else None
    user.story.append("sdpa")


def patched_loss(model, user):
    owner, name = user.random.choice([(loss_utils, "fixed_cross_entropy"), (F, "cross_entropy")])
    user.story.append(name)
    user.patch(owner, name, lambda own: lambda logits, *args, **kwargs: own(logits * 1.5, *args, **kwargs))


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix = mix

    def forward(self, values):
        return self.mix(values)


def replaced_module(model, user):
    """With torch's own code alone, too."""

    def is_activation(module):
        return type(module).__module__.endswith(("activation", "activations"))

    old = user.module(model, is_activation)
    parent, name = next(
        (each, name) for each in model.modules() for name, child in each.named_children() if child is old
    )
    setattr(parent, name, nn.Sequential(old, Mixing(user.mix()) if user.random.random() < 0.6 else nn.Softmax(-2)))


def value_in_an_attribute(model, user):
    module = user.module(model, is_linear_or_norm)
    module.register_forward_hook(lambda module, args, output: setattr(module, "kept", output))
    user.loss_terms.append(lambda: 0.1 * vars(module).pop("kept", torch.zeros(())).square().mean())


def values_in_a_list(model, user):
    kept = []
    for _ in range(2):
        module = user.module(model, lambda each: not list(each.children()) or "MLP" in type(each).__name__)
        module.register_forward_hook(lambda module, args, output: kept.append(output))

    def term():
        floats = [each for each in kept if isinstance(each, torch.Tensor) and each.is_floating_point()]
        kept.clear()
        return 0.1 * sum((each.square().mean(-1) + 1e-3).sqrt().mean() for each in floats)

    user.loss_terms.append(term)


def hook_within_the_loss(model, user):
    mix, module = user.mix(), user.module(model)
    user.around_calls.append(lambda: module.register_forward_hook(lambda module, args, output: mix(output)))


def hook_on_an_activation(model, user):
    def bound_gradient(module, args, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))

    user.module(model, is_linear_or_norm).register_forward_hook(bound_gradient)


def logger_on_one_rank(model, user):
    norms, module = [], user.module(model, is_linear)
    if os.environ.get("RANK", "0") == "0":
        module.register_forward_hook(lambda module, args, output: norms.append(output.norm().item()))


def weight_changed_in_forward(model, user):
    def bound(*_):
        linear.weight.data.clamp_(-0.1, 0.1)

    # A tied head's weight is used before the change, which in one process only the first micro-batch would notice.
    linear = user.module(model, lambda each: is_linear(each) and each.weight is not model.get_input_embeddings().weight)
    linear.register_forward_pre_hook(bound)


def pruned(model, user):
    prune.l1_unstructured(user.module(model, is_linear), "weight", 0.3)


def parametrized(model, user):
    module = user.module(model, is_linear)
    if "weight" in module._parameters:
        parametrize.register_parametrization(module, "weight", nn.Tanh())


def frozen(model, user):
    user.module(model, is_linear).requires_grad_(False)


CHANGES = [
    *(forward_hook, forward_pre_hook, hook_that_reads_the_mask, backward_hook, global_hook, gradient_hook),
    *(subclass, patched_forward, patched_class, patched_function, patched_attention, patched_loss),
    *(replaced_module, value_in_an_attribute, weight_changed_in_forward, pruned, parametrized, frozen),
    *(values_in_a_list, hook_within_the_loss, hook_on_an_activation, logger_on_one_rank),
]


def _train(layout, family, has_substeps, user, folder):
    draw = user.random
    family, batch = family or draw.choice(list(FAMILIES)), draw.choice(list(BATCHES))
    user.story += [family, batch]
    model = tiny_model(family, num_hidden_layers=2, **FAMILIES[family])
    if draw.random() < 0.25:
        user.story.append(method := draw.choice(PEFT_METHODS))
        model = adapted(model, method)

    moments = [None, None, None, "on_train_begin", "on_step_begin", "on_step_end", "on_pre_optimizer_step"]
    moments += ["on_substep_end"] if has_substeps else []
    planned = [(draw.choice(CHANGES), draw.choice(moments)) for _ in range(draw.randint(1, 3))]
    for_the_loss = (value_in_an_attribute, values_in_a_list, hook_within_the_loss)
    needs_own_loss = any(change in for_the_loss for change, _ in planned)

    def make_changes(moment):
        for change, _ in [each for each in planned if each[1] == moment]:
            planned.remove((change, moment))
            user.story.append(f"| {change.__name__} {moment or 'at first'}")
            change(model, user)

    def on(moment, self, args, state, control, **_):
        user.step = state.global_step
        make_changes(moment)

    class OwnLoss:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            with contextlib.ExitStack() as hooks:
                for register in user.around_calls:
                    hooks.enter_context(register())
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss + sum(term() for term in user.loss_terms)
            return (loss, outputs) if return_outputs else loss

    make_changes(None)
    listeners = {each: functools.partialmethod(on, each) for each in {"on_step_end", *(each for _, each in planned)}}
    extras = {
        "data_collator": BATCHES[batch],
        "callbacks": [type("Changes", (transformers.TrainerCallback,), listeners)],
    }
    args = {"learning_rate": 0.03, "activation_checkpointing": draw.random() < 0.15}
    script = Script(lambda: model, args=args, mixin=OwnLoss if needs_own_loss else None, extras=extras)
    trainer = script.trainer(layout, folder)
    trainer.train()
    trainer.evaluate(text_rows(4, seed=1))
    logs = [
        [each[key] for key in ("loss", "grad_norm", "eval_loss") if key in each] for each in trainer.state.log_history
    ]
    return {"logs": logs, "weights": dict(trainer.accelerator.get_state_dict(model))}


def outcome(seed, layout, family=None, has_substeps=False):
    """("trained", the results), ("refused", why) or ("crashed", where), and what the case did."""
    with contextlib.ExitStack() as undo, tempfile.TemporaryDirectory() as folder:
        user = User(seed, undo)
        try:
            return "trained", _train(layout, family, has_substeps, user, folder), " ".join(user.story)
        except Refusal as refusal:
            return "refused", str(refusal), " ".join(user.story)
        except Exception:
            return "crashed", traceback.format_exc(limit=-5), " ".join(user.story)
