"""A refusal names the cause once, and offers only layouts that pass."""

import contextlib
import re

import pytest
import torch
import transformers
from parity import PP2, SP2, STAGE3, TP2, Script, UnknownOptimizer, assert_matches_reference, tiny_model
from ranks import run_ranks

from strategies.refusal import Refusal
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.planning.plan import plan_model
from trainer_ext.training.step_trial import only_opens_contexts

OFFERS = {'sharding="stage3"': STAGE3, "tensor_parallel_degree=2": TP2, "pipeline_parallel_degree=2": PP2}
OFFERS["plain data parallelism"] = {}
ALL_LINEAR = {"target_modules": "all-linear"}


class Linear4bit(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs)


class PoolsLayers(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        states = self.model(input_ids, attention_mask, output_hidden_states=True).hidden_states
        return {"loss": self.lm_head(sum(states)).square().mean()}


def qlora(is_marked):
    model = tiny_model(lora=ALL_LINEAR)
    for module in model.modules():
        if hasattr(module, "base_layer"):
            module.base_layer.__class__ = Linear4bit
    model.get_base_model().is_quantized = is_marked
    return model


def one_head():
    return tiny_model(num_attention_heads=1, num_key_value_heads=1)


def pooling():
    return PoolsLayers(tiny_model().config)


def plan(model, layout):
    options = ParallelOptions(**layout)
    return plan_model(model, options, options.resolve(2))


def offered(message):
    advice = re.split(r"checks with |[Uu]se (?=sharding|tensor|plain|one process)", message)[-1]
    return [layout for name, layout in OFFERS.items() if name in advice]


@pytest.mark.parametrize(
    ("build", "layout", "cause", "expected"),
    [
        (one_head, TP2, "too few", [STAGE3, PP2, {}]),
        (lambda: qlora(True), TP2, "Quantized weights", [{}]),
        (lambda: qlora(False), TP2, "Linear4bit", [STAGE3, PP2, {}]),
        (lambda: tiny_model(lora=ALL_LINEAR | {"alora_invocation_tokens": [5]}), TP2, "ALora", [STAGE3, PP2, {}]),
        (one_head, PP2 | {"virtual_pp_degree": 3}, "4 layers", [STAGE3, PP2, {}]),
    ],
)
def test_the_cause_is_named_once_and_what_is_offered_passes(build, layout, cause, expected):
    with pytest.raises(Refusal) as caught:
        plan(build(), layout)
    message = str(caught.value)
    assert message.count(cause) == 1 and "problems:" not in message
    assert "pipeline" not in message or PP2 in offered(message) or "pipeline_parallel_degree" in layout
    assert offered(message) == expected
    for other in offered(message):
        plan(build(), other)


class FeedsItself:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        states = model.base_model(inputs["input_ids"]).last_hidden_state
        return model(inputs_embeds=states, labels=inputs["labels"]).loss


@pytest.mark.wide
def test_the_trainer_has_a_say_and_so_have_refusals_within_a_step(tmp_path):
    narrow, unknown = Script(one_head), {"optimizer_cls_and_kwargs": (UnknownOptimizer, {})}
    cases = [
        (narrow.but(extras=unknown), TP2, "too few", [PP2, {}]),
        (narrow.but(mixin=FeedsItself), TP2, "too few", [STAGE3, {}]),
        (narrow.but(mixin=FeedsItself), PP2, "depends on an earlier", [STAGE3, {}]),
        (Script(extras=unknown, mixin=FeedsItself), PP2, "depends on an earlier", [{}]),
        (Script(pooling), SP2, "The model's own forward sets output_hidden_states", [STAGE3, TP2, {}]),
    ]

    def refusal(script, layout):
        with pytest.raises(Refusal) as caught:
            script.trainer(layout, tmp_path).train()
        for other in offered(str(caught.value)):
            short = script.but(args=script.args | {"max_steps": 1}, micro_batches=2)
            assert short.trainer(other, tmp_path).train().global_step == 1
        return str(caught.value)

    first, second = run_ranks(2, lambda: [refusal(script, layout) for script, layout, *_ in cases])
    assert first == second
    for message, (*_, cause, expected) in zip(first, cases, strict=True):
        assert cause in message and offered(message) == expected, message


class OpensContexts:
    def training_step(self, model, inputs, num_items_in_batch=None):
        with self.accelerator.autocast(), torch.profiler.record_function(self.args.output_dir):
            loss = super().training_step(model, inputs, num_items_in_batch=num_items_in_batch)
        return loss


def test_a_step_override_is_judged_by_what_it_does():
    def counts(self, step, *args):
        self.count += 1
        return step(*args)

    def looks_at_gradients(self, step, *args):
        loss = step(*args)
        with contextlib.suppress(Exception):
            self.model.zero_grad()
        return loss

    def verdict(body):
        class Users(transformers.Trainer):
            __module__ = "trl.trainer.sft_trainer"

            def training_step(self, *args):
                return body(self, super().training_step, *args)

        trainer = object.__new__(Users)
        vars(trainer).update(count=0, model=torch.nn.Linear(1, 1), state=transformers.TrainerState())
        return only_opens_contexts(trainer)

    assert verdict(lambda self, step, *args: step(*args))
    for body in (
        counts,
        looks_at_gradients,
        lambda self, step, *args: step(*args) * 2,
        lambda self, step, *args: (step(*args), step(*args))[1],
        lambda self, step, model, inputs, count: step(model, inputs, None),
        lambda self, step, *args: step(*args) if self.state.global_step < 9 else None,
    ):
        assert not verdict(body)
    assert_matches_reference(Script(mixin=OpensContexts), PP2)
