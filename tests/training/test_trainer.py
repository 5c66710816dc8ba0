"""What users of `Trainer` rely on, against the upstream one."""

import copy
import functools
import random
import tempfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import (
    ADAMW,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    VOCABULARY,
    Script,
    assert_matches_reference,
    assert_refused,
    collate,
    family,
    on_ranks,
    text_rows,
    tiny_model,
)

import trainer_ext
from strategies.parameters.placements import local_part

pytestmark = pytest.mark.parity

ZBV = PP2 | {"virtual_pp_degree": 2, "pipeline_schedule_mode": "ZBV"}
WITHOUT_PIPELINE = ({}, STAGE1, STAGE3, SP2)
LAYOUTS = (*WITHOUT_PIPELINE, PP2, ZBV)


def token_loss(outputs, labels, num_items_in_batch=None):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    total = F.cross_entropy(logits, targets, torch.linspace(1, 2, VOCABULARY).to(logits), reduction="sum")
    return total / num_items_in_batch


class Distils:
    """Consults a frozen teacher, and divides by the accumulation."""

    teacher = functools.cached_property(lambda self: self.accelerator.prepare_model(self.frozen, evaluation_mode=True))

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            wanted = self.teacher(inputs["input_ids"]).logits
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return loss + F.mse_loss(outputs.logits, wanted) / self.args.gradient_accumulation_steps


class MasksAtRandom:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids = inputs["input_ids"]
        ids[torch.rand(ids.shape) < random.random() * np.random.rand()] += 1
        ids %= VOCABULARY
        labels = inputs.pop("labels")
        return token_loss(model(**inputs), labels, num_items_in_batch)


class ReadsTheHead:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        hidden = model.model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
        outputs = transformers.modeling_outputs.CausalLMOutput(logits=hidden @ model.lm_head.weight.T)
        return token_loss(outputs, inputs["labels"], num_items_in_batch)


class CallsTwice:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        shorter = {name: value[:1, :3] for name, value in inputs.items() if name != "labels"}
        return super().compute_loss(model, inputs, False, num_items_in_batch) + model(**shorter).logits.square().mean()


class ReadsHiddenStates:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, output_hidden_states=True, num_items_in_batch=num_items_in_batch)
        return outputs.loss + outputs.hidden_states[1][:, 0].square().mean()


class PenalisesWeights:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs, False, num_items_in_batch)
        return loss + 0.01 * sum(p.square().sum() for name, p in model.named_parameters() if "up_proj" in name)


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        total = 0
        for share in (0.25, 1):
            loss = share * model(**inputs).loss / self.args.gradient_accumulation_steps
            self.accelerator.backward(loss)
            total += loss.detach()
        return total


class GroupsByShape:
    def create_optimizer(self, model=None):
        named = list(self.model.named_parameters())
        groups = [
            {"params": [p for name, p in named if p.ndim > 1 and "mlp" in name], "lr": 0.3, "weight_decay": 0.2},
            {"params": [p for name, p in named if p.ndim > 1 and "mlp" not in name]},
            {"params": [p for name, p in named if p.ndim == 1], "lr": 0.02},
        ]
        self.optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
        return self.optimizer


def prebuilt(model):
    optimizer = torch.optim.Adagrad(model.named_parameters(), lr=0.05, initial_accumulator_value=0.1)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))}


def distil(trainer):
    trainer.frozen = tiny_model(seed=1).requires_grad_(False)
    trainer.train()


SCRIPTS = {
    "teacher": Script(mixin=Distils, run=distil),
    "compute_loss_func": Script(extras={"compute_loss_func": token_loss}),
    "label smoothing": Script(args={"label_smoothing_factor": 0.2}),
    "head's weight": family("llama", tie_word_embeddings=True).but(mixin=ReadsTheHead),
    "optimizer groups": family("gpt2").but(mixin=GroupsByShape),
    "prebuilt optimizer": Script(extras=prebuilt),
    "model_init": Script(extras={"model": None, "model_init": lambda: tiny_model()}),
    "train twice": Script(args=ADAMW, run=lambda trainer: [trainer.train().training_loss for _ in range(2)]),
}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.wide(but=["compute_loss_func"])
def test_subclasses_and_hooks_work_on_every_layout(name):
    assert_matches_reference(SCRIPTS[name], *LAYOUTS)


def test_every_stage_makes_the_draws_of_one_process():
    assert_matches_reference(Script(mixin=MasksAtRandom), TP2, PP2, ZBV)


@pytest.mark.wide
def test_two_calls_of_the_model():
    script = Script(mixin=CallsTwice)
    assert_matches_reference(script, *LAYOUTS)
    recomputing = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}
    assert_matches_reference(script.but(args=recomputing), *LAYOUTS)
    assert_matches_reference(script, PP2 | STAGE3, ZBV | STAGE2, ranks=4)


def test_hidden_states_are_whole_or_refused():
    script = Script(mixin=ReadsHiddenStates)
    assert_matches_reference(script, STAGE3, TP2, ZBV)
    assert_refused(script, SP2, "output_hidden_states", "Use sharding")


def test_a_weight_read_directly_is_whole_or_refused():
    script = Script(mixin=PenalisesWeights)
    assert_matches_reference(script, {})
    for layout in (STAGE1, STAGE3, TP2, PP2):
        assert_refused(script, layout, "up_proj.weight directly", "weight_decay")


@pytest.mark.wide
def test_an_own_training_step():
    assert_matches_reference(Script(mixin=OwnStep), *WITHOUT_PIPELINE, STAGE2)
    assert_refused(Script(mixin=OwnStep), PP2, "OwnStep overrides training_step", "Override compute_loss")

    class Bypasses:
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    assert_refused(Script(mixin=Bypasses), {}, "self.accelerator.backward")


def test_gathers_inside_the_loss_span_the_replicas_and_skip_padding_batches():
    class Gathers:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            rows = self.accelerator.gather(inputs["input_ids"][:, 0]).tolist()
            loss = super().compute_loss(model, inputs, False, num_items_in_batch)
            tokens = self.accelerator.reduce(inputs["attention_mask"].sum())
            again = self.accelerator.gather_for_metrics(inputs["input_ids"][:, 0]).tolist()
            self.log({"rows": rows, "again": again, "tokens": int(tokens)})
            return loss

    rows = text_rows(5)
    script = Script(rows=rows, mixin=Gathers, args={"max_steps": 1, "train_sampling_strategy": "sequential"})
    expected = [
        {"rows": (first := [row["input_ids"][0] for row in part]), "again": first}
        | {"tokens": sum(len(row["input_ids"]) for row in part), "epoch": 0, "step": 0}
        for part in (rows[:4], rows[4:])
    ]
    for layout in (PP2, TP2 | STAGE3):
        assert on_ranks(script, layout, lambda t: (t.train(), t.state.log_history[:2])[1], ranks=4) == [expected] * 4


@pytest.mark.parametrize(
    ("name", "modules"), [("llama", ["q_proj", "k_proj", "o_proj", "down_proj"]), ("gpt2", ["c_attn", "c_proj"])]
)
@pytest.mark.wide(but=["llama"])
def test_lora(name, modules, tmp_path):
    lora = {"target_modules": modules, "fan_in_fan_out": name == "gpt2"}
    script = family(name, lora=lora).but(args={"activation_checkpointing": name == "gpt2"})
    assert_matches_reference(script, TP2, *LAYOUTS)
    rows = text_rows(2, lengths=(6, 7))

    def train(trainer):
        trainer.train()
        trainer.save_model(tmp_path)
        return trainer.predict(rows).predictions

    import peft

    logits, *_ = on_ranks(script, SP2 | PP2, train, ranks=4)
    base = script.model().unload()
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close(loaded(collate(rows)["input_ids"]).logits, torch.tensor(logits))


@pytest.mark.parametrize("trainable", ["layers.3.mlp", "embed_tokens", "lm_head"])
@pytest.mark.wide
def test_frozen_parameters_and_stages(trainable):
    def build():
        model = tiny_model()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trainable in name)
        return model

    script = Script(build, args=ADAMW | {"max_grad_norm": 1.0})
    assert_matches_reference(script, SP2, ZBV, PP2 | {"pipeline_schedule_mode": "ZBH1"}, STAGE3)
    assert_matches_reference(script, PP2 | STAGE1, ZBV | STAGE3, ranks=4)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.wide(but=["True"])
def test_activation_checkpointing_under_zero_bubble_schedules(is_reentrant):
    args = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": is_reentrant}}
    assert_matches_reference(family("gpt2").but(args=args), ZBV | SP2, ZBV | STAGE3, ZBV, ranks=4)


def test_bf16_keeps_fp32_master_weights_and_state():
    def train(trainer):
        trainer.train()
        states = [state["momentum_buffer"] for state in trainer.optimizer.state.values()]
        assert {tensor.dtype for tensor in (*trainer.model.parameters(), *states)} == {torch.float32}

    script = Script(args={"bf16": True, "max_steps": 1}, mixin=GroupsByShape, run=train)
    assert_matches_reference(script, *LAYOUTS, STAGE2 | {"amp_master_grad": False}, tolerance=1e-2)  # bf16 has 8 bits


@pytest.mark.parametrize("layout", [{}, STAGE1, STAGE2, ZBV | STAGE3], ids=str)
@pytest.mark.wide(but=["stage2"])
def test_master_gradients_keep_small_terms_of_a_bf16_model(layout):
    class Shrinks:
        """One large gradient, then many that bf16 would round away one by one."""

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(inputs["input_ids"]).logits.float().sum() * (1 if inputs["labels"][0, 0] else 2**-10)

    def gradient_norm(trainer):
        trainer.train()
        return trainer.state.log_history[0]["grad_norm"]

    rows = [{"input_ids": [3, 4], "labels": [index < 2] * 2} for index in range(130)]
    args = {"max_steps": 1, "per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    script = Script(lambda: tiny_model().bfloat16(), rows, args, Shrinks, micro_batches=66)
    layouts = [layout | {"amp_master_grad": is_on} for is_on in (True, False)]
    ranks = 4 if "virtual_pp_degree" in layout else 2
    kept, lost = (on_ranks(script, each, gradient_norm, ranks)[0] for each in layouts)
    assert kept / lost == pytest.approx(1 + 2**-5, abs=0.012)


@pytest.mark.parametrize("layout", [STAGE2, TP2, PP2], ids=str)
def test_fp16_has_one_scale_and_one_decision_to_skip(layout):
    def train(trainer):
        scaler, weights, scales = trainer.accelerator.scaler, [], []
        scaler.update(256.0)
        unscale = trainer.accelerator.unscale_gradients

        def overflow_on_one_rank():
            if trainer.state.global_step == 1 and trainer.is_world_process_zero():
                local_part(trainer.model.model.embed_tokens.weight.grad)[0, 0] = torch.inf
            unscale()

        class Watch(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **kwargs):
                weights.append(torch.cat([p.flatten() for p in model.parameters()]))
                scales.append(scaler.get_scale())

        trainer.accelerator.unscale_gradients = overflow_on_one_rank
        trainer.add_callback(Watch)
        trainer.train()
        moved = [not torch.equal(weights[step], weights[step + 1]) for step in (0, 1)]
        return moved, scales, trainer.state.log_history[0]["grad_norm"]

    (plain,) = on_ranks(Script(), None, lambda t: (t.train(), t.state.log_history[0]["grad_norm"])[1], ranks=1)
    for moved, scales, norm in on_ranks(Script(args={"fp16": True, "max_steps": 3}), layout, train):
        assert (moved, scales) == ([False, True], [256, 128, 128])
        assert norm == pytest.approx(plain, rel=1e-2) and norm != pytest.approx(plain, rel=1e-6)


@pytest.mark.wide
def test_resizing_the_embeddings():
    def resize(model):
        torch.manual_seed(1)
        model.resize_token_embeddings(VOCABULARY + 4)
        return model

    assert_matches_reference(Script(lambda: resize(tiny_model("gpt2"))), TP2, PP2)
    later = Script(
        run=lambda trainer: (
            (resize(trainer.model), trainer.save_model(f"{trainer.args.output_dir}/start"), trainer.train())[
                2
            ].training_loss
        )
    )
    assert_matches_reference(later, {})
    for layout in (TP2, PP2, STAGE3):
        assert_refused(later, layout, "before you build the trainer")


def test_a_whole_model_can_be_copied_and_trained_again_and_a_split_one_cannot():
    def again(trainer):
        trainer.train()
        with tempfile.TemporaryDirectory() as folder:
            second = Script(lambda: copy.deepcopy(trainer.model))
            layout = TP2 if isinstance(trainer, trainer_ext.AutoParallelTrainer) else None
            return second.trainer(layout, folder).train().training_loss

    assert_matches_reference(Script(run=again), {})
    reuse = Script(run=lambda trainer: Script(lambda: trainer.model).trainer(TP2, trainer.args.output_dir))
    assert_refused(reuse, TP2, "split by another trainer")


@pytest.mark.wide
def test_the_nan_filter_logs_what_it_would_in_one_process():
    class SometimesInfinite:
        def compute_loss(self, model, inputs, **kwargs):
            is_odd = bool(inputs["input_ids"][0, 0] % 2)
            return super().compute_loss(model, inputs, **kwargs) + (torch.inf if is_odd else 0)

    args = {"logging_nan_inf_filter": True, "logging_steps": 2, "max_steps": 3}
    assert_matches_reference(Script(mixin=SometimesInfinite, args=args), {}, PP2)
