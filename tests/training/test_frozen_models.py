"""A teacher that a user's trainer prepares is split with the trained model."""

import pytest
import torch
import torch.nn.functional as F
from parity import PP2, STAGE2, STAGE3, TP2, Script, assert_matches_reference, assert_refused, tiny_model

pytestmark = pytest.mark.parity


class Distils:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"]).logits
        with torch.no_grad():
            hidden = self.teacher.base_model(inputs["input_ids"]).last_hidden_state
        return F.mse_loss(logits, hidden @ self.teacher.lm_head.weight.T.detach())


class ReadsALayer(Distils):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * self.teacher.model.layers[0].mlp.up_proj.weight.norm()


def taught_by(family, **config):
    def run(trainer):
        teacher = tiny_model(family, seed=1, num_hidden_layers=2, **config)
        trainer.teacher = trainer.accelerator.prepare_model(teacher, evaluation_mode=True)
        return trainer.train().training_loss

    return Script(mixin=Distils, run=run, args={"max_steps": 1})


def test_its_outputs_and_its_head_are_whole():
    assert_matches_reference(taught_by("llama"), STAGE2, STAGE3, TP2, PP2)


def test_one_of_another_family_is_split_and_one_with_too_few_heads_stays_whole():
    assert_matches_reference(taught_by("bloom"), TP2)
    assert_matches_reference(taught_by("llama", num_attention_heads=1, num_key_value_heads=1), TP2)


def test_a_slice_of_its_weights_is_not_read_as_the_whole():
    assert_refused(taught_by("llama").but(mixin=ReadsALayer), TP2, "up_proj.weight directly")
