"""A loss that remembers something gives one process's result under a pipeline, however often the pipeline runs it."""

import collections
import itertools

import numpy as np
import pytest
import torch
from parity import PP2, TP2, Script, assert_refused, compare_all, text_rows

pytestmark = pytest.mark.parity

INTERLEAVED = PP2 | {"virtual_pp_degree": 2}


class Smoothed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, loss):
        self.mean.lerp_(loss.detach().to(self.mean), 0.3)
        return loss / self.mean.clone()


def remembering(num_calls):
    total = 0

    class Remembers:
        calls = 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            nonlocal total
            self.calls += 1
            total = 2 if self.calls == 1 else total + 2
            self.lengths.append(inputs["input_ids"].shape[1])
            inputs["labels"][:, 1 + self.generator.integers(3)] = -100
            weight = self.calls * total / next(self.ticks) / sum(self.lengths)
            loss, outputs = super().compute_loss(model, dict(inputs), True, num_items_in_batch)
            if num_calls == 2:
                loss = loss + model(input_ids=inputs["input_ids"].flip(1)).logits.square().mean()
            loss = weight * self.smoothed(loss)
            self.history["loss"].append(loss.item())
            return (loss, outputs) if return_outputs else loss

    def run(trainer):
        vars(trainer).update(lengths=collections.deque(maxlen=3), ticks=itertools.count(1), smoothed=Smoothed())
        vars(trainer).update(generator=np.random.default_rng(0), history=collections.defaultdict(list))
        trainer.train()
        return trainer.calls, trainer.history["loss"], trainer.smoothed.mean.item()

    args = {"eval_strategy": "steps", "eval_steps": 1, "prediction_loss_only": True}
    return Script(mixin=Remembers, run=run, args=args, extras={"eval_dataset": text_rows(6, seed=1)})


SCRIPTS = {"once": remembering(1), "twice": remembering(2)}


def test_every_stage_ends_with_one_processs_state(tmp_path):
    compare_all({"twice": SCRIPTS["twice"]}, [INTERLEAVED], tmp_path, ranks=2)


@pytest.mark.wide
def test_state_under_other_schedules(tmp_path):
    compare_all(SCRIPTS, [PP2, INTERLEAVED | {"pipeline_schedule_mode": "ZBV"}], tmp_path / "two", ranks=2)
    compare_all(SCRIPTS, [INTERLEAVED | TP2], tmp_path, ranks=4)


def test_inputs_that_depend_on_earlier_losses_are_refused():
    class Curriculum:
        seen = 0

        def compute_loss(self, model, inputs, **kwargs):
            inputs["input_ids"][:, 0] = 3 + self.seen
            loss = super().compute_loss(model, inputs, **kwargs)
            self.seen += 1
            return loss

    assert_refused(Script(mixin=Curriculum), PP2, "differ between the pipeline's stages", "on_step_end")
