"""Replicas run side by side. So what a user's code remembers may be a record, and is refused if it feeds the loss."""

import collections
import os
import random
import tempfile

import pytest
import torch
import transformers
from parity import (
    CP2,
    PP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    assert_refused,
    collate,
    compare_all,
    on_ranks,
    text_rows,
    tiny_model,
)
from ranks import run_ranks
from trl_runs import Run, assert_all_match, compare

from trainer_ext import Refusal

pytestmark = pytest.mark.parity

FEEDS = "keeps state that feeds the loss"


class Records:
    """It changes its batch, draws numbers, logs and builds a constant on first use. None of that is at fault."""

    calls = 0
    factor = None

    def compute_loss(self, model, inputs, **kwargs):
        if self.factor is None:
            self.factor = torch.tensor(0.5)
            self.graph = torch.eye(3).to_sparse()
            self.unpicklable = collections.defaultdict(lambda: [], {"seen": [1]})
        inputs["input_ids"].add_(inputs["input_ids"] % 2 * (inputs["input_ids"] < 60))
        loss = super().compute_loss(model, inputs, **kwargs) * self.factor * (1 + self.state.global_step)
        self.calls += 1
        self.draws.append(self.generator.random())
        self.total += loss.detach().cpu()
        return loss


def with_records(trainer):
    vars(trainer).update(draws=[], generator=random.Random(0), total=torch.zeros(()))
    seen = []
    first = trainer.model.model.layers[0]
    first.register_forward_hook(lambda module, args, output: seen.append(output.norm().item()))
    trainer.train()
    assert trainer.draws == list(map(random.Random.random, [random.Random(0)] * trainer.calls))
    total = trainer.total.to(trainer.args.device)
    total = total if trainer.args.world_size == 1 else trainer.accelerator.reduce(total, "sum")
    return trainer.calls * trainer.args.world_size, len(seen) * trainer.args.world_size, total.item()


class DecaysOnceAStep:
    last_step = -1
    weight = 1.0

    def compute_loss(self, model, inputs, **kwargs):
        if self.last_step != self.state.global_step:
            self.last_step = self.state.global_step
            self.weight *= 0.8
        return self.weight * super().compute_loss(model, inputs, **kwargs)


class FollowsTheAdvice(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        self.trainer.mean = self.trainer.accelerator.gather(torch.stack(self.trainer.losses)).mean()
        self.trainer.losses.clear()


class ScalesByLastStep:
    def train(self):
        self.mean, self.losses, callback = 1.0, [], FollowsTheAdvice()
        callback.trainer = self
        self.add_callback(callback)
        return super().train()

    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs, **kwargs)
        self.losses.append(loss.detach())
        return loss / self.mean


class ReadsASecondDataset:
    def compute_loss(self, model, inputs, **kwargs):
        if not hasattr(self, "others"):
            loader = torch.utils.data.DataLoader(text_rows(seed=1), 2, collate_fn=collate)
            self.others, self.losses = iter(self.accelerator.prepare(loader)), []
        loss = super().compute_loss(model, inputs, **kwargs) + model(**next(self.others)).loss
        self.losses.append(loss.item())
        return loss


class StopsAfterSomeCalls:
    calls = 0

    def compute_loss(self, model, inputs, **kwargs):
        self.calls += self.args.world_size
        self.control.should_training_stop |= self.calls > 4 and self.state.global_step == 0
        return super().compute_loss(model, inputs, **kwargs)


HARMLESS = {
    "records": Script(mixin=Records, run=with_records),
    "once a step": Script(mixin=DecaysOnceAStep, micro_batches=2, args={"max_steps": 4}),
    "advice": Script(mixin=ScalesByLastStep),
}


def test_a_record_has_each_micro_batch_once(tmp_path):
    compare_all(HARMLESS, [{}, STAGE3], tmp_path, ranks=2)


@pytest.mark.wide
def test_records_on_other_layouts(tmp_path):
    compare_all(HARMLESS, [STAGE1, STAGE2, STAGE3 | {"offload": "optimizer,parameters"}], tmp_path / "two", ranks=2)
    compare_all(HARMLESS, [PP2, PP2 | STAGE3, TP2 | STAGE3, CP2], tmp_path, ranks=4)


@pytest.mark.wide
def test_a_trial_moves_no_iterator_on_and_stops_no_run(tmp_path):
    scripts = {each.__name__: Script(mixin=each) for each in (ReadsASecondDataset, StopsAfterSomeCalls)}
    compare_all(scripts, [{}], tmp_path, ranks=2)


class Counts:
    calls = 0

    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        self.calls += 1
        return loss

    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, inputs, **kwargs) * min(1, (self.calls + 1) / 100)


class Smooths:
    """On the batch that it began with, the mean stays as it is."""

    mean = None

    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs, **kwargs)
        self.mean = loss.item() if self.mean is None else 0.9 * self.mean + 0.1 * loss.item()
        return loss / self.mean


def with_warming_hook():
    def warm_up(module, args, output):
        module.calls = getattr(module, "calls", 0) + 1
        return output * min(1, module.calls / 100)

    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(warm_up)
    return model


STATEFUL = {
    "count": Script(mixin=Counts),
    "mean": Script(mixin=Smooths, micro_batches=2),
    "hook": Script(with_warming_hook),
}


@pytest.mark.wide(but=["mean-stage3"])
@pytest.mark.parametrize("layout", [{}, STAGE3], ids=["data", "stage3"])
@pytest.mark.parametrize("name", STATEFUL)
def test_state_that_feeds_the_loss_is_refused(name, layout):
    assert_refused(STATEFUL[name], layout, FEEDS)


@pytest.mark.wide
def test_it_is_refused_in_replicas_of_a_pipeline():
    assert_refused(STATEFUL["mean"].but(micro_batches=4), PP2, FEEDS, ranks=4)


@pytest.mark.wide
def test_a_count_that_matters_only_later_stops_the_run():
    class Switches:
        calls = 0

        def compute_loss(self, model, inputs, **kwargs):
            self.calls += 1
            return super().compute_loss(model, inputs, **kwargs) * (2 if self.calls > 6 else 1)

    def train(trainer):
        with pytest.raises(Refusal, match=FEEDS):
            trainer.train()
        return trainer.state.global_step

    assert on_ranks(Script(mixin=Switches, args={"max_steps": 8}), {}, train) == [3, 3]


@pytest.mark.wide
def test_a_trial_changes_nothing_with_dropout_noise_or_logs():
    def mixin(keeps_a_record):
        class Noisy:
            calls = 0

            def compute_loss(self, model, inputs, **kwargs):
                loss = super().compute_loss(model, inputs, **kwargs) * (1 + torch.rand(()).item())
                self.log({"own": loss.item()})
                if keeps_a_record:
                    self.calls += 1
                return loss

        return Noisy

    def logs(keeps_a_record):
        script = Script(lambda: tiny_model(dropout=0.2), mixin=mixin(keeps_a_record))
        with tempfile.TemporaryDirectory() as folder:
            return script.outcome(STAGE1, folder)

    for with_trials, without in run_ranks(2, lambda: (logs(True), logs(False))):
        assert with_trials == without


@pytest.mark.wide
def test_what_is_let_through():
    class AsksAServer:
        calls = 0

        def compute_loss(self, model, inputs, **kwargs):
            self.calls += 1
            return super().compute_loss(model, inputs, **kwargs) * (1 + int.from_bytes(os.urandom(4)) / 2**32)

    as_under_ddp = STATEFUL["count"].but(args={"ddp_broadcast_buffers": True})
    for script in (Script(mixin=AsksAServer), as_under_ddp):
        assert on_ranks(script, {}, lambda trainer: trainer.train().global_step) == [2, 2]


@pytest.mark.wide
def test_a_subclass_of_trls_generates_once_and_its_own_private_state_counts():
    class RecordsLosses:
        num_scored = num_losses = 0

        def _calculate_rewards(self, inputs, *others):
            os.environ["SCORED"] = str(int(os.environ.get("SCORED", 0)) + len(inputs))  # which no trial sets back
            return super()._calculate_rewards(inputs, *others)

        def compute_loss(self, *args, **kwargs):
            self.num_losses += self.model.training
            return super().compute_loss(*args, **kwargs)

        def train(self):
            os.environ["SCORED"] = "0"
            super().train()
            self.num_scored = int(os.environ["SCORED"])

    def counts(trainer):
        return [count * trainer.args.world_size for count in (trainer.num_scored, trainer.num_losses)]

    class Anneals:
        _calls = 0

        def compute_loss(self, *args, **kwargs):
            self._calls += 1
            return super().compute_loss(*args, **kwargs) / self._calls

    adaptive = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2}
    assert_all_match((Run("GRPO", args=adaptive, mixin=RecordsLosses, after=counts), [{}, STAGE3]))
    ((verdict,),) = compare([(Run("DPO", mixin=Anneals), [{}])])
    assert FEEDS in verdict
