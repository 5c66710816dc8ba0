"""The probe tells a model that cannot be cut from a bug of ours."""

import pytest
from parity import PP2, tiny_model

from strategies.pipeline import chunk_pass, probe
from strategies.refusal import Refusal
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.planning.plan import plan_model


def plan_pipeline(model):
    options = ParallelOptions(**PP2)
    return plan_model(model, options, options.resolve(2), may_refuse=lambda _: True)


@pytest.mark.parametrize(
    ("module", "name"), [(probe, "_unused_positions"), (chunk_pass, "writes_since")], ids=["probe", "inside the model"]
)
def test_a_bug_of_ours_is_raised_as_itself(module, name, monkeypatch):
    monkeypatch.setattr(module, name, None)
    model = tiny_model().train()
    with pytest.raises(TypeError, match="'NoneType' object is not callable"):
        plan_pipeline(model)
    assert all(each.training and "_compiled_call_impl" not in vars(each) for each in model.modules())


def test_a_bug_of_ours_does_not_pass_for_the_effect_of_a_miss(monkeypatch):
    def miss(self):
        self.missed.add("model.norm.weight")

    monkeypatch.setattr(chunk_pass.ChunkPass, "_relay", miss)
    monkeypatch.setattr(chunk_pass, "writes_since", None)
    with pytest.raises(TypeError, match="'NoneType' object is not callable"):
        plan_pipeline(tiny_model())


def test_an_error_in_the_model_is_a_refusal():
    model = tiny_model()
    model.model.layers[1].mlp.forward = lambda hidden: hidden.no_such_method()
    with pytest.raises(Refusal, match=r"cannot be cut.*no_such_method"):
        plan_pipeline(model)


def test_layers_that_return_no_hidden_state_are_refused():
    model = tiny_model()
    model.model.layers[1].forward = lambda hidden, **_: {"hidden": hidden}
    with pytest.raises(Refusal, match=r"cannot be cut.*return it first"):
        plan_pipeline(model)
